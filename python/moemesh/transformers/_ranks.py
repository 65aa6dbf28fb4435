"""One model on several ranks: each holds some of the experts and all of the rest."""

import types
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import moemesh as mm


def own_experts(tensor: Any, mesh: "mm.ProcessMesh", change: Callable[[Any], mm.Tensor]) -> Any:
    """Splits [E, ...] over all of the mesh's ranks. Only this rank's experts are read."""
    if not isinstance(mesh, mm.ProcessMesh):
        raise mm.ArgumentTypeError(f"mesh must be a ProcessMesh or None; got {type(mesh).__name__}")
    placements = [mm.Shard(0)] * len(mesh.shape)
    piece = mm.shard_tensor(mm.asarray(tensor), mesh, placements).local()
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


def keep_ranks_in_step(model: Any, mesh: "mm.ProcessMesh") -> None:
    """Ranks that sampled different tokens would add up their experts' parts of different texts."""

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = _checksum([*args, *(kwargs[name] for name in sorted(kwargs))])
        seeds, checksums = _gather([int(torch.randint(2**62, ())), arguments], mesh).T
        if len(set(checksums)) > 1:
            raise ValueError("generate: every rank of the mesh must pass the same arguments")
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(seeds[0]))
            return type(self).generate(self, *args, **kwargs)

    model.generate = types.MethodType(generate, model)
