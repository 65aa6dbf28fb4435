"""Each op's results without their values, for tracing. An op takes its arguments by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._held import shape_of


def _like_x(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _broadcast(x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty(torch.broadcast_shapes(x.shape, shape_of(y)))  # type: ignore[no-untyped-call]


def _reduced(x: Tensor, axis: list[int], keepdim: bool) -> Tensor:
    return x.new_empty(x.sum(axis, keepdim).shape)


def _routing(x: Tensor, top_k: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], top_k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


def _matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    y = x.new_empty(shape_of(y))
    left = x.mT if transpose_x and x.ndim > 1 else x
    right = y.mT if transpose_y and y.ndim > 1 else y
    return x.new_empty(torch.matmul(left, right).shape)


def _topk(x: Tensor, k: int, axis: int) -> tuple[Tensor, ...]:
    return tuple(result.new_empty(result.shape) for result in x.topk(k, axis))


def _with_state(y: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return y.new_empty(y.shape), y.new_empty(shape_of(state), dtype=torch.float32)


def reshaped(x: Tensor, shape: list[int]) -> Tensor:
    return x.reshape([x.shape[dim] if size == 0 else size for dim, size in enumerate(shape)])


FAKES: dict[str, Callable[..., Any]] = {
    "moe_routing_topk": _routing,
    "moe_expert_ffn": lambda x, ids, **_: x.new_empty((*shape_of(ids), x.shape[1])),
    "moe_combine": lambda expert_out, **_: expert_out.new_empty(expert_out.shape[::2]),
    "grouped_matmul": lambda x, ids, w: x.new_empty((*shape_of(ids), shape_of(w)[1])),
    "matmul": _matmul,
    "swiglu": lambda gate, up: _broadcast(gate, up),
    "topk": _topk,
    "transpose": lambda x, perm: x.new_empty([x.shape[dim] for dim in perm]),
    "reshape": lambda x, shape: x.new_empty(reshaped(x, shape).shape),
    "attention": lambda q, v, **_: q.new_empty((*q.shape[:2], shape_of(v)[2])),
    "take_rows": lambda table, indices: table.new_empty((*shape_of(indices), *table.shape[1:])),
    "set_rows": lambda table, **_: table.new_empty(table.shape),
    "gated_delta_net": lambda v, state, **_: _with_state(v, state),
    **dict.fromkeys(("causal_conv", "ssm_scan"), lambda x, state, **_: _with_state(x, state)),
    **dict.fromkeys(("moe_experts", "silu", "sigmoid", "softplus", "softmax", "copy"), _like_x),
    **dict.fromkeys(("rms_norm", "rope", "hadamard"), _like_x),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum"), _broadcast),
    **dict.fromkeys(("sum", "mean"), _reduced),
}
