"""What moemesh reads from GGUF files by itself, against what llama.cpp makes of them."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest

import moemesh as mm
from gguf_files import rewrite
from hosted import SOURCE
from installed import run

REFUSED = """
cohere2moe ernie4_5 grovemoe inkling2 kolibri1 metis16 muse-spark paddleocr refact smallthinker
zaya1 zonos3
"""
# Every architecture gets every key, since those that llama.cpp ignores for it must change nothing.
KEYS = [
    {"expert_weights_norm": True, "expert_weights_scale": 2.5, "expert_gating_func": 1}
    | {"swiglu_clamp_exp": 0.5, "swiglu_clamp_shexp": 0.25}
    | {"activation.situ_beta": 0.5, "activation.situ_linear_beta": 2.0},
    {"expert_weights_norm": False, "expert_weights_scale": 0.5, "expert_gating_func": 2}
    | {"expert_used_count": 1},
    {"expert_weights_norm": None, "expert_used_count": 1},
]
REQUIRE_THE_NORM_KEY = {"beam", "deepseek4", "deepseek41", "flint"}
TOKENS = 6


def enlarged(name, data):
    """So that scores differ, and clamps act."""
    if data.dtype != np.float32:
        return data
    if name.endswith("scale") or (name.endswith("norm.weight") and data.ndim == 1):
        return 1 + 2 * data
    is_matrix = re.search(r"_exps|_shexp|gate_inp|ffn_routed|latent", name) and data.ndim > 1
    return data / np.float32(data.std() * data.shape[-1] ** 0.5) if is_matrix else data


# MoeLayer refuses a dense FFN beside these experts. llama.cpp loads the scales of Kimi K3's
# experts, and leaves them out.
DROPPED = dict.fromkeys(["grok", "hy_v3", "mimo2"], r"blk\.\d+\.ffn_(gate|up|down)\.")
DROPPED |= dict.fromkeys(["kimi-k3", "kimi-k31"], r"\.scale$")


def changed(dropped):
    return lambda name, data: None if dropped and re.search(dropped, name) else enlarged(name, data)


@pytest.mark.parametrize("variant", range(len(KEYS)))
def test_moe_layer_gives_the_block_of_llama_cpp(driver, models, variant, tmp_path):
    files = {}
    for name in sorted(models.keys() - REFUSED.split()):
        if variant == 2 and name in REQUIRE_THE_NORM_KEY:
            continue
        keys = {f"{name}.{key}": value for key, value in KEYS[variant].items()}
        if name.startswith("deepseek4"):
            keys[f"{name}.expert_gating_func"] = 4  # It takes no other.
        change = changed(DROPPED.get(name))
        files[name] = rewrite(gguf.GGUFReader(models[name]), tmp_path / name, change, keys)
    driver((), *files.values(), tokens=TOKENS, block=1)

    errors = {}
    for name, path in files.items():
        checkpoint = mm.Checkpoint.open(path)
        layer = mm.MoeLayer.load(checkpoint, checkpoint.moe_layers()[0])
        x, y = (np.fromfile(f"{path}.{end}", np.float32).reshape(TOKENS, -1) for end in "xy")
        errors[name] = np.linalg.norm(layer(x) - y) / np.linalg.norm(y)
        path.unlink()
    # ggml's GELU is a table of float16.
    limits = {"grok": 1e-3}
    assert {name: e for name, e in errors.items() if not e < limits.get(name, 1e-4)} == {}


def test_the_other_architectures_are_refused_by_name(models):
    for name in REFUSED.split():
        with pytest.raises(ValueError, match=f"architecture '{name}' is no known MoE family"):
            mm.MoeLayer.load(models[name])
    with pytest.raises(ValueError, match=r"tensor 'blk.0.ffn_down.\w+' is not supported"):
        mm.MoeLayer.load(models["grok"])


VOCABULARIES = """
command-r falcon gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 qwen35 refact starcoder
"""


def vocabulary_file(name):
    return SOURCE / "models" / f"ggml-vocab-{name}.gguf"


@pytest.mark.parametrize("name", VOCABULARIES.split())
def test_tokenizers_match_the_vectors_of_llama_cpp(name):
    from moemesh.transformers import load_tokenizer

    path = vocabulary_file(name)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    tokenizer = load_tokenizer(path)
    assert len(texts) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == list(map(int, line.split())), text
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "deepseek-llm"])
def test_other_tokenizers_are_refused(name):
    from moemesh.transformers import load_tokenizer

    with pytest.raises(ValueError, match=r"tokenizer '.*' is not supported"):
        load_tokenizer(vocabulary_file(name))


@pytest.mark.parametrize("name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "refact"])
def test_generation_stops_where_llama_cpp_does(driver, name):
    from moemesh.transformers._vocabulary import Vocabulary

    path = vocabulary_file(name)
    # It prints them before it misses the weights.
    log = run(driver.program, "none", path, status=1).stderr
    expected = {int(number) for number in re.findall(r"^\w+: +- (\d+) \('", log, re.M)}
    assert expected
    assert set(Vocabulary(path, mm.Checkpoint.open(path).metadata()).stop_ids()) == expected
