from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeVar, final

from .core import ArrayOrList, Tensor

__all__ = [
    "DistTensor",
    "Partial",
    "Placement",
    "ProcessMesh",
    "Replicate",
    "Shard",
    "barrier",
    "from_local",
    "infer_spmd",
    "rank",
    "reshard",
    "run_together",
    "set_timeout",
    "shard_tensor",
    "timeout",
    "world_size",
]

_Result = TypeVar("_Result")

class Placement: ...

@final
class Shard(Placement):
    def __init__(self, dim: int, granule: int = 1) -> None: ...
    @property
    def dim(self) -> int: ...
    @property
    def granule(self) -> int: ...

@final
class Replicate(Placement): ...

@final
class Partial(Placement): ...

@final
class ProcessMesh:
    def __init__(
        self,
        shape: int | Sequence[int],
        names: Sequence[str] | None = None,
        ranks: Sequence[int] | None = None,
    ) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def ranks(self) -> list[int]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def coordinate(self) -> tuple[int, ...] | None: ...

@final
class DistTensor(Tensor):
    @property
    def mesh(self) -> ProcessMesh: ...
    @property
    def placements(self) -> list[Placement]: ...
    @property
    def dims_mapping(self) -> list[int | list[int]]: ...
    def local(self) -> Any: ...
    def full(self) -> Any: ...

def rank() -> int: ...
def world_size() -> int: ...
def set_timeout(seconds: float) -> None: ...
def timeout() -> float: ...
def barrier(mesh: ProcessMesh) -> None: ...
def run_together(mesh: ProcessMesh | None, name: str, work: Callable[[], _Result]) -> _Result: ...
def shard_tensor(
    array: ArrayOrList, mesh: ProcessMesh, placements: Sequence[Placement]
) -> DistTensor: ...
def from_local(
    piece: ArrayOrList, mesh: ProcessMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DistTensor: ...
def reshard(
    tensor: DistTensor, placements: Sequence[Placement], mesh: ProcessMesh | None = None
) -> DistTensor: ...
def infer_spmd(
    op: str,
    mesh_shape: Sequence[int],
    inputs: Sequence[dict[str, Any] | None],
    attrs: Mapping[str, Any] | None = None,
    tie_break: Literal["first", "cost"] = "first",
) -> dict[str, list[Any]]: ...
