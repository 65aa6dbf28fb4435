"""The experts as separate products, for what the fused op cannot do: low-rank terms before the
activation, an activation that only Python code can compute, and gradients of biases and scales.
It keeps each slot's activations."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ._held import is_handle
from ._operator import stacked
from ._ops import OPERATORS, dequantize

grouped_matmul = OPERATORS["grouped_matmul"]


class Activation(NamedTuple):
    """Keywords of moe_experts."""

    activation: str
    alpha: float = 1.0
    clamp: float | None = None
    up_offset: float = 0.0


# From the results of [gate and] up to the input of down, all [T, K, I].
OwnActivation = Callable[[list[Tensor]], Tensor]


class Projection(NamedTuple):
    """(scale[e] * weight[e] + lora_b[e] @ lora_a[e]) @ x + bias[e], for the expert e."""

    weight: Any
    bias: Any = None
    scale: Any = None
    lora_a: Any = None
    lora_b: Any = None


def unfused_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    projections: Sequence[Projection],
    activation: Activation | OwnActivation,
    weight_input: bool = False,
) -> Tensor:
    """moe_experts, or moe_expert_ffn without `weights`. `projections` are [gate,] up and down."""
    *first, down = projections
    dtype = x.dtype
    # As in the fused op, nothing overflows float16 on the way.
    x = x.float() if dtype == torch.float16 else x
    factor = None if weights is None else weights.to(x.dtype).masked_fill(ids < 0, 0).unsqueeze(-1)
    if factor is not None and weight_input:
        x, factor = x.unsqueeze(1) * factor, None
    projected = _project(x, ids, first)
    if isinstance(activation, Activation):
        hidden = _activate(projected, activation)
    else:
        hidden = activation([one.to(dtype) for one in projected]).to(x.dtype)
    # Weighting the narrow side leaves nothing of the size [T, K, H] to keep for the backward pass.
    [out] = _project(hidden if factor is None else hidden * factor, ids, [down], factor)
    return (out if weights is None else out.sum(1)).to(dtype)


def _project(
    x: Tensor, ids: Tensor, projections: list[Projection], bias_factor: Tensor | None = None
) -> list[Tensor]:
    """The projections have the same lora_a."""
    lora_a = projections[0].lora_a
    narrow = None if lora_a is None else grouped_matmul(x, ids, lora_a)
    results = []
    for weight, bias, scale, _, lora_b in projections:
        y = grouped_matmul(x, ids, weight)
        if scale is not None:
            y = y * _per_slot(scale, ids).unsqueeze(-1)
        if narrow is not None:
            y += grouped_matmul(narrow, ids, lora_b)
        if bias is not None:
            rows = _per_slot(bias, ids)
            y += rows if bias_factor is None else rows * bias_factor
        results.append(y)
    return results


def as_floats(values: Any, like: Tensor) -> Tensor:
    """Any argument that the library takes for an array, in float32."""
    values = stacked(values)
    is_own = isinstance(values, Tensor) and not is_handle(values)
    floats: Tensor = values.float() if is_own else dequantize(like.detach(), values)
    return floats


def _per_slot(values: Any, ids: Tensor) -> Tensor:
    """Id -1 picks a row of zeros."""
    floats = as_floats(values, ids)
    return torch.cat([floats, floats.new_zeros(1, *floats.shape[1:])])[ids]


def _activate(projected: list[Tensor], activation: Activation) -> Tensor:
    name, alpha, clamp, up_offset = activation

    def act(z: Tensor) -> Tensor:
        if name == "situ":
            return alpha * torch.tanh(z / alpha) * torch.sigmoid(z)
        if name in ("silu", "capped_silu"):
            z = F.silu(z) if alpha == 1 else z * torch.sigmoid(alpha * z)
            return z if name == "silu" or clamp is None else z.clamp(max=clamp)
        return F.gelu(z, approximate="tanh") if name == "gelu_tanh" else F.relu(z).square()

    up = projected[-1]
    if clamp is not None and math.isfinite(clamp):
        up = clamp * torch.tanh(up / clamp) if name == "situ" else up.clamp(-clamp, clamp)
    if up_offset:
        up = up + up_offset
    if len(projected) == 1:
        return act(up)
    if clamp is None or name in ("capped_silu", "situ"):
        return act(projected[0]) * up
    return act(projected[0].clamp(max=clamp)) * up
