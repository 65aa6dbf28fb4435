"""The tests' GGUF files."""

import struct

import gguf
import numpy as np

import moemesh as mm
from model_files import ENCODED_FORMATS, GGUF_FORMATS, random_blocks

HIDDEN, WIDTH, EXPERTS, TOP_K, LAYERS = 256, 512, 16, 3, 2
# Routers read only this many values of a token, which no layer writes to. So no rounding can swap
# two experts that nearly tie, and every token's logits can be compared.
ROUTED_BY = 32
Q8_0, Q4_0 = gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0


def encoded_key(name, value):
    kind, code = {bool: (7, "?"), int: (4, "I"), float: (6, "f")}[type(value)]
    return struct.pack(f"<Q{len(name)}sI{code}", len(name), name.encode(), kind, value)


def rewrite(reader, path, change, new_keys=()):
    """Copies a file's tensors through change(name, data), which drops one by returning None.
    None drops a key too."""
    new_keys = dict(new_keys)
    changed = [(tensor, change(tensor.name, tensor.data)) for tensor in reader.tensors]
    changed = [(tensor, data) for tensor, data in changed if data is not None]
    keys = [
        b"".join(part.tobytes() for part in field.parts)
        for name, field in reader.fields.items()
        if not name.startswith("GGUF.") and name not in new_keys
    ]
    keys += [encoded_key(name, value) for name, value in new_keys.items() if value is not None]
    head = b"GGUF" + struct.pack("<IQQ", 3, len(changed), len(keys)) + b"".join(keys)
    body = bytearray()
    for tensor, data in changed:
        head += b"".join(part.tobytes() for part in tensor.field.parts[:-1])
        head += struct.pack("<Q", len(body))
        body += data.tobytes() + bytes(-data.nbytes % 32)
    path.write_bytes(head + bytes(-len(head) % 32) + body)
    return path


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path, expert_type=Q4_0, experts=EXPERTS, layers=LAYERS, key_heads=4):
    """A Qwen3-MoE that chooses among its experts, as llama.cpp's own test models do not, and that
    has a tokenizer. Its words are the bytes, of which it only ever says letters."""
    rng = np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_block_count(layers)
    writer.add_context_length(32768)
    writer.add_embedding_length(HIDDEN)
    writer.add_feed_forward_length(WIDTH)
    writer.add_expert_feed_forward_length(WIDTH)
    writer.add_expert_count(experts)
    writer.add_expert_used_count(TOP_K)
    writer.add_head_count(4)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    writer.add_token_scores([0.0] * len(words))
    writer.add_token_types([2, 3, 3] + [6] * 256)

    def add(name, values, kind=Q8_0):
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    def matrix(*shape):
        return rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)

    def add_experts(name, rows, columns, zero_rows=0):
        format = expert_type.name.lower()
        if expert_type == Q4_0:
            pool = gguf.quantize(matrix(1021, columns), Q4_0)
        elif format in ENCODED_FORMATS:
            # Random blocks with offsets share a large mean, which some tokens would nearly cancel.
            pool = mm.quantize(matrix(1021, columns), format).raw()
        elif format in GGUF_FORMATS:
            pool = random_blocks(rng, format, (1021, columns))
        else:  # Zero is a value in every type.
            pool = np.zeros(gguf.quant_shape_to_byte_shape((1, columns), expert_type), np.uint8)
        blocks = np.resize(pool, (experts, rows, pool.shape[1]))
        blocks[:, :zero_rows] = 0
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=expert_type)

    is_letter = np.array([index >= 3 and bytes([index - 3]).isalpha() for index in range(259)])
    add("token_embd", matrix(len(words), HIDDEN) * 16)
    add("output", matrix(len(words), HIDDEN) * is_letter[:, None])
    writer.add_tensor("output_norm.weight", np.ones(HIDDEN, np.float32))
    is_routed_by = np.arange(HIDDEN) < ROUTED_BY
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name, size in (("attn", HIDDEN), ("ffn", HIDDEN), ("attn_q", 64), ("attn_k", 64)):
            writer.add_tensor(f"{block}.{name}_norm.weight", np.ones(size, np.float32))
        for name in ("q", "k", "v"):
            add(f"{block}.attn_{name}", matrix(HIDDEN if name == "q" else 64 * key_heads, HIDDEN))
        add(f"{block}.attn_output", matrix(HIDDEN, HIDDEN) * ~is_routed_by[:, None])
        router = np.pad(matrix(experts, ROUTED_BY), ((0, 0), (0, HIDDEN - ROUTED_BY)))
        writer.add_tensor(f"{block}.ffn_gate_inp.weight", router)
        add_experts(f"{block}.ffn_gate_exps", WIDTH, HIDDEN)
        add_experts(f"{block}.ffn_up_exps", WIDTH, HIDDEN)
        add_experts(f"{block}.ffn_down_exps", HIDDEN, WIDTH, zero_rows=ROUTED_BY)
    finish(writer)
    return path


def write_lora(path, rank=32):
    """Adapts a dense product in both layers of write_model's model, and the first's experts."""
    rng = np.random.default_rng(1)
    writer = gguf.GGUFWriter(path, "qwen3moe")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    adapted = {
        "blk.0.attn_v": ((), HIDDEN, HIDDEN),
        "blk.1.attn_v": ((), HIDDEN, HIDDEN),
        "blk.0.ffn_up_exps": ((EXPERTS,), WIDTH, HIDDEN),
        "blk.0.ffn_down_exps": ((EXPERTS,), HIDDEN, WIDTH),
    }
    for name, (stack, rows, columns) in adapted.items():
        for part, shape in (("a", (*stack, rank, columns)), ("b", (*stack, rows, rank))):
            values = rng.standard_normal(shape) / shape[-1] ** 0.5
            if "down" in name and part == "b":
                values[:, :ROUTED_BY] = 0
            writer.add_tensor(f"{name}.weight.lora_{part}", values.astype(np.float16))
    finish(writer)
    return path
