"""The public functions. Under autocast, the products run in its dtype, as torch's own do."""

from typing import Any

import torch
from torch import Tensor

from . import _formulas  # noqa: F401 (it gives the operators the rest of their gradients)
from ._held import Weight
from ._ops import OPERATORS


def autocast(x: Tensor) -> Tensor:
    """A result has the dtype of x, whatever the weights', so nothing else needs a cast."""
    if not torch.is_autocast_enabled("cpu") or not isinstance(x, Tensor):
        return x
    is_eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype("cpu")) if is_eligible else x


def moe_routing_topk(
    x: Tensor, router: Weight, top_k: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """As mm.moe_routing_topk. The weights have a gradient; the choice of experts has none."""
    weights, ids = OPERATORS["moe_routing_topk"](x, router, top_k, **options)
    return ids, weights


def moe_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Weight | None,
    up: Weight,
    down: Weight,
    **options: Any,
) -> Tensor:
    """As mm.moe_experts. A weight that is an mm.Tensor, in any format, is a constant.

    Only the inputs are kept for the backward pass.
    """
    y: Tensor = OPERATORS["moe_experts"](autocast(x), ids, weights, gate, up, down, **options)
    return y


def moe_expert_ffn(
    x: Tensor, ids: Tensor, gate: Weight | None, up: Weight, down: Weight, **options: Any
) -> Tensor:
    """As mm.moe_expert_ffn. A weight that is an mm.Tensor, in any format, is a constant."""
    expert_out: Tensor = OPERATORS["moe_expert_ffn"](autocast(x), ids, gate, up, down, **options)
    return expert_out


def moe_combine(expert_out: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As mm.moe_combine."""
    y: Tensor = OPERATORS["moe_combine"](expert_out, ids, weights)
    return y


def matmul(x: Tensor, y: Weight, *flags: bool, **named_flags: bool) -> Tensor:
    """As mm.matmul. With `transpose_y`, y may be packed or quantised, and is then a constant."""
    out: Tensor = OPERATORS["matmul"](autocast(x), y, *flags, **named_flags)
    return out


def grouped_matmul(x: Tensor, ids: Tensor, w: Weight) -> Tensor:
    """As mm.grouped_matmul. A `w` that is an mm.Tensor is a constant."""
    y: Tensor = OPERATORS["grouped_matmul"](autocast(x), ids, w)
    return y
