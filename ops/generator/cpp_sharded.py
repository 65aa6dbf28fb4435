"""The form of each op that takes DistTensor inputs, and its outline for infer_spmd."""

from __future__ import annotations

from . import cpp
from .model import Api, Arg, Op

NAMESPACE = "moemesh::api::sharded"


def _signature(op: Op, tail: str) -> str:
    head = f"{cpp.result_type(op)} {op.name}("
    return cpp.wrap(head, ["Call& call", *cpp.parameters(op.args)], ")" + tail)


def _dist_kernel(op: Op) -> str:
    outputs = [f"const Tensor& {output.name}" for output in op.outputs]
    first = ["const DistCall& call", f"{cpp.kernel_type(op)}::Run run"]
    return cpp.wrap(f"void {op.dist_kernel}(", first + cpp.parameters(op.args) + outputs, ");")


def header(api: Api) -> str:
    kernels = [_dist_kernel(op) for op in api.ops if op.dist_kernel]
    return cpp.header(
        ['"api/dist_call.h"', '"moemesh/ops.h"'],
        NAMESPACE,
        [
            *(_signature(op, ";") for op in api.ops),
            "namespace dist_kernel {",
            *kernels,
            "}  // namespace dist_kernel",
        ],
    )


def rules_header(api: Api) -> str:
    rules = {op.spmd_rule.name: op.spmd_rule.params for op in api.ops if op.spmd_rule}
    return cpp.header(
        ['"moemesh/op_options.h"', '"spmd/signature.h"'],
        "moemesh::spmd::rules",
        (
            cpp.wrap(f"Signature {name}(", cpp.parameters(args), ");")
            for name, args in rules.items()
        ),
    )


def _meta_call(op: Op) -> str:
    return f"meta::{op.infer_meta.name}({', '.join(cpp.names(op.infer_meta.params))})"


def _rule_call(op: Op) -> str:
    if op.spmd_rule is None:
        return "std::nullopt"
    return f"spmd::rules::{op.spmd_rule.name}({', '.join(cpp.names(op.spmd_rule.params))})"


def _members(arg: Arg) -> list[tuple[str, Arg]]:
    """The argument, or each field of an option struct, with its C++ expression."""
    return [(f"{arg.name}.{field.name}", field) for field in arg.type.fields] or [(arg.name, arg)]


def _local_arguments(op: Op) -> list[str]:
    """The kernel's arguments, where each tensor has given way to this rank's piece."""
    arguments = []
    for arg in op.args:
        places = [op.tensor_paths.index(path) for path, m in _members(arg) if m.type.is_tensor]
        if arg.type.is_tensor:
            arguments.append(f"dist.input({places[0]})")
        else:
            arguments.append(f"dist.inputs({places[0]}, {arg.name})" if places else arg.name)
    return arguments


def _kernel_call(op: Op) -> str:
    outputs = [f"dist.output({index})" for index in range(len(op.outputs))]
    head = f"    dist_kernel::{op.dist_kernel}(dist, run, " if op.dist_kernel else "    run("
    return cpp.wrap(head, _local_arguments(op) + outputs, ");")


def _gradient_steps(op: Op) -> list[str]:
    inputs = [output.name.removesuffix("_grad") for output in op.outputs]
    steps = [
        f'  dist.reshard_gradient({index}, "{name}_grad", {op.tensor_paths.index(name)});'
        for index, name in enumerate(inputs)
        if op.is_backward and name in op.tensor_paths
    ]
    return ["  // Each gradient takes its input's placements.", *steps] if steps else []


def _function(op: Op) -> str:
    members = [member for arg in op.args for member in _members(arg)]
    inputs = [f'{{"{m.name}", &{path}}}' for path, m in members if m.type.is_tensor]
    attributes = [path for path, member in members if not member.type.is_tensor]
    offer = "    const auto run = call.unless_declined(selected, "
    return "\n".join(
        [
            _signature(op, " {"),
            f"  const meta::Specs global = {_meta_call(op)};",
            cpp.wrap("  DistCall dist(call, {", inputs, "},"),
            cpp.wrap("      attribute_key(", attributes, "));"),
            "  // 1. Infer the sharding.",
            f"  dist.infer_sharding(global, [&] {{ return {_rule_call(op)}; }});",
            "  // 2. Create the outputs.",
            "  dist.create_outputs();",
            "  // 3. Infer the global shapes.",
            "  dist.set_global_shapes(global);",
            "  if (dist.is_on_mesh()) {",
            "    // 4. Select a kernel.",
            f"    const auto& selected = dist.select_kernel<{cpp.kernel_type(op)}>();",
            "    // 5. Reshard the inputs.",
            "    dist.reshard_inputs();",
            "    // 6. Prepare the data, for the CPU if the device declines this rank's pieces.",
            cpp.wrap(offer, _local_arguments(op), ");"),
            "    dist.prepare_data();",
            "    // 7. Infer the local shapes.",
            "    dist.allocate_local_outputs();",
            "    // 8. Run the dense kernel.",
            _kernel_call(op),
            "    dist.settle_choices();",
            "  }",
            *_gradient_steps(op),
            "  // 9. Return.",
            "  Outputs results = dist.finish();",
            cpp.wrap(
                "  return {", (f"std::move(results[{i}])" for i in range(len(op.outputs))), "};"
            ),
            "}",
        ]
    )


def _outline(op: Op) -> str:
    lines = [f"OpOutline outline_{op.name}(NamedArguments& given) {{"]
    for arg in op.args:
        lines.append(f"  {arg.type.cpp} {arg.name} = {cpp.default_value(arg)};")
        for path, member in _members(arg):
            optional = member.has_default or member.type.is_optional
            lines.append(f'  given.{"read" if optional else "require"}("{member.name}", {path});')
    names = ", ".join(f'"{output.name}"' for output in op.outputs)
    return "\n".join(
        [
            *lines,
            f"  return {{{{{names}}},",
            f"          {_meta_call(op)},",
            f"          {_rule_call(op)}}};",
            "}",
        ]
    )


def source(api: Api) -> str:
    includes = ['"api/sharded_ops.h"', '"api/dist_outline.h"', '"meta/infer.h"', '"spmd/rules.h"']
    entries = [f'      {{"{op.name}", outline_{op.name}}},' for op in api.ops]
    table = "\n".join(
        ["std::vector<OutlinedOp> outlined_ops() {", "  return {", *entries, "  };", "}"]
    )
    return cpp.source(
        includes,
        NAMESPACE,
        [
            *map(_function, api.ops),
            "namespace {",
            *map(_outline, api.ops),
            "}  // namespace",
            table,
        ],
    )
