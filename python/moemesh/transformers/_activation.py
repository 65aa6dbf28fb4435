"""Finds out which activation an experts module computes.

No flag or config describes it, only Python code. So its parameters are measured from that code,
and the kernel must then reproduce the code's values.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

import moemesh as mm
from moemesh.torch._unfused import Activation

from ._layout import is_transposed

# Beyond any clamp, and small enough that squares stay far from float32's limit.
_FAR = 2.0**20
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NOT_INPUTS = frozenset([*vars(nn.Module()), "_compiled_call_impl"])


class _Finding(NamedTuple):
    inputs: list[object]
    # The fields of an Activation. None if the kernels have no such activation.
    kernel: tuple[Any, ...] | None


class _HasWeights(Exception):
    pass


class _WithoutWeights(TorchFunctionMode):
    """An activation with weights may match a kernel today, but they can be loaded or trained."""

    def __init__(self, module: nn.Module) -> None:
        self.weights = set(map(id, [*module.parameters(), *module.buffers()]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.weights.isdisjoint(map(id, tree_leaves((args, kwargs)))):
            raise _HasWeights
        return func(*args, **kwargs or {})


def _children(module: Any) -> list[Any]:
    """All the modules below it. peft adds the parametrizations anew for each call."""
    found = []
    for name, child in module._modules.items():
        if name != "parametrizations" and child is not None:
            found += [child, *_children(child)]
    return found


def is_hooked(module: Any) -> bool:
    """A hook may change the activation or only watch it. Either way it must run on real values."""
    hooks = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    for child in _children(module):
        if any(len(one) for one in hooks + [getattr(child, name) for name in _HOOKS]):
            return True
    return False


def _is_number_or_code(value: object) -> bool:
    # torch.compile cannot ask a container whether it is callable.
    is_container = isinstance(value, (dict, list, set, tuple))
    return type(value) in (int, float) or (not is_container and callable(value))


def _inputs(module: Any) -> list[object]:
    """What the activation depends on. Layers that are alike in these share a compiled graph."""
    inputs: list[object] = [getattr(type(module), "_apply_gate", None)]
    children = _children(module)
    for one in [module, *children]:
        for name, value in vars(one).items():
            if name not in _NOT_INPUTS and _is_number_or_code(value):
                inputs.append(value)
    return inputs + [type(child) for child in children]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _measure(module: Any) -> tuple[Any, ...] | None:
    # Not under no_grad: peft would keep the adapted weight that this reads, without a gradient.
    width = module.down_proj.shape[1 if is_transposed(module) else 2]
    with (
        _disable_current_modes(),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        try:
            with _WithoutWeights(module):
                activation = _identify(module, width)
        except _HasWeights:
            activation = None
    kernel = None if activation is None else tuple(activation)
    module._moemesh_activation = _Finding(_inputs(module), kernel)
    return kernel


def activation_of(module: Any) -> Activation | None:
    """None if the kernels have no such activation. Measures again after the module changes, which
    runs its hooks."""
    finding: _Finding | None = getattr(module, "_moemesh_activation", None)
    if finding is not None and finding.inputs == _inputs(module):
        kernel = finding.kernel
    else:
        kernel = _measure(module)
    return None if kernel is None else Activation(*kernel)


def run_own_activation(module: Any, projected: list[Tensor]) -> Tensor:
    """The module's code, on the results of [gate and] up. It sees a row for each slot."""
    rows = [one.flatten(0, -2) for one in projected]
    if not module.has_gate:
        hidden: Tensor = module.act_fn(rows[0].clone())
    elif module.is_concatenated:
        hidden = module._apply_gate(torch.cat(rows, dim=-1))
    else:
        hidden = module._apply_gate(torch.stack(rows, dim=-1).flatten(-2))
    return hidden.reshape(projected[0].shape)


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
    return run_own_activation(module, [gate, up] if module.has_gate else [up]).float()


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
