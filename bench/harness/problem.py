"""A random MoE layer with its inputs and its float64 result, made without moemesh.

Every row of an expert is a copy of one from a small pool. Each contender still holds and reads the
whole weights, but making them takes a second, and the oracle multiplies by the pool alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from .names import FLOAT_FORMATS

Floats = NDArray[np.float64]
Bytes = NDArray[np.uint8]

POOL_ROWS = 509
# Where a block keeps its float16 scale, and the multiple of it in the next field that centres the
# values on zero.
SCALE_FIELDS: dict[str, tuple[int, float | None]] = {
    "q8_0": (0, None),
    "q4_0": (0, None),
    "q4_1": (0, -7.5),
    "q5_0": (0, None),
    "q5_1": (0, -15.5),
    "q3_k": (108, None),
    "q4_k": (0, 7.5),
    "q5_k": (0, 15.5),
    "q6_k": (208, None),
    "iq4_nl": (0, None),
    "iq4_xs": (0, None),
    "q2_k": (80, 1.5),
    **dict.fromkeys(("iq3_s", "iq3_xxs", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_s"), (0, None)),
}
FORMATS = (*FLOAT_FORMATS, *SCALE_FIELDS, "iq1_m", "mxfp4")
# A closer race for the last expert could end differently in a contender's own precision.
LEAST_LOGIT_GAP = 0.02


@dataclass(frozen=True)
class Shape:
    hidden: int
    width: int
    experts: int
    top_k: int


SHAPES = {
    "base": Shape(2048, 8192, 16, 2),
    "qwen3-30b": Shape(2048, 768, 128, 8),
    # DeepSeek-V3's matrices, but so few that eight contenders' f16 copies take 11 GB.
    "wide": Shape(7168, 2048, 16, 2),
    "tiny": Shape(256, 512, 8, 2),
}


def decode(raw: Bytes, format_name: str) -> Floats:
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[format_name.upper()]).astype(np.float64)


def round_to_bfloat16(values: Floats) -> Floats:
    return decode(gguf.quantize(values, gguf.GGMLQuantizationType.BF16), "bf16")


def set_scales(blocks: Bytes, format_name: str, scales: Floats) -> None:
    if format_name == "iq1_m":  # a nibble of the scale tops each of its last four 16-bit words
        nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
        return
    offset, centre = SCALE_FIELDS[format_name]
    factors = [1.0] if centre is None else [1.0, centre]
    blocks[:, offset : offset + 2 * len(factors)].view(np.float16)[:] = np.outer(scales, factors)


def random_rows(format_name: str, cols: int, rng: np.random.Generator) -> Bytes:
    """Valid rows whose values have a deviation near 1 / sqrt(cols)."""
    kind = gguf.GGMLQuantizationType[format_name.upper()]
    if format_name in (*FLOAT_FORMATS, "mxfp4"):
        values = rng.standard_normal((POOL_ROWS, cols), np.float32) / np.float32(cols**0.5)
        return gguf.quantize(values, kind).view(np.uint8)

    # gguf has no encoder for most of these, so the codes are random and the scales are fitted.
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (POOL_ROWS * cols // block_values, block_bytes), np.uint8)
    if format_name in ("q4_k", "q5_k"):  # each sub-block's minimum follows its scale
        blocks[:, 8:12] = blocks[:, 4:8]
        blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    if format_name == "q8_0":  # no encoder writes -128, and the peers rely on that
        blocks[blocks == 128] = 0
    if format_name == "q2_k":
        blocks[:, :16] = (blocks[:, :16] & 15) * 17
    scales = rng.uniform(0.7, 1.3, len(blocks))
    set_scales(blocks, format_name, scales)
    set_scales(blocks, format_name, scales / (decode(blocks[:1024], format_name).std() * cols**0.5))
    return blocks.reshape(POOL_ROWS, -1)


class Weight:
    def __init__(
        self, format_name: str, shape: tuple[int, int, int], rng: np.random.Generator
    ) -> None:
        experts, rows, cols = shape
        self.pool = random_rows(format_name, cols, rng)
        self.picks = rng.integers(0, POOL_ROWS, (experts, rows), np.int32)
        self._values = decode(self.pool, format_name)

    def apply(self, x: Floats, ids: NDArray[np.intp]) -> Floats:
        """x [T, K or 1, cols] through the experts ids [T, K] gives [T, K, rows]."""
        pooled = (x.reshape(-1, x.shape[2]) @ self._values.T).reshape(*x.shape[:2], POOL_ROWS)
        return np.take_along_axis(pooled, self.picks[ids], axis=2)


class Problem:
    """`skew` is the exponent of a Zipf preference among the experts; 0 routes evenly."""

    def __init__(
        self, shape: Shape, format_name: str, *, skew: float, outliers: bool, input_count: int
    ) -> None:
        self.shape = shape
        self.format = format_name
        rng = np.random.default_rng(0)
        router = rng.standard_normal((shape.experts, shape.hidden)) / shape.hidden**0.5
        self.router = round_to_bfloat16(router)
        self.inputs = self._make_inputs(input_count, skew, outliers, rng)
        self.ids = np.argsort(-self.inputs @ self.router.T, axis=1)[:, : shape.top_k]
        inward = (shape.experts, shape.width, shape.hidden)
        self.gate = Weight(format_name, inward, rng)
        self.up = Weight(format_name, inward, rng)
        self.down = Weight(format_name, (shape.experts, shape.hidden, shape.width), rng)

    def _make_inputs(
        self, wanted: int, skew: float, outliers: bool, rng: np.random.Generator
    ) -> Floats:
        x = rng.standard_normal((2 * wanted, self.shape.hidden), np.float32).astype(np.float64)
        if outliers:
            x[:, rng.choice(self.shape.hidden, 8, replace=False)] *= 20
        if skew:
            preference = -skew * np.log(rng.permutation(self.shape.experts) + 1)
            x += np.linalg.pinv(self.router) @ (preference - preference.mean())
        rounded = round_to_bfloat16(x) if self.format == "bf16" else x.astype(np.float32)
        logits = -np.sort(-rounded @ self.router.T, axis=1)
        clear = logits[:, self.shape.top_k - 1] - logits[:, self.shape.top_k] > LEAST_LOGIT_GAP
        return rounded[clear][:wanted].astype(np.float64)

    def write(self, folder: Path) -> None:
        shape = self.shape
        sizes = f"{shape.hidden} {shape.width} {shape.experts} {shape.top_k} {POOL_ROWS}"
        (folder / "problem").write_text(f"{self.format} {sizes}\n")
        self.router.astype(np.float32).tofile(folder / "router")
        self.inputs.astype(np.float32).tofile(folder / "inputs")
        for name, weight in (("gate", self.gate), ("up", self.up), ("down", self.down)):
            weight.pool.tofile(folder / f"{name}.pool")
            weight.picks.tofile(folder / f"{name}.picks")

    def batches(self, tokens: int) -> Iterator[int]:
        """The first token of one fresh batch after another."""
        starts = len(self.inputs) - tokens + 1
        if tokens > 1:
            yield from (index * tokens % starts for index in count())
        # One token's experts may fit in the cache, so the next avoids those of the last two.
        recent = [0, 1]
        while True:
            candidates = (recent[-1] + 1 + np.arange(32)) % starts
            shared = np.isin(self.ids[candidates], self.ids[recent]).sum(axis=1)
            recent = [recent[-1], int(candidates[shared.argmin()])]
            yield recent[-1]

    def bytes_read(self, first: int, tokens: int) -> int:
        """The weights of the experts that a batch touches."""
        weights = (self.gate, self.up, self.down)
        expert_bytes: int = sum(w.picks.shape[1] * w.pool.shape[1] for w in weights)
        return len(np.unique(self.ids[first : first + tokens])) * expert_bytes

    def operations(self, tokens: int) -> int:
        return 6 * self.shape.hidden * self.shape.width * self.shape.top_k * tokens

    def expected(self, rows: NDArray[np.intp]) -> Floats:
        """The layer's result for these inputs."""
        x, ids = self.inputs[rows], self.ids[rows]
        scores = np.exp(np.take_along_axis(x @ self.router.T, ids, axis=1))
        gate = self.gate.apply(x[:, None], ids)
        inner = gate / (1 + np.exp(-gate)) * self.up.apply(x[:, None], ids)
        weights = scores / scores.sum(axis=1, keepdims=True)
        return np.asarray(np.einsum("tk,tkh->th", weights, self.down.apply(inner, ids)))
