"""Each family against transformers' own MoE block, from the files that it saves and from GGUF."""

import json

import numpy as np
import pytest

import moemesh as mm
from model_files import gguf, relative_error, write_gguf
from tiny_families import LAYER, VARIANTS, E, H, K, tiny_model, torch


def assert_matches_block(name, path):
    _, _, x, expected = tiny_model(name)
    for pack in (True, False):
        layer = mm.MoeLayer.load(path, layer=LAYER, pack=pack)
        assert layer.spec.family == VARIANTS[name].family
        assert relative_error(layer(x), expected) < 2e-5


def test_every_family_is_tested_in_both_containers():
    assert {v.family for v in VARIANTS.values() if v.architecture} == set(mm.model_families())


@pytest.mark.parametrize("original", [True, False], ids=["as-published", "fused"])
@pytest.mark.parametrize("name", VARIANTS)
def test_safetensors(name, original, tmp_path):
    tiny_model(name)[0].save_pretrained(
        tmp_path, save_original_format=original, max_shard_size="40KB" if original else "1GB"
    )
    if name == "kimi-k2":
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": "kimi_k2"}))
    assert_matches_block(name, tmp_path)


def gguf_tensors(name, fuse):
    """The block as llama.cpp's converter lays it out: [out, in], with gate and up apart."""
    state = dict(tiny_model(name)[1])
    kind = gguf.MODEL_TENSOR
    tensors = {}

    def put(tensor, value, suffix="weight"):
        tensors[f"{gguf.TENSOR_NAMES[tensor].format(bid=LAYER)}.{suffix}"] = value

    def put_halves(both, suffix="weight"):
        gate, up = (both[:, ::2], both[:, 1::2]) if name == "gpt-oss" else np.split(both, 2, 1)
        if fuse:
            put(kind.FFN_GATE_UP_EXP, np.concatenate([gate, up], 1), suffix)
        else:
            put(kind.FFN_GATE_EXP, gate, suffix)
            put(kind.FFN_UP_EXP, up, suffix)

    if name in ("gpt-oss", "llama4"):
        for key in ("experts.gate_up_proj", "experts.down_proj"):
            state[key] = state[key].swapaxes(1, 2)
    if "input_linear.weight" in state:
        halves = np.split(state.pop("input_linear.weight"), 2)
        state["shared.gate_proj.weight"], state["shared.up_proj.weight"] = halves
        state["shared.down_proj.weight"] = state.pop("output_linear.weight")
    whole = {
        "router.bias": (kind.FFN_GATE_INP, "bias"),
        "experts.up_proj": (kind.FFN_UP_EXP, "weight"),
        "experts.down_proj": (kind.FFN_DOWN_EXP, "weight"),
        "experts.down_proj_bias": (kind.FFN_DOWN_EXP, "bias"),
        "fc1_latent_proj.weight": (kind.MOE_LATENT_DOWN, "weight"),
        "fc2_latent_proj.weight": (kind.MOE_LATENT_UP, "weight"),
    }
    for key, value in state.items():
        if key in whole:
            put(whole[key][0], value, whole[key][1])
        elif key.startswith(("gate.", "router.")) and key.endswith(".weight"):
            put(kind.FFN_GATE_INP, value)
        elif key.startswith("experts.gate_up_proj"):
            put_halves(value, "bias" if key.endswith("bias") else "weight")
        elif key.endswith("_bias"):
            put(kind.FFN_EXP_PROBS_B, value.ravel(), "bias")
        elif key == "shared_expert_gate.weight":
            put(kind.FFN_GATE_INP_SHEXP, value.ravel())
        else:
            put(kind[f"FFN_{key.split('.')[1].removesuffix('_proj').upper()}_SHEXP"], value)
    return tensors


@pytest.mark.parametrize("fuse", [False, True], ids=["apart", "fused"])
@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if v.architecture])
def test_gguf(name, fuse, tmp_path):
    variant = VARIANTS[name]
    assert variant.architecture in gguf.MODEL_ARCH_NAMES.values()
    top_k = variant.config.get("num_experts_per_tok", K)
    keys = {"embedding_length": H, "expert_count": E, "expert_used_count": top_k}
    keys.update(variant.keys)
    path = write_gguf(tmp_path / "m.gguf", variant.architecture, keys, gguf_tensors(name, fuse))
    assert_matches_block(name, path)


def test_bfloat16_weights_and_torch_input(tmp_path):
    model, _, x, _ = tiny_model("qwen2")
    model.save_pretrained(tmp_path / "float32")
    narrow = type(model).from_pretrained(tmp_path / "float32", dtype=torch.bfloat16)
    narrow.save_pretrained(tmp_path / "bfloat16")
    x = torch.from_numpy(x).bfloat16()
    y = mm.MoeLayer.load(tmp_path / "bfloat16", LAYER)(x)
    assert y.dtype == torch.bfloat16
    with torch.no_grad():
        assert relative_error(y.float(), narrow.float().model.layers[LAYER].mlp(x.float())) < 8e-3
