"""The ops as Python sees them: signatures, docstrings and the type stub."""

from __future__ import annotations

import textwrap

from .model import Api, Arg, Op

IMPORTS = """\
# Generated from ops/*.yaml. Edit those, not this.
from collections.abc import Sequence
from typing import Any, Literal

from .core import Array, ArrayOrList, Pending
"""


def parameter(arg: Arg) -> str:
    if arg.default == []:
        return f"{arg.name}: {arg.type.python} | None = None"
    default = f'"{arg.default}"' if isinstance(arg.default, str) else arg.default
    return f"{arg.name}: {arg.type.python}" + (f" = {default}" if arg.has_default else "")


def _out_type(op: Op) -> str:
    arrays = ", ".join("Array | None" for _ in op.outputs)
    return arrays if len(op.outputs) == 1 else f"tuple[{arrays}] | None"


def signature(op: Op, submits: bool = False) -> str:
    # A result's class depends on all the inputs: one DistTensor among them makes it a DistTensor.
    results = ", ".join("Any | None" if output.is_optional else "Any" for output in op.outputs)
    result = results if len(op.outputs) == 1 else f"tuple[{results}]"
    parameters = ", ".join([*map(parameter, op.flat_args), "*", f"out: {_out_type(op)} = None"])
    if submits:
        return f"def submit_{op.name}({parameters}) -> Pending"
    return f"def {op.name}({parameters}) -> {result}"


def docstring(op: Op, submits: bool = False) -> str:
    if submits:
        return op.submit_doc
    args = [f"    {arg.name}: {arg.doc}" for arg in op.flat_args]
    args.append("    out: Where the results go, if not into new arrays.")
    outputs = [f"    {output.name}: {output.full_doc}" for output in op.outputs]
    return "\n".join([op.doc, "", "Args:", *args, "", "Returns:", *outputs])


def variants(api: Api) -> list[tuple[Op, bool]]:
    """Each Python function: its op, and whether it is the one that submits."""
    return [(op, False) for op in api.ops] + [(op, True) for op in api.ops if op.can_submit]


def source(api: Api) -> str:
    functions = (
        signature(*variant) + ":\n" + textwrap.indent(f'"""{docstring(*variant)}\n"""\n', "    ")
        for variant in variants(api)
    )
    return "\n".join([IMPORTS, *functions])
