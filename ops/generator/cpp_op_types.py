"""The table of ops that programs refer to by number: see src/api/op_type.h."""

from __future__ import annotations

from . import cpp
from .model import Api, Function, Op, camel_case


def _call(prefix: str, function: Function) -> str:
    return f"{prefix}::{function.name}({', '.join(cpp.names(function.params))})"


def _struct(op: Op) -> str:
    """The op's arguments by name, and its hand-written functions applied to them."""
    inputs = cpp.names(op.args)
    everything = inputs + [output.name for output in op.outputs]
    lines = [
        f"struct {camel_case(op.name)} {{",
        f"  using Kernel = {cpp.kernel_type(op)};",
        "  ArgumentReader read;",
    ]
    for arg in op.args:
        if arg.type.is_tensor:
            lines.append(f"  const Tensor& {arg.name} = read.tensor();")
        else:
            lines.append(f"  {arg.type.cpp} {arg.name} = read.value<{arg.type.cpp}>();")
    lines += [f"  const Tensor& {output.name} = read.tensor();" for output in op.outputs]

    def method(head: str, call: str) -> None:
        lines.extend([f"  {head} const {{", call, "  }"])

    method("meta::Specs infer()", f"    return {_call('meta', op.infer_meta)};")
    if op.spmd_rule:
        method("spmd::Signature rule()", f"    return {_call('spmd::rules', op.spmd_rule)};")
    if op.is_view:
        method("Tensor view()", cpp.wrap(f"    return meta::{op.name}_view(", everything, ");"))
    if op.dist_kernel:
        call = cpp.wrap(f"    dist_kernel::{op.dist_kernel}(call, ", everything, ");")
        method("void exchange(const DistCall& call)", call)
    method(
        "void plan_by(Kernel::Plan run, workers::Plan& plan)",
        cpp.wrap("    run(plan, ", everything, ");"),
    )
    method("void launch(Kernel::Run run)", cpp.wrap("    run(", everything, ");"))
    method("std::string decline_by(Kernel::Decline run)", cpp.wrap("    return run(", inputs, ");"))
    return "\n".join([*lines, "};"])


def _entry(number: int, op: Op) -> str:
    tensors = [arg for arg in op.flat_args if arg.type.is_tensor]
    places = {arg.name: place for place, arg in enumerate(tensors)}
    inputs = (f'{{"{arg.name}", {str(arg in op.weights).lower()}}}' for arg in tensors)
    outputs = []
    for output in op.outputs:
        as_out = f"out {output.name}" if op.outputs[1:] else "out"
        gradient_of = places[output.name.removesuffix("_grad")] if op.is_backward else -1
        inplace = ", ".join(str(places[name]) for name in output.inplace)
        outputs.append(f'{{"{output.name}", "{as_out}", {gradient_of}, {{{inplace}}}}}')
    lines = [
        f"      with_functions<{camel_case(op.name)}>({number}, {{",
        f'          .name = "{op.name}",',
        cpp.wrap("          .inputs = {", inputs, "},"),
        cpp.wrap("          .outputs = {", outputs, "},"),
    ]
    if op.is_backward:
        lines.append("          .is_backward = true,")
    if op.takes_experts:
        lines.append(f"          .ids = {places['ids']}, .stack = {places[op.weights[-1].name]},")
    return "\n".join([*lines, "      }),"])


def source(api: Api) -> str:
    table = [
        "const std::vector<OpType>& op_types() {",
        "  static const auto& types = *new std::vector<OpType>{  // Outlives calls at exit.",
        *(_entry(number, op) for number, op in enumerate(api.ops)),
        "  };",
        "  return types;",
        "}",
    ]
    includes = ['"api/op_type.h"', '"api/dist_kernels.h"', '"meta/infer.h"', '"spmd/rules.h"']
    structs = ["namespace {", *map(_struct, api.ops), "}  // namespace"]
    return cpp.source(includes, "moemesh::api", [*structs, "\n".join(table)])
