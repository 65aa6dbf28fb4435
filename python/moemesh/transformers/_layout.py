"""How an experts module of transformers arranges its parameters."""

from dataclasses import dataclass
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


def _halves(both: Tensor, concatenated: bool) -> tuple[Tensor, ...]:
    return both.chunk(2, 1) if concatenated else torch.unflatten(both, 1, (-1, 2)).unbind(2)


def split_gate_and_up(module: Any, both: Tensor | None) -> tuple[Tensor | None, ...]:
    """Views of [E, 2I, ...]."""
    return (None, None) if both is None else _halves(both, module.is_concatenated)


@dataclass(frozen=True)
class Arrangement:
    """How one parameter holds its projections."""

    concatenated: bool = True
    transposed: bool = False

    def join(self, parts: list[Tensor]) -> Tensor:
        """From the projections' weights or biases back to that parameter."""
        if len(parts) == 1:
            whole = parts[0]
        else:
            whole = (
                torch.cat(parts, 1) if self.concatenated else torch.stack(parts, 2).flatten(1, 2)
            )
        return whole.mT if self.transposed and whole.ndim == 3 else whole

    def split(self, whole: Tensor, count: int) -> tuple[Tensor, ...]:
        """The way back, as views."""
        whole = whole.mT if self.transposed else whole
        return (whole,) if count == 1 else _halves(whole, self.concatenated)


def arrangement_of(module: Any) -> Arrangement:
    return Arrangement(module.is_concatenated, is_transposed(module))
