"""Adapters from save_gguf_adapter, in llama.cpp against torch."""

import re

import numpy as np
import pytest

import moemesh as mm
from hosted import BIN, LAUNCH, error
from installed import ROOT, run
from tiny_families import torch
from tuning import ATTENTION, EXPERTS, lora, with_lora
from whole_models import (
    VOCABULARY,
    WIDTH,
    inference,  # noqa: F401 (a fixture)
    mt,
    outputs,
    save_gguf,
    wide_model,
)

TOKENS = 6
IDS = torch.arange(TOKENS).mul(37).add(11).remainder(VOCABULARY)[None]  # the driver's
# llama.cpp keeps keys and values in float16.
TOLERANCE = 5e-3


def fuse(*stems, axis):
    def change(tensors):
        for name in [name for name in tensors if f".{stems[0]}." in name]:
            parts = [tensors.pop(name.replace(stems[0], stem))[0] for stem in stems[:-1]]
            tensors[name.replace(stems[0], stems[-1])] = (np.concatenate(parts, axis), None)

    return change


ENDS = ["embed_tokens", "lm_head"]
CASES = {
    "granite": {
        "architecture": "granitemoe",
        "sizes": {"model_type": "granitemoeshared", "shared_intermediate_size": WIDTH},
        "target_modules": [*ATTENTION, "input_linear", "output_linear"],
        "target_parameters": [*EXPERTS, "router.weight"],
    },
    "mixtral, fused attention": {
        "architecture": "llama",
        "change": fuse("attn_q", "attn_k", "attn_v", "attn_qkv", axis=0),
        "target_modules": ["k_proj", "v_proj", *ENDS],
    },
    "gpt-oss": {
        "architecture": "gpt-oss",
        # ggml always truncates the ends of YaRN's ramp.
        "sizes": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
        "use_rslora": True,
    },
    "qwen2": {
        "architecture": "qwen2moe",
        "target_modules": r".*(attn\..|shared_expert\.\w+)_proj|.*shared_expert_gate",
    },
    "qwen3, two adapters": {"architecture": "qwen3moe", "second": True},
    "olmoe, not from the file": {
        "architecture": "olmoe",
        "sizes": {"num_key_value_heads": 4},
        "plain": True,
        "rank_pattern": {"q_proj": 2},
        "alpha_pattern": {"v_proj": 9},
    },
}


def tuned_model(path, architecture, sizes=(), change=lambda _: None, **options):
    plain = wide_model(architecture, **dict(sizes))
    save_gguf(plain, architecture, path, "f32", change)
    base = plain if options.pop("plain", False) else mt.from_pretrained(path)
    has_second = options.pop("second", False)
    model = with_lora(base, **options)
    if has_second:
        model.add_adapter("second", lora(r=2))
        model.base_model.set_adapter(["default", "second"])
    return model.eval()


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_gives_the_logits_of_torch(driver, case, tmp_path):
    mm.set_exact_activations(True)
    path, adapter = tmp_path / "model.gguf", tmp_path / "adapter.gguf"
    model = tuned_model(path, **CASES[case])
    mt.save_gguf_adapter(model, adapter)
    expected = outputs(model, IDS).expand(1, 2, -1, -1).numpy()
    for launcher in (), LAUNCH:
        logits = driver(launcher, path, tokens=TOKENS, lora=adapter).logits[0]
        assert error(logits, expected) < TOLERANCE
    assert error(outputs(model.unload(), IDS).numpy(), expected[:, 0]) > 20 * TOLERANCE


@pytest.mark.filterwarnings("ignore:.*config file")
def test_the_manuals_way_from_trainer_to_llama_cpp(driver, tmp_path, monkeypatch):
    mm.set_exact_activations(True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    plain = wide_model("granitemoe")
    path = save_gguf(plain, "granitemoe", tmp_path / "model.gguf", "f32")
    (tmp_path / "text.txt").write_text("The lamp turns all night. " * 100)
    manual = (ROOT / "docs/training.md").read_text()
    [script] = re.findall(r"test_adapters.py runs it -->\n```python\n(.*?)```", manual, re.S)
    with torch.enable_grad():
        exec(script, {})
    expected = outputs(mt.from_pretrained("adapter"), IDS).expand(1, 2, -1, -1).numpy()
    logits = driver(LAUNCH, path, tokens=TOKENS, lora="adapter.gguf").logits[0]
    assert error(logits, expected) < TOLERANCE
    assert error(outputs(plain, IDS).numpy(), expected[:, 0]) > 20 * TOLERANCE

    merge, quantise = (line.split() for line in re.findall(r"^llama-.*", manual, re.M))
    run(BIN / merge[0], *merge[1:])
    assert error(driver((), tmp_path / merge[-1], tokens=TOKENS).logits[0], expected) < TOLERANCE
    run(BIN / quantise[0], *quantise[1:])
    merged = outputs(mt.from_pretrained("merged.gguf"), IDS).numpy()
    assert error(merged, expected[:, 0]) < 0.2 * error(merged, outputs(plain, IDS).numpy())
