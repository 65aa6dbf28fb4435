"""transformers' loss for a causal model, a band of tokens at a time.

Its own makes three or four float32 tensors of the logits' size, which can outweigh all else that a
training step of a quantised model needs.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss

_BAND_VALUES = 2**19


def causal_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = F.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    rows, targets = logits.reshape(-1, vocab_size), shift_labels.flatten()
    if len(rows) != len(targets):
        raise ValueError(f"expected a label for each of {len(rows)} tokens; got {len(targets)}")
    total: Tensor = _SummedCrossEntropy.apply(rows, targets, ignore_index)  # type: ignore[no-untyped-call]
    counted = (targets != ignore_index).sum()
    return total / (counted if num_items_in_batch is None else num_items_in_batch)


def use_banded_loss(model: Any) -> None:
    """A loss of another kind, or one that the user has set, stays."""
    if model.loss_type is not None and model.loss_function is ForCausalLMLoss:
        model.loss_function = causal_loss


def _bands(rows: Tensor) -> list[slice]:
    size = max(1, _BAND_VALUES // rows.shape[1])
    return [slice(first, first + size) for first in range(0, len(rows), size)]


class _SummedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, targets: Tensor, ignored: int) -> Tensor:
        ctx.save_for_backward(rows, targets)
        ctx.ignored = ignored
        losses = rows.new_empty(len(rows), dtype=torch.float32)
        for band in _bands(rows):
            losses[band] = F.cross_entropy(
                rows[band].float(), targets[band], ignore_index=ignored, reduction="none"
            )
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        rows, targets = ctx.saved_tensors
        counts = (targets != ctx.ignored).unsqueeze(1)
        columns, factors = targets.unsqueeze(1) * counts, grads[0].where(counts, 0)
        rows_grad = torch.empty_like(rows)
        for band in _bands(rows):
            shares = rows[band].softmax(1, torch.float32) * factors[band]
            rows_grad[band] = shares.scatter_add_(1, columns[band], -factors[band])
        return rows_grad, None, None
