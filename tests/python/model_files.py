"""Writes checkpoints with the `safetensors` and `gguf` packages, and quantised weights by hand."""

import json

import numpy as np

import moemesh as mm
from cases import require

gguf = require("gguf")
ml_dtypes = require("ml_dtypes")
safetensors = require("safetensors.numpy")

# Where each GGUF format keeps its float16 scales.
SCALE_BYTES = {
    "q8_0": [0],
    "q4_0": [0],
    "q4_1": [0, 2],
    "q5_0": [0],
    "q5_1": [0, 2],
    "q3_k": [108],
    "q4_k": [0, 2],
    "q5_k": [0, 2],
    "q6_k": [208],
    "iq4_nl": [0],
    "iq4_xs": [0],
    "mxfp4": [],
}
ENCODED_FORMATS = list(SCALE_BYTES)
CODEBOOK_FORMATS = ["iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s", "iq1_m"]
SCALE_BYTES |= {format: [0] for format in CODEBOOK_FORMATS}
SCALE_BYTES |= {"q2_k": [80, 82], "iq1_m": [], "nvfp4": [], "f8_e4m3": []}
GGUF_FORMATS = list(SCALE_BYTES)
SCALED_FORMATS = ["fp8_e4m3", "mxfp4_hf", "int4_ct"]
# makers.py writes these.
MAKERS_FORMATS = ["nvfp4_hf", "int4_zp", "int4_awq", "int4_reordered", "int8"]
FP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "f4")


# The gguf package has yet to be released with this type.
_GGUF_F8 = 43
gguf.GGML_QUANT_SIZES.setdefault(_GGUF_F8, (1, 1))


def gguf_type(format):
    return _GGUF_F8 if format == "f8_e4m3" else gguf.GGMLQuantizationType[format.upper()]


def gguf_values(blocks, format):
    if format == "f8_e4m3":
        return blocks.view(ml_dtypes.float8_e4m3fn).astype("f4")
    return gguf.dequantize(blocks, gguf_type(format))


def random_blocks(rng, format, shape, fill=None):
    """GGUF blocks of random codes, or of one byte, with scales that make values of order 0.05."""
    values, size = gguf.GGML_QUANT_SIZES[gguf_type(format)]
    blocks = rng.integers(0, 256, (np.prod(shape) // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill

    def with_scales(scale):
        for at in SCALE_BYTES[format]:
            halves = scale * rng.uniform(0.5, 1, (len(blocks), 1))
            blocks[:, at : at + 2] = halves.astype("f2").view(np.uint8)
        if format == "mxfp4":
            blocks[:, 0] = rng.integers(120, 123, len(blocks))
        if format == "nvfp4":
            blocks[:, :4] = rng.integers(4, 14, (len(blocks), 4))
        if format == "f8_e4m3":
            blocks[:] &= 0x9F
        if format == "iq1_m":  # A nibble of the scale tops each of its last four halves.
            halves = (scale * rng.uniform(0.5, 1, (len(blocks), 1))).astype("f2").view("u2")
            blocks[:, 49::2] = blocks[:, 49::2] & 15 | (halves >> np.arange(0, 16, 4) & 15) << 4
        return blocks.reshape(*shape[:-1], -1)

    size_at_one = np.sqrt(np.mean(gguf_values(with_scales(1), format) ** 2))
    return with_scales(0.05 / max(size_at_one, 1))


def nibbles(codes):
    return np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)


def layer_weight(rng, format, shape):
    """Quantised Gaussian values, or random blocks of a format that `quantize` does not make."""
    if format in GGUF_FORMATS and format not in ENCODED_FORMATS:
        return mm.from_blocks(random_blocks(rng, format, shape), format, shape)
    return mm.quantize(rng.standard_normal(shape, "f4") / shape[-1] ** 0.5, format)


def random_scaled(rng, format, shape, fill=None):
    """Codes and scales as safetensors checkpoints hold them, and the values that they mean."""
    *stack, rows, cols = shape
    row_bytes = cols if format == "fp8_e4m3" else cols // 2
    codes = rng.integers(0, 256, (*stack, rows, row_bytes), np.uint8)
    if fill is not None:
        codes[:] = fill
    if format == "fp8_e4m3":
        codes[codes & 127 == 127] -= 1  # NaN
        codes = codes.view(ml_dtypes.float8_e4m3fn)
        scales = rng.uniform(2e-4, 8e-4, (*stack, -(-rows // 128), -(-cols // 128))).astype("f4")
        spread = scales.repeat(128, -2).repeat(128, -1)[..., :rows, :cols]
        return codes, scales, codes.astype("f4") * spread
    groups = (*stack, rows, cols // 32)
    if format == "mxfp4_hf":
        scales = rng.integers(120, 123, groups, np.uint8)
        spread = np.exp2(scales.astype("f4") - 127).repeat(32, -1)
        return codes.reshape(*groups, 16), scales, FP4_VALUES[nibbles(codes)] * spread
    scales = rng.uniform(0.005, 0.02, groups).astype(ml_dtypes.bfloat16)
    values = (nibbles(codes).astype("f4") - 8) * scales.astype("f4").repeat(32, -1)
    return codes.view(np.int32), scales, values


def write_folder(folder, config, tensors, shards=1):
    """A Hugging Face folder. Shards take the tensors in turn, so every layer spans them all."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if shards == 1:
        safetensors.save_file(tensors, folder / "model.safetensors")
        return folder
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[n % shards] for n, name in enumerate(tensors)}
    for file in files:
        safetensors.save_file(
            {k: v for k, v in tensors.items() if places[k] == file}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, architecture, keys, tensors, **splitting):
    """A tensor is an array, or its blocks and their format. Returns the path of the first file."""
    writer = gguf.GGUFWriter(path, architecture, **splitting)
    for key, value in keys.items():
        add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
        (add | {list: writer.add_array})[type(value)](f"{architecture}.{key}", value)
    writer.add_token_list(["a", "é"])
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=gguf_type(tensor[1]))
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def relative_error(actual, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
