"""MoeLayer's calls as operators that torch can follow. The steps are those of
src/layer/forward.cpp, and the layer's own tensors are constants."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import moemesh as mm

from ._formulas import chosen_weights
from ._ops import OPERATORS


def _as_torch(array: Any) -> Tensor:
    return array if isinstance(array, Tensor) else torch.as_tensor(np.array(array))


def _token_rows(spec: mm.LayerSpec, x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.ndim < 1 or x.shape[-1] != spec.hidden_size:
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"MoeLayer: x must be a tensor [..., {spec.hidden_size}]; got {found}")
    return x.reshape(-1, spec.hidden_size)


def _like_tokens(rows: Tensor, x: Tensor) -> Tensor:
    return rows.view(*x.shape[:-1], rows.shape[-1])


def _normed(spec: mm.LayerSpec, x: Tensor, weight: mm.Tensor | None) -> Tensor:
    return x if weight is None else OPERATORS["rms_norm"](x, weight, spec.norm_epsilon)


def _projected(x: Tensor, weight: mm.Tensor | None) -> Tensor:
    return x if weight is None else OPERATORS["matmul"](x, weight, transpose_y=True)


def _ids_by_table(spec: mm.LayerSpec, x: Tensor, token_ids: Any) -> Tensor:
    if token_ids is None:
        raise ValueError(
            f"MoeLayer: layer {spec.layer} chooses its experts by token id, so it needs token_ids"
        )
    tokens, table = _as_torch(token_ids), _as_torch(spec.token_experts)
    if tokens.shape != x.shape[:-1] or tokens.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            "MoeLayer: token_ids must be int32 or int64, with the leading dims of x "
            f"{list(x.shape)}; got {tokens.dtype} {list(tokens.shape)}"
        )
    try:
        return table.index_select(0, tokens.flatten()).int()
    except (IndexError, RuntimeError):
        raise ValueError(f"MoeLayer: token_ids must be in 0..{len(table) - 1}") from None


def _route(spec: mm.LayerSpec, x: Tensor, token_ids: Any) -> tuple[Tensor, Tensor]:
    rows, options = _normed(spec, _token_rows(spec, x), spec.router_norm), spec.routing_options
    if spec.token_experts is None:
        weights, ids = OPERATORS["moe_routing_topk"](rows, spec.router, spec.top_k, **options)
        return ids, weights
    ids = _ids_by_table(spec, x, token_ids)
    return ids, chosen_weights(ids, rows, spec.router, **options)


def _routed_experts(spec: mm.LayerSpec, rows: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    latent = _projected(rows, spec.latent_in)
    y: Tensor = OPERATORS["moe_experts"](latent, ids, weights, *spec.experts, **spec.expert_options)
    if spec.latent_out is None:
        return y
    return _projected(_normed(spec, y, spec.latent_norm), spec.latent_out)


def _shared_expert(spec: mm.LayerSpec, rows: Tensor, matrices: tuple[Any, ...]) -> Tensor:
    if spec.shared_router is None:
        weights = rows.new_ones(rows.shape[0], 1, dtype=torch.float32)
        ids = torch.zeros_like(weights, dtype=torch.int32)
    else:
        weights, ids = OPERATORS["moe_routing_topk"](
            rows, spec.shared_router, 1, score="sigmoid", renormalize=False
        )
    options = spec.expert_options | {"weight_input": False}
    for name, scale in zip(("gate", "up", "down"), spec.shared_scales, strict=True):
        options |= {f"{name}_bias": None, f"{name}_scale": scale}
    if spec.shared_clamp is not None:
        options["clamp"] = spec.shared_clamp
    y: Tensor = OPERATORS["moe_experts"](rows, ids, weights, *matrices, **options)
    return y


def forward(layer: mm.MoeLayer, x: Tensor, token_ids: Any = None) -> Tensor:
    spec = layer.spec
    ids, weights = _route(spec, x, token_ids)
    rows = _token_rows(spec, x)
    y = _routed_experts(spec, _normed(spec, rows, spec.experts_norm), ids, weights)
    if spec.shared is not None:
        y = y + _shared_expert(spec, rows, spec.shared)
    return _like_tokens(y, x)


def route(layer: mm.MoeLayer, x: Tensor, token_ids: Any = None) -> tuple[Tensor, Tensor]:
    ids, weights = _route(layer.spec, x, token_ids)
    return _like_tokens(ids, x), _like_tokens(weights, x)


def experts(layer: mm.MoeLayer, x: Tensor, ids: Any, weights: Any) -> Tensor:
    spec = layer.spec
    rows, ids, weights = _token_rows(spec, x), _as_torch(ids), _as_torch(weights)
    if ids.ndim != x.ndim or weights.shape != ids.shape or ids.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            "MoeLayer: ids and weights must be [..., K] with the leading dims of x "
            f"{list(x.shape)}; got {list(ids.shape)} and {list(weights.shape)}"
        )
    slots = (rows.shape[0], ids.shape[-1])
    return _like_tokens(_routed_experts(spec, rows, ids.reshape(slots), weights.reshape(slots)), x)
