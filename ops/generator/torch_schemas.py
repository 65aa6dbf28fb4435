"""The ops as torch's dispatcher declares them: a table that moemesh.torch makes operators of."""

from __future__ import annotations

import json

from .model import Api, Arg, Op

HEADER = """\
# Generated from ops/*.yaml. Edit those, not this.
from typing import NamedTuple


class Schema(NamedTuple):
    arguments: str
    outputs: tuple[str, ...]
    # The arguments that may be packed or quantised.
    weights: tuple[str, ...]
    backward: tuple[str, ...]

"""


def _parameter(arg: Arg) -> str:
    # torch spells the other types as the YAML does.
    spelling = "str" if arg.type.values else arg.type.name.replace("Weight", "Tensor")
    if not arg.has_default:
        return f"{spelling} {arg.name}"
    default = json.dumps(arg.default) if isinstance(arg.default, str) else arg.default
    return f"{spelling} {arg.name}={default}"


def _entry(op: Op) -> str:
    fields = (
        ", ".join(map(_parameter, op.flat_args)),
        tuple(output.name for output in op.outputs),
        tuple(weight.name for weight in op.weights),
        op.backward,
    )
    return "\n".join([f"    {op.name!r}: Schema(", *(f"        {f!r}," for f in fields), "    ),"])


def source(api: Api) -> str:
    return "\n".join([HEADER, "SCHEMAS = {", *map(_entry, api.ops), "}", ""])
