"""The public C++ functions: each is the dense steps, or hands over to its distributed form."""

from __future__ import annotations

from . import cpp
from .model import Api, Op


def _function(op: Op) -> str:
    args = cpp.names(op.args)
    prepared = [f"call.prepare({a.name})" if a.type.by_reference else a.name for a in op.args]
    outputs = [f"outputs[{index}]" for index in range(len(op.outputs))]
    infer = f"  const meta::Specs specs = meta::{op.infer_meta.name}("
    outs = [f'{{"out {output.name}", &out.{output.name}}}' for output in op.outputs]
    parameters = [cpp.out_parameter(op), *cpp.parameters(op.args)]
    inputs = (f"&{path}" for path in op.tensor_paths)
    counting = [f"  call.trace_experts(ids, {op.weights[-1].name});"] if op.takes_experts else []
    return "\n".join(
        [
            cpp.signature(op, " {"),
            cpp.wrap(f"  return {op.name}_out({{}}, ", args, ");"),
            "}",
            "",
            cpp.wrap(f"{cpp.result_type(op)} {op.name}_out(", parameters, ") try {"),
            cpp.wrap("  const Tensor* const inputs[] = {", inputs, "};"),
            cpp.wrap("  const api::Out outs[] = {", outs if outs[1:] else ['{"out", &out}'], "};"),
            f'  api::Call call("{op.name}", inputs, outs);',
            *counting,
            "  if (call.is_distributed()) {",
            "    return api::in_step(call, [&] {",
            cpp.wrap(f"      return api::sharded::{op.name}(call, ", args, ");"),
            "    });",
            "  }",
            cpp.wrap(infer, cpp.names(op.infer_meta.params), ");"),
            cpp.wrap(f"  const auto run = call.select<{cpp.kernel_type(op)}>(", args, ");"),
            "  api::Outputs outputs = call.allocate(specs);",
            cpp.wrap("  run(", prepared + outputs, ");"),
            "  call.finish(outputs);",
            cpp.wrap("  return {", (f"std::move({output})" for output in outputs), "};"),
            "} catch (const std::exception&) {",
            f'  api::rethrow_naming("{op.name}");',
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
    includes = ['"moemesh/ops.h"', '"api/call.h"', '"api/sharded_ops.h"', '"meta/infer.h"']
    submits = (_submit_function(op) for op in api.ops if op.can_submit)
    return cpp.source(includes, "moemesh", [*map(_function, api.ops), *submits])
