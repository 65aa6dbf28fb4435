"""One model on several ranks: each holds some of the experts and all of the rest."""

import functools
import types
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

import moemesh as mm

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def on_all_ranks(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """If a call with `mesh=` raises on one rank, it raises on all."""

    @functools.wraps(function)
    def together(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        mesh = kwargs.get("mesh")
        call = functools.partial(function, *args, **kwargs)
        if not isinstance(mesh, mm.ProcessMesh):
            return call()
        return mm.run_together(mesh, function.__name__, call)

    return together


def own_experts(tensor: Any, mesh: "mm.ProcessMesh", change: Callable[[Any], mm.Tensor]) -> Any:
    """Splits [E, ...] over all of the mesh's ranks. The others' experts are only sampled."""
    if not isinstance(mesh, mm.ProcessMesh):
        raise mm.ArgumentTypeError(f"mesh must be a ProcessMesh or None; got {type(mesh).__name__}")
    placements = [mm.Shard(0)] * len(mesh.shape)
    whole = mm.asarray(tensor)
    # Joining copies compares them, which no rank can do once it has only its piece. It passes over
    # floats, so a row of each expert goes as integers.
    sample: Any = whole
    if whole.dtype in ("float32", "float16", "bfloat16"):
        sample = np.array(whole[:, :1].astype("float32").numpy()).view(np.int32)
    mm.from_local(sample, mesh, [mm.Replicate()] * len(mesh.shape), sample.shape)
    piece = mm.shard_tensor(whole, mesh, placements).local()
    mm.drop_pages(whole)
    if piece is None:
        raise ValueError(f"rank {mm.rank()} is not in the mesh {mesh}")
    return mm.from_local(change(piece), mesh, placements, tensor.shape)


def _gather(row: list[int], mesh: "mm.ProcessMesh") -> Any:
    placements = [mm.Shard(0)] * len(mesh.shape)
    shape = (len(mesh.ranks), len(row))
    return np.asarray(mm.from_local(np.array([row], np.int64), mesh, placements, shape).full())


def _checksum(values: list[Any]) -> int:
    total = 0
    for value in values:
        if isinstance(value, torch.Tensor):
            data = value.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
            total = zlib.crc32(data, total)
        elif isinstance(value, int | float):
            total = zlib.crc32(repr(value).encode(), total)
    return total


class _SharedStop(StoppingCriteriaList):
    """Stops a sequence on all ranks once any rank's criteria say so."""

    def __init__(self, criteria: StoppingCriteriaList, mesh: "mm.ProcessMesh") -> None:
        super().__init__(criteria)
        self.mesh = mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = super().__call__(*args, **kwargs)
        return torch.from_numpy(_gather(own.tolist(), self.mesh).any(axis=0))


def keep_ranks_in_step(model: Any, mesh: "mm.ProcessMesh") -> None:
    """Ranks that sampled different tokens would add up their experts' parts of different texts."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        def on_this_rank() -> Any:
            arguments = _checksum([*args, *(kwargs[name] for name in sorted(kwargs))])
            seeds, checksums = _gather([int(torch.randint(2**62, ())), arguments], mesh).T
            if len(set(checksums)) > 1:
                raise ValueError("generate: every rank of the mesh must pass the same arguments")
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(seeds[0]))
                return type(self).generate(self, *args, **kwargs)

        return mm.run_together(mesh, "generate", on_this_rank)

    def stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        criteria = type(self)._get_stopping_criteria(self, *args, **kwargs)
        # These follow from the tokens alone, so they need no vote at each token.
        may_differ = any(type(one) not in (EosTokenCriteria, MaxLengthCriteria) for one in criteria)
        return _SharedStop(criteria, mesh) if _gather([may_differ], mesh).any() else criteria

    model.generate = types.MethodType(generate, model)
    model._get_stopping_criteria = types.MethodType(stopping_criteria, model)
