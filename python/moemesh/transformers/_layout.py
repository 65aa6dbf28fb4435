"""How an experts module of transformers arranges its parameters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_FLAGS = ("has_gate", "has_bias", "is_transposed", "is_concatenated", "_apply_gate", "down_proj")
_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
EXPERT_PARAMETERS = (*_MATRICES, *(f"{name}_bias" for name in _MATRICES))


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' experts hook has described the module."""
    return all(hasattr(module, flag) for flag in _FLAGS)


def is_transposed(module: Any) -> bool:
    """Whether the matrices are [E, in, out]."""
    return bool(module.is_transposed or hasattr(type(module), "transposed_without_flag"))


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def split_gate_and_up(module: Any, both: Tensor | None) -> tuple[Tensor | None, ...]:
    """Views of [E, 2I, ...]."""
    if both is None:
        return None, None
    if module.is_concatenated:
        return both.chunk(2, 1)
    return torch.unflatten(both, 1, (-1, 2)).unbind(2)


def _join(parts: list[Tensor], concatenated: bool, transposed: bool) -> Tensor:
    whole = torch.cat(parts, 1) if concatenated else torch.stack(parts, 2).flatten(1, 2)
    return whole.mT if transposed and whole.ndim == 3 else whole


def joiner(module: Any) -> Callable[[list[Tensor]], Tensor]:
    """From the weights or biases of one parameter's projections back to that parameter."""
    return functools.partial(
        _join, concatenated=module.is_concatenated, transposed=is_transposed(module)
    )
