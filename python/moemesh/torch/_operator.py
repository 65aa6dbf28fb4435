"""Makes a torch operator of one of the library's ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import moemesh as mm

from ._held import Held, from_handle, hold, to_handle

Arguments = dict[str, Any]
# From the forward's arguments, the names of those that need a gradient, and the result's gradient.
Gradients = Callable[[Arguments, set[str], Tensor], dict[str, Tensor]]


def follow_torch_threads() -> None:
    if (count := torch.get_num_threads()) != mm.num_threads():
        mm.set_num_threads(count)


def to_torch(result: Any) -> Tensor:
    """A result on a mesh becomes its whole value, on every rank."""
    if isinstance(result, mm.DistTensor):
        result = result.full()
    return result if isinstance(result, Tensor) else from_dlpack(result)


def _is_watched(x: Tensor) -> bool:
    """Whether autograd or a tracer must see the call. If not, torch's dispatcher is only a cost."""
    return (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(x) is not Tensor
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


class Operator:
    """torch.ops.moemesh.<name>, which runs `function`: by default the library's of that name.

    `fake` takes the arguments by name and returns empty results. Of several results, those that
    are None are left out, and the first is the one that has a gradient; `gradients` finds the
    others among the arguments, by their names in the schema.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        fake: Callable[..., Any],
        gradients: Gradients | None = None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        self._name, self._gradients = name, gradients
        self._function = function or getattr(mm, name)
        op = torch.library.custom_op(
            f"moemesh::{name}",
            lambda *args: self._run((), self._bind(tuple(map(from_handle, args)), {})),
            mutates_args=(),
            schema=schema,
        )
        op.register_fake(lambda *args: fake(**self._bind(args, {})))
        if gradients is not None:
            op.register_autograd(self._backward, setup_context=self._save)
        self._op = getattr(torch.ops.moemesh, name).default
        self._defaults = {one.name: one.default_value for one in self._op._schema.arguments}
        self._results = [one.name for one in self._op._schema.returns]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs[next(iter(self._defaults))]
        if not isinstance(x, Tensor):
            raise mm.ArgumentTypeError(
                f"{self._name}: {next(iter(self._defaults))} must be a torch tensor; "
                f"got {type(x).__name__}"
            )
        for name in kwargs:
            if name not in self._defaults:
                raise mm.ArgumentTypeError(f"{self._name}: there is no argument {name!r}")
        if not _is_watched(x):
            return self._run(args, kwargs)
        held = [hold(value) for value in self._bind(args, kwargs).values()]
        return self._dispatch([to_handle(value) for value in held])

    def _dispatch(self, operands: list[Any]) -> Any:
        return self._op(*operands)

    def _bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        return self._defaults | dict(zip(self._defaults, args, strict=False)) | kwargs

    def _run(self, args: tuple[Any, ...], kwargs: Arguments) -> Any:
        follow_torch_threads()
        results = self._function(
            *[one.tensor if type(one) is Held else one for one in args],
            **{name: one.tensor if type(one) is Held else one for name, one in kwargs.items()},
        )
        if type(results) is Tensor:
            return results
        if not isinstance(results, tuple):
            return to_torch(results)
        tensors = [to_torch(result) for result in results if result is not None]
        return tuple(tensors) if len(self._results) > 1 else tensors

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = self._bind(tuple(map(from_handle, inputs)), {})
        if isinstance(output, tuple):
            values |= zip(self._results[1:], output[1:], strict=True)
        ctx.saved_names = [name for name, value in values.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*(values.pop(name) for name in ctx.saved_names))
        ctx.constants = values

    def _backward(self, ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        assert self._gradients is not None
        arguments = ctx.constants | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        needs = dict(zip(self._defaults, ctx.needs_input_grad, strict=False))
        wanted = {name for name, need in needs.items() if need}
        found = self._gradients(arguments, wanted, grads[0])
        return tuple(found.get(name) if need else None for name, need in needs.items())


class LastInLayerOperator(Operator):
    """An operator with a result like its first input, which saves its inputs before it computes.

    Gradient checkpointing stops running a layer again once it has all that the layer saved. The
    experts come last, and their gradient recomputes what it needs, so this spares a whole pass.
    """

    def _dispatch(self, operands: list[Any]) -> Any:
        if torch.compiler.is_compiling() or not any(map(_requires_grad, operands)):
            return self._op(*operands)
        saved = _Save.apply(*operands, self)  # type: ignore[no-untyped-call]
        return _Compute.apply(saved, lambda: self._op(*operands))  # type: ignore[no-untyped-call]


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        *operands, ctx.operator = args
        ctx.operator._save(ctx, operands, None)
        placeholder: Tensor = operands[0].new_empty(()).expand(operands[0].shape)
        return placeholder

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return (*ctx.operator._backward(ctx, *grads), None)


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saved: Tensor, compute: Callable[[], Tensor]) -> Tensor:
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return grads[0], None


def like(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors if tensor is not None]


def by_autograd(
    formula: Callable[..., Tensor], arguments: Arguments, wanted: set[str], grad: Tensor
) -> dict[str, Tensor]:
    """The gradients that the library has no op for, from a formula that torch differentiates."""
    if torch.is_grad_enabled():
        raise RuntimeError("moemesh has no gradients of gradients, so create_graph must be False")
    leaves = {name: arguments[name].detach().requires_grad_() for name in sorted(wanted)}
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        result = formula(**arguments | leaves)
    return dict(zip(leaves, torch.autograd.grad(result, list(leaves.values()), grad), strict=True))
