"""Finds out which activation an experts module computes.

No flag or config describes it, only Python code. So its parameters are measured from that code,
and the kernel must then reproduce the code's values.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import moemesh as mm
from moemesh.torch._unfused import Activation

from ._layout import is_transposed

# Beyond any clamp, and small enough that squares stay far from float32's limit.
_FAR = 2.0**20


@dataclass
class _Finding:
    inputs: list[object]
    activation: Activation | None


def activation_of(module: Any) -> Activation | None:
    """None if the kernels have no such activation. Measures again after the module changes."""
    inputs = [getattr(type(module), "_apply_gate", None)]
    # peft adds the parametrizations anew for each call.
    inputs += [child for name, child in module._modules.items() if name != "parametrizations"]
    inputs += [
        value for value in vars(module).values() if type(value) in (int, float) or callable(value)
    ]
    finding: _Finding | None = vars(module).get("_moemesh_activation")
    if finding is None or finding.inputs != inputs:
        # Not under no_grad: peft would keep the adapted weight that this reads, without a gradient.
        width = module.down_proj.shape[1 if is_transposed(module) else 2]
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            finding = module._moemesh_activation = _Finding(inputs, _identify(module, width))
    return finding.activation


def _identify(module: Any, width: int) -> Activation | None:
    # Every column gets values of its own, in case the activation has weights.
    shape = (2, math.ceil(2048 / width), width)
    generator = torch.Generator().manual_seed(0)
    sizes = 2 ** (torch.rand(shape, generator=generator, dtype=torch.float32) * 13 - 4)
    gate, up = sizes * torch.randn(shape, generator=generator, dtype=torch.float32)
    expected = _module_values(module, gate, up).flatten()
    # The sizes of the factors set the rounding error, even where their product is near zero.
    activated, factor = (gate, up.abs() + 1) if module.has_gate else (up, 1)
    tolerance = 1e-5 * expected.abs() + 1e-6 * (activated.abs().clamp(max=16) * factor).flatten()
    for candidate in _candidates(module, width):
        values = _kernel_values(candidate, gate if module.has_gate else None, up)
        if ((values - expected).abs() <= tolerance).all():
            return candidate
    return None


def _candidates(module: Any, width: int) -> Iterator[Activation]:
    yield from map(Activation, ("silu", "gelu_tanh", "relu2"))
    if not module.has_gate:
        return

    def value(gate: float, up: float) -> float:
        inputs = torch.tensor([gate, up], dtype=torch.float32).view(2, 1, 1).expand(2, 1, width)
        return float(_module_values(module, *inputs)[0, 0])

    # Far out, SiTU's value is the product of its two limits, and its slope in up the first.
    if (gate_limit := float(f"{value(_FAR, 2**-12) * 2**12:.6g}")) > 0:
        up_limit = float(f"{value(_FAR, _FAR) / gate_limit:.6g}")
        yield Activation("situ", gate_limit, up_limit if 0 < up_limit < _FAR / 2 else None)

    # value = act(min(gate, clamp)) * (clip(up, clamp) + up_offset), which is linear in a small up.
    near = 0.5
    act = (value(near, near) - value(near, -near)) / (2 * near)
    if not 0 < act < near:
        return
    up_offset = round(value(near, 0) / act, 5)
    limit = float(f"{value(near, _FAR) / act - up_offset:.6g}")
    clamp = limit if 0 < limit < _FAR / 2 else None
    alpha = round(math.log(act / (near - act)) / near, 5)
    yield Activation("silu", alpha, clamp, up_offset)
    yield Activation("gelu_tanh", 1.0, clamp, up_offset)
    yield Activation("relu2", 1.0, clamp, up_offset)
    yield Activation("capped_silu", alpha, clamp, up_offset)


def _module_values(module: Any, gate: Tensor, up: Tensor) -> Tensor:
    if not module.has_gate:
        values: Tensor = module.act_fn(up.clone())
    elif module.is_concatenated:
        values = module._apply_gate(torch.cat([gate, up], dim=-1))
    else:
        values = module._apply_gate(torch.stack([gate, up], dim=-1).flatten(-2))
    return values.float()


def _kernel_values(candidate: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """Runs one expert of width 1, whose projections pass their inputs through."""
    x = torch.stack([up if gate is None else gate, up], dim=-1).view(-1, 2)
    first, second = torch.eye(2, dtype=torch.float32).view(2, 1, 1, 2)
    ids = torch.zeros(len(x), 1, dtype=torch.int32)
    options: dict[str, Any] = candidate._asdict()
    out: Tensor = mm.moe_expert_ffn(
        x, ids, None if gate is None else first, second, first.mT, **options
    )
    return out[:, 0, 0]
