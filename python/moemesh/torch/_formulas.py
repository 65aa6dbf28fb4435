"""The ops as separate steps, for the derivatives that the library has no op for."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ._fakes import reshaped
from ._held import Weight
from ._ops import FORMULAS, OPERATORS, detached
from ._unfused import Activation, Projection, as_floats, unfused_experts

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def chosen_weights(ids: Tensor, x: Tensor, router: Weight, **options: Any) -> Tensor:
    """The weights that moe_routing_topk would give to the experts `ids`."""
    logits = OPERATORS["matmul"](x.float(), router, transpose_y=True)
    if options["logit_bias"] is not None:
        logits = logits + as_floats(options["logit_bias"], x)
    weights: Tensor = _SCORES[options["score"]](logits).gather(1, ids.long())
    if options["renormalize"]:
        total = weights.sum(1, keepdim=True) + options["renormalize_epsilon"]
        weights = weights / total.where(total != 0, 1)
    return weights * float(options["scale"])


def _routing(top_k: int, **arguments: Any) -> Tensor:
    constants = {name: detached(value) for name, value in arguments.items()}
    with torch.no_grad():
        _, ids = OPERATORS["moe_routing_topk"](top_k=top_k, **constants)
    return chosen_weights(ids, **arguments)


def _experts(x: Tensor, ids: Any, weights: Any = None, **rest: Any) -> Tensor:
    gate, up, down = (
        Projection(rest[name], rest[f"{name}_bias"], rest[f"{name}_scale"])
        for name in ("gate", "up", "down")
    )
    projections = (up, down) if gate.weight is None else (gate, up, down)
    activation = Activation(*(rest[name] for name in Activation._fields))
    ids = ids if isinstance(ids, Tensor) else torch.as_tensor(np.array(ids))
    weights = None if weights is None else as_floats(weights, x)
    return unfused_experts(
        x, ids, weights, projections, activation, rest.get("weight_input", False)
    )


def _of_two(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda x, y: function(x.float(), as_floats(y, x))


def _rms_norm(x: Tensor, weight: Any, epsilon: float) -> Tensor:
    normed = F.rms_norm(x.float(), x.shape[-1:], eps=epsilon)
    return normed if weight is None else normed * as_floats(weight, x)


def _topk(x: Tensor, k: int, axis: int) -> Tensor:
    """Among equal values, torch might choose others."""
    return x.gather(axis, OPERATORS["topk"](x.detach(), k, axis)[1].long())


FORMULAS.update(
    moe_routing_topk=_routing,
    moe_experts=_experts,
    moe_expert_ffn=_experts,
    add=_of_two(torch.add),
    subtract=_of_two(torch.sub),
    multiply=_of_two(torch.mul),
    divide=_of_two(torch.div),
    silu=lambda x: F.silu(x),
    swiglu=lambda gate, up: F.silu(gate.float()) * as_floats(up, gate),
    softmax=lambda x, axis: x.softmax(axis),
    rms_norm=_rms_norm,
    topk=_topk,
    sum=lambda x, axis, keepdim: x.sum(axis, keepdim),
    mean=lambda x, axis, keepdim: x.mean(axis, keepdim),
    transpose=lambda x, perm: x.permute(perm),
    reshape=reshaped,
)
