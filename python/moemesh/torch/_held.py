"""Takes what torch cannot hold, such as a quantised weight, through torch's dispatcher.

An operator takes only tensors and numbers. So it gets a handle: an empty tensor of the shape
[0, label, *the weight's shape], whose storage owns the weight. To torch.compile a handle is an
input like any other, so a graph keeps no weight alive and serves all weights of that shape. A graph
that can be saved gets a handle whose storage holds the weight's bytes instead.
"""

import hashlib
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

import moemesh as mm
from moemesh._native import _as_c_method

from ._portable import from_bytes, to_bytes

# No op of the library takes it.
_HANDLE_DTYPE = torch.int16
_handles = weakref.WeakKeyDictionary[mm.Tensor, Tensor]()


class Held:
    """A tensor of the library that copies of a model share, and that can be pickled."""

    def __init__(self, tensor: mm.Tensor) -> None:
        self.tensor = tensor
        self.shape = tensor.shape

    def __deepcopy__(self, memo: object) -> "Held":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_held, (_as_tensor(to_bytes(self.tensor)),)


Weight: TypeAlias = Tensor | mm.Tensor | Held | list[Any] | tuple[Any, ...]


def _as_tensor(data: bytearray) -> Tensor:
    return torch.frombuffer(data, dtype=_HANDLE_DTYPE)


def _weight_in(data: Tensor) -> mm.Tensor:
    storage = data.untyped_storage()
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    weight = from_bytes(whole[int(data.storage_offset()) * data.itemsize :])
    if weight is None:
        raise RuntimeError(
            "moemesh: this graph has lost a packed or quantised weight. torch.export and "
            "torch.jit.trace make graphs that can be saved with theirs"
        )
    return weight


def _load_held(data: Tensor) -> Held:
    return Held(_weight_in(data))


torch.serialization.add_safe_globals([_load_held])


def untraced_property(getter: Callable[[Any], Any]) -> Any:
    """torch.compile takes a property that C defines for an attribute: it does not look inside, but
    reads it again at each call, and makes the tensors that it finds there inputs of the graph."""
    return property(_as_c_method(torch.compiler.disable(getter)))  # type: ignore[no-untyped-call]


def handle_of(weight: mm.Tensor) -> Tensor:
    if (handle := _handles.get(weight)) is not None:
        return handle
    # Compilers merge constants that are equal and have one address, as all without a byte would.
    storage: Any = torch.UntypedStorage(_HANDLE_DTYPE.itemsize, device="cpu")  # type: ignore[no-untyped-call]
    # A view, or the entry would keep its own key alive.
    storage.moemesh_weight = weight[...]  # type: ignore[index]
    shape = (0, 0, *weight.shape)
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
        empty = torch.empty(0, dtype=_HANDLE_DTYPE, device="cpu")
        return _handles.setdefault(weight, empty.set_(storage, 0, shape, [0] * len(shape)))


mm.Tensor._torch_handle = untraced_property(handle_of)  # type: ignore[attr-defined]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _saved_form(weight: mm.Tensor) -> Tensor:
    return _as_tensor(to_bytes(weight))


def _exported_handle(weight: mm.Tensor) -> Tensor:
    shape = weight._torch_handle.shape  # type: ignore[attr-defined]
    handle: Tensor = _saved_form(weight).as_strided(shape, [0] * len(shape))
    return handle


def _scripted_handle(weight: mm.Tensor) -> Tensor:
    # TorchScript merges all empty constants of one shape, so each weight's shape must differ.
    data = to_bytes(weight)
    label = int.from_bytes(hashlib.blake2b(data, digest_size=6).digest(), "little")
    return _as_tensor(data).as_strided((0, label, *weight.shape), [0] * (2 + weight.ndim))


def to_handle(value: mm.Tensor | Held) -> Tensor:
    weight = value.tensor if isinstance(value, Held) else value
    if torch.compiler.is_exporting():
        return _exported_handle(weight)
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _scripted_handle(weight)
    handle: Tensor = weight._torch_handle  # type: ignore[attr-defined]
    return handle


def is_handle(value: Any) -> bool:
    return (
        isinstance(value, Tensor)
        and value.dtype == _HANDLE_DTYPE
        and value.ndim >= 2
        and value.shape[0] == 0
    )


def from_handle(value: Any) -> Any:
    if not is_handle(value):
        return value
    storage = value.untyped_storage()
    if not hasattr(storage, "moemesh_weight"):
        weight = _weight_in(value)
        if not weight.packed:
            return weight  # It views the storage, which could never be freed if it owned it.
        storage.moemesh_weight = weight
    return storage.moemesh_weight


def shape_of(weight: Tensor) -> tuple[int, ...]:
    return weight.shape[2:] if is_handle(weight) else weight.shape
