"""How names, types and calls are spelt in C++."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .model import Arg, Op, camel_case

COLUMNS = 100


def wrap(head: str, items: Iterable[str], tail: str) -> str:
    """`head`, the items with commas, and `tail`, broken into lines that fit."""
    indent = " " * (len(head) - len(head.lstrip()) + 4)
    pieces = [f"{item}," for item in items] or [","]
    pieces[-1] = pieces[-1][:-1] + tail
    lines = [head + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + 1 + len(piece) > COLUMNS:
            lines.append(indent + piece)
        else:
            lines[-1] += " " + piece
    return "\n".join(lines)


def default_value(arg: Arg) -> str:
    value = arg.default
    if value is None:
        return "{}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return f"{arg.type.cpp}::{camel_case(value)}"
    if isinstance(value, list):
        return "{" + ", ".join(map(str, value)) + "}"
    return str(value) if arg.type.name == "int" else f"{float(value)!r}F"


def parameters(args: Iterable[Arg], with_defaults: bool = False) -> list[str]:
    return [
        (
            f"const {arg.type.cpp}& {arg.name}"
            if arg.type.by_reference
            else f"{arg.type.cpp} {arg.name}"
        )
        + (f" = {default_value(arg)}" if with_defaults and arg.has_default else "")
        for arg in args
    ]


def names(args: Iterable[Arg]) -> list[str]:
    return [arg.name for arg in args]


def result_type(op: Op) -> str:
    return "Tensor" if len(op.outputs) == 1 else f"{camel_case(op.name)}Result"


def kernel_type(op: Op) -> str:
    return f"kernel::{camel_case(op.kernel)}"


def out_parameter(op: Op) -> str:
    return f"const {result_type(op)}& out"


def read_arguments(op: Op, source: Callable[[Arg], str]) -> list[str]:
    """Lines that make each of the op's arguments from a front end's, through a local `read`."""

    def value(arg: Arg) -> str:
        return f'read.{arg.type.reader}("{arg.name}", {source(arg)})'

    lines = []
    for arg in op.args:
        if arg.type.fields:
            fields = [f"      .{field.name} = {value(field)}," for field in arg.type.fields]
            lines += [f"  const {arg.type.cpp} {arg.name}{{", *fields, "  };"]
        else:
            lines.append(f"  const auto& {arg.name} = {value(arg)};")
    return lines


def signature(op: Op, tail: str) -> str:
    return wrap(f"{result_type(op)} {op.name}(", parameters(op.args), ")" + tail)


def source(includes: Iterable[str], namespace: str, blocks: Iterable[str]) -> str:
    """A whole file. An include is given with its quotes or angle brackets."""
    return "\n\n".join(
        [
            "// Generated from ops/*.yaml. Edit those, not this.",
            "\n".join(f"#include {name}" for name in includes),
            f"namespace {namespace} {{",
            *blocks,
            f"}}  // namespace {namespace}\n",
        ]
    )


def header(includes: Iterable[str], namespace: str, blocks: Iterable[str]) -> str:
    return "#pragma once\n" + source(includes, namespace, blocks)
