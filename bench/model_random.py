"""Random models with the sizes of published ones, in memory and as Q4_K_M-style GGUF files."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers

import moemesh as mm

CONFIGS: dict[str, dict[str, Any]] = {
    # Granite 3.1 1B-A400M
    "granite": {
        "model_type": "granitemoe",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_multiplier": 1 / 64,
        "vocab_size": 49155,
        "tie_word_embeddings": True,
    },
    # Four of the 48 layers of Qwen3-30B-A3B
    "qwen3-30b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 4,
        "hidden_size": 2048,
        "intermediate_size": 768,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
}
# Large embeddings and small weights keep tokens distinct, so that every expert gets its share.
EMBEDDING_SCALE, WEIGHT_SCALE = 1.0, 0.01


def random_model(name: str) -> Any:
    """In bfloat16. Weights repeat a random run, as drawing billions would take minutes."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    with transformers.initialization.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.tie_weights()
    model.eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.fill_(1)
            continue
        run = torch.randn(2**20 + 7) * (EMBEDDING_SCALE if "embed" in key else WEIGHT_SCALE)
        for piece in weight.view(-1).split(len(run)):
            piece.copy_(run[: len(piece)])
    return model


@contextlib.contextmanager
def checkpoint_of(model: str) -> Iterator[Path]:
    """A temporary random GGUF file for a name in CONFIGS. Anything else is a path already."""
    if model not in CONFIGS:
        yield Path(model)
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.gguf")
        write_random_gguf(model, path)
        yield path


def write_random_gguf(name: str, path: Path) -> None:
    """Mixes q4_k and q6_k as llama.cpp's Q4_K_M does. It holds no tokenizer."""
    sizes = CONFIGS[name]
    layers = sizes["num_hidden_layers"]
    hidden, width, head = sizes["hidden_size"], sizes["intermediate_size"], sizes["head_dim"]
    experts, vocabulary = sizes["num_local_experts"], sizes["vocab_size"]
    heads, kv_heads = sizes["num_attention_heads"], sizes["num_key_value_heads"]
    is_granite = name == "granite"
    writer = gguf.GGUFWriter(path, "granitemoe" if is_granite else "qwen3moe", use_temp_file=True)
    writer.add_block_count(layers)
    writer.add_context_length(4096)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(width)
    writer.add_expert_feed_forward_length(width)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(sizes["num_experts_per_tok"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    if is_granite:
        writer.add_logit_scale(6.0)
    rng = np.random.default_rng(0)

    def add(key: str, format: str, *shape: int, scale: float = WEIGHT_SCALE) -> None:
        rows = mm.quantize(scale * rng.standard_normal((1021, shape[-1]), np.float32), format).raw()
        blocks = np.resize(rows, (*shape[:-1], rows.shape[1]))
        writer.add_tensor(
            f"{key}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType[format.upper()]
        )

    def add_norm(key: str, size: int) -> None:
        writer.add_tensor(f"{key}.weight", np.ones(size, np.float32))

    add("token_embd", "q6_k" if is_granite else "q4_k", vocabulary, hidden, scale=EMBEDDING_SCALE)
    add_norm("output_norm", hidden)
    if not is_granite:
        add("output", "q6_k", vocabulary, hidden)
    for layer in range(layers):
        eighth = layers // 8
        sensitive = layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2
        finer = "q6_k" if sensitive else "q4_k"
        block = f"blk.{layer}"
        add_norm(f"{block}.attn_norm", hidden)
        add_norm(f"{block}.ffn_norm", hidden)
        if not is_granite:
            add_norm(f"{block}.attn_q_norm", head)
            add_norm(f"{block}.attn_k_norm", head)
        add(f"{block}.attn_q", "q4_k", heads * head, hidden)
        add(f"{block}.attn_k", "q4_k", kv_heads * head, hidden)
        add(f"{block}.attn_v", finer, kv_heads * head, hidden)
        add(f"{block}.attn_output", "q4_k", hidden, heads * head)
        router = WEIGHT_SCALE * rng.standard_normal((experts, hidden), np.float32)
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        add(f"{block}.ffn_gate_exps", "q4_k", experts, width, hidden)
        add(f"{block}.ffn_up_exps", "q4_k", experts, width, hidden)
        add(f"{block}.ffn_down_exps", finer, experts, hidden, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
