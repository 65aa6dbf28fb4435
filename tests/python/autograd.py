"""The reference ops in PyTorch, and their gradients."""

from functools import partial

import reference
from cases import require

torch = require("torch")

tensor = partial(reference.f64, xp=torch)
routing = partial(reference.routing, xp=torch)
grouped_matmul = partial(reference.grouped_matmul, xp=torch)
expert_ffn = partial(reference.expert_ffn, xp=torch)
combine = partial(reference.combine, xp=torch)
experts = partial(reference.experts, xp=torch)


def gradients(function, inputs, out_grad):
    """Of function(*inputs), for each input; None for None."""
    leaves = [None if each is None else tensor(each).requires_grad_() for each in inputs]
    result = function(*leaves)
    result.backward(tensor(out_grad))
    return [None if leaf is None else leaf.grad.numpy() for leaf in leaves]


def rms_norm(x, weight, epsilon=1e-6):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, epsilon)
