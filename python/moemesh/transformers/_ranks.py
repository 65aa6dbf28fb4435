"""One model on several ranks: each holds some of the experts and all of the rest."""

import contextvars
import functools
import types
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

import moemesh as mm
from moemesh.torch._operator import to_torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Set during a call for which the ranks have already been brought into step.
_in_step = contextvars.ContextVar("in_step", default=False)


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


def sum_over_ranks(terms: list[torch.Tensor], mesh: "mm.ProcessMesh") -> list[torch.Tensor]:
    """In float32, and in one all-reduce."""
    flat = torch.cat([term.detach().float().flatten() for term in terms])
    total = to_torch(mm.from_local(flat, mesh, [mm.Partial()] * len(mesh.shape), flat.shape))
    pieces = total.split([term.numel() for term in terms])  # type: ignore[no-untyped-call]
    return [piece.view(term.shape) for piece, term in zip(pieces, terms, strict=True)]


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


def _share_adapters(model: Any, mesh: "mm.ProcessMesh") -> None:
    """peft starts each rank's adapters at random values of its own. The first rank's count."""
    if not hasattr(model, "peft_config"):
        return
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sizes, checksums = _gather([sum(map(torch.numel, trained)), _checksum(trained)], mesh).T
    if len(set(sizes)) > 1:
        raise ValueError("every rank of the mesh must have the same adapters")
    if len(set(checksums)) > 1:
        terms = trained if mm.rank() == mesh.ranks[0] else list(map(torch.zeros_like, trained))
        for parameter, values in zip(trained, sum_over_ranks(terms, mesh), strict=True):
            parameter.data.copy_(values)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_in_step(model: Any, mesh: "mm.ProcessMesh", name: str, args: Any, kwargs: Any) -> Any:
    """Calls a method with the same arguments, adapters and random numbers on every rank."""
    method = functools.partial(getattr(type(model), name), model, *args, **kwargs)
    if _in_step.get():
        return method()

    def on_this_rank() -> Any:
        arguments = _checksum([*args, *(kwargs[name] for name in sorted(kwargs))])
        seeds, checksums = _gather([int(torch.randint(2**62, ())), arguments], mesh).T
        if len(set(checksums)) > 1:
            raise ValueError(f"{name}: every rank of the mesh must pass the same arguments")
        _share_adapters(model, mesh)
        token = _in_step.set(True)
        try:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(seeds[0]))
                return method()
        finally:
            _in_step.reset(token)

    return mm.run_together(mesh, name, on_this_rank)


def keep_ranks_in_step(model: Any, mesh: "mm.ProcessMesh") -> None:
    """Ranks that sampled other tokens, or dropped other values, would add up their experts' parts
    of different texts."""

    # transformers reads the signature.
    @functools.wraps(type(model).forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training or hasattr(self, "peft_config"):
            return _call_in_step(self, mesh, "forward", args, kwargs)
        return type(self).forward(self, *args, **kwargs)

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call_in_step(self, mesh, "generate", args, kwargs)

    def stopping_criteria(self: Any, *args: Any, **kwargs: Any) -> Any:
        criteria = type(self)._get_stopping_criteria(self, *args, **kwargs)
        # These follow from the tokens alone, so they need no vote at each token.
        may_differ = any(type(one) not in (EosTokenCriteria, MaxLengthCriteria) for one in criteria)
        return _SharedStop(criteria, mesh) if _gather([may_differ], mesh).any() else criteria

    model.forward = types.MethodType(forward, model)
    if hasattr(model, "generate"):
        model.generate = types.MethodType(generate, model)
        model._get_stopping_criteria = types.MethodType(stopping_criteria, model)
