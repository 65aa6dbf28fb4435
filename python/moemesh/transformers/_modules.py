"""The modules that take the place of a model's experts, linear layers and embeddings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import moemesh as mm

from ._activation import Activation
from ._experts import ExpertTensors, apply_experts
from ._ops import PackedCall, refuse_saving

_PROJECTIONS = ("gate_up_proj", "up_proj", "down_proj")
EXPERT_PARAMETERS = (*_PROJECTIONS, *(f"{name}_bias" for name in _PROJECTIONS))


def expand(weight: mm.Tensor, dtype: torch.dtype, factor: float = 1) -> Tensor:
    return torch.from_numpy(mm.dequantize(weight)).mul_(factor).to(dtype)


def take_rows(weight: mm.Tensor, rows: Any) -> mm.Tensor:
    """A copy of some rows of a GGUF tensor, still in its format."""
    return mm.from_blocks(weight.raw()[rows], weight.dtype, (len(rows), weight.shape[1]))


class _PackedModule(nn.Module):
    def __init__(self, call: PackedCall, description: str) -> None:
        super().__init__()
        self.call = call
        self.description = description
        self.register_state_dict_pre_hook(refuse_saving)  # type: ignore[no-untyped-call]
        self.eval()

    def extra_repr(self) -> str:
        return self.description


class PackedLinear(_PackedModule):
    def __init__(
        self, weight: mm.Tensor, bias: nn.Parameter | None, dtype: torch.dtype, factor: float = 1
    ) -> None:
        def product(dtype: torch.dtype, x: Tensor) -> Tensor:
            if factor == 1:
                y: Tensor = mm.matmul(x, weight, False, True)
                return y
            # Before its factor, the product may be too large for float16.
            wide: Tensor = mm.matmul(x.float(), weight, False, True)
            return wide.mul_(factor).to(dtype)

        self.out_features, self.in_features = weight.shape
        description = f"{self.in_features} -> {self.out_features}, {weight.dtype}"
        super().__init__(PackedCall(product, self.out_features), description)
        self.expand = PackedCall(lambda dtype: expand(weight, dtype, factor), self.in_features)
        self.dtype = dtype
        self.bias = bias

    @property
    def weight(self) -> Tensor:
        """An expanded copy, for the few models that read a layer's weight themselves."""
        return self.expand.function(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        y = self.call.run(x.dtype, x)
        return y if self.bias is None else y + self.bias


class QuantizedEmbedding(_PackedModule):
    """Expands only the rows that it is asked for."""

    like: Tensor

    def __init__(self, table: mm.Tensor, dtype: torch.dtype) -> None:
        count, width = table.shape

        def look_up(dtype: torch.dtype, ids: Tensor) -> Tensor:
            rows = ids.flatten().numpy()
            if np.any((rows < 0) | (rows >= count)):
                raise IndexError(f"a token id is outside 0..{count - 1}")
            return expand(take_rows(table, rows), dtype).view(*ids.shape[:-1], width)

        super().__init__(PackedCall(look_up, width), f"{count}, {width}, {table.dtype}")
        self.num_embeddings, self.embedding_dim = count, width
        # A buffer follows model.to(dtype).
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.call.run(self.like.dtype, ids.unsqueeze(-1))


class PackedExperts(_PackedModule):
    """Takes over from `source`, which stays for its flags and its norm."""

    def __init__(self, source: nn.Module, tensors: ExpertTensors, activation: Activation) -> None:
        gate, up, down = tensors[:3]
        options = activation._asdict() | dict(zip(tensors._fields[3:], tensors[3:], strict=True))

        def run(dtype: torch.dtype, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            y = mm.moe_experts(x, ids, weights, gate, up, down, **options)
            return y if isinstance(y, Tensor) else from_dlpack(y.full())

        self.num_experts, width, hidden = up.shape
        formats = "/".join(dict.fromkeys([up.dtype, down.dtype]))
        description = f"{self.num_experts} x ({hidden} -> {width} -> {hidden}), {formats}"
        super().__init__(PackedCall(run, hidden), description)
        self.source = source

    def free_source_weights(self) -> None:
        for name in EXPERT_PARAMETERS:
            if hasattr(self.source, name):
                delattr(self.source, name)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.call.run(x.dtype, x, ids, weights)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return apply_experts(self.source, self._run, hidden_states, top_k_index, top_k_weights)


def packed_experts(model: nn.Module) -> list[PackedExperts]:
    return [module for module in model.modules() if isinstance(module, PackedExperts)]
