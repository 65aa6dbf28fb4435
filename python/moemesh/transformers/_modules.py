"""The classes that a model's experts, linear layers and embeddings change to when they are packed.

Each runs on whatever parameter it holds at the time, so one that is put in a packed one's place
takes effect.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import moemesh as mm
from moemesh.torch import matmul
from moemesh.torch._held import shape_of
from moemesh.torch._operator import Operator
from moemesh.torch._unfused import Activation

from ._experts import run_experts
from ._layout import is_transposed, matrix_names
from ._weights import expand, stored_of


def take_rows(weight: mm.Tensor, rows: Any) -> mm.Tensor:
    """A copy of some rows of a GGUF tensor, still in its format."""
    return mm.from_blocks(weight.raw()[rows], weight.dtype, (len(rows), weight.shape[1]))


def _formats(*weights: Tensor) -> str:
    names = []
    for weight in weights:
        stored = stored_of(weight)
        names += stored.formats if stored else [str(weight.dtype).removeprefix("torch.")]
    return "/".join(dict.fromkeys(names))


class PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        stored = stored_of(weight := self.weight)
        if stored is None or stored.scales[0] is None:
            y = matmul(input, weight if stored is None else stored.matrices[0], False, True)
        else:
            # Before its scale, the product may be too large for float16.
            wide = matmul(input.float(), stored.matrices[0], False, True)
            y = (wide * stored.scales[0]).to(input.dtype)
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {_formats(self.weight)}"


def _expand_rows(ids: Tensor, table: mm.Tensor) -> Tensor:
    rows = ids.flatten().numpy()
    if np.any((rows < 0) | (rows >= len(table))):
        raise IndexError(f"a token id is outside 0..{len(table) - 1}")
    return expand(take_rows(table, rows), torch.float32).view(*ids.shape, table.shape[1])


_look_up = Operator(
    "look_up",
    "(Tensor ids, Tensor table) -> Tensor",
    lambda ids, table: ids.new_empty((*ids.shape, shape_of(table)[1]), dtype=torch.float32),
    function=_expand_rows,
)


class QuantizedEmbedding(nn.Embedding):
    """Expands only the rows that it is asked for."""

    def forward(self, input: Tensor) -> Tensor:
        stored = stored_of(weight := self.weight)
        if stored is None or stored.table is None:
            return super().forward(input)
        rows: Tensor = _look_up(input, stored.table)
        return rows.to(weight.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {_formats(self.weight)}"


class PackedExperts(nn.Module):
    """Goes in front of the module's own class, which stays for its flags and its norm."""

    packed_activation: Activation

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return run_experts(self, self.packed_activation, hidden_states, top_k_index, top_k_weights)

    def extra_repr(self) -> str:
        first, down = (getattr(self, name) for name in matrix_names(self))
        experts, hidden, width = down.shape
        if is_transposed(self):
            hidden, width = width, hidden
        return f"{experts} x ({hidden} -> {width} -> {hidden}), {_formats(first, down)}"


@functools.cache
def packed_experts_class(plain: type) -> type:
    return type(f"Packed{plain.__name__}", (PackedExperts, plain), {})


def packed_experts(model: nn.Module) -> list[PackedExperts]:
    return [module for module in model.modules() if isinstance(module, PackedExperts)]
