"""The nanobind functions: read the arguments, call C++ without the GIL, convert the results."""

from __future__ import annotations

import json

from . import cpp, python_stub
from .model import Api, Arg, Op


def _read(arg: Arg) -> list[str]:
    def value(of: Arg) -> str:
        return f'read.{of.type.reader}("{of.name}", py_{of.name})'

    if not arg.type.fields:
        return [f"  const auto {arg.name} = {value(arg)};"]
    fields = [f"      .{field.name} = {value(field)}," for field in arg.type.fields]
    return [f"  const {arg.type.cpp} {arg.name}{{", *fields, "  };"]


def _name(op: Op, submits: bool) -> str:
    return f"submit_{op.name}" if submits else op.name


def _function(op: Op, submits: bool) -> str:
    name = _name(op, submits)
    like = f"py_{op.args[0].name}"
    if len(op.outputs) == 1:
        result = f"  return {'from_pending' if submits else 'from_tensor'}(result, {like});"
    else:
        items = (f"from_tensor(result.{output.name}, {like})" for output in op.outputs)
        result = cpp.wrap("  return nb::make_tuple(", items, ");")
    handles = (f"nb::handle py_{arg.name}" for arg in op.flat_args)
    call = f"  const auto result = without_gil([&] {{ return moemesh::{name}("
    return "\n".join(
        [
            cpp.wrap(f"static nb::object call_{name}(", handles, ") {"),
            f'  const Arguments read("{name}");',
            *(line for arg in op.args for line in _read(arg)),
            cpp.wrap(call, cpp.names(op.args), "); });"),
            result,
            "}",
        ]
    )


def _annotation(arg: Arg) -> str:
    # None passes nanobind's own check, so that the error can name the argument.
    annotation = f'nb::arg("{arg.name}").none()'
    if not arg.has_default:
        return annotation
    if arg.default in (None, []):
        return f"{annotation} = nb::none()"
    if isinstance(arg.default, list):
        return f"{annotation} = nb::make_tuple({', '.join(map(str, arg.default))})"
    return f"{annotation} = {json.dumps(arg.default)}"


def _definition(op: Op, submits: bool) -> str:
    name = _name(op, submits)
    extras = [
        *map(_annotation, op.flat_args),
        f"nb::sig({json.dumps(python_stub.signature(op, submits))})",
        json.dumps(python_stub.docstring(op, submits)),
    ]
    return cpp.wrap(f'  module.def("{name}", ', [f"call_{name}", *extras], ");")


def source(api: Api) -> str:
    variants = python_stub.variants(api)
    definitions = (_definition(*variant) for variant in variants)
    bind = "\n".join(["void bind_ops(nb::module_& module) {", *definitions, "}"])
    includes = ['"moemesh/ops.h"', '"arguments.h"', '"bindings.h"', '"convert.h"']
    return cpp.source(includes, "moemesh::python", [*(_function(*v) for v in variants), bind])
