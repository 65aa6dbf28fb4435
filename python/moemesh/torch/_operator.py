"""Makes a torch operator of one of the library's ops."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

import moemesh as mm

from ._following import (
    has_tangent,
    needs_dispatcher,
    needs_gradient,
    primal_and_tangent,
    tensors_in,
)
from ._held import Held, from_handle, is_handle, to_handle

Arguments = dict[str, Any]
# From the forward's arguments, the names of those that need a gradient, and the result's gradient.
Gradients = Callable[[Arguments, set[str], Tensor], dict[str, Tensor]]
# From arguments of which some are dual tensors, the result's tangent.
Tangent = Callable[[Arguments], Tensor | None]

_NO_SECOND_ORDER = "moemesh has no forward-mode derivatives of gradients"

_library = torch.library.Library("moemesh", "FRAGMENT")  # type: ignore[no-untyped-call]


def follow_torch_threads() -> None:
    if (count := torch.get_num_threads()) != mm.num_threads():
        mm.set_num_threads(count)


def to_torch(result: Any) -> Tensor:
    """A result on a mesh becomes its whole value, on every rank."""
    if isinstance(result, mm.DistTensor):
        result = result.full()
    return result if isinstance(result, Tensor) else from_dlpack(result)


def stacked(value: Any) -> Any:
    """A list with torch tensors in it as one tensor; anything else as it is."""
    if not isinstance(value, list | tuple) or not any(isinstance(one, Tensor) for one in value):
        return value
    return torch.stack([to_torch(one) for one in value])


def _tensor_operand(value: Any) -> Tensor | None:
    value = stacked(value)
    if value is None or isinstance(value, Tensor):
        return value
    if isinstance(value, mm.Tensor | Held):
        return to_handle(value)
    if isinstance(value, int | float):
        return torch.tensor(value, dtype=torch.float32, device="cpu")
    if isinstance(value, np.ndarray) and np.issubdtype(value.dtype, np.integer):
        return torch.from_numpy(value.copy())
    return to_handle(mm.asarray(value))


def _integers_operand(value: Any) -> list[int]:
    return (
        [] if value is None else [int(value)] if isinstance(value, numbers.Integral) else [*value]
    )


class Operator:
    """torch.ops.moemesh.<name>, which runs `function`.

    `fake` takes the arguments by name and returns empty results. Of several results, those that
    are None are left out, and the first is the one that has a gradient.

    One that is `last_in_layer` has a result like its first input, and saves its inputs before it
    computes. Gradient checkpointing stops running a layer again once it has all that the layer
    saved, and a gradient op recomputes what it needs, so that spares a whole pass.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        function: Callable[..., Any],
        fake: Callable[..., Any] | None,
        gradients: Gradients | None = None,
        tangent: Tangent | None = None,
        last_in_layer: bool = False,
    ) -> None:
        self._name, self._function, self._gradients = name, function, gradients
        self._tangent, self._is_last_in_layer = tangent, last_in_layer
        op = torch.library.custom_op(
            f"moemesh::{name}",
            lambda *args: self._run(args, {}),
            mutates_args=(),
            schema=schema,
        )
        if fake is not None:
            op.register_fake(lambda *args: fake(**self.bind(args, {})))
        if gradients is not None:
            op.register_autograd(self._backward, setup_context=self._setup_context)
        self._op = getattr(torch.ops.moemesh, name).default
        parameters = self._op._schema.arguments
        self.defaults = {one.name: one.default_value for one in parameters}
        self._types = {one.name: str(one.type) for one in parameters}
        self._returns_tuple = len(self._op._schema.returns) > 1
        self._reverse_mode = torch.library.get_kernel(self._op, "AutogradCPU")
        _library.impl(name, self._differentiate, "AutogradCPU", with_keyset=True)  # type: ignore[no-untyped-call]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        first = next(iter(self.defaults))
        x = args[0] if args else kwargs.get(first)
        if not isinstance(x[0] if isinstance(x, list | tuple) and x else x, Tensor):
            raise mm.ArgumentTypeError(
                f"{self._name}: {first} must be a torch tensor; got {type(x).__name__}"
            )
        for name in kwargs:
            if name not in self.defaults:
                raise mm.ArgumentTypeError(f"{self._name}: there is no argument {name!r}")
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if needs_dispatcher(tensors):
            return self._dispatch(self.bind(args, kwargs))
        if not needs_gradient(tensors):
            return self._run(args, kwargs)
        if self._gradients is None:
            return self._dispatch(self.bind(args, kwargs))
        arguments = self.bind(args, kwargs)
        result = _Differentiable.apply(self, arguments, *tensors_in(arguments.values()))  # type: ignore[no-untyped-call]
        if self._is_last_in_layer:
            return _Compute.apply(result, lambda: self._run((), arguments))  # type: ignore[no-untyped-call]
        return result

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        given = dict(zip(self.defaults, args, strict=False))
        if len(given) < len(args) or any(name in given for name in kwargs):
            raise mm.ArgumentTypeError(f"{self._name}: got too many arguments by position")
        return self.defaults | given | kwargs

    def _dispatch(self, arguments: Arguments) -> Any:
        operands = []
        for name, value in arguments.items():
            if "Tensor" in self._types[name]:
                value = _tensor_operand(value)
            elif self._types[name] == "List[int]":
                value = _integers_operand(value)
            operands.append(value)
        return self._op(*operands)

    def _differentiate(self, keys: Any, *args: Any) -> Any:
        """By itself, torch's forward mode takes an operator for a constant, and says nothing."""
        if not has_tangent(args):
            return self._reverse_mode.call_boxed(keys, *args)
        if self._tangent is None:
            reason = _NO_SECOND_ORDER if self._name.endswith("_grad") else "it has no derivative"
            raise NotImplementedError(f"{self._name}: {reason}")
        results = self._op(*(primal_and_tangent(one)[0] for one in args))
        first, *rest = results if self._returns_tuple else [results]
        if first.requires_grad:
            first.register_hook(_refuse_in_forward_mode)
        if (tangent := self._tangent(self.bind(args, {}))) is not None:
            first = forward_ad.make_dual(first, tangent.to(first.dtype))  # type: ignore[no-untyped-call]
        return (first, *rest) if self._returns_tuple else first

    def _run(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        follow_torch_threads()
        results = self._function(
            *[_for_library(one) for one in args],
            **{name: _for_library(one) for name, one in kwargs.items()},
        )
        if type(results) is Tensor:
            return results
        if not isinstance(results, tuple):
            return to_torch(results)
        tensors = [to_torch(result) for result in results if result is not None]
        return tuple(tensors) if self._returns_tuple else tensors

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(ctx, self.bind(inputs, {}))

    def _backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        assert self._gradients is not None
        needs = dict(zip(self.defaults, ctx.needs_input_grad, strict=False))
        wanted = {name for name, need in needs.items() if need}
        found = self._gradients(_saved_arguments(ctx), wanted, grads[0])
        return tuple(found.get(name) if need else None for name, need in needs.items())


def _refuse_in_forward_mode(grad: Tensor) -> None:
    """The inputs were saved without their tangents, which the gradient's tangent would need."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError(_NO_SECOND_ORDER)


def _for_library(value: Any) -> Any:
    return value.tensor if type(value) is Held else from_handle(value)


def _places_of_tensors(arguments: Arguments) -> list[tuple[str, int | None]]:
    """Each one's argument, and its index if that is a list. In the order of tensors_in."""
    places: list[tuple[str, int | None]] = []
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            places.append((name, None))
        elif isinstance(value, list | tuple):
            places += [(name, index) for index, one in enumerate(value) if isinstance(one, Tensor)]
    return places


def _with_tensors(arguments: Arguments, places: Any, tensors: Any) -> Arguments:
    changed = {
        name: [*one] if isinstance(one, list | tuple) else one for name, one in arguments.items()
    }
    for (name, index), tensor in zip(places, tensors, strict=True):
        if index is None:
            changed[name] = tensor
        else:
            changed[name][index] = tensor
    return changed


def _save(ctx: Any, arguments: Arguments) -> None:
    # A hook on saved tensors may copy them, and the copy of a handle has no weight.
    saved = {name: value for name, value in arguments.items() if not is_handle(value)}
    ctx.places = _places_of_tensors(saved)
    ctx.save_for_backward(*tensors_in(saved.values()))
    ctx.constants = _with_tensors(arguments, ctx.places, [None] * len(ctx.places))


def _saved_arguments(ctx: Any) -> Arguments:
    return _with_tensors(ctx.constants, ctx.places, ctx.saved_tensors)


class _Differentiable(torch.autograd.Function):
    """A call that only autograd follows. Unlike the dispatcher, it takes lists without a copy."""

    @staticmethod
    def forward(ctx: Any, operator: Operator, arguments: Arguments, *tensors: Tensor) -> Any:
        ctx.gradients, ctx.inputs = operator._gradients, _places_of_tensors(arguments)
        _save(ctx, arguments)
        if operator._is_last_in_layer:
            return tensors[0].new_empty(()).expand(stacked(next(iter(arguments.values()))).shape)
        return operator._run((), arguments)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = list(zip(ctx.inputs, ctx.needs_input_grad[2:], strict=True))
        wanted = {name for (name, _), need in inputs if need}
        found = ctx.gradients(_saved_arguments(ctx), wanted, grads[0])
        each = [
            None if not need or name not in found else found[name][... if index is None else index]
            for (name, index), need in inputs
        ]
        return None, None, *each


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None
