"""An operator for each of the library's ops, with its gradient from the ops that the YAML names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import moemesh as mm

from ._fakes import FAKES
from ._following import primal_and_tangent
from ._held import Held, is_handle, shape_of
from ._operator import Arguments, Operator, stacked
from ._schemas import SCHEMAS

# By an op's name, a definition that torch differentiates: in forward mode, and where the gradient
# ops do not reach.
FORMULAS: dict[str, Callable[..., Tensor]] = {}
GRADIENT_OPS = {name for schema in SCHEMAS.values() for name in schema.backward}
# It only ranks the experts.
_WITHOUT_GRADIENT = {"select_bias"}
# These are linear in each of two inputs, so they compute their own tangents, on any weights.
_PRODUCTS = ("matmul", "grouped_matmul", "moe_combine")
_FLOATS = ("float32", "float16", "bfloat16")


def _is_quantised(value: Any) -> bool:
    """Of a handle, a tracer cannot tell."""
    if isinstance(value, list | tuple):
        return any(map(_is_quantised, value))
    tensor = value.tensor if isinstance(value, Held) else value
    return isinstance(tensor, mm.Tensor) and tensor.dtype not in _FLOATS


def inputs_of(gradient_op: str) -> list[str]:
    """For each of its outputs, the input that it is the gradient of."""
    return [output.removesuffix("_grad") for output in SCHEMAS[gradient_op].outputs]


def inputs_with_results(gradient_op: str, arguments: Arguments) -> list[str]:
    names = inputs_of(gradient_op)[: 1 if arguments.get("frozen") else None]
    return [
        name for name in names if arguments[name] is not None and not _is_quantised(arguments[name])
    ]


def _fake_gradients(name: str, **arguments: Any) -> Tensor | list[Tensor]:
    inputs = [arguments[input] for input in inputs_with_results(name, arguments)]
    results = [input.new_empty(shape_of(input)) for input in inputs]
    return results if len(SCHEMAS[name].outputs) > 1 else results[0]


def _by_autograd(
    name: str, arguments: Arguments, wanted: set[str], grad: Tensor
) -> dict[str, Tensor]:
    if name not in FORMULAS:
        raise RuntimeError(f"{name}: there is no gradient for {', '.join(sorted(wanted))}")
    if torch.is_grad_enabled():
        raise RuntimeError("moemesh has no gradients of gradients, so create_graph must be False")
    leaves = {one: stacked(arguments[one]).detach().requires_grad_() for one in sorted(wanted)}
    with torch.autocast("cpu", enabled=False), torch.enable_grad():
        constants = {one: detached(value) for one, value in arguments.items()}
        result = FORMULAS[name](**constants | leaves)
    return dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad), strict=True))


def detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.is_floating_point() else value


def _gradient_ops_reach(name: str, arguments: Arguments, wanted: set[str]) -> bool:
    """They have no gradient for a bias, a scale, or a matrix beside a quantised one."""
    schema = SCHEMAS[name]
    if wanted.difference(*map(inputs_of, schema.backward)):
        return False
    weights = [arguments[weight] for weight in schema.weights]
    has_quantised = any(is_handle(weight) or _is_quantised(weight) for weight in weights)
    return not has_quantised or wanted.isdisjoint(schema.weights)


def _gradients(
    name: str, arguments: Arguments, wanted: set[str], grad: Tensor
) -> dict[str, Tensor]:
    wanted = wanted - _WITHOUT_GRADIENT
    if not _gradient_ops_reach(name, arguments, wanted):
        return _by_autograd(name, arguments, wanted, grad)
    found: dict[str, Tensor] = {}
    for gradient_op in SCHEMAS[name].backward:
        operator, inputs = OPERATORS[gradient_op], inputs_of(gradient_op)
        if wanted.isdisjoint(inputs):
            continue
        given = arguments | {"out_grad": grad}
        if "frozen" in operator.defaults:
            given["frozen"] = wanted == {inputs[0]}
        results = operator(**given)
        results = results if len(inputs) > 1 else [results]
        found |= zip(inputs_with_results(gradient_op, given), results, strict=True)
    return found


def _tangent(name: str, arguments: Arguments) -> Tensor | None:
    if name in FORMULAS:
        return primal_and_tangent(FORMULAS[name](**arguments))[1]
    if name not in _PRODUCTS:
        raise NotImplementedError(f"{name}: there is no forward-mode derivative")
    pairs = {one: primal_and_tangent(value) for one, value in arguments.items()}
    primals = {one: primal for one, (primal, _) in pairs.items()}
    terms = [
        OPERATORS[name](**primals | {one: tangent})
        for one, (_, tangent) in pairs.items()
        if tangent is not None
    ]
    total: Tensor = functools.reduce(torch.add, terms)
    return total


def _operator(name: str) -> Operator:
    schema, function = SCHEMAS[name], getattr(mm, name).__wrapped__
    outputs, fake = schema.outputs, FAKES.get(name)
    if name == "moe_routing_topk":
        # In the order of torch.topk; opcheck cannot take an integer result first.
        outputs, routing = outputs[::-1], function
        function = lambda *args, **kwargs: routing(*args, **kwargs)[::-1]  # noqa: E731
    results = f"({', '.join(f'Tensor {output}' for output in outputs)})"
    if name in GRADIENT_OPS:
        results, fake = "Tensor[]", functools.partial(_fake_gradients, name)
    return Operator(
        name,
        f"({schema.arguments}) -> {results if len(outputs) > 1 else 'Tensor'}",
        function,
        fake,
        functools.partial(_gradients, name) if schema.backward else None,
        functools.partial(_tangent, name) if schema.backward else None,
        last_in_layer=name == "moe_experts",
    )


OPERATORS = {name: _operator(name) for name in SCHEMAS}

# An argument that is no torch tensor, as one of float32.
dequantize = Operator(
    "dequantize",
    "(Tensor like, Tensor w) -> Tensor",
    lambda like, w: mm.dequantize(w),
    lambda like, w: like.new_empty(shape_of(w), dtype=torch.float32),
)
