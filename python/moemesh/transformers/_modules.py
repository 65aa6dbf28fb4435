"""The classes that a model's experts, linear layers and embeddings change to when they are packed.

Each runs on whatever parameter it holds at the time, so one that is put in a packed one's place
takes effect.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

import moemesh as mm
from moemesh.torch._functions import autocast
from moemesh.torch._held import shape_of, untraced_property
from moemesh.torch._operator import Operator
from moemesh.torch._ops import OPERATORS

from ._experts import experts_forward
from ._layout import is_transposed, matrix_names
from ._stored import expand_rows
from ._weights import stored_of

_matmul = OPERATORS["matmul"]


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
        x, stored = autocast(input), stored_of(weight := self.weight)
        if stored is None or stored.scales[0] is None:
            y: Tensor = _matmul(x, weight if stored is None else stored.matrices[0], False, True)
        else:
            # Before its scale, the product may be too large for float16.
            wide = _matmul(x.float(), stored.matrices[0], False, True)
            y = (wide * stored.scales[0]).to(x.dtype)
        return y if self.bias is None else y + autocast(self.bias)

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {_formats(self.weight)}"


_look_up = Operator(
    "look_up",
    "(Tensor ids, Tensor table) -> Tensor",
    lambda ids, table: expand_rows(table, ids),
    lambda ids, table: ids.new_empty((*ids.shape, shape_of(table)[1]), dtype=torch.float32),
)


class QuantizedEmbedding(nn.Embedding):
    """Expands only the rows that it is asked for."""

    # Once torch.compile has seen a packed weight, it fails on the next module that holds it, as a
    # tied output layer does.
    _table = untraced_property(lambda self: (stored_of(self.weight), self.weight.dtype))

    def forward(self, input: Tensor) -> Tensor:
        stored, dtype = self._table
        if stored is None:
            return super().forward(input)
        rows: Tensor = _look_up(input, stored.matrices[0])
        return (rows if stored.scales[0] is None else rows * stored.scales[0]).to(dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {_formats(self.weight)}"


class PackedExperts(nn.Module):
    """Goes in front of the module's own class, which stays for its flags and its norm."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Its class has no name that pickle could find.
        return _new_packed_experts, (type(self).__bases__[-1],), self.__getstate__()  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        first, down = (getattr(self, name) for name in matrix_names(self))
        experts, hidden, width = down.shape
        if is_transposed(self):
            hidden, width = width, hidden
        return f"{experts} x ({hidden} -> {width} -> {hidden}), {_formats(first, down)}"


@functools.cache
def packed_experts_class(plain: type) -> type:
    return type(f"Packed{plain.__name__}", (PackedExperts, plain), {})


def _new_packed_experts(plain: type) -> Any:
    return object.__new__(packed_experts_class(plain))


def packed_experts(model: nn.Module) -> list[PackedExperts]:
    return [module for module in model.modules() if isinstance(module, PackedExperts)]
