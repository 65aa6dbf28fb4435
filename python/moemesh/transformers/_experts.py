"""An experts module of transformers, read in place."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.integrations.moe import grouped_mm_experts_forward

from . import _ops
from ._activation import activation_of

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate", "down_proj")


class ExpertTensors(NamedTuple):
    """As moe_experts takes them: torch's tensors or the library's."""

    gate: Any
    up: Any
    down: Any
    gate_bias: Any = None
    up_bias: Any = None
    down_bias: Any = None
    gate_scale: Any = None
    up_scale: Any = None
    down_scale: Any = None


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' experts hook has described the module."""
    return all(hasattr(module, flag) for flag in _FLAGS)


def tensors_of(module: Any) -> ExpertTensors:
    def split(first: Tensor) -> tuple[Tensor | None, Tensor]:
        if not module.has_gate:
            return None, first
        if not module.is_concatenated:
            return first[:, 0::2], first[:, 1::2]
        width = first.shape[1] // 2
        return first[:, :width], first[:, width:]

    first, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    if module.is_transposed:
        first, down = first.mT, down.mT
    if not module.has_bias:
        return ExpertTensors(*split(first), down)
    bias = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
    return ExpertTensors(*split(first), down, *split(bias), module.down_proj_bias)


def describe_mismatch(module: nn.Module) -> str:
    return f"the activation of {type(module).__name__} matches none that moemesh's kernels have"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _checked_activation(module: nn.Module) -> tuple[Any, ...] | None:
    activation = activation_of(module)
    if activation is None:
        warnings.warn(f"{describe_mismatch(module)}, so it runs on grouped_mm", stacklevel=1)
        return None
    return tuple(activation)


def apply_experts(
    module: Any,
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
) -> Tensor:
    """Puts what the module's flags ask for around `run`, which is moe_experts on its weights."""
    if getattr(module, "_is_expert_parallel", False):
        ids = ids.masked_fill(ids == module.num_experts, -1)
    if getattr(module, "has_post_expert_norm", False):
        # The norm comes before the weighting, so each slot runs as a token of its own.
        slots = ids.reshape(-1, 1)
        rows = run(x.repeat_interleave(ids.shape[1], dim=0), slots, x.new_ones(slots.shape))
        normed: Tensor = module._apply_post_expert_norm(rows, slots.flatten().clamp(min=0))
        return (normed.view(*ids.shape, x.shape[1]) * weights.unsqueeze(-1)).sum(1).to(x.dtype)
    return run(x, ids, weights)


def experts_forward(
    module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The function behind experts_implementation="moemesh"."""
    activation = _checked_activation(module)
    if activation is None:
        return grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)

    def run(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        weights_and_biases = tensors_of(module)[:6]
        return _ops.experts(x, ids, weights, *weights_and_biases, *activation)

    return apply_experts(module, run, hidden_states, top_k_index, top_k_weights)
