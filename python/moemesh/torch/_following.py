"""Who is following a call: autograd, a tracer, or forward-mode derivatives."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def needs_dispatcher(tensors: list[Tensor]) -> bool:
    """Whether more than autograd must see the call. If not, torch's dispatcher is only a cost."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or not {Tensor, nn.Parameter}.issuperset(map(type, tensors))
    )


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def primal_and_tangent(value: Any) -> tuple[Any, Tensor | None]:
    if forward_ad._current_level < 0 or not isinstance(value, Tensor):
        return value, None
    primal, tangent = forward_ad.unpack_dual(value)  # type: ignore[no-untyped-call]
    return (value, None) if tangent is None else (primal, tangent)


def has_tangent(values: Iterable[Any]) -> bool:
    return any(primal_and_tangent(value)[1] is not None for value in values)
