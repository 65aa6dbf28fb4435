"""Where the extension sends a call whose torch tensors autograd or a tracer is following."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode

import moemesh as mm

from . import _layer
from ._following import has_tangent, needs_gradient, tensors_in
from ._operator import stacked
from ._ops import GRADIENT_OPS, OPERATORS, inputs_of, inputs_with_results


@dataclass(frozen=True)
class _Finished:
    """As a Pending. Autograd records on the caller's thread, so the call has already run."""

    value: Tensor

    def done(self) -> bool:
        return True

    def result(self, timeout: float | None = None) -> Tensor:
        return self.value


def _op(name: str, *args: Any, **kwargs: Any) -> Any:
    operator = OPERATORS[name]
    results = operator(*args, **kwargs)
    if name == "moe_routing_topk":
        return results[::-1]
    if name not in GRADIENT_OPS or isinstance(results, Tensor):
        return results
    found = dict(zip(inputs_with_results(name, operator.bind(args, kwargs)), results, strict=True))
    return tuple(map(found.get, inputs_of(name)))


def _dequantize(w: Any) -> Tensor:
    values: Tensor = stacked(w)
    if values.ndim < 1 or values.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(
            "dequantize: w must be float or quantised weights of 1 or more dims; "
            f"got {values.dtype} {list(values.shape)}"
        )
    return values.float().clone(memory_format=torch.contiguous_format)


def _split_expert_weights(w: Any) -> tuple[Tensor, Tensor, Tensor]:
    fused: Tensor = stacked(w)
    if fused.ndim != 3 or fused.shape[1] % 3 or not fused.is_floating_point():
        raise ValueError(
            "split_expert_weights: w must be a float array [E, 3I, H]; "
            f"got {fused.dtype} {list(fused.shape)}"
        )
    gate, up, down = fused.tensor_split(3, 1)
    return gate, up, down.mT


def _submitted(function: Callable[..., Tensor]) -> Callable[..., _Finished]:
    return lambda *args, **kwargs: _Finished(function(*args, **kwargs))


_ROUTES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_op, name) for name in OPERATORS},
    **{f"submit_{name}": _submitted(functools.partial(_op, name)) for name in OPERATORS},
    "dequantize": _dequantize,
    "split_expert_weights": _split_expert_weights,
    "MoeLayer.__call__": _layer.forward,
    "MoeLayer.route": _layer.route,
    "MoeLayer.experts": _layer.experts,
    "MoeLayer.submit": _submitted(_layer.forward),
    "MoeLayer.submit_experts": _submitted(_layer.experts),
}


def _refuse_if_followed(name: str, values: list[Any], what: str, advice: str) -> None:
    tensors = list(tensors_in(values))
    if has_tangent(tensors):
        raise ValueError(
            f"{name}: a tensor has a tangent, and none can pass through {what}. {advice}"
        )
    if needs_gradient(tensors):
        raise ValueError(
            f"{name}: a tensor requires a gradient, and none can pass through {what}. {advice}, "
            "or call it under torch.no_grad()"
        )
    if torch._C._is_tracing() or get_proxy_mode() is not None:
        raise ValueError(f"{name}: torch cannot trace values through {what}. {advice}")


def route_of(name: str, native: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, out: Any = None, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        if out is not None:
            _refuse_if_followed(name, values, "out=", "Take the result that it returns")
            return native(*args, out=out, **kwargs)
        if name not in _ROUTES or any(isinstance(value, mm.DistTensor) for value in values):
            advice = "Pass whole torch tensors to moemesh.torch or a MoeLayer"
            _refuse_if_followed(name, values, "a DistTensor", advice)
            return native(*args, **kwargs)
        return _ROUTES[name](*args, **kwargs)

    return call
