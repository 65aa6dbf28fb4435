"""The form of each op for weights that rank 0 has spread over the ranks that it leads."""

from __future__ import annotations

from . import cpp
from .model import Api, Op

NAMESPACE = "moemesh::api::led"


def _signature(op: Op, tail: str) -> str:
    parameters = [cpp.out_parameter(op), *cpp.parameters(op.args)]
    return cpp.wrap(f"void {op.name}(", parameters, ")" + tail)


def header(api: Api) -> str:
    declarations = (_signature(op, ";") for op in api.ops if op.can_be_led)
    return cpp.header(['"moemesh/ops.h"'], NAMESPACE, declarations)


def _order_and_task(op: Op) -> str:
    paths = [
        f"{arg.name}.{field.name}" if arg.type.fields else arg.name
        for arg in op.args
        for field in arg.type.fields or (arg,)
    ]
    return "\n".join(
        [
            _signature(op, " {"),
            f'  dist::Order order("{op.name}");',
            *(f"  order << {path};" for path in paths),
            "  order.run_into(out);",
            "}",
            "",
            f'const dist::RegisterTask {op.name}_task("{op.name}", [](auto& given) {{',
            *(f"  {arg.type.cpp} {arg.name} = {{}};" for arg in op.args),
            *(f"  given >> {path};" for path in paths),
            cpp.wrap(f"  return moemesh::{op.name}(", cpp.names(op.args), ");"),
            "});",
        ]
    )


def source(api: Api) -> str:
    functions = (_order_and_task(op) for op in api.ops if op.can_be_led)
    return cpp.source(['"api/led_ops.h"', '"dist/orders.h"'], NAMESPACE, functions)
