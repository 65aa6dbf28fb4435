"""The parameters of packed modules: tensors that can be read, but hold no values of their own.

So a packed model has the parameters of the plain one, by the same names and with the same shapes,
and peft can find them. Reading one expands it for that moment. Writing to one raises.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._operator import to_torch

aten = torch.ops.aten

# These hand out a tensor's memory without passing through the dispatcher. moemesh's own functions
# call resolve_neg on a tensor before they read it.
_RAW_READERS = {"__array__", "__dlpack__", "numpy", "resolve_neg", "tolist"}


def expand(weight: mm.Tensor, dtype: torch.dtype, factor: float = 1) -> Tensor:
    return to_torch(mm.dequantize(weight)).mul_(factor).to(dtype)


def refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "moemesh: a model whose weights are packed cannot be saved. Save it before optimize(), "
        "and load that with moemesh.transformers.from_pretrained"
    )


def _refuse_change(what: str) -> NoReturn:
    raise RuntimeError(
        f"moemesh: a packed weight cannot be changed or trained ({what}). Put an ordinary one in "
        "its place first: layer.weight = torch.nn.Parameter(layer.weight.clone()). To merge an "
        "adapter, save it and load it on the plain model"
    )


@dataclass(frozen=True)
class Stored:
    """What the library holds of one parameter: a matrix, or the experts' gate and up."""

    matrices: tuple[Held, ...]
    # For each matrix: a number, one for each expert, or None.
    scales: tuple[Any, ...]
    # Puts the expanded matrices into the parameter's layout.
    join: Callable[[list[Tensor]], Tensor] = lambda matrices: matrices[0]
    # Of embeddings: the same values in the file's layout, whose rows can be looked up.
    table: Held | None = None

    def values(self) -> Tensor:
        matrices = [expand(matrix.tensor, torch.float32) for matrix in self.matrices]
        for matrix, scale in zip(matrices, self.scales, strict=True):
            if scale is not None:
                matrix.mul_(scale.view(-1, 1, 1) if isinstance(scale, Tensor) else scale)
        return self.join(matrices).contiguous()

    @property
    def formats(self) -> list[str]:
        return [matrix.tensor.dtype for matrix in self.matrices]

    @property
    def nbytes(self) -> int:
        tensors = [held.tensor for held in {*self.matrices, self.table} if held is not None]
        return sum(
            (one.local() if isinstance(one, mm.DistTensor) else one).nbytes for one in tensors
        )


def _without_values(shape: Any, dtype: torch.dtype) -> Tensor:
    """Code that reads a tensor's memory behind torch's back gets NaN, not a crash."""
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)


class PackedWeight(Tensor):
    """Without `stored`, it is a view of an expanded weight, and as little writable."""

    stored: Stored | None
    _view: Tensor

    @staticmethod
    def __new__(cls: Any, view: Tensor, stored: Stored | None = None) -> "PackedWeight":
        # torch refuses an inference tensor as the view of a normal one.
        with torch.inference_mode(False):
            outline = torch.empty(0, dtype=view.dtype, device="cpu").set_(
                view.untyped_storage(), view.storage_offset(), view.shape, view.stride()
            )
            self: PackedWeight = Tensor._make_subclass(cls, outline)
        self.stored, self._view = stored, view
        return self

    def __init__(self, view: Tensor, stored: Stored | None = None) -> None:
        pass

    def _values(self) -> Tensor:
        return self._view if self.stored is None else self.stored.values().to(self.dtype)

    def _as(self, dtype: torch.dtype) -> "PackedWeight":
        if self.stored is None:
            return PackedWeight(self._view.to(dtype))
        return PackedWeight(_without_values(self.shape, dtype), self.stored)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """model.to(dtype) comes this way."""
        if self.stored is None or stored_of(value) is not self.stored:
            _refuse_change("assigning to .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, mode: bool) -> None:
        self.requires_grad_(mode)

    def requires_grad_(self, requires_grad: bool = True) -> "PackedWeight":
        if requires_grad:
            _refuse_change("requires_grad = True")
        return self

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self._view.nbytes if self.stored is None else self.stored.nbytes

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if self.stored is None:
            return repr(self._view)
        return f"PackedWeight({list(self.shape)}, {self.stored.formats[0]} read as {self.dtype})"

    def __deepcopy__(self, memo: object) -> Tensor:
        # The values never change, so copies of a model share them.
        return nn.Parameter(self, False) if isinstance(self, nn.Parameter) else self.detach()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        refuse_saving()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if LowRankSum in types:
            return NotImplemented
        if func is torch.baddbmm and _is_low_rank_update(args, kwargs):
            return LowRankSum(args[0], args[1], args[2] * kwargs.get("alpha", 1))
        if getattr(func, "__name__", None) in _RAW_READERS:
            result = func(args[0]._values(), *args[1:], **kwargs)
            if hasattr(result, "setflags"):
                result.setflags(write=False)
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, composite ops such as `to` arrive whole.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if _changes_nothing(func, args):
            return args[0]
        if any(isinstance(value, cls) for value in _written(func, args, kwargs)):
            _refuse_change(str(func))
        if func in (aten.detach.default, aten.alias.default):
            return args[0]._as(args[0].dtype)
        if func is aten._to_copy.default and _stays_packed(args[0], kwargs):
            return args[0]._as(kwargs.get("dtype") or args[0].dtype)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, cls, result) if func.is_view else result


def packed_parameter(stored: Stored, like: Tensor) -> nn.Parameter:
    return nn.Parameter(PackedWeight(_without_values(like.shape, like.dtype), stored), False)


def stored_of(weight: Any) -> Stored | None:
    return weight.stored if isinstance(weight, PackedWeight) else None


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    parameters = func._schema.arguments
    given = dict(zip((one.name for one in parameters), args, strict=False)) | kwargs
    return tree_leaves([given.get(one.name) for one in parameters if one.is_write])


def _changes_nothing(func: Any, args: Any) -> bool:
    """torch's parametrize sets a weight to itself, and an adapter's file may repeat a weight."""
    if func not in (aten.set_.source_Tensor, aten.copy_.default) or not stored_of(args[0]):
        return False
    weight, source = args[:2]
    if stored_of(source) is weight.stored:
        return True
    return func is aten.copy_.default and torch.equal(weight._values(), source.to(weight.dtype))


def _stays_packed(weight: Tensor, options: dict[str, Any]) -> bool:
    """Whether `to` was asked for another float dtype, or for the CPU by another name such as
    "cpu:0". With the weight's own dtype and device, it was asked for a copy."""
    dtype, device = options.get("dtype") or weight.dtype, options.get("device") or weight.device
    is_copy = (dtype, device) == (weight.dtype, weight.device)
    return device.type == "cpu" and dtype.is_floating_point and not is_copy


def _is_low_rank_update(args: Any, kwargs: dict[str, Any]) -> bool:
    if len(args) != 3 or not stored_of(args[0]) or kwargs.keys() - {"alpha"}:
        return False
    weight, left, right = args
    rank = left.shape[-1]
    experts, rows, columns = weight.shape if weight.ndim == 3 else (-1, -1, -1)
    return bool(left.shape == (experts, rows, rank) and right.shape == (experts, rank, columns))


class LowRankSum(Tensor):
    """weight + left @ right, left uncomputed: what peft puts in the place of packed experts.

    The experts' forward pass takes it apart. Whatever else reads it gets the sum.
    """

    weight: PackedWeight
    left: Tensor
    right: Tensor

    @staticmethod
    def __new__(cls: Any, weight: PackedWeight, left: Tensor, right: Tensor) -> "LowRankSum":
        self: LowRankSum = Tensor._make_subclass(cls, _without_values(weight.shape, weight.dtype))
        self.weight, self.left, self.right = weight, left, right
        return self

    def __init__(self, weight: PackedWeight, left: Tensor, right: Tensor) -> None:
        pass

    def _values(self) -> Tensor:
        return torch.baddbmm(self.weight._values(), self.left, self.right)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) in (Tensor.shape, Tensor.dtype, Tensor.device):
            return func(args[0].weight)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs or {}))
        return func(*args, **kwargs)

    # With this method, torch.compile does not take it for a tensor whose memory holds the values.
    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented
