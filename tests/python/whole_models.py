"""Tiny whole models, and their files as the usual converters write them."""

import re

import numpy as np
import pytest

import moemesh as mm
from cases import require
from model_files import gguf, gguf_type, relative_error
from tiny_families import VARIANTS, tiny_model, torch, transformers

# Wide enough for blocks of 32.
H, WIDTH, E, K, VOCABULARY = 64, 32, 6, 2, 272
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
ARCHITECTURES = {
    "qwen3moe": ("qwen3_moe", {"head_dim": 32, "norm_topk_prob": True, "rope_parameters": YARN}),
    "qwen2moe": ("qwen2_moe", {"shared_expert_intermediate_size": 96, "num_experts": E}),
    "olmoe": ("olmoe", {}),
    "llama": ("mixtral", {}),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 32, "sliding_window": 4, "rope_parameters": {**YARN, "truncate": False}},
    ),
    "granitemoe": (
        "granitemoe",
        {
            "tie_word_embeddings": True,
            "attention_multiplier": 0.125,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.5,
            "logits_scaling": 2.0,
        },
    ),
}
IDS = torch.randint(16, (2, 9), generator=torch.Generator().manual_seed(0))
FAMILIES = list(VARIANTS)

mt = require("moemesh.transformers")
# The import has moved every op to torch's threads, but other tests are about the library's own.
mm.use_openmp_threads(False)


@pytest.fixture(autouse=True)
def inference():
    mm.use_openmp_threads(True)
    with torch.no_grad():
        yield
    mm.use_openmp_threads(False)


def outputs(model, ids=IDS):
    return model(ids, use_cache=False)[0]


def error(actual, expected):
    return relative_error(actual.detach().float(), expected.detach().float())


def family_model(name):
    """A copy of the shared one, which tests may change."""
    model = tiny_model(name)[0]
    copy = type(model)._from_config(type(model.config).from_dict(model.config.to_dict())).eval()
    copy.load_state_dict(model.state_dict())
    copy.set_experts_implementation("eager")
    return copy


def wide_model(architecture, **changes):
    model_type, extra = ARCHITECTURES[architecture]
    sizes = {
        "hidden_size": H,
        "intermediate_size": WIDTH,
        "moe_intermediate_size": WIDTH,
        "num_local_experts": E,
        "num_experts_per_tok": K,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "vocab_size": VOCABULARY,
        "rms_norm_eps": 1e-3,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    } | extra
    sizes["rope_parameters"] = {"rope_theta": 500.0, **extra.get("rope_parameters", {})}
    config = transformers.AutoConfig.for_model(**{"model_type": model_type} | sizes | changes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, weight in model.named_parameters():
        weight.data.normal_(1 if "norm" in name else 0, 0.15)
    return model.eval()


def save_gguf(model, architecture, path, format="q8_0", change=lambda tensors: None, keys=()):
    """Writes the model as llama.cpp's converter would, and rounds the model to what is written."""
    config = model.config
    writer = gguf.GGUFWriter(path, architecture)
    _add_keys(writer, config)
    _add_tokenizer(writer)
    for key, value in dict(keys).items():
        add = {bool: writer.add_bool, float: writer.add_float32, str: writer.add_string}
        add[type(value)](architecture + key if key.startswith(".") else key, value)
    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    tensors = {}
    for name, values in _converted_tensors(model, architecture):
        stored = names.get_name(name, (".weight", ".bias"))
        if values.ndim == 1 or stored.endswith("bias") or "gate_inp" in stored:
            tensors[stored] = (values, None)
            continue
        kind = gguf_type(format if "_exps" in stored or format == "f32" else "q8_0")
        blocks = gguf.quantize(values, kind)
        values[...] = gguf.dequantize(blocks, kind)
        tensors[stored] = (blocks, kind)
    for stored, (values, kind) in tensors.items():
        if architecture in ("llama", "granitemoe") and re.search(r"attn_[qk]\.", stored):
            halves = values.reshape(-1, 2, H // config.num_attention_heads // 2, values.shape[1])
            tensors[stored] = (halves.swapaxes(1, 2).reshape(values.shape), kind)
    change(tensors)
    for stored, (values, kind) in tensors.items():
        writer.add_tensor(stored, np.ascontiguousarray(values), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _converted_tensors(model, architecture):
    """Views of the parameters, under names that the gguf package knows."""
    for name, parameter in model.named_parameters():
        values = parameter.detach().numpy()
        name = name.replace("block_sparse_moe.router", "mlp.gate").replace(
            "block_sparse_moe", "mlp"
        )
        if "shared_mlp" in name:
            parts = ["down"] if "output" in name else ["gate", "up"]
            for part, rows in zip(parts, np.split(values, len(parts)), strict=True):
                yield re.sub(r"shared_mlp\.\w+", f"mlp.shared_experts.{part}_proj", name), rows
            continue
        if ".experts." not in name:
            flat = values.ravel() if "shared_expert_gate" in name else values
            yield name.replace("sinks", "sinks.weight"), flat
            continue
        suffix = ".bias" if name.endswith("_bias") else ".weight"
        name = name.removesuffix("_bias") + suffix
        is_oss = architecture == "gpt-oss"
        values = values.swapaxes(1, 2) if is_oss and values.ndim == 3 else values
        if "gate_up" not in name:
            yield name, values
            continue
        gate, up = (values[:, ::2], values[:, 1::2]) if is_oss else np.split(values, 2, 1)
        yield name.replace("gate_up", "gate"), gate
        yield name.replace("gate_up", "up"), up


def _add_keys(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_count(E)
    writer.add_expert_used_count(K)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(YARN["factor"])
        writer.add_rope_scaling_orig_ctx_len(YARN["original_max_position_embeddings"])
    for name, add in {
        "head_dim": writer.add_key_length,
        "shared_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "sliding_window": writer.add_sliding_window,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if value := getattr(config, name, None):
            add(value)
    if head_dim := getattr(config, "head_dim", None):
        writer.add_value_length(head_dim)


def _add_tokenizer(writer):
    """Byte-level BPE: token n is byte n, 256 is "hi", 257 is "12", and the rest are control."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    spelling = bytes_to_unicode()
    tokens = [*(spelling[byte] for byte in range(256)), "hi", "12"]
    controls = [f"<|{number}|>" for number in range(len(tokens), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("refact")
    writer.add_token_list(tokens + controls)
    writer.add_token_types([1] * len(tokens) + [3] * len(controls))
    writer.add_token_merges(["h i", "1 2"])
    writer.add_eos_token_id(258)
    writer.add_eot_token_id(259)
    writer.add_chat_template("<|260|>{{ messages[0].content }}")


def moe_calls(model, ids=IDS):
    """The model's outputs, and how often each of the library's ops ran for them."""
    with mm.trace() as trace:
        result = outputs(model, ids)
    return result, [event["op"] for event in trace.events]
