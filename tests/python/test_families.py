"""Each family against transformers' own MoE block, from the files that it saves and from GGUF."""

import copy
import json
import re

import numpy as np
import pytest

import moemesh as mm
import reference
from model_files import gguf, relative_error, safetensors, write_folder, write_gguf
from tiny_families import LAYER, VARIANTS, E, H, K, tiny_model, torch, transformers


def assert_matches_block(name, path):
    _, _, x, expected = tiny_model(name)
    for pack in (True, False):
        layer = mm.MoeLayer.load(path, layer=LAYER, pack=pack)
        assert layer.spec.family == VARIANTS[name].family
        assert relative_error(layer(x), expected) < 2e-5


def test_every_family_of_transformers_is_tested_in_both_containers():
    """tests/llama.cpp/test_readers.py has the others."""
    only_from_gguf = "arctic beam dbrx dots1 flint hy_v4 laguna mellum phimoe"
    families = set(mm.model_families()).intersection(transformers.CONFIG_MAPPING)
    families -= set(only_from_gguf.split())
    assert families <= {v.family for v in VARIANTS.values() if v.architecture}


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
    if "shared_experts.gate_up_proj.weight" in state:
        halves = np.split(state.pop("shared_experts.gate_up_proj.weight"), 2)
        state["shared.gate_proj.weight"], state["shared.up_proj.weight"] = halves
    whole = {
        "router.bias": (kind.FFN_GATE_INP, "bias"),
        "experts.up_proj": (kind.FFN_UP_EXP, "weight"),
        "experts.down_proj": (kind.FFN_DOWN_EXP, "weight"),
        "experts.down_proj_bias": (kind.FFN_DOWN_EXP, "bias"),
        "fc1_latent_proj.weight": (kind.MOE_LATENT_DOWN, "weight"),
        "fc2_latent_proj.weight": (kind.MOE_LATENT_UP, "weight"),
        "router.scale": (kind.FFN_GATE_INP, "scale"),
        "router.per_expert_scale": (kind.FFN_DOWN_EXP, "scale"),
        "norm.weight": (kind.FFN_PRE_NORM_2, "weight"),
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


def gguf_keys(name):
    top_k = VARIANTS[name].config.get("num_experts_per_tok", K)
    sizes = {"embedding_length": H, "expert_count": E, "expert_used_count": top_k}
    return sizes | dict(VARIANTS[name].keys)


@pytest.mark.parametrize("fuse", [False, True], ids=["apart", "fused"])
@pytest.mark.parametrize("name", [name for name, v in VARIANTS.items() if v.architecture])
def test_gguf(name, fuse, tmp_path):
    architecture = VARIANTS[name].architecture
    path = write_gguf(tmp_path / "m.gguf", architecture, gguf_keys(name), gguf_tensors(name, fuse))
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


def test_a_layer_that_routes_by_token_id(tmp_path):
    model = copy.deepcopy(tiny_model("deepseek-v4")[0])
    block = model.model.layers[0].mlp
    torch.manual_seed(1)
    for weight in block.parameters():
        weight.data.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    x, token_ids = torch.randn(2, 5, H), torch.randint(16, (2, 5))
    layer = mm.MoeLayer.load(tmp_path, layer=0)
    with torch.no_grad():
        assert relative_error(layer(x, token_ids), block(x, token_ids)) < 2e-5
    assert torch.equal(layer.route(x, token_ids)[0].long(), block.gate.tid2eid[token_ids])
    for given, words in [
        (None, "needs token_ids"),
        (token_ids + 16, r"must be in 0\.\.15"),
        (token_ids[0], "leading dims of x"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer(x, given)


def test_kimi_k3_from_safetensors(rng, tmp_path):
    """transformers lacks it. The names and keys are those that llama.cpp's converter reads."""
    latent, width = 16, 24
    shapes = {"gate.weight": (E, H), "gate.e_score_correction_bias": (E,)}
    shapes |= {
        "routed_expert_down_proj.weight": (latent, H),
        "routed_expert_norm.weight": (latent,),
    }
    shapes |= {"routed_expert_up_proj.weight": (H, latent)}
    for expert in range(E):
        shapes |= {f"experts.{expert}.w{n}.weight": (width, latent) for n in (1, 3)}
        shapes[f"experts.{expert}.w2.weight"] = (latent, width)
    w = {name: rng.normal(0, 0.3, shape).astype("f4") for name, shape in shapes.items()}
    text = {"model_type": "kimi_linear", "num_experts_per_token": K, "hidden_act": "situ"}
    text |= {"activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0, "rms_norm_eps": 0.1}
    text |= {"routed_scaling_factor": 2.0, "routed_expert_hidden_size": latent}
    stored = {f"language_model.model.layers.0.block_sparse_moe.{k}": v for k, v in w.items()}
    write_folder(tmp_path, {"model_type": "kimi_k3", "text_config": text}, stored)

    x = rng.standard_normal((9, H), "f4")
    bias = w["gate.e_score_correction_bias"]
    routing = reference.routing(x, w["gate.weight"], K, "sigmoid", scale=2, select_bias=bias)
    stacks = ([w[f"experts.{e}.w{n}.weight"] for e in range(E)] for n in (1, 3, 2))
    inputs = x @ w["routed_expert_down_proj.weight"].T
    y = reference.experts(inputs, *routing, *stacks, activation="situ", alpha=1.5, clamp=2)
    y *= w["routed_expert_norm.weight"] / np.sqrt((y**2).mean(1, keepdims=True) + 0.1)
    expected = y @ w["routed_expert_up_proj.weight"].T
    assert relative_error(mm.MoeLayer.load(tmp_path)(x), expected) < 2e-5


def assert_refused_by_name(path, name):
    with pytest.raises(ValueError, match=f"'{re.escape(name)}'.* is not supported"):
        mm.MoeLayer.load(path, layer=LAYER)


@pytest.mark.parametrize("name", VARIANTS)
def test_an_unknown_tensor_or_key_is_refused_by_name(name, tmp_path):
    tiny_model(name)[0].save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    used = mm.Checkpoint.open(tmp_path).describe_layer(LAYER).stored_names
    router = next(key for key in used if re.search(r"(gate|router|layer|proj)\.weight$", key))
    expert = next(key for key in used if "expert" in key or "moe" in key)
    stem = router[: router.index(f".{LAYER}.") + 3]
    for unknown in (f"{stem}mystery.weight", f"{router}_scale_inv", f"{expert}.lora_A"):
        write_folder(tmp_path, config, tensors | {unknown: np.ones(1, "f4")})
        assert_refused_by_name(tmp_path, unknown)
    quantization = {"quant_method": "fp8", "mystery": 1}
    write_folder(tmp_path, config | {"quantization_config": quantization}, tensors)
    assert_refused_by_name(tmp_path, "mystery")

    if architecture := VARIANTS[name].architecture:
        keys, tensors = gguf_keys(name), gguf_tensors(name, False)
        for unknown in (f"blk.{LAYER}.mystery.weight", f"blk.{LAYER}.ffn_down_exps.shift"):
            changed = tensors | {unknown: np.ones(1, "f4")}
            path = write_gguf(tmp_path / "m.gguf", architecture, keys, changed)
            assert_refused_by_name(path, unknown)
        path = write_gguf(tmp_path / "m.gguf", architecture, keys | {"mystery": 1}, tensors)
        assert_refused_by_name(path, f"{architecture}.mystery")
