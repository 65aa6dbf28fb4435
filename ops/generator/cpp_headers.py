"""The headers: public options and functions, kernel types and shape functions."""

from __future__ import annotations

from . import cpp
from .model import Api, Op, Type, camel_case


def _enum(kind: Type) -> str:
    quoted = ", ".join(f'"{value}"' for value in kind.values)
    return (
        f"enum class {kind.cpp} : uint8_t {{ {', '.join(map(camel_case, kind.values))} }};\n"
        f"constexpr std::array<std::string_view, {len(kind.values)}> value_names({kind.cpp}) {{\n"
        f"  return {{{quoted}}};\n"
        "}"
    )


def _option_struct(kind: Type) -> str:
    lines = [f"struct {kind.cpp} {{"]
    for field in kind.fields:
        lines.append(f"  /// {field.doc}")
        lines.append(f"  {field.type.cpp} {field.name} = {cpp.default_value(field)};")
    return "\n".join([*lines, "};"])


def options_header(api: Api) -> str:
    includes = ["<array>", "<cstdint>", "<optional>", "<string_view>", '"moemesh/tensor.h"']
    return cpp.header(
        includes, "moemesh", [*map(_enum, api.enums), *map(_option_struct, api.options)]
    )


def _declaration(op: Op) -> str:
    lines = []
    if len(op.outputs) > 1:
        lines.append(f"struct {cpp.result_type(op)} {{")
        lines += [f"  Tensor {output.name};  ///< {output.full_doc}" for output in op.outputs]
        lines += ["};", ""]
    lines.append(f"/// {op.doc}")
    lines += [f"/// @param {arg.name} {arg.doc}" for arg in op.args if arg.doc]
    if len(op.outputs) == 1:
        lines.append(f"/// @return {op.outputs[0].doc}")
    parameters = cpp.parameters(op.args, with_defaults=True)

    def declare(result: str, name: str) -> list[str]:
        head = f"MOEMESH_API {result} {name}"
        return [
            cpp.wrap(f"{head}(", parameters, ");"),
            "/// The same into `out`, which may have any strides and may overlap an input.",
            cpp.wrap(f"{head}_out(", [cpp.out_parameter(op), *parameters], ");"),
        ]

    lines += declare(cpp.result_type(op), op.name)
    if op.can_submit:
        lines += ["", f"/// {op.submit_doc}", *declare("Pending", f"submit_{op.name}")]
    return "\n".join(lines)


def ops_header(api: Api) -> str:
    includes = ["<vector>", '"moemesh/op_options.h"', '"moemesh/pending.h"', '"moemesh/tensor.h"']
    return cpp.header(includes, "moemesh", map(_declaration, api.ops))


def _kernel_type(op: Op) -> str:
    inputs = cpp.parameters(op.args)
    outputs = [f"const Tensor& {output.name}" for output in op.outputs]
    return "\n".join(
        [
            f"struct {camel_case(op.kernel)} {{",
            cpp.wrap("  using Plan = void (*)(workers::Plan& plan, ", inputs + outputs, ");"),
            cpp.wrap("  using Run = void (*)(", inputs + outputs, ");"),
            cpp.wrap("  using Decline = std::string (*)(", inputs, ");"),
            "};",
        ]
    )


def _field_visitor(kind: Type) -> str:
    return "\n".join(
        [
            "template <class Options, class Visit>",
            f"requires std::is_same_v<std::remove_const_t<Options>, {kind.cpp}>",
            "void for_each_field(Options& options, const Visit& visit) {",
            *(f"  visit(options.{field.name});" for field in kind.fields),
            "}",
        ]
    )


def kernels_header(api: Api) -> str:
    kernels = {op.kernel: _kernel_type(op) for op in api.ops}
    blocks = ["namespace workers {\nclass Plan;\n}", *map(_field_visitor, api.options)]
    blocks += ["namespace kernel {", *kernels.values()]
    includes = ["<string>", "<type_traits>", "<vector>", '"moemesh/op_options.h"']
    return cpp.header(includes, "moemesh", [*blocks, "}  // namespace kernel"])


def meta_header(api: Api) -> str:
    functions = {op.infer_meta.name: op.infer_meta.params for op in api.ops}
    declarations = [
        cpp.wrap(f"Specs {name}(", cpp.parameters(args), ");") for name, args in functions.items()
    ]
    declarations += [
        cpp.wrap(f"Tensor {op.name}_view(", [*cpp.parameters(op.args), "const Tensor& out"], ");")
        for op in api.ops
        if op.is_view
    ]
    return cpp.header(['"meta/spec.h"', '"moemesh/op_options.h"'], "moemesh::meta", declarations)
