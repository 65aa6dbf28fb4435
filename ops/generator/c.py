"""The ops of the C interface: their header, and the functions that hand over to C++."""

from __future__ import annotations

import re

from . import cpp
from .model import Api, Arg, Op, Type

HEAD = """\
/* Generated from the ops' YAML. Edit that, not this. Include moemesh/c_api.h to get these.
 *
 * Results go into the arrays that come last. They must have the result's shape and dtype, and may
 * have any strides.
 *
 * Each op has a twin that records it. Its last arguments each point to a placeholder to write to,
 * or to null, which a new placeholder then replaces. */
#ifndef MOEMESH_C_OPS_H
#define MOEMESH_C_OPS_H

#include "moemesh/c_api.h"

#ifdef __cplusplus
extern "C" {
#endif
/* NOLINTBEGIN(modernize-use-nullptr): this is C. */"""

TAIL = """\
/* NOLINTEND(modernize-use-nullptr) */
#ifdef __cplusplus
}
#endif

#endif
"""


def _constant(kind: Type, value: str) -> str:
    return "MOEMESH_" + re.sub("(?<=.)(?=[A-Z])", "_", kind.name).upper() + "_" + value.upper()


def _enum(kind: Type) -> str:
    return cpp.wrap("enum { ", (_constant(kind, value) for value in kind.values), " };")


def _default(arg: Arg) -> str:
    if arg.default is None:
        return "NULL" if arg.type.is_tensor else "HUGE_VAL"
    if isinstance(arg.default, str):
        return _constant(arg.type, arg.default)
    return str(int(arg.default) if isinstance(arg.default, bool) else arg.default)


def _options_type(op: Op) -> str:
    return f"moemesh_{op.name}_options"


def _options(op: Op) -> str:
    """Every field takes 8 bytes, so that no new one can hide in an older struct's padding."""
    name = _options_type(op)
    fields = [arg for arg in op.flat_args if arg.has_default]
    lines = [f"typedef struct {name} {{", "  size_t size;"]
    for field in fields:
        none = " HUGE_VAL means none." if field.type.name == "float?" else ""
        lines += [f"  /* {field.doc}{none} */", f"  {field.type.c} {field.name};"]
    values = ["sizeof options", *map(_default, fields)]
    return "\n".join(
        [
            *lines,
            f"}} {name};",
            "",
            f"static inline {name} {name}_default(void) {{",
            cpp.wrap(f"  const {name} options = {{", values, "};"),
            "  return options;",
            "}",
        ]
    )


def _signature(op: Op, head: str, prefix: str, tail: str, records: bool = False) -> str:
    name, out = (f"record_{op.name}", "**") if records else (op.name, "*")
    parameters = [
        "moemesh_recorder* recorder" if records else "moemesh_context* context",
        *(f"{arg.type.c} {prefix}{arg.name}" for arg in op.flat_args if not arg.has_default),
        f"const {_options_type(op)}* {prefix}options",
        *(f"const moemesh_array{out} {prefix}{output.name}" for output in op.outputs),
    ]
    return cpp.wrap(f"{head}moemesh_status moemesh_{name}(", parameters, ")" + tail)


def _declaration(op: Op) -> str:
    items = [(arg.name, arg.doc) for arg in op.flat_args if not arg.has_default]
    items += [(output.name, output.doc) for output in op.outputs]
    doc = "\n".join([f"/* {op.doc}", *(f" *   {name}: {text}" for name, text in items), " */"])
    functions = (_signature(op, "MOEMESH_API ", "", ";", records) for records in (False, True))
    return "\n".join([_options(op), "", doc, *functions])


def header(api: Api) -> str:
    declarations = (_declaration(op) for op in api.ops if op.in_c)
    return "\n\n".join([HEAD, *map(_enum, api.enums), *declarations, TAIL])


def _reading(op: Op) -> list[str]:
    def source(arg: Arg) -> str:
        return f"given.{arg.name}" if arg.has_default else f"c_{arg.name}"

    return [
        "  [[maybe_unused]] const auto given =",
        f"      read.options(c_options, {_options_type(op)}_default());",
        *cpp.read_arguments(op, source),
    ]


def _definition(op: Op, opening: str, body: list[str], records: bool = False) -> str:
    return "\n".join(
        [
            _signature(op, 'extern "C" MOEMESH_API ', "c_", " {", records),
            f"  return c_api::{opening} {{",
            *("  " + line for block in body for line in block.split("\n")),
            "  });",
            "}",
        ]
    )


def _function(number: int, op: Op) -> str:
    outs = [f'read.tensor("{output.name}", c_{output.name})' for output in op.outputs]
    body = [
        f'  const c_api::Arguments read("{op.name}", /*takes_spread=*/true);',
        *_reading(op),
        cpp.wrap(f"  const {cpp.result_type(op)} result = {{", outs, "};"),
    ]
    if op.weights:
        is_spread = " || ".join(f"c_api::is_spread(c_{arg.name})" for arg in op.weights)
        results = (
            [f"result.{output.name}" for output in op.outputs] if op.outputs[1:] else ["result"]
        )
        head = f"    return lead::call({number}, api::ArgumentWriter("
        body += [
            f"  if ({is_spread}) {{",
            cpp.wrap(head, [*cpp.names(op.args), *results], "));"),
            "  }",
        ]
    body.append(cpp.wrap(f"  moemesh::{op.name}_out(result, ", cpp.names(op.args), ");"))
    return _definition(op, "run_in(context, [&]", body)


def _recorder(op: Op) -> str:
    outs = [f'read.target("{output.name}", c_{output.name})' for output in op.outputs]
    body = [
        *_reading(op),
        cpp.wrap(f"  const {cpp.result_type(op)} targets = {{", outs, "};"),
        cpp.wrap(
            f"  const auto result = moemesh::{op.name}_out(targets, ", cpp.names(op.args), ");"
        ),
    ]
    for output in op.outputs:
        result = f"result.{output.name}" if op.outputs[1:] else "result"
        body.append(f"  read.give({result}, c_{output.name});")
    opening = f'record(recorder, "{op.name}", [&](const c_api::RecordedArguments& read)'
    return _definition(op, opening, body, records=True)


def source(api: Api) -> str:
    ops = [(number, op) for number, op in enumerate(api.ops) if op.in_c]
    functions = (text for number, op in ops for text in (_function(number, op), _recorder(op)))
    return cpp.source(['"c_api/recorder.h"', '"lead/runs.h"'], "moemesh", functions)
