"""moe_experts, moe_expert_ffn and moe_combine."""

from typing import Any

from torch import Tensor

from ._held import Held, Weight
from ._operator import Arguments, LastInLayerOperator, Operator, by_autograd, like
from ._unfused import Activation, Projection, unfused_experts

_MATRIX_NAMES = ("gate", "up", "down")
_MATRICES = "Tensor? gate, Tensor up, Tensor down"
_OPTIONS = (
    'str activation="silu", float alpha=1.0, float? clamp=None, float up_offset=0.0, '
    "Tensor? gate_bias=None, Tensor? up_bias=None, Tensor? down_bias=None, "
    "Tensor? gate_scale=None, Tensor? up_scale=None, Tensor? down_scale=None"
)


def moe_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Weight | None,
    up: Weight,
    down: Weight,
    **options: Any,
) -> Tensor:
    """As mm.moe_experts. A weight that is an mm.Tensor, in any format, is a constant.

    Only the inputs are kept for the backward pass.
    """
    y: Tensor = _experts(x, ids, weights, gate, up, down, **options)
    return y


def moe_expert_ffn(
    x: Tensor, ids: Tensor, gate: Weight | None, up: Weight, down: Weight, **options: Any
) -> Tensor:
    """As mm.moe_expert_ffn. A weight that is an mm.Tensor, in any format, is a constant."""
    expert_out: Tensor = _ffn(x, ids, gate, up, down, **options)
    return expert_out


def moe_combine(expert_out: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """As mm.moe_combine."""
    y: Tensor = _combine(expert_out, ids, weights)
    return y


def _formula(x: Tensor, ids: Tensor, weights: Tensor | None = None, **rest: Any) -> Tensor:
    gate, up, down = (
        Projection(rest[name], rest[f"{name}_bias"], rest[f"{name}_scale"])
        for name in _MATRIX_NAMES
    )
    projections = (up, down) if gate.weight is None else (gate, up, down)
    activation = Activation(*(rest[name] for name in Activation._fields))
    return unfused_experts(
        x, ids, weights, projections, activation, rest.get("weight_input", False)
    )


def _needs_formula(arguments: Arguments, wanted: set[str]) -> bool:
    """The library has no gradient for a bias, a scale, or a matrix beside a quantised one."""
    if wanted - {"x", "weights", *_MATRIX_NAMES}:
        return True
    has_held = any(isinstance(arguments[name], Held) for name in _MATRIX_NAMES)
    return has_held and not wanted.isdisjoint(_MATRIX_NAMES)


def _matrix_names(arguments: Arguments) -> list[str]:
    return [name for name in _MATRIX_NAMES if arguments[name] is not None]


def _experts_gradients(arguments: Arguments, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    if _needs_formula(arguments, wanted):
        return by_autograd(_formula, arguments, wanted, grad)
    found: dict[str, Tensor] = {}
    for names, op in (["x", "weights"], _experts_grad), (_matrix_names(arguments), _weight_grad):
        if not wanted.isdisjoint(names):
            found |= zip(names, op(**arguments, out_grad=grad), strict=True)
    return found


def _ffn_gradients(arguments: Arguments, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    if _needs_formula(arguments, wanted):
        return by_autograd(_formula, arguments, wanted, grad)
    found = _ffn_grad(**arguments, out_grad=grad, frozen=wanted == {"x"})
    return dict(zip(["x", *_matrix_names(arguments)], found, strict=False))


def _combine_gradients(arguments: Arguments, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    found = _combine_grad(**arguments, out_grad=grad)
    return dict(zip(("expert_out", "weights"), found, strict=True))


_EXPERTS = f"Tensor x, Tensor ids, Tensor weights, {_MATRICES}"
_EXPERTS_GRAD = f"({_EXPERTS}, Tensor out_grad, {_OPTIONS}, bool weight_input=False) -> Tensor[]"
_experts = LastInLayerOperator(
    "moe_experts",
    f"({_EXPERTS}, {_OPTIONS}, bool weight_input=False) -> Tensor",
    lambda x, **_: x.new_empty(x.shape),
    _experts_gradients,
)
_experts_grad = Operator(
    "moe_experts_grad", _EXPERTS_GRAD, lambda x, weights, **_: like(x, weights)
)
_weight_grad = Operator(
    "moe_experts_weight_grad", _EXPERTS_GRAD, lambda gate, up, down, **_: like(gate, up, down)
)

_ffn = Operator(
    "moe_expert_ffn",
    f"(Tensor x, Tensor ids, {_MATRICES}, {_OPTIONS}) -> Tensor",
    lambda x, ids, **_: x.new_empty((*ids.shape, x.shape[1])),
    _ffn_gradients,
)
_ffn_grad = Operator(
    "moe_expert_ffn_grad",
    f"(Tensor x, Tensor ids, {_MATRICES}, Tensor out_grad, {_OPTIONS}, bool frozen=False)"
    " -> Tensor[]",
    lambda x, gate, up, down, frozen, **_: like(x) if frozen else like(x, gate, up, down),
)

_combine = Operator(
    "moe_combine",
    "(Tensor expert_out, Tensor ids, Tensor weights) -> Tensor",
    lambda expert_out, **_: expert_out.new_empty(expert_out.shape[::2]),
    _combine_gradients,
)
_combine_grad = Operator(
    "moe_combine_grad",
    "(Tensor expert_out, Tensor ids, Tensor weights, Tensor out_grad) -> Tensor[]",
    lambda expert_out, weights, **_: like(expert_out, weights),
)
