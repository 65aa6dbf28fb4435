"""The MoE ops in plain float64, written from their definitions.

They compute in NumPy. With `xp=torch`, autograd gives the oracle of their gradients.
"""

import numpy as np


def f64(array, xp=np):
    if xp is np:
        return np.asarray(array).astype(np.float64, copy=False)
    return array if xp.is_tensor(array) else xp.from_numpy(f64(array).copy())


def softplus(x, xp=np):
    return xp.logaddexp(xp.zeros_like(x), x)


def sigmoid(x, xp=np):
    return xp.exp(-softplus(-x, xp))


def softmax(x, axis=-1, xp=np):
    exponentials = xp.exp(x - xp.amax(x, axis, keepdims=True))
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
    xp=np,
):
    logits = f64(x, xp) @ f64(router, xp).T + (0 if logit_bias is None else f64(logit_bias, xp))
    scores = {
        "softmax": softmax,
        "sigmoid": sigmoid,
        "sqrt_softplus": lambda z, xp: xp.sqrt(softplus(z, xp)),
    }[score](logits, xp=xp)
    ranked = f64(scores.tolist()).reshape(scores.shape) + (
        0 if select_bias is None else f64(select_bias)
    )
    grouped = ranked.reshape(len(ranked), groups, ranked.shape[1] // groups)
    counted = {"top2": 2, "max": 1}[group_score]
    group_ranks = best_first(np.sort(grouped)[..., -counted:].sum(-1))
    np.put_along_axis(grouped, group_ranks[:, top_groups:, None], -np.inf, axis=1)
    ids = best_first(grouped.reshape(ranked.shape))[:, :top_k]
    weights = scores[np.arange(len(ids))[:, None], ids]
    if renormalize:
        weights = weights / (weights.sum(1, keepdims=True) + renormalize_epsilon)
    return ids, weights * scale


def activate(z, activation, alpha, limit, xp):
    if activation == "silu":
        return z * sigmoid(alpha * z, xp)
    if activation == "capped_silu":
        return (z * sigmoid(alpha * z, xp)).clip(max=limit)
    if activation == "situ":
        return alpha * xp.tanh(z / alpha) * sigmoid(z, xp)
    if activation == "gelu_tanh":
        return z / 2 * (1 + xp.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3)))
    assert activation == "relu2"
    return z.clip(min=0) ** 2


def grouped_matmul(x, ids, w, scale=None, bias=None, xp=np):
    x, ids = f64(x, xp), np.asarray(ids)
    rows = w.shape[1] if hasattr(w, "shape") else len(w[0])
    out = xp.zeros((*ids.shape, rows), dtype=xp.float64)
    for expert in np.unique(ids[ids >= 0]):
        tokens, slots = np.nonzero(ids == expert)
        result = (x[tokens] if x.ndim == 2 else x[tokens, slots]) @ f64(w[expert], xp).T
        if scale is not None:
            result = result * f64(scale[expert], xp)
        out[tokens, slots] = result + (0 if bias is None else f64(bias[expert], xp))
    return out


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
    input_weights=None,
    xp=np,
    **affine,
):
    def project(rows, weight, name):
        scale, bias = affine.pop(f"{name}_scale", None), affine.pop(f"{name}_bias", None)
        return grouped_matmul(rows, ids, weight, scale, bias, xp)

    if input_weights is not None:
        x = f64(x, xp)[:, None] * f64(input_weights, xp)[..., None]
    limit = np.inf if clamp is None else clamp
    linear = project(x, up, "up")
    if activation == "situ" and limit < np.inf:
        linear = limit * xp.tanh(linear / limit)
    linear = linear.clip(-limit, limit) + up_offset
    if gate is None:
        hidden = activate(linear, activation, alpha, limit, xp)
    else:
        cap = np.inf if activation in ("capped_silu", "situ") else limit
        gating = project(x, gate, "gate").clip(max=cap)
        hidden = activate(gating, activation, alpha, limit, xp) * linear
    out = project(hidden, down, "down")
    assert all(unused is None for unused in affine.values())
    return out


def combine(expert_out, ids, weights, xp=np):
    used = xp.asarray(np.asarray(ids) >= 0)
    terms = xp.where(used[..., None], f64(expert_out, xp), 0)
    return (terms * xp.where(used, f64(weights, xp), 0)[..., None]).sum(1)


def experts(x, ids, weights, gate, up, down, weight_input=False, xp=np, **options):
    if weight_input:
        return expert_ffn(x, ids, gate, up, down, input_weights=weights, xp=xp, **options).sum(1)
    return combine(expert_ffn(x, ids, gate, up, down, xp=xp, **options), ids, weights, xp)
