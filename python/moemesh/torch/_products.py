"""matmul and grouped_matmul."""

from typing import Any

import torch
from torch import Tensor

from ._held import Weight, shape_of
from ._operator import Arguments, Operator, like


def matmul(x: Tensor, y: Weight, transpose_x: bool = False, transpose_y: bool = False) -> Tensor:
    """As mm.matmul. With `transpose_y`, y may be packed or quantised, and is then a constant."""
    out: Tensor = _matmul(x, y, transpose_x, transpose_y)
    return out


def grouped_matmul(x: Tensor, ids: Tensor, w: Weight) -> Tensor:
    """As mm.grouped_matmul. A `w` that is an mm.Tensor is a constant."""
    y: Tensor = _grouped_matmul(x, ids, w)
    return y


def _fake_matmul(x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    y = x.new_empty(shape_of(y))
    left = x.mT if transpose_x and x.ndim > 1 else x
    right = y.mT if transpose_y and y.ndim > 1 else y
    return x.new_empty(torch.matmul(left, right).shape)


def _fake_grouped_matmul(x: Tensor, ids: Tensor, w: Tensor) -> Tensor:
    return x.new_empty((*ids.shape, shape_of(w)[1]))


def _product(name: str, operands: str, flags: str, weight: str, fake: Any) -> Operator:
    grad_op = Operator(
        f"{name}_grad",
        f"({operands}, Tensor out_grad{flags}, bool frozen=False) -> Tensor[]",
        lambda x, frozen, **rest: like(x, None if frozen else rest[weight]),
    )

    def gradients(arguments: Arguments, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
        found = grad_op(**arguments, out_grad=grad, frozen=weight not in wanted)
        return dict(zip(("x", weight), found, strict=False))

    return Operator(name, f"({operands}{flags}) -> Tensor", fake, gradients)


_TRANSPOSES = ", bool transpose_x=False, bool transpose_y=False"
_matmul = _product("matmul", "Tensor x, Tensor y", _TRANSPOSES, "y", _fake_matmul)
_grouped_matmul = _product(
    "grouped_matmul", "Tensor x, Tensor ids, Tensor w", "", "w", _fake_grouped_matmul
)
