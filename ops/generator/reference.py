"""The reference page, with a section for each op."""

from __future__ import annotations

from . import cpp
from .model import Api, Arg, Op

INTRODUCTION = """\
<!-- Generated from ops/*.yaml. Edit those, then build the target update_op_reference. -->
# Op reference

The arguments of every op. [operators.md](operators.md) has the rules that all of them follow.
In Python the fields of an option struct are keyword arguments. In C++ a value such as
`"sqrt_softplus"` is `Score::SqrtSoftplus`, and `{}` stands for `None`. A `Weight` is a
`Tensor` that may also be quantised or packed. Every op takes
[`out`](operators.md#results-in-your-own-memory) too.
"""


def _row(arg: Arg) -> str:
    kind = ", ".join(f'`"{value}"`' for value in arg.type.values) or f"`{arg.type.name}`"
    value = None if arg.default == [] else arg.default
    default = f'`"{value}"`' if isinstance(value, str) else f"`{value}`"
    return f"| `{arg.name}` | {kind} | {default if arg.has_default else ''} | {_text(arg.doc)} |"


def _text(doc: str) -> str:
    return doc.replace("*", r"\*").replace("|", r"\|")


def _section(op: Op) -> str:
    head = f"{cpp.result_type(op)} {op.name}("
    declaration = cpp.wrap(head, cpp.parameters(op.args, with_defaults=True), ");")
    lines = [f"## {op.name}", "", _text(op.doc), "", "```cpp", declaration, "```", ""]
    lines += ["| Argument | Type | Default | Meaning |", "|---|---|---|---|"]
    lines += [*map(_row, op.flat_args), ""]
    lines += [f"- Returns `{output.name}`: {_text(output.full_doc)}" for output in op.outputs]
    if op.backward:
        lines.append(f"- Gradient: {', '.join(f'[`{name}`](#{name})' for name in op.backward)}.")
    if op.can_submit:
        lines.append(f"- `submit_{op.name}` takes the same arguments and runs in the background.")
    if op.in_c:
        lines.append(f"- In [C](c-api.md) it is `moemesh_{op.name}`.")
    if op.spmd_rule is None:
        lines.append("- It has no sharding rule, so on a mesh its inputs are replicated.")
    return "\n".join(lines) + "\n"


def page(api: Api) -> str:
    return "\n".join([INTRODUCTION, *map(_section, api.ops)])
