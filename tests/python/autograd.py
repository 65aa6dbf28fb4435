"""The ops in float64 PyTorch, written from their definitions, so that autograd gives the oracle."""

import numpy as np

from cases import require
from reference import f64

torch = require("torch")


def tensor(array):
    return torch.from_numpy(np.array(f64(array)))


def gradients(function, inputs, out_grad):
    """Of function(*inputs), for each input; None for None."""
    leaves = [None if each is None else tensor(each).requires_grad_() for each in inputs]
    result = function(*leaves)
    result.backward(tensor(out_grad))
    return [None if leaf is None else leaf.grad.numpy() for leaf in leaves]


def routing_weights(
    x,
    router,
    ids,
    score="softmax",
    renormalize=True,
    scale=1.0,
    logit_bias=None,
    renormalize_epsilon=0.0,
    **_choosing,
):
    logits = x @ router.T + (0 if logit_bias is None else tensor(logit_bias))
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": torch.nn.functional.softplus(logits).sqrt(),
    }[score]
    weights = scores.gather(1, torch.from_numpy(ids.astype(np.int64)))
    if renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + renormalize_epsilon)
    return weights * scale


def grouped_matmul(x, ids, w):
    rows = x if x.ndim == 3 else x[:, None]
    products = (rows @ w[e].T * tensor(ids == e)[..., None] for e in range(len(w)))
    return sum(products)


def expert_ffn(
    x, ids, gate, up, down, activation="silu", alpha=1.0, clamp=np.inf, up_offset=0.0, **affine
):
    def project(rows, weight, name):
        result = grouped_matmul(rows, ids, weight)
        if (scale := affine.get(f"{name}_scale")) is not None:
            result = result * tensor(scale[ids])[..., None]
        if (bias := affine.get(f"{name}_bias")) is not None:
            result = result + tensor(bias[ids])
        return result

    activate = {
        "silu": lambda z: z * torch.sigmoid(alpha * z),
        "gelu_tanh": lambda z: torch.nn.functional.gelu(z, approximate="tanh"),
        "relu2": lambda z: torch.relu(z) ** 2,
    }[activation]
    linear = project(x, up, "up").clamp(-clamp, clamp) + up_offset
    if gate is None:
        hidden = activate(linear)
    else:
        hidden = activate(project(x, gate, "gate").clamp(max=clamp)) * linear
    return project(hidden, down, "down") * tensor(ids >= 0)[..., None]


def combine(expert_out, ids, weights):
    return (expert_out * (weights * tensor(ids >= 0))[..., None]).sum(1)


def experts(x, ids, weights, gate, up, down, weight_input=False, **options):
    if weight_input:
        return expert_ffn(x[:, None] * weights[..., None], ids, gate, up, down, **options).sum(1)
    return combine(expert_ffn(x, ids, gate, up, down, **options), ids, weights)


def rms_norm(x, weight, epsilon=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, epsilon)
