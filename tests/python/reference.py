"""The MoE ops in plain float64 NumPy, written from their definitions."""

import numpy as np


def f64(array):
    return np.asarray(array).astype(np.float64, copy=False)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def best_first(scores):
    """Places along the last axis from the largest score down; ties go to the lower place."""
    return np.argsort(-scores, axis=-1, kind="stable")


def routing(
    x,
    router,
    top_k,
    score="softmax",
    renormalize=True,
    scale=1.0,
    logit_bias=None,
    select_bias=None,
    groups=1,
    top_groups=1,
    group_score="top2",
    renormalize_epsilon=0.0,
):
    logits = f64(x) @ f64(router).T + (0 if logit_bias is None else f64(logit_bias))
    scores = {
        "softmax": softmax,
        "sigmoid": sigmoid,
        "sqrt_softplus": lambda z: np.sqrt(np.logaddexp(0, z)),
    }[score](logits)
    ranked = scores + (0 if select_bias is None else f64(select_bias))
    grouped = ranked.reshape(len(ranked), groups, ranked.shape[1] // groups)
    counted = {"top2": 2, "max": 1}[group_score]
    group_ranks = best_first(np.sort(grouped)[..., -counted:].sum(-1))
    np.put_along_axis(grouped, group_ranks[:, top_groups:, None], -np.inf, axis=1)
    ids = best_first(grouped.reshape(ranked.shape))[:, :top_k]
    weights = np.take_along_axis(scores, ids, axis=1)
    if renormalize:
        weights = weights / (weights.sum(1, keepdims=True) + renormalize_epsilon)
    return ids, weights * scale


def activate(z, activation, alpha):
    if activation == "silu":
        return z * sigmoid(alpha * z)
    if activation == "gelu_tanh":
        return z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))
    assert activation == "relu2"
    return np.maximum(z, 0) ** 2


def expert_ffn(
    x,
    ids,
    gate,
    up,
    down,
    activation="silu",
    alpha=1.0,
    clamp=None,
    up_offset=0.0,
    gate_bias=None,
    up_bias=None,
    down_bias=None,
    input_weights=None,
):
    x, ids = f64(x), np.asarray(ids)
    limit = np.inf if clamp is None else clamp
    out = np.zeros((*ids.shape, x.shape[1]))
    for expert in np.unique(ids[ids >= 0]):

        def project(rows, weight, bias, expert=expert):
            return rows @ f64(weight[expert]).T + (0 if bias is None else f64(bias[expert]))

        tokens, slots = np.nonzero(ids == expert)
        rows = x[tokens]
        if input_weights is not None:
            rows = rows * f64(input_weights)[tokens, slots, None]
        linear = np.clip(project(rows, up, up_bias), -limit, limit) + up_offset
        if gate is None:
            hidden = activate(linear, activation, alpha)
        else:
            gating = np.minimum(project(rows, gate, gate_bias), limit)
            hidden = activate(gating, activation, alpha) * linear
        out[tokens, slots] = project(hidden, down, down_bias)
    return out


def combine(expert_out, ids, weights):
    used = np.asarray(ids) >= 0
    terms = np.where(used[..., None], f64(expert_out), 0)
    return (terms * np.where(used, f64(weights), 0)[..., None]).sum(1)


def experts(x, ids, weights, gate, up, down, weight_input=False, **options):
    if weight_input:
        return expert_ffn(x, ids, gate, up, down, input_weights=weights, **options).sum(1)
    return combine(expert_ffn(x, ids, gate, up, down, **options), ids, weights)


def grouped_matmul(x, ids, w):
    rows = f64(x) if np.ndim(x) == 3 else np.repeat(f64(x)[:, None], ids.shape[1], 1)
    return np.einsum("tki,tkoi->tko", rows, f64(w)[ids]) * (ids >= 0)[..., None]
