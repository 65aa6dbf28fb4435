"""moemesh.transformers.from_pretrained, against transformers on the same values."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import moemesh as mm
from model_files import random_scaled, safetensors, write_folder
from tiny_families import torch, transformers
from tuning import assert_close, gradients, with_lora
from whole_models import (
    ARCHITECTURES,
    FAMILIES,
    IDS,
    error,
    family_model,
    inference,  # noqa: F401 (a fixture)
    moe_calls,
    mt,
    outputs,
    save_gguf,
    wide_model,
)

ONE_LAYER = {"num_hidden_layers": 1, "num_attention_heads": 2}
EXAMPLE = Path(__file__).parents[2] / "examples" / "generate.py"


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_from_safetensors(name, tmp_path):
    plain = family_model(name)
    plain.save_pretrained(tmp_path)
    if name == "kimi-k2":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "kimi_k2"}))
    logits, ops = moe_calls(mt.from_pretrained(tmp_path))
    assert set(ops) == {"moe_experts", "matmul"}
    assert error(logits, outputs(plain)) < 1e-5


@pytest.mark.parametrize(
    ("model_type", "name", "vision"),
    [
        ("qwen3_vl_moe", "qwen3-vl", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
        ("qwen3_5_moe", "qwen3.5", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
        ("kimi_k25", "kimi-k2", ONE_LAYER),
        ("step3p7", "step-3.5", ONE_LAYER),
        ("gemma4", "gemma4", ONE_LAYER),
        ("minimax_m3_vl", "minimax-m3", ONE_LAYER),
        ("glm5_next", "glm-5.3", {"depth": 1, "num_heads": 2, "out_hidden_size": 32}),
        ("mistral_large4", "mistral-large4", ONE_LAYER),
    ],
)
def test_a_multimodal_model_as_transformers_saves_it(model_type, name, vision, tmp_path):
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=family_model(name).config.to_dict(),
        vision_config={"hidden_size": 32, "intermediate_size": 32, **vision},
    )
    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText
    plain = auto.from_config(config, experts_implementation="eager").eval()
    for weight in plain.parameters():
        weight.normal_(std=0.3)
    plain.save_pretrained(tmp_path)
    assert error(outputs(mt.from_pretrained(tmp_path)), outputs(plain)) < 1e-5


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_gguf(architecture, tmp_path):
    plain = wide_model(architecture)
    format = "mxfp4" if architecture == "gpt-oss" else "q4_0"
    path = save_gguf(plain, architecture, tmp_path / "m.gguf", format)
    model = mt.from_pretrained(path)
    assert type(model) is type(plain)
    assert format in repr(model)
    held_by_torch = [weight.untyped_storage().nbytes() for weight in model.parameters()]
    assert max(held_by_torch) <= 4 * 6 * 64  # the router

    mm.set_exact_activations(True)
    assert error(outputs(model), outputs(plain)) < 1e-5
    assert error(outputs(mt.from_pretrained(path, pack=False)), outputs(plain)) < 1e-5
    greedy = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": None}
    assert torch.equal(model.generate(IDS, **greedy), plain.generate(IDS, **greedy))


def test_gguf_with_scales_beside_its_weights(tmp_path):
    """Powers of two move between a q8_0 weight and its scale without rounding."""

    def move_into_scales(tensors):
        for name, (blocks, kind) in list(tensors.items()):
            if kind is None or name.startswith("token_embd"):
                continue
            scale = np.float32(0.5) ** np.arange(
                1, 1 + (len(blocks) if blocks.ndim == 3 else 1), dtype="f4"
            )
            halves = blocks.reshape(len(scale), -1, 34).view("f2")
            halves[..., 0] /= scale[:, None]
            tensors[name.replace("weight", "scale")] = (scale, None)
            tensors[name.replace("weight", "input_scale")] = (scale, None)

    plain = wide_model("qwen2moe")
    path = save_gguf(plain, "qwen2moe", tmp_path / "scaled.gguf", change=move_into_scales)
    mm.set_exact_activations(True)
    packed = mt.from_pretrained(path, pack="fast")
    assert error(outputs(packed), outputs(plain)) < 1e-5
    assert all(map(torch.equal, packed.parameters(), plain.parameters()))
    x = torch.randn(1, 3, plain.config.hidden_size)
    assert error(mm.MoeLayer.load(path)(x), plain.model.layers[0].mlp(x)) < 1e-5
    assert_close(gradients(with_lora(packed)), gradients(with_lora(plain)))


def stored_as(format, name, codes, scales):
    if format == "fp8_e4m3":
        return {name: codes, f"{name}_scale_inv": scales}
    if format == "mxfp4_hf":
        return {f"{name}_blocks": codes, f"{name}_scales": scales}
    shape = np.array([len(codes), 8 * codes.shape[1]])
    return {f"{name}_packed": codes, f"{name}_scale": scales, f"{name}_shape": shape}


@pytest.mark.parametrize(
    ("format", "architecture", "scheme"),
    [
        ("fp8_e4m3", "qwen3moe", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("int4_ct", "llama", {"quant_method": "compressed-tensors", "format": "pack-quantized"}),
        ("mxfp4_hf", "gpt-oss", {"quant_method": "mxfp4"}),
    ],
)
def test_quantised_safetensors(format, architecture, scheme, rng, tmp_path):
    from safetensors.numpy import load_file

    plain = wide_model(architecture)
    plain.save_pretrained(tmp_path / "plain")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    floats, stored = load_file(tmp_path / "plain" / "model.safetensors"), {}
    for name, values in floats.items():
        if format == "mxfp4_hf" and values.ndim == 3:
            codes, scales, meant = random_scaled(rng, format, values.swapaxes(1, 2).shape)
            values[...] = meant.swapaxes(1, 2)
        elif format != "mxfp4_hf" and values.ndim == 2 and ("experts" in name or "attn" in name):
            codes, scales, values[...] = random_scaled(rng, format, values.shape)
        else:
            stored[name] = values
            continue
        stored |= stored_as(format, name, codes, scales)
    plain = type(plain).from_pretrained(write_folder(tmp_path / "plain", config, floats))
    folder = write_folder(tmp_path / "small", config | {"quantization_config": scheme}, stored, 2)

    model = mt.from_pretrained(folder)
    layer = model.model.layers[0]
    assert format in repr(layer.mlp.experts)
    assert (format in repr(layer.self_attn.q_proj)) == (format != "mxfp4_hf")
    mm.set_exact_activations(True)
    assert error(outputs(model), outputs(plain)) < 1e-5


def test_dtype_tied_weights_and_options(tmp_path):
    plain = wide_model("granitemoe", num_experts_per_tok=6).bfloat16()
    plain.generation_config.max_new_tokens = 3
    plain.save_pretrained(tmp_path)
    model = mt.from_pretrained(tmp_path)
    assert outputs(model).dtype == torch.bfloat16
    assert model.generate(IDS).shape == (2, 12)
    wide = mt.from_pretrained(tmp_path, dtype="float32", attn_implementation="eager")
    assert wide.config._attn_implementation == "eager"
    mm.set_exact_activations(True)
    assert (
        error(outputs(wide), outputs(type(plain).from_pretrained(tmp_path, dtype="float32"))) < 1e-5
    )
    with pytest.raises(ValueError, match="dtype must be"):
        mt.from_pretrained(tmp_path, dtype=torch.int8)


def test_an_option_counts_or_is_refused(tmp_path):
    wide_model("qwen3moe").save_pretrained(tmp_path)
    model = mt.from_pretrained(tmp_path, num_experts_per_tok=3, num_experts=6)
    assert error(outputs(model), outputs(wide_model("qwen3moe", num_experts_per_tok=3))) < 1e-5
    for name in ("revision", "subfolder", "variant", "generation_config", "torch_dtype", "mesh"):
        with pytest.raises(mm.ArgumentTypeError, match=name):
            mt.from_pretrained(tmp_path, **{name: "bfloat16"})


def test_a_missing_tokenizer_is_reported(tmp_path):
    wide_model("qwen3moe").save_pretrained(tmp_path)
    with pytest.raises(OSError, match="vocabulary is missing"):
        mt.load_tokenizer(tmp_path)
    with pytest.raises(OSError, match="no such file or folder"):
        mt.load_tokenizer(tmp_path / "mistyped")

    path = save_gguf(wide_model("granitemoe"), "granitemoe", tmp_path / "m.gguf")
    mt.load_tokenizer(path).save_pretrained(tmp_path / "saved")
    assert mt.load_tokenizer(tmp_path / "saved")("hi").input_ids == [256]


def test_a_hub_model_keeps_its_generation_config(tmp_path, monkeypatch):
    plain = family_model("qwen3")
    plain.generation_config.eos_token_id = [3, 5]
    plain.save_pretrained(tmp_path / "hub")

    def snapshot_download(repo, allow_patterns):
        (tmp_path / "cache").mkdir()
        for pattern in allow_patterns:
            for file in (tmp_path / "hub").glob(pattern):
                shutil.copy(file, tmp_path / "cache")
        return tmp_path / "cache"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    assert mt.from_pretrained("owner/model").generation_config.eos_token_id == [3, 5]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: t.pop("blk.1.attn_v.weight"), "no tensor holds model.layers.1.self_attn.v_proj"),
        (lambda t: t.pop("output_norm.weight"), "no tensor holds model.norm.weight"),
        (lambda t: t.pop("blk.1.ffn_up_exps.weight"), "ffn_up_exps.weight'.* is missing"),
        (
            lambda t: t.update({"rope_freqs.weight": t["output_norm.weight"]}),
            r"rope_freqs.weight is \[64\]; expected \[8\]",
        ),
        (
            lambda t: t.update({"blk.0.attn_gate.weight": t["blk.0.attn_q.weight"]}),
            "no use for the tensor 'blk.0.attn_gate.weight'",
        ),
        (
            lambda t: t.update({"blk.0.attn_k.weight": t["blk.0.attn_q.weight"]}),
            r"attn_k.weight is \[64, 64\]; expected \[32, 64\]",
        ),
    ],
)
def test_a_file_that_does_not_fit_the_model(change, words, tmp_path):
    path = save_gguf(wide_model("llama"), "llama", tmp_path / "m.gguf", change=change)
    with pytest.raises(ValueError, match=words):
        mt.from_pretrained(path)


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = (
            np.concatenate([p[0] for p in parts]),
            parts[0][1],
        )


@pytest.mark.parametrize("architecture", ["llama", "qwen2moe"])
def test_gguf_with_fused_qkv(architecture, tmp_path):
    plain = wide_model(architecture)
    path = save_gguf(plain, architecture, tmp_path / "m.gguf", change=fuse_qkv)
    mm.set_exact_activations(True)
    assert error(outputs(mt.from_pretrained(path)), outputs(plain)) < 1e-5


def test_gguf_of_granite_with_a_shared_expert(tmp_path):
    plain = wide_model("granitemoe", model_type="granitemoeshared", shared_intermediate_size=96)
    path = save_gguf(plain, "granitemoe", tmp_path / "m.gguf")
    mm.set_exact_activations(True)
    assert error(outputs(mt.from_pretrained(path)), outputs(plain)) < 1e-5


def test_gguf_with_divisors_of_the_frequencies(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
    plain = wide_model("llama", rope_parameters=rope)
    divisors = 500 ** (-np.arange(8, dtype="f4") / 8) / plain.model.rotary_emb.inv_freq.numpy()
    added = {"rope_freqs.weight": (divisors, None)}
    path = save_gguf(plain, "llama", tmp_path / "m.gguf", change=lambda t: t.update(added))
    mm.set_exact_activations(True)
    assert error(outputs(mt.from_pretrained(path)), outputs(plain)) < 1e-5


@pytest.mark.parametrize(
    "key", [".attention.causal", ".rope.scaling.attn_factor", "prism.hadamard.version", ".mystery"]
)
def test_a_gguf_key_that_would_be_dropped(key, tmp_path):
    value = False if "causal" in key else 2.0
    path = save_gguf(wide_model("llama"), "llama", tmp_path / "m.gguf", keys={key: value})
    with pytest.raises(ValueError, match=key):
        mt.from_pretrained(path)


def test_a_tensor_that_would_be_dropped(tmp_path):
    wide_model("qwen3moe").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    for name in (
        "model.layers.0.self_attn.k_scale",
        "mtp.fc.weight",
        "model.layers.2.enorm.weight",
    ):
        tensors[name] = np.ones(1, "f4")
    mt.from_pretrained(write_folder(tmp_path, config, tensors))
    for name in ("model.layers.0.self_attn.q_proj.weight_scale_inv", "lm_head.bias"):
        write_folder(tmp_path, config, tensors | {name: np.ones((1, 1), "f4")})
        with pytest.raises(ValueError, match=f"no use for the tensor '{name}'"):
            mt.from_pretrained(tmp_path)


def test_the_tokenizer_is_that_of_the_gguf_file_alone(tmp_path):
    keys = {"tokenizer.ggml.add_eos_token": True, "tokenizer.chat_template.tools": "tools!"}
    path = save_gguf(wide_model("llama"), "llama", tmp_path / "m.gguf", keys=keys)
    (tmp_path / "tokenizer.json").write_text("of another model")
    tokenizer = mt.load_tokenizer(path)
    assert tokenizer.encode("<|endoftext|>") == [*b"<|endoftext|>", 258]
    chat = [{"role": "user", "content": "hi"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<|260|>hi"
    assert tokenizer.apply_chat_template(chat, chat_template="tools", tokenize=False) == "tools!"


def test_a_lone_gguf_file_generates_text(tmp_path, monkeypatch, capsys):
    path = save_gguf(wide_model("granitemoe"), "granitemoe", tmp_path / "m.gguf")
    tokenizer, model = mt.load_tokenizer(tmp_path), mt.from_pretrained(path)
    assert tokenizer("hi 12<|259|>").input_ids == [256, *b" 12", 259]
    assert model.generation_config.eos_token_id == [258, 259]
    with pytest.raises(IndexError, match="token id"):
        model(torch.tensor([[-1]]))

    ids = model.generate(torch.tensor([[260, 256]]), max_new_tokens=6)[0, 2:]
    text = tokenizer.decode(ids, skip_special_tokens=True)
    monkeypatch.setattr(sys, "argv", ["", str(path), "hi", "--tokens", "6"])
    runpy.run_path(EXAMPLE)
    assert text
    assert capsys.readouterr().out == f"{text}\n"
