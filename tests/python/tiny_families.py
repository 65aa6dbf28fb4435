"""A tiny random transformers model of each family, and the output of its MoE block."""

import functools
from typing import NamedTuple

from cases import require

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
# LFM2's hidden_act and Trinity's routed_scaling_factor are stray keys, which must not count.
LFM2 = {"num_dense_layers": 1, "hidden_act": "relu2"}
SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")} | FULL
INDEXER |= {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16, "head_dim": 16}
NARROW = {"linear_head_dim": 8, "linear_num_heads": 2, "v_head_dim": 8, "qk_nope_head_dim": 8}
CLAMPS = (("swiglu_clamp_exp", 2.0), ("swiglu_clamp_shexp", 2.0))
MISTRAL = {**GROUPED, **LOW_RANK, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "head_dim": 16}
DEEPSEEK_V4 = {
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": E,
    "swiglu_limit": 2.0,
    "mlp_layer_types": ["hash_moe", "moe"],
    "head_dim": 16,
    "q_lora_rank": 8,
    "o_lora_rank": 8,
    "o_groups": 2,
    "num_key_value_heads": 1,
    "layer_types": ["sliding_attention"] * 2,
}
GEMMA4 = {
    **QWEN,
    "enable_moe_block": True,
    "pad_token_id": 0,
    "top_k_experts": K,
    "head_dim": 16,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": 16,
}
STEP = {
    "moe_intermediate_size": WIDTH,
    "n_routed_experts": E,
    "share_expert_dim": 40,
    "pad_token_id": 0,
    "sliding_window": 4,
    "moe_router_scaling_factor": 3.0,
    "swiglu_limits": [0.0, 2.0],
    "swiglu_limits_shared": [0.0, 3.0],
    **SPARSE,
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
    "deepseek-v3-null-norm": Variant(
        "deepseek_v3", "deepseek_v3", {**GROUPED, **LOW_RANK, "norm_topk_prob": None}
    ),
    "glm-4.7-flash": Variant("glm4_moe", "glm4_moe_lite", {**ROUTED, **LOW_RANK}),
    "glm-5": Variant(
        "glm4_moe", "glm_moe_dsa", {**ROUTED, **LOW_RANK}, "glm-dsa", scaled(2.5, True, 2)
    ),
    # With I = H here and 2I = H in Granite, one shape cannot tell whether it is transposed.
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
    "lfm2": Variant("lfm2_moe", "lfm2_moe", {**QWEN, **FULL, **LFM2}, "lfm2moe"),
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
    "afmoe": Variant(
        "afmoe",
        "afmoe",
        {**QWEN, **FULL, "num_dense_layers": 1, "route_scale": 2.826, "routed_scaling_factor": 9.0},
        "afmoe",
        scaled(2.826, True, 2),
    ),
    "qwen4": Variant("qwen4_moe", "qwen4_moe_text", {**GATED, **FULL}),
    "qwen3.8-flash-next": Variant("qwen4_moe", "qwen4_exp_text", {**GATED, **INDEXER}, "qwen4exp"),
    "gemma4": Variant(
        "gemma4", "gemma4_text", GEMMA4, "gemma4", (("attention.layer_norm_rms_epsilon", 1e-6),)
    ),
    "deepseek-v4": Variant(
        "deepseek_v4", "deepseek_v4", DEEPSEEK_V4, "deepseek4", scaled(1.5, True, 4) + CLAMPS
    ),
    "glm-5.3": Variant(
        "glm5_next",
        "glm5_next_text",
        {**GROUPED, **LOW_RANK, **SPARSE, **NARROW, "swiglu_limit": 2.0},
        "glm5-next",
        scaled(2.5, True, 2, 4, 2) + CLAMPS[:1],
    ),
    "kimi-linear": Variant(
        "kimi_linear",
        "kimi_linear",
        {**QWEN, **FULL, **SPARSE, "kv_lora_rank": 8},
        "kimi-linear",
        scaled(2.446, True, 2),
    ),
    "minimax-m3": Variant(
        "minimax_m3_vl",
        "minimax_m3_vl_text",
        {**PLAIN, **FULL, **SPARSE, "shared_intermediate_size": 40, "dense_intermediate_size": 48},
        "minimax-m3",
        scaled(2.0, True, 2),
    ),
    "mimo-v2": Variant("mimo_v2_flash", "mimo_v2_flash", {**ROUTED, **FULL, **SPARSE}, "mimo2"),
    "hunyuan-3": Variant("hy_v3", "hy_v3", {**QWEN, **SPARSE}, "hy_v3", scaled(2.826, True, 2)),
    "step-3.5": Variant(
        "step3p7",
        "step3p5",
        STEP,
        "step35",
        (
            *scaled(3.0, True, 2),
            ("swiglu_clamp_exp", [0.0, 2.0]),
            ("swiglu_clamp_shexp", [0.0, 3.0]),
        ),
    ),
    "mistral4": Variant("mistral4", "mistral4", MISTRAL, "mistral4", scaled(2.5, True, 1, 4, 2)),
    "mistral-large4": Variant(
        "mistral_large4",
        "mistral_large4_text",
        MISTRAL,
        "mistral-large4",
        scaled(2.5, True, 1, 4, 2),
    ),
}


class Gemma4Block(torch.nn.Module):
    """transformers has no module for it."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.experts = layer.router, layer.experts
        self.norm = layer.pre_feedforward_layernorm_2

    def forward(self, x):
        _, weights, ids = self.router(x.flatten(0, 1))
        return self.experts(self.norm(x.flatten(0, 1)), ids, weights)


def block_of(model):
    layer = next(m for n, m in model.named_modules() if n.endswith(f"layers.{LAYER}"))
    if hasattr(layer, "experts"):
        return [Gemma4Block(layer)]
    parts = [next(child for child in layer.children() if hasattr(child, "experts"))]
    return parts + ([layer.shared_mlp] if getattr(layer, "shared_mlp", None) else [])


@torch.no_grad()
def block_output(model, x):
    outputs = [part(x.clone()) for part in block_of(model)]
    return sum((out[0] if isinstance(out, tuple) else out).reshape(x.shape) for out in outputs)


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
    without_head = getattr(transformers, type(config).__name__.replace("Config", "Model"), None)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), without_head)
    torch.manual_seed(0)
    model = model_class._from_config(config, experts_implementation="eager").eval()

    torch.manual_seed(0)  # The block's values do not depend on how transformers initialises.
    state = {key: value for part in block_of(model) for key, value in part.state_dict().items()}
    for value in state.values():
        value.normal_(std=0.3)
    for key, value in model.state_dict().items():
        # As they start, DeepSeek-V4's streams are alike and its table names one expert.
        if "_hc." in key or "hc_head." in key:
            value.normal_(std=0.3)
        elif key.endswith("tid2eid"):
            value.copy_(torch.rand(len(value), E).argsort()[:, :K])
    # Large enough to reach gpt-oss's clamp.
    x = 2 * torch.randn(2, 16, H)
    y = block_output(model, x)
    return model, {key: value.numpy() for key, value in state.items()}, x.numpy(), y.numpy()
