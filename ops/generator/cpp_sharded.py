"""What ops on a mesh need declared, and each op's outline for infer_spmd."""

from __future__ import annotations

from . import cpp
from .model import Api, Arg, Op


def _dist_kernel(op: Op) -> str:
    outputs = [f"const Tensor& {output.name}" for output in op.outputs]
    parameters = ["const DistCall& call", *cpp.parameters(op.args), *outputs]
    return cpp.wrap(f"void {op.dist_kernel}(", parameters, ");")


def dist_kernels_header(api: Api) -> str:
    kernels = (_dist_kernel(op) for op in api.ops if op.dist_kernel)
    return cpp.header(['"api/dist_call.h"'], "moemesh::api::dist_kernel", kernels)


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


def outlines_source(api: Api) -> str:
    includes = ['"api/dist_outline.h"', '"meta/infer.h"', '"spmd/rules.h"']
    entries = [f'      {{"{op.name}", outline_{op.name}}},' for op in api.ops]
    table = ["std::vector<OutlinedOp> outlined_ops() {", "  return {", *entries, "  };", "}"]
    blocks = ["namespace {", *map(_outline, api.ops), "}  // namespace", "\n".join(table)]
    return cpp.source(includes, "moemesh::api::sharded", blocks)
