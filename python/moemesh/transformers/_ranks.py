"""What the ranks of one model exchange. Each holds some of the experts and all of the rest."""

import functools
import zlib
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

import moemesh as mm
from moemesh.torch._operator import to_torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Of the longest row: more than processors differ by, when they round a deep model in bfloat16.
_ROUNDING = 0.1


def on_all_ranks(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """If a call with `mesh=` raises on one rank, it raises on all."""

    @functools.wraps(function)
    def together(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        mesh = kwargs.get("mesh")
        call = functools.partial(function, *args, **kwargs)
        if mesh is None:
            return call()
        if not isinstance(mesh, mm.ProcessMesh):
            raise mm.ArgumentTypeError(
                f"mesh must be a ProcessMesh or None; got {type(mesh).__name__}"
            )
        if mm.rank() not in mesh.ranks:
            raise ValueError(f"rank {mm.rank()} is not in the mesh {mesh}")
        return mm.run_together(mesh, function.__name__, call)

    return together


def _by_rows(mesh: "mm.ProcessMesh") -> list[mm.Shard]:
    return [mm.Shard(0)] * len(mesh.shape)


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()


def own_experts(tensor: Any, mesh: "mm.ProcessMesh", change: Callable[[Any], mm.Tensor]) -> Any:
    """Splits [E, ...] over all of the mesh's ranks, which compare the whole of it."""
    whole = mm.asarray(tensor)
    copies = mm.from_local(whole, mesh, [mm.Replicate()] * len(mesh.shape), whole.shape)
    piece = mm.reshard(copies, _by_rows(mesh)).local()
    mm.drop_pages(whole)
    return mm.from_local(change(piece), mesh, _by_rows(mesh), tensor.shape)


def gather(row: list[int], mesh: "mm.ProcessMesh") -> Any:
    """Each rank's numbers, as a row of an array."""
    own, shape = np.array([row], np.int64), (mesh.size, len(row))
    return np.asarray(mm.from_local(own, mesh, _by_rows(mesh), shape).full())


def _join_rows(own: Any, rows: int, like: Tensor, mesh: "mm.ProcessMesh") -> Tensor:
    joined = mm.from_local(own, mesh, _by_rows(mesh), (rows, like.nbytes)).full()
    return torch.tensor(np.asarray(joined)).view(like.dtype).view(rows, *like.shape)


def stack_ranks(tensor: Tensor, mesh: "mm.ProcessMesh") -> Tensor:
    """[ranks, ...], from a tensor of one shape on all of them."""
    if tensor.numel() == 0:
        return tensor.new_empty((mesh.size, *tensor.shape))
    return _join_rows(_bytes_of(tensor)[None], mesh.size, tensor, mesh)


def first_ranks(tensor: Tensor, mesh: "mm.ProcessMesh") -> Tensor:
    """The bits that the first rank has in a tensor of one shape on all of them."""
    if tensor.numel() == 0:
        return tensor.detach()
    rows = int(mm.rank() == mesh.ranks[0])
    return _join_rows(_bytes_of(tensor)[None][:rows], 1, tensor, mesh)[0]


def first_if_near(value: Tensor, what: str, mesh: "mm.ProcessMesh") -> Tensor:
    """As first_ranks, for a tensor in which the ranks may differ only by rounding."""
    require_same(f"shape of {what}", [value.shape, value.dtype], mesh)
    first = first_ranks(value, mesh)
    distance = (value.detach().float() - first.float()).norm(dim=-1).max()
    is_near = bool(distance <= _ROUNDING * first.float().norm(dim=-1).max())
    if not gather([is_near], mesh).all():
        raise ValueError(f"every rank of the mesh must have the same {what}")
    return first


def sum_over_ranks(terms: list[Tensor], mesh: "mm.ProcessMesh") -> list[Tensor]:
    """In float32, and in one all-reduce."""
    flat = torch.cat([term.detach().float().flatten() for term in terms])
    total = to_torch(mm.from_local(flat, mesh, [mm.Partial()] * len(mesh.shape), flat.shape))
    pieces = total.split([term.numel() for term in terms])  # type: ignore[no-untyped-call]
    return [piece.view(term.shape) for piece, term in zip(pieces, terms, strict=True)]


def checksum(values: Iterable[Any], total: int = 0) -> int:
    """Of every byte of the arrays, and of the other values as they print."""
    for value in values:
        if isinstance(value, mm.Tensor):
            sides = value.scales, value.zero_points, value.global_scale, value.groups
            total = checksum([value.dtype, value.raw() if value.ndim else value.numpy()], total)
            total = checksum(sides, total)
        elif isinstance(value, Tensor):
            total = checksum([value.dtype, tuple(value.shape), _bytes_of(value)], total)
        elif isinstance(value, np.ndarray):
            total = zlib.crc32(np.ascontiguousarray(value).data, total)
        else:
            total = zlib.crc32(repr(value).encode(), total)
    return total


def differ(lists: list[Iterable[Any]], mesh: "mm.ProcessMesh") -> list[bool]:
    """For each list, whether any two ranks have other values in it. All get the same answer."""
    checksums = gather(list(map(checksum, lists)), mesh)
    return list((checksums != checksums[0]).any(axis=0))


def require_same(what: str, values: Iterable[Any], mesh: "mm.ProcessMesh | None") -> None:
    if mesh is not None and mesh.size > 1 and differ([values], mesh)[0]:
        raise ValueError(f"every rank of the mesh must have the same {what}")
