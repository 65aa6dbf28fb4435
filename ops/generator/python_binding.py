"""The nanobind functions: read the arguments, call C++ without the GIL, convert the results."""

from __future__ import annotations

import json
import textwrap

from . import cpp, python_stub
from .model import Api, Arg, Op


def _name(op: Op, submits: bool) -> str:
    return f"submit_{op.name}" if submits else op.name


def _function(op: Op, submits: bool) -> str:
    name = _name(op, submits)
    like = f"py_{op.args[0].name}"
    count = len(op.outputs)
    if count == 1:
        result = f"  return out.{'pending' if submits else 'result'}(0, result, {like});"
    else:
        items = (f"out.result({i}, result.{o.name}, {like})" for i, o in enumerate(op.outputs))
        result = cpp.wrap("  return nb::make_tuple(", items, ");")
    handles = [*(f"nb::handle py_{arg.name}" for arg in op.flat_args), "nb::handle py_out"]
    outs = "{" + ", ".join(f"out[{index}]" for index in range(count)) + "}"
    call = f"  const auto result = without_gil([&] {{ return moemesh::{name}_out("
    reading = [
        f'  const Arguments read("{name}");',
        *cpp.read_arguments(op, lambda arg: f"py_{arg.name}"),
        f"  const OutArgument out(read, py_out, {count});",
    ]
    running = [cpp.wrap(call, [outs, *cpp.names(op.args)], "); });"), result]
    body = reading + running if submits else _sharing_errors(op, reading, running)
    return "\n".join([cpp.wrap(f"static nb::object call_{name}(", handles, ") {"), *body, "}"])


def _sharing_errors(op: Op, reading: list[str], running: list[str]) -> list[str]:
    """Other ranks must hear of a bad argument. Once it is called, the library tells them itself."""
    tensors = (f"py_{arg.name}" for arg in op.flat_args if arg.type.is_tensor)
    return [
        "  bool is_read = false;",
        "  try {",
        *(textwrap.indent(line, "  ") for line in [*reading, "  is_read = true;", *running]),
        "  } catch (const std::exception&) {",
        cpp.wrap(f'    if (!is_read) share_error("{op.name}", {{', tensors, "});"),
        "    throw;",
        "  }",
    ]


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
        "nb::kw_only()",
        'nb::arg("out") = nb::none()',
        f"nb::sig({json.dumps(python_stub.signature(op, submits))})",
        json.dumps(python_stub.docstring(op, submits)),
    ]
    return cpp.wrap(f'  module.def("{name}", ', [f"call_{name}", *extras], ");")


def source(api: Api) -> str:
    variants = python_stub.variants(api)
    definitions = (_definition(*variant) for variant in variants)
    bind = "\n".join(["void bind_ops(nb::module_& module) {", *definitions, "}"])
    includes = ['"moemesh/ops.h"', '"arguments.h"', '"bindings.h"', '"dist.h"', '"out_argument.h"']
    return cpp.source(includes, "moemesh::python", [*(_function(*v) for v in variants), bind])
