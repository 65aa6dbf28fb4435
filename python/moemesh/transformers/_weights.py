"""The parameters of packed modules: tensors that can be read, but hold no values of their own.

So a packed model has the parameters of the plain one, by the same names and with the same shapes,
and peft can find them. Reading one expands the rows that are read, for that moment.
Writing to one raises.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moemesh.torch._held import Held, handle_of
from moemesh.torch._schemas import SCHEMAS

from ._stored import Stored

aten = torch.ops.aten

# These hand out a tensor's memory without passing through the dispatcher. moemesh's own functions
# call resolve_neg on a tensor before they read it.
_RAW_READERS = {"__array__", "__dlpack__", "numpy", "resolve_neg", "tolist"}


def _refuse_change(what: str) -> NoReturn:
    raise RuntimeError(
        f"moemesh: a packed weight cannot be changed or trained ({what}). Put an ordinary one in "
        "its place first: layer.weight = torch.nn.Parameter(layer.weight.clone()). To merge an "
        "adapter, save it and load it on the plain model"
    )


@dataclass(frozen=True)
class _Window:
    """A stored weight in a dtype, or a view of it."""

    stored: Stored
    shape: tuple[int, ...]
    dtype: torch.dtype
    # The view, of a contiguous tensor on the meta device.
    view: Tensor | None = None

    def outline(self) -> Tensor:
        if self.view is not None:
            return self.view
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def matrix(self) -> Held | None:
        """The stored matrix that has exactly these values, if there is one."""
        whole, stored = replace(self, view=None).outline(), self.stored
        views = stored.arrangement.split(whole, len(stored.matrices))
        for view, matrix, scale in zip(views, stored.matrices, stored.scales, strict=True):
            if scale is None and _geometry(view) == _geometry(self.outline()):
                return matrix
        return None

    def values(self) -> Tensor:
        view = self.view
        if view is None:
            return self.stored.values(slice(0, self.shape[0])).to(self.dtype)
        if view.numel() == 0:
            return torch.empty(view.shape, dtype=view.dtype, device="cpu")
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        span = 1 + sum(
            (size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True)
        )
        first, skipped = divmod(int(view.storage_offset()) * view.itemsize, row_bytes)
        count = math.ceil((skipped + span * view.itemsize) / row_bytes)
        rows = self.stored.values(slice(first, first + count)).to(self.dtype)
        flat = rows.flatten().view(torch.uint8)[skipped : skipped + span * view.itemsize]
        return flat.view(view.dtype).as_strided(view.shape, view.stride())


def _geometry(view: Tensor) -> tuple[Any, ...]:
    return view.dtype, view.shape, view.stride(), view.storage_offset()


def _without_values(shape: Any, dtype: torch.dtype) -> Tensor:
    """Code that reads a tensor's memory behind torch's back gets NaN, not a crash."""
    return torch.full((), torch.nan, device="cpu").to(dtype).expand(shape)


class PackedWeight(Tensor):
    """Without `stored`, it is a view of a weight, and as little writable."""

    stored: Stored | None
    _window: _Window

    @staticmethod
    def __new__(cls: Any, window: _Window) -> "PackedWeight":
        like: Any = window if window.view is None else window.view
        # torch refuses an inference tensor as the view of a normal one.
        with torch.inference_mode(False):
            self: PackedWeight = Tensor._make_subclass(cls, _without_values(like.shape, like.dtype))
        self.stored, self._window = window.stored if window.view is None else None, window
        return self

    def __init__(self, window: _Window) -> None:
        pass

    def _values(self) -> Tensor:
        return self._window.values()

    def _view(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Nothing is expanded until the view is read."""
        outline = self._window.outline()
        if func is aten.view.default:
            # Our own strides are 0, so reshape takes this way even where it must copy.
            func = aten.reshape.default
        views = func(outline, *args, **kwargs)
        if isinstance(views, Tensor) and views.untyped_storage() is not outline.untyped_storage():
            return func(self._values(), *args, **kwargs)
        return tree_map_only(
            Tensor, lambda view: PackedWeight(replace(self._window, view=view)), views
        )

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """model.to(dtype) comes this way."""
        if self.stored is None or stored_of(value) is not self.stored:
            _refuse_change("assigning to .data")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self._window = replace(self._window, dtype=value.dtype)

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
        return self._window.outline().nbytes if self.stored is None else self.stored.nbytes

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        if self.stored is None:
            return repr(self._values())
        return f"PackedWeight({list(self.shape)}, {self.stored.formats[0]} read as {self.dtype})"

    def __deepcopy__(self, memo: object) -> Tensor:
        # The values never change, so copies of a model share them.
        return nn.Parameter(self, False) if isinstance(self, nn.Parameter) else self.detach()

    def __reduce_ex__(self, protocol: object) -> Any:
        if self.stored is None:
            return self._values().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        is_parameter = isinstance(self, nn.Parameter)
        return _load_weight, (self.stored, tuple(self.shape), self.dtype, is_parameter)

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
            return cls(args[0]._window)
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(func, args[1:], kwargs)
        if stored := stored_of(args[0]):
            if func is aten._to_copy.default and _stays_packed(args[0], kwargs):
                return cls(replace(args[0]._window, dtype=kwargs.get("dtype") or args[0].dtype))
            if (rows := _rows_picked(func, args)) is not None:
                values = stored.values(rows.flatten()).to(args[0].dtype)
                return values.view(*rows.shape, *args[0].shape[1:])
        if func.namespace == "moemesh":
            args = _with_stored_matrices(func, args)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)


def packed_parameter(stored: Stored, like: Tensor) -> nn.Parameter:
    return nn.Parameter(PackedWeight(_Window(stored, tuple(like.shape), like.dtype)), False)


def _load_weight(stored: Stored, shape: Any, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    weight = PackedWeight(_Window(stored, shape, dtype))
    return nn.Parameter(weight, False) if is_parameter else weight


torch.serialization.add_safe_globals([_load_weight])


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


def _rows_picked(func: Any, args: Any) -> Tensor | None:
    """The indices, if the op only gathers along the first dim."""
    if func is aten.embedding.default:
        rows = args[1]
    elif func is aten.index_select.default and args[1] == 0 and args[2].ndim == 1:
        rows = args[2]
    elif func is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dtype.is_signed:
        rows = args[1][0].where(args[1][0] >= 0, args[1][0] + len(args[0]))
    else:
        return None
    return rows if rows.dtype in (torch.int32, torch.int64) else None


def _with_stored_matrices(func: Any, args: Any) -> list[Any]:
    """An exported model passes its parameters to our own ops, which need none of them expanded."""
    given = dict(zip((one.name for one in func._schema.arguments), args, strict=False))
    schema = SCHEMAS.get(func._opname)
    if schema and schema.backward and (func._opname != "matmul" or given.get("transpose_y")):
        for name in schema.weights:
            if isinstance(given[name], PackedWeight) and (matrix := given[name]._window.matrix()):
                given[name] = handle_of(matrix.tensor)
    return list(given.values())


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
