"""The library's kernels as torch operators, which torch.compile can trace."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

import moemesh as mm


def follow_torch_threads() -> None:
    if (count := torch.get_num_threads()) != mm.num_threads():
        mm.set_num_threads(count)


def _is_watched(x: Tensor) -> bool:
    """Whether autograd or a tracer must see the call. If not, torch's dispatcher is only a cost."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(x) is not Tensor
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _run_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate: Tensor | None,
    up: Tensor,
    down: Tensor,
    gate_bias: Tensor | None,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    alpha: float,
    clamp: float | None,
    up_offset: float,
) -> Tensor:
    follow_torch_threads()
    y: Tensor = mm.moe_experts(
        x,
        ids,
        weights,
        gate,
        up,
        down,
        activation=activation,  # type: ignore[arg-type]
        alpha=alpha,
        clamp=clamp,
        up_offset=up_offset,
        gate_bias=gate_bias,
        up_bias=up_bias,
        down_bias=down_bias,
    )
    return y


_experts_op = torch.library.custom_op("moemesh::experts", _run_experts, mutates_args=())
_experts_op.register_fake(lambda x, *rest: x.new_empty(x.shape))


def experts(x: Tensor, *rest: Any) -> Tensor:
    """moe_experts on weights that torch holds."""
    y: Tensor = (_experts_op if _is_watched(x) else _run_experts)(x, *rest)
    return y


class PackedCall:
    """A function of weights that torch cannot hold, from [..., N] inputs to [..., width].

    An operator takes only tensors and numbers, so a graph names the function by a key.
    """

    def __init__(self, function: Callable[..., Tensor], width: int) -> None:
        self.function = function
        self.width = width
        self.key = next(_keys)
        _calls[self.key] = self

    def run(self, dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        if _is_watched(inputs[0]):
            y: Tensor = _packed_op(list(inputs), self.key, self.width, dtype)
            return y
        follow_torch_threads()
        return self.function(dtype, *inputs)

    def __deepcopy__(self, memo: object) -> "PackedCall":
        return self  # The weights never change, so copies of a model share them.

    def __reduce__(self) -> NoReturn:
        refuse_saving()


_keys = itertools.count()
_calls = weakref.WeakValueDictionary[int, PackedCall]()


@torch.library.custom_op("moemesh::packed", mutates_args=())
def _packed_op(inputs: list[Tensor], key: int, width: int, dtype: torch.dtype) -> Tensor:
    call = _calls.get(key)
    if call is None:
        raise RuntimeError("moemesh: this graph was traced from a model that no longer exists")
    follow_torch_threads()
    return call.function(dtype, *inputs)


@_packed_op.register_fake
def _(inputs: list[Tensor], key: int, width: int, dtype: torch.dtype) -> Tensor:
    return inputs[0].new_empty((*inputs[0].shape[:-1], width), dtype=dtype)


def refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "moemesh: a model whose weights are packed cannot be saved. Save it before optimize(), "
        "and load that with moemesh.transformers.from_pretrained"
    )


# torch.compile traces the backward pass with the forward one, so the error has to wait in an
# operator of its own until a gradient is really asked for.
@torch.library.custom_op("moemesh::refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor) -> Tensor:
    raise RuntimeError(
        "moemesh runs inference only and has no gradients. To train, load the model with another "
        'experts_implementation, such as "grouped_mm", and do not optimize() it'
    )


_refuse_gradient.register_fake(lambda grad: grad.new_empty(()))


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    def describe(value: Any) -> Any:
        if isinstance(value, list):
            return [describe(item) for item in value]
        wanted = isinstance(value, Tensor) and value.requires_grad
        return (value.shape, value.dtype) if wanted else None

    ctx.wanted = describe(list(inputs))


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    never = _refuse_gradient(grad)

    def gradient(wanted: Any) -> Any:
        if isinstance(wanted, list):
            return [gradient(item) for item in wanted]
        return None if wanted is None else never.to(wanted[1]).expand(wanted[0])

    return tuple(gradient(ctx.wanted))


_experts_op.register_autograd(_backward, setup_context=_note_inputs)
_packed_op.register_autograd(_backward, setup_context=_note_inputs)
