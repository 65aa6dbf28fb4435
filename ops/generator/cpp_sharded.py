"""The form of each op that takes DistTensor inputs."""

from __future__ import annotations

from . import cpp
from .model import Api, Op

NAMESPACE = "moemesh::api::sharded"


def _signature(op: Op, tail: str) -> str:
    head = f"{cpp.result_type(op)} {op.name}("
    return cpp.wrap(head, ["Call& call", *cpp.parameters(op.args)], ")" + tail)


def header(api: Api) -> str:
    includes = ['"api/call.h"', '"moemesh/ops.h"']
    return cpp.header(includes, NAMESPACE, (_signature(op, ";") for op in api.ops))


def _function(op: Op) -> str:
    unnamed = [parameter.rsplit(" ", 1)[0] for parameter in cpp.parameters(op.args)]
    head = cpp.wrap(f"{cpp.result_type(op)} {op.name}(", ["Call&", *unnamed], ") {")
    return head + '\n  fail("takes no DistTensor");\n}'


def source(api: Api) -> str:
    includes = ['"api/sharded_ops.h"', '"core/check.h"']
    return cpp.source(includes, NAMESPACE, map(_function, api.ops))
