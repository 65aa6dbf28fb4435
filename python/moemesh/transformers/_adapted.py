"""Packed experts with low-rank terms, on one rank or split over several."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._unfused import Activation, Projection, unfused_experts

from ._ranks import sum_over_ranks


@torch.compiler.disable  # type: ignore[untyped-decorator]
def adapted_experts(
    x: Tensor, ids: Tensor, weights: Tensor, projections: list[Projection], activation: Activation
) -> Tensor:
    """On a mesh, each rank runs its own experts, and one all-reduce ends each of the two passes."""
    held = next(one.weight.tensor for one in projections if isinstance(one.weight, Held))
    if not isinstance(held, mm.DistTensor):
        return unfused_experts(x, ids, weights, projections, activation)

    count, mesh = held.shape[0], held.mesh
    if ((ids < -1) | (ids >= count)).any():
        raise ValueError(f"moe_experts: ids must be -1 or from 0 to E - 1 = {count - 1}")
    own = mm.shard_tensor(np.arange(count), mesh, held.placements).local()
    first = int(own[0]) if len(own) else 0
    own_ids = torch.where((ids >= first) & (ids < first + len(own)), ids - first, -1)

    inputs = [x, weights, *(part for one in projections for part in one)]
    trained = {id(one): one for one in inputs if isinstance(one, Tensor) and one.requires_grad}
    shared = dict(zip(trained, _SumGradients.apply(mesh, *trained.values()), strict=True))  # type: ignore[no-untyped-call]

    def own_part(part: Any) -> Any:
        if isinstance(part, Held):
            return part.tensor.local()  # type: ignore[attr-defined]
        return None if part is None else shared.get(id(part), part)[first : first + len(own)]

    own_projections = [Projection(*map(own_part, one)) for one in projections]
    tokens, weights = shared.get(id(x), x.float()), shared.get(id(weights), weights)
    term = unfused_experts(tokens, own_ids, weights, own_projections, activation)
    y: Tensor = _SumValues.apply(mesh, term)  # type: ignore[no-untyped-call]
    return y.to(x.dtype)


class _SumValues(torch.autograd.Function):
    """Every rank goes on with the sum, so each term's gradient is that of the sum."""

    @staticmethod
    def forward(ctx: Any, mesh: mm.ProcessMesh, term: Tensor) -> Tensor:
        return sum_over_ranks([term], mesh)[0].clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]


class _SumGradients(torch.autograd.Function):
    """Gives, in float32, tensors that all ranks have and of whose gradients each finds a term."""

    @staticmethod
    def forward(ctx: Any, mesh: mm.ProcessMesh, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.mesh = mesh
        return tuple(tensor.float() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *sum_over_ranks(list(grads), ctx.mesh)
