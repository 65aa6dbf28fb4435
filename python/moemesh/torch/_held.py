"""Takes what torch cannot hold, such as a quantised weight, through torch's dispatcher.

An operator takes only tensors and numbers. So it gets a handle: an empty tensor whose shape is
[0, key, *the weight's shape], which a tracer can read as well as a kernel.
"""

import itertools
import weakref
from typing import Any, TypeAlias

import torch
from torch import Tensor

import moemesh as mm

_HANDLE_DTYPE = torch.uint8


class Held:
    """Gives a tensor of the library a key, for as long as this object lives."""

    def __init__(self, tensor: mm.Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape
        self.key = next(_keys)
        _by_key[self.key] = self


Weight: TypeAlias = Tensor | mm.Tensor | Held

_keys = itertools.count(1)
_by_key = weakref.WeakValueDictionary[int, Held]()
# A compiled graph has no place to keep these alive, and the library's tensors take no weak
# references that could tell when they are dropped.
_compiled_in: dict[int, Held] = {}


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _handle_shape(weight: mm.Tensor | Held) -> tuple[int, ...]:
    if isinstance(weight, mm.Tensor):
        weight = _compiled_in.setdefault(id(weight), Held(weight))
    return (0, weight.key, *weight.shape)


def hold(value: Any) -> Any:
    """The caller keeps the result until the operator has returned."""
    is_loose = isinstance(value, mm.Tensor) and not torch.compiler.is_compiling()
    return Held(value) if is_loose else value


def to_handle(value: Any) -> Any:
    if isinstance(value, mm.Tensor | Held):
        return torch.empty(_handle_shape(value), dtype=_HANDLE_DTYPE, device="cpu")
    return value


def _is_handle(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype == _HANDLE_DTYPE
        and value.ndim > 2
        and value.shape[0] == 0
    )


def from_handle(value: Any) -> Any:
    if not _is_handle(value):
        return value
    held = _by_key.get(int(value.shape[1]))
    if held is None:
        raise RuntimeError("moemesh: this graph was traced with a weight that no longer exists")
    return held


def shape_of(weight: Tensor) -> tuple[int, ...]:
    return weight.shape[2:] if _is_handle(weight) else weight.shape
