"""Gives the experts on a mesh one batch and one routing, with the same bits on every rank."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import moemesh as mm
from moemesh.torch._unfused import Projection

from ._in_step import has_own_batch, is_in_step
from ._ranks import differ, first_if_near, first_ranks, gather, require_same, stack_ranks

Experts = Callable[[Tensor, Tensor, Tensor, list[Projection]], Tensor]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def on_one_batch(
    experts: Experts,
    mesh: "mm.ProcessMesh",
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: list[Projection],
) -> Tensor:
    if not is_in_step():
        parts = [part for one in projections for part in one if isinstance(part, Tensor)]
        require_same("adapters and biases on the experts", parts, mesh)
    run = _on_joined_batches if has_own_batch() else _on_first_ranks_batch
    return run(experts, mesh, x, ids, weights, projections)


class _Conjugate(torch.autograd.Function):
    """Applies one function to a value, and another to its gradient."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.function = backward
        result: Tensor = forward(value)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return ctx.function(grads[0]), None, None


_apply: Callable[[Tensor, Any, Any], Tensor] = _Conjugate.apply


def _unchanged(value: Tensor) -> Tensor:
    return value


def _on_first_ranks_batch(
    experts: Experts,
    mesh: "mm.ProcessMesh",
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: list[Projection],
) -> Tensor:
    """Ranks that round differently would give a token near a tie both experts, or neither."""

    def first_gradient(grad: Tensor) -> Tensor:
        differs = differ([[grad]], mesh)[0]
        return first_if_near(grad, "gradient of the experts' output", mesh) if differs else grad

    if differ([[x, ids, weights]], mesh)[0]:
        if not is_in_step():
            raise ValueError("every rank of the mesh must pass the experts the same arguments")
        x = _apply(x, lambda own: first_if_near(own, "input to the experts", mesh), _unchanged)
        weights = _apply(weights, lambda own: first_ranks(own, mesh), _unchanged)
        ids = first_ranks(ids, mesh)
    y = experts(x, ids, weights, projections)
    if y.requires_grad:
        y.register_hook(first_gradient)  # type: ignore[no-untyped-call]
    return y


def _on_joined_batches(
    experts: Experts,
    mesh: "mm.ProcessMesh",
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: list[Projection],
) -> Tensor:
    """Each rank gets the results and the gradients of its own tokens. What trains on the experts
    gets the mean of the ranks' gradients, which DistributedDataParallel's own mean leaves as it is.
    """
    counts = gather([len(x)], mesh)[:, 0].tolist()
    start = sum(counts[: mesh.ranks.index(mm.rank())])
    end = start + len(x)

    def join(own: Tensor) -> Tensor:
        padded = stack_ranks(F.pad(own, (0, 0, 0, max(counts) - len(own))), mesh)
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

    def take_own(joined: Tensor) -> Tensor:
        return joined[start:end].clone()

    # The mean is taken of the result's gradient, so that it reaches an activation's weights too.
    x, weights = (
        _apply(own, join, lambda grad: take_own(grad) * mesh.size) for own in (x, weights)
    )
    y = experts(x, join(ids), weights, projections)
    return _apply(y, take_own, lambda grad: join(grad) / mesh.size)
