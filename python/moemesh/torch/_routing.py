"""moe_routing_topk."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import moemesh as mm

from ._held import Weight
from ._operator import Arguments, Operator, by_autograd, like
from ._products import matmul

_OPTIONS = (
    'str score="softmax", bool renormalize=True, float scale=1.0, Tensor? logit_bias=None, '
    'Tensor? select_bias=None, int groups=1, int top_groups=1, str group_score="top2", '
    "float renormalize_epsilon=0.0"
)
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


def moe_routing_topk(
    x: Tensor, router: Weight, top_k: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """As mm.moe_routing_topk. The weights have a gradient; the choice of experts has none."""
    weights, ids = _routing(x, router, top_k, **options)
    return ids, weights


def _fake(x: Tensor, top_k: int, **_: Any) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], top_k)
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)


def _weights(ids: Tensor, x: Tensor, router: Weight, logit_bias: Tensor, **options: Any) -> Tensor:
    logits = matmul(x.float(), router, transpose_y=True) + logit_bias
    weights: Tensor = _SCORES[options["score"]](logits).gather(1, ids.long())
    if options["renormalize"]:
        weights = weights / (weights.sum(1, keepdim=True) + options["renormalize_epsilon"])
    return weights * float(options["scale"])


def _gradients(arguments: Arguments, wanted: set[str], grad: Tensor) -> dict[str, Tensor]:
    if "logit_bias" in wanted:
        return by_autograd(_weights, arguments, wanted - {"select_bias"}, grad)
    del arguments["ids"]
    found = _routing_grad(**arguments, out_grad=grad, frozen="router" not in wanted)
    return dict(zip(("x", "router"), found, strict=False))


_routing = Operator(
    "moe_routing_topk",
    f"(Tensor x, Tensor router, int top_k, {_OPTIONS}) -> (Tensor weights, Tensor ids)",
    _fake,
    _gradients,
    # In the order of torch.topk; opcheck cannot take an integer result first.
    lambda *args, **kwargs: mm.moe_routing_topk(*args, **kwargs)[::-1],
)
_routing_grad = Operator(
    "moe_routing_topk_grad",
    f"(Tensor x, Tensor router, Tensor out_grad, int top_k, {_OPTIONS}, bool frozen=False)"
    " -> Tensor[]",
    lambda x, router, frozen, **_: like(x, None if frozen else router),
)
