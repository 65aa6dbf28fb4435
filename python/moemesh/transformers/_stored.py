"""What the library holds of one parameter, and how any of its rows are read."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._operator import to_torch

from ._layout import Arrangement


def expand(weight: mm.Tensor, dtype: torch.dtype, factor: float = 1) -> Tensor:
    return to_torch(mm.dequantize(weight)).mul_(factor).to(dtype)


def expand_range(weight: mm.Tensor, first: int, end: int) -> Tensor:
    """weight[first:end] in float32. Ranks read a weight on a mesh together, and so all of it."""
    if isinstance(weight, mm.DistTensor):
        return expand(weight, torch.float32)[first:end]
    unit = weight.granule(0)
    start = first - first % unit
    return expand(weight[start : end + -end % unit], torch.float32)[first - start : end - start]


def expand_rows(weight: mm.Tensor, rows: Tensor) -> Tensor:
    """weight[rows] in float32, for rows of any shape and none of them negative."""
    numbers = rows.numpy().reshape(-1)
    if np.any((numbers < 0) | (numbers >= len(weight))):
        raise IndexError(f"a token id or a row's number is outside 0..{len(weight) - 1}")
    if isinstance(weight, mm.DistTensor):
        return expand(weight, torch.float32)[rows]
    values = np.empty((len(numbers), *weight.shape[1:]), np.float32)
    unit, order = weight.granule(0), np.argsort(numbers)
    bands, starts = np.unique(numbers[order] // unit, return_index=True)
    for band, places in zip(bands.tolist(), np.split(order, starts[1:]), strict=False):
        expanded = mm.dequantize(weight[band * unit : (band + 1) * unit])
        values[places] = expanded[numbers[places] % unit]
    return torch.from_numpy(values).view(*rows.shape, *weight.shape[1:])


@dataclass(frozen=True)
class Stored:
    """A matrix, or the experts' gate and up."""

    matrices: tuple[Held, ...]
    # For each matrix: a number, one for each expert, or None.
    scales: tuple[Any, ...]
    arrangement: Arrangement = field(default_factory=Arrangement)

    def values(self, rows: slice | Tensor) -> Tensor:
        """Some of the first dim in float32: a range, or a vector of indices."""
        read = (
            functools.partial(expand_rows, rows=rows)
            if isinstance(rows, Tensor)
            else functools.partial(expand_range, first=rows.start, end=rows.stop)
        )
        matrices = [read(matrix.tensor) for matrix in self.matrices]
        for matrix, scale in zip(matrices, self.scales, strict=True):
            if scale is not None:
                matrix.mul_(scale[rows].view(-1, 1, 1) if isinstance(scale, Tensor) else scale)
        return self.arrangement.join(matrices).contiguous()

    @property
    def formats(self) -> list[str]:
        return [matrix.tensor.dtype for matrix in self.matrices]

    @property
    def nbytes(self) -> int:
        tensors = [held.tensor for held in self.matrices]
        return sum(
            (one.local() if isinstance(one, mm.DistTensor) else one).nbytes for one in tensors
        )


torch.serialization.add_safe_globals([Stored, Arrangement])
