"""Runs an experts module of transformers, whether its weights are torch's own or packed."""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._ops import OPERATORS
from moemesh.torch._unfused import Activation, OwnActivation, Projection, unfused_experts

from ._activation import activation_of, is_hooked, run_own_activation
from ._adapted import adapted_experts
from ._batches import on_one_batch
from ._layout import is_transposed, matrix_names, split_gate_and_up
from ._weights import LowRankSum, stored_of


def _projections_in(module: Any, name: str) -> list[Projection]:
    weight, lora_a, lora_b = getattr(module, name), None, None
    if type(weight) is LowRankSum:
        left, right = weight.left, weight.right
        lora_a, lora_b = (left.mT, right.mT) if is_transposed(module) else (right, left)
        weight = weight.weight
    bias = getattr(module, f"{name}_bias") if module.has_bias else None
    stored = stored_of(weight)
    if stored is None and is_transposed(module):
        weight = weight.mT
    if name != "gate_up_proj":
        matrix, scale = (stored.matrices[0], stored.scales[0]) if stored else (weight, None)
        return [Projection(matrix, bias, scale, lora_a, lora_b)]
    gate, up = stored.matrices if stored else split_gate_and_up(module, weight)
    gate_scale, up_scale = stored.scales if stored else (None, None)
    gate_bias, up_bias = split_gate_and_up(module, bias)
    gate_b, up_b = split_gate_and_up(module, lora_b)
    return [
        Projection(gate, gate_bias, gate_scale, lora_a, gate_b),
        Projection(up, up_bias, up_scale, lora_a, up_b),
    ]


def projections_of(module: Any) -> list[Projection]:
    """[gate,] up and down, as views of the module's parameters."""
    first, down = matrix_names(module)
    return _projections_in(module, first) + _projections_in(module, down)


def describe_mismatch(class_name: str) -> str:
    return f"the activation of {class_name} matches none that moemesh's kernels have"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_mismatch(class_name: str) -> None:
    warnings.warn(f"{describe_mismatch(class_name)}, so it runs apart, and slower", stacklevel=1)


def _activation_to_run(module: nn.Module) -> Activation | OwnActivation:
    if not is_hooked(module):
        if (activation := activation_of(module)) is not None:
            return activation
        _warn_of_mismatch(type(module).__name__)
    return functools.partial(run_own_activation, module)


def _weighted_sum(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: list[Projection],
    activation: Activation | OwnActivation,
) -> Tensor:
    for weight, *_ in projections:
        if (
            isinstance(weight, Held)
            and isinstance(held := weight.tensor, mm.DistTensor)
            and held.mesh.size > 1
        ):
            experts = functools.partial(_run_projections, activation=activation)
            y: Tensor = on_one_batch(experts, held.mesh, x, ids, weights, projections)
            return y
    return _run_projections(x, ids, weights, projections, activation)


def _run_projections(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    projections: list[Projection],
    activation: Activation | OwnActivation,
) -> Tensor:
    if not isinstance(activation, Activation):
        return unfused_experts(x, ids, weights, projections, activation)
    if projections[0].lora_a is not None or projections[-1].lora_a is not None:
        adapted: Tensor = adapted_experts(x, ids, weights, projections, activation)
        return adapted
    gate = projections[0] if len(projections) == 3 else Projection(None)
    up, down = projections[-2:]
    y: Tensor = OPERATORS["moe_experts"](
        x,
        ids,
        weights,
        gate.weight,
        up.weight,
        down.weight,
        **activation._asdict(),
        gate_bias=gate.bias,
        up_bias=up.bias,
        down_bias=down.bias,
        gate_scale=gate.scale,
        up_scale=up.scale,
        down_scale=down.scale,
    )
    return y


def experts_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The function behind experts_implementation="moemesh". It puts what the module's flags ask for
    around moe_experts on its weights."""
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    # peft computes an adapted weight when it is first read. Checkpointing needs that in one order,
    # whether or not this call measures the activation.
    projections = projections_of(module)
    activation = _activation_to_run(module)
    if getattr(module, "_is_expert_parallel", False):
        ids = ids.masked_fill(ids == module.num_experts, -1)
    if getattr(module, "has_post_expert_norm", False):
        # The norm comes before the weighting, so each slot runs as a token of its own.
        slots, tokens = ids.reshape(-1, 1), x.repeat_interleave(ids.shape[1], dim=0)
        rows = _weighted_sum(tokens, slots, x.new_ones(slots.shape), projections, activation)
        normed: Tensor = module._apply_post_expert_norm(rows, slots.flatten().clamp(min=0))
        return (normed.view(*ids.shape, x.shape[1]) * weights.unsqueeze(-1)).sum(1).to(x.dtype)
    return _weighted_sum(x, ids, weights, projections, activation)
