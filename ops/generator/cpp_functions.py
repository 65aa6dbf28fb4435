"""The public C++ functions. Each runs its op, or records it if its thread is recording."""

from __future__ import annotations

from . import cpp
from .model import Api, Op


def _function(number: int, op: Op) -> str:
    args = cpp.names(op.args)
    outs = [f"out.{output.name}" for output in op.outputs] if op.outputs[1:] else ["out"]
    parameters = [cpp.out_parameter(op), *cpp.parameters(op.args)]
    results = (f"std::move(results[{index}])" for index in range(len(outs)))
    return "\n".join(
        [
            cpp.signature(op, " {"),
            cpp.wrap(f"  return {op.name}_out({{}}, ", args, ");"),
            "}",
            "",
            cpp.wrap(f"{cpp.result_type(op)} {op.name}_out(", parameters, ") {"),
            f"  Tensor results[{len(outs)}];",
            cpp.wrap(f"  api::call({number}, api::ArgumentWriter(", args + outs, "), results);"),
            cpp.wrap("  return {", results, "};"),
            "}",
        ]
    )


def _submit_function(op: Op) -> str:
    inputs = (f"&{path}" for path in op.tensor_paths)
    args = cpp.names(op.args)
    parameters = cpp.parameters(op.args)
    return "\n".join(
        [
            cpp.wrap(f"Pending submit_{op.name}(", parameters, ") {"),
            cpp.wrap(f"  return submit_{op.name}_out({{}}, ", args, ");"),
            "}",
            "",
            cpp.wrap(f"Pending submit_{op.name}_out(", [cpp.out_parameter(op), *parameters], ") {"),
            cpp.wrap(f'  api::require_local("submit_{op.name}", {{', inputs, "});"),
            cpp.wrap(f"  return submit([=] {{ return {op.name}_out(out, ", args, "); });"),
            "}",
        ]
    )


def source(api: Api) -> str:
    functions = (_function(number, op) for number, op in enumerate(api.ops))
    submits = (_submit_function(op) for op in api.ops if op.can_submit)
    return cpp.source(['"moemesh/ops.h"', '"api/call.h"'], "moemesh", [*functions, *submits])
