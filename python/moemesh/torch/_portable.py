"""A tensor of the library as bytes that any version of it can read: a JSON header, and the arrays
of from_blocks. The packed layouts are no file format, so it is packed again when it is read."""

import copy
import json
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import moemesh as mm

_MAGIC = b"moemesh weight 1"
_ALIGNMENT = 64
_SIDES = ("scales", "zero_points", "global_scale", "groups")
_NUMPY_DTYPES = {"bfloat16": ml_dtypes.bfloat16} | {
    name: np.dtype(name)
    for name in ("float32", "float16", "float64", "int32", "int64", "int8", "uint8")
}


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _is_plain(format: str, block: object) -> bool:
    """With scales, int8 is a format of weights."""
    return format in _NUMPY_DTYPES and block is None


def _array_of(tensor: mm.Tensor) -> NDArray[Any]:
    return tensor.numpy() if _is_plain(tensor.dtype, tensor.block) else tensor.raw()


def to_bytes(weight: mm.Tensor) -> bytearray:
    if isinstance(weight, mm.DistTensor):
        raise RuntimeError(
            "moemesh: a weight that is split over a mesh cannot be saved or exported, since no "
            "rank has all of it. Save the adapter, or the parameters that require a gradient"
        )
    # A copy joins a list's parts.
    rows = mm.unpack(weight) if weight.packed else copy.deepcopy(mm.asarray(weight))
    parts = {"raw": rows} | {name: getattr(rows, name) for name in _SIDES}
    arrays = {name: _array_of(part) for name, part in parts.items() if part is not None}
    header = {
        "format": rows.dtype,
        "shape": rows.shape,
        "block": rows.block,
        "layout": weight.layout,
        "arrays": {name: (array.dtype.name, array.shape) for name, array in arrays.items()},
    }
    text = json.dumps(header).encode()
    data = bytearray(_MAGIC + len(text).to_bytes(8, "little") + text)
    for array in arrays.values():
        data += bytes(_padded(len(data)) - len(data))
        data += array.reshape(-1).view(np.uint8).data
    data += bytes(_padded(len(data)) - len(data))
    return data


def from_bytes(data: NDArray[np.uint8]) -> mm.Tensor | None:
    """None if they are not from to_bytes. A weight that was not packed views them."""
    start = len(_MAGIC) + 8
    if data[: len(_MAGIC)].tobytes() != _MAGIC:
        return None
    end = start + int.from_bytes(data[len(_MAGIC) : start].tobytes(), "little")
    header = json.loads(data[start:end].tobytes())
    arrays: dict[str, Any] = {}
    for name, (dtype, shape) in header["arrays"].items():
        arrays[name] = np.ndarray(shape, _NUMPY_DTYPES[dtype], data, _padded(end))
        end = _padded(end) + arrays[name].nbytes
    raw = arrays.pop("raw")
    if _is_plain(header["format"], header["block"]):
        rows = mm.asarray(raw)
    else:
        rows = mm.from_blocks(
            raw, header["format"], header["shape"], block=header["block"], **arrays
        )
    return rows if header["layout"] == "strided" else mm.pack(rows, header["layout"])
