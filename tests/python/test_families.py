"""Each family against transformers' own MoE block, from the files that it saves and from GGUF."""

import functools
import json
from typing import NamedTuple

import numpy as np
import pytest

import moemesh as mm
from cases import require
from model_files import gguf, relative_error, write_gguf

torch = require("torch")
transformers = require("transformers")

H, WIDTH, E, K = 32, 24, 8, 2
LAYER = 1


class Variant(NamedTuple):
    family: str
    model_type: str
    config: dict
    architecture: str | None = None
    keys: tuple = ()  # what llama.cpp's converter writes besides the sizes


def scaled(scale, norm, function, groups=1, kept=1):
    return (
        ("expert_weights_scale", scale),
        ("expert_weights_norm", norm),
        ("expert_gating_func", function),
        ("expert_group_count", groups),
        ("expert_group_used_count", kept),
        ("expert_shared_count", 1),
    )


PLAIN = {"intermediate_size": WIDTH, "num_local_experts": E}
QWEN = {"moe_intermediate_size": WIDTH, "num_experts": E}
GATED = {**QWEN, "shared_expert_intermediate_size": 40}
FULL = {"layer_types": ["full_attention"] * 2}
ROUTED = {"moe_intermediate_size": WIDTH, "n_routed_experts": E, "first_k_dense_replace": 1}
LOW_RANK = {"kv_lora_rank": 8, "q_lora_rank": 8}
GROUPED = {**ROUTED, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
NEMOTRON = {
    **GROUPED,
    "layers_block_type": ["mlp", "moe"],
    "moe_shared_expert_intermediate_size": 40,
}
VARIANTS = {
    "mixtral": Variant("mixtral", "mixtral", PLAIN, "llama"),
    "mixtral-gelu": Variant("mixtral", "mixtral", {**PLAIN, "hidden_act": "gelu_pytorch_tanh"}),
    "minimax": Variant("mixtral", "minimax", {**PLAIN, **FULL}),
    "qwen2": Variant("qwen2_moe", "qwen2_moe", GATED, "qwen2moe"),
    "qwen3": Variant("qwen3_moe", "qwen3_moe", {**QWEN, "norm_topk_prob": True}, "qwen3moe"),
    "qwen3-unnormalised": Variant("qwen3_moe", "qwen3_moe", QWEN),
    "qwen3-vl": Variant("qwen3_vl_moe", "qwen3_vl_moe_text", QWEN, "qwen3vlmoe"),
    "qwen3-next": Variant("qwen3_next", "qwen3_next", {**GATED, **FULL}, "qwen3next"),
    "qwen3.5": Variant("qwen3_5_moe", "qwen3_5_moe_text", {**GATED, **FULL}, "qwen35moe"),
    "olmoe": Variant("olmoe", "olmoe", {"intermediate_size": WIDTH, "num_experts": E}, "olmoe"),
    "deepseek-v2-lite": Variant(
        "deepseek_v2",
        "deepseek_v2",
        {**ROUTED, **LOW_RANK, "n_group": 4, "topk_group": 1},
        "deepseek2",
    ),
    "deepseek-v2": Variant(
        "deepseek_v2",
        "deepseek_v2",
        {**GROUPED, **LOW_RANK, "topk_method": "group_limited_greedy", "num_experts_per_tok": 3},
        "deepseek2",
        scaled(2.5, False, 1, 4, 2),
    ),
    "deepseek-v3": Variant(
        "deepseek_v3",
        "deepseek_v3",
        {**GROUPED, **LOW_RANK},
        "deepseek2",
        scaled(2.5, True, 2, 4, 2),
    ),
    "deepseek-v3.2": Variant("deepseek_v3", "deepseek_v32", {**GROUPED, **LOW_RANK}),
    # Saved as DeepSeek-V3, whose code it uses, and then given its own model_type.
    "kimi-k2": Variant(
        "deepseek_v3",
        "deepseek_v3",
        {**ROUTED, **LOW_RANK, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827},
        "deepseek2",
        scaled(2.827, True, 2),
    ),
    "glm-4.5": Variant("glm4_moe", "glm4_moe", ROUTED, "glm4moe", scaled(1.0, True, 2)),
    "glm-4.7-flash": Variant("glm4_moe", "glm4_moe_lite", {**ROUTED, **LOW_RANK}),
    "glm-5": Variant(
        "glm4_moe", "glm_moe_dsa", {**ROUTED, **LOW_RANK}, "glm-dsa", scaled(2.5, True, 2)
    ),
    # With I = H here and 2I = H in Granite, a matrix's shape does not tell whether it is transposed.
    "gpt-oss": Variant("gpt_oss", "gpt_oss", {**PLAIN, "intermediate_size": H}, "gpt-oss"),
    "granite": Variant(
        "granitemoe", "granitemoe", {**PLAIN, "intermediate_size": H // 2}, "granitemoe"
    ),
    "granite-shared": Variant(
        "granitemoe", "granitemoeshared", {**PLAIN, "shared_intermediate_size": 40}, "granitemoe"
    ),
    "granite-hybrid": Variant(
        "granitemoe",
        "granitemoehybrid",
        {**PLAIN, **FULL, "shared_intermediate_size": 40, "mamba_n_heads": 4},
        "granitehybrid",
    ),
    "llama4": Variant("llama4", "llama4_text", {**PLAIN, "intermediate_size_mlp": 8}, "llama4"),
    "minimax-m2": Variant("minimax_m2", "minimax_m2", PLAIN, "minimax-m2"),
    "ernie": Variant(
        "ernie4_5_moe",
        "ernie4_5_moe",
        {"moe_intermediate_size": WIDTH, "moe_num_experts": E},
        "ernie4_5-moe",
    ),
    "lfm2": Variant("lfm2_moe", "lfm2_moe", {**QWEN, **FULL, "num_dense_layers": 1}, "lfm2moe"),
    "nemotron": Variant(
        "nemotron_h", "nemotron_h", NEMOTRON, "nemotron_h_moe", scaled(2.5, True, 2, 4, 2)
    ),
    "nemotron-latent": Variant(
        "nemotron_h",
        "nemotron_h",
        {**NEMOTRON, "moe_latent_size": 16},
        "nemotron_h_moe",
        scaled(2.5, True, 2, 4, 2),
    ),
}


@functools.cache
def tiny_model(name):
    """The model, its MoE block's parameters, an input, and what the block makes of that."""
    variant = VARIANTS[name]
    sizes = {
        "hidden_size": H,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": K,
        "vocab_size": 16,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(variant.model_type, **{**sizes, **variant.config})
    has_head = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if has_head else transformers.AutoModel
    model = auto.from_config(config, experts_implementation="eager").eval()
    layer = next(m for n, m in model.named_modules() if n.endswith(f"layers.{LAYER}"))
    parts = [next(child for child in layer.children() if hasattr(child, "experts"))]
    parts += [layer.shared_mlp] if getattr(layer, "shared_mlp", None) else []

    torch.manual_seed(0)
    state = {key: value for part in parts for key, value in part.state_dict().items()}
    for value in state.values():
        value.normal_(std=0.3)
    # Large enough to reach gpt-oss's clamp.
    x = 2 * torch.randn(2, 16, H)
    with torch.no_grad():
        outputs = [part(x.clone()) for part in parts]
    y = sum((out[0] if isinstance(out, tuple) else out).reshape(x.shape) for out in outputs)
    return model, {key: value.numpy() for key, value in state.items()}, x.numpy(), y.numpy()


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
        "gate.weight": (kind.FFN_GATE_INP, "weight"),
        "router.weight": (kind.FFN_GATE_INP, "weight"),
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
