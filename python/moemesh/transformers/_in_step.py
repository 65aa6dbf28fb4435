"""Brings the ranks into step wherever a model is entered: at its top, or at any module on the way
down to its experts.

Ranks with other tokens, parameters or dropout would add up their experts' parts of different texts.
"""

import contextvars
import functools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path
from transformers import (
    Cache,
    EosTokenCriteria,
    GenerationConfig,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

import moemesh as mm

from ._peft import own_modules
from ._ranks import differ, first_if_near, first_ranks, gather
from ._weights import stored_of

# Inside a call for which the ranks are in step: whether each has a batch of its own.
_own_batches = contextvars.ContextVar[bool | None]("own_batches", default=None)
# The model whose generate is running on this rank's own prompts.
_generating = contextvars.ContextVar[nn.Module | None]("generating", default=None)
# What steers a module besides its tensors, in torch and in peft.
_SETTINGS = ("training", "p", "scaling", "_active_adapter", "_disable_adapters", "merged_adapters")


def _is_data_parallel() -> bool:
    """As under Trainer or accelerate, which give each process a batch of its own."""
    processes = torch.distributed
    return (
        processes.is_available() and processes.is_initialized() and processes.get_world_size() > 1
    )


def _is_in_backward() -> bool:
    """A call that comes now is one that checkpointing repeats."""
    return torch._C._current_graph_task_id() != -1


def is_in_step() -> bool:
    return _own_batches.get() is not None or _is_in_backward()


def has_own_batch() -> bool:
    return _is_data_parallel() if (known := _own_batches.get()) is None else known


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _take_first_random_state(mesh: "mm.ProcessMesh") -> Tensor | None:
    """Returns the state to go back to. It draws no number, so a call that is repeated from the same
    state drops the same values."""
    own = torch.get_rng_state()
    first = first_ranks(own, mesh).clone()
    torch.set_rng_state(first)
    return None if torch.equal(first, own) else own


def _values_in(arguments: Any) -> Iterator[Any]:
    """Other objects, such as a streamer, may be one rank's own."""
    for path, value in tree_leaves_with_path(arguments):
        if isinstance(value, Tensor | np.ndarray | int | float | str | GenerationConfig):
            yield from (keystr(path), value)


def _cached_in(arguments: Any) -> list[Tensor]:
    caches = [value for value in tree_leaves(arguments) if isinstance(value, Cache)]
    held = tree_leaves([vars(part) for cache in caches for part in (cache, *cache.layers)])
    return [value for value in held if isinstance(value, Tensor) and value.numel()]


def _unguarded(module: nn.Module, name: str) -> Any:
    """The module's method, or what someone had put in its place."""
    replaced = vars(module).get(f"_unguarded_{name}")
    return replaced or types.MethodType(getattr(type(module), name), module)


class _Ranks:
    """The ranks of one model. Each of its entries has this object."""

    def __init__(self, model: nn.Module, mesh: "mm.ProcessMesh") -> None:
        self.model, self.mesh = model, mesh
        self._compared: dict[str, tuple[int, int]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Ranks":
        return _Ranks(memo.get(id(self.model), self.model), self.mesh)

    @torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
    def call(self, module: nn.Module, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if _own_batches.get() is not None:
            if name == "forward" and module is _generating.get():
                self._any_goes_on(True)
            return _unguarded(module, name)(*args, **kwargs)
        call = functools.partial(self._call_in_step, module, name, args, kwargs)
        # Checkpointing ends a repeated call by an exception, which is no failure.
        return call() if _is_in_backward() else mm.run_together(self.mesh, name, call)

    @torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
    def _call_in_step(self, module: nn.Module, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        defaults = module.generation_config if name == "generate" else None
        arguments = args, dict(sorted(kwargs.items())), defaults
        own = _is_data_parallel() if _is_in_backward() else self._compare(name, arguments)
        random_state = None if own else _take_first_random_state(self.mesh)
        token = _own_batches.set(own)
        try:
            if own and name == "generate":
                return self._generate_own(module, args, kwargs)
            return _unguarded(module, name)(*args, **kwargs)
        finally:
            _own_batches.reset(token)
            if random_state is not None:
                torch.set_rng_state(random_state)

    def _generate_own(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A rank that is done runs a token of no use beside each of the others' forward passes,
        which need its experts."""
        token = _generating.set(model)
        try:
            result = _unguarded(model, "generate")(*args, **kwargs)
        finally:
            _generating.reset(token)
        with torch.no_grad():
            while self._any_goes_on(False):
                model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _any_goes_on(self, goes_on: bool) -> bool:
        return bool(gather([goes_on], self.mesh).any())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _compare(self, name: str, arguments: Any) -> bool:
        """Returns whether each rank has a batch of its own."""
        may_differ = _is_data_parallel()
        # Even the same tokens may meet other losses, or be continued by other samples.
        must_part = may_differ and (torch.is_grad_enabled() or name == "generate")
        outline: list[Any] = [may_differ, must_part]
        tensors: dict[str, Tensor] = {}
        for path, module in self.model.named_modules():
            outline += [path, *map(vars(module).get, _SETTINGS)]
            for leaf, tensor in (module._parameters | module._buffers).items():
                if tensor is not None and not stored_of(tensor):
                    tensors[f"{path}.{leaf}"] = tensor
                    outline += [leaf, tensor.dtype, tensor.shape, tensor.requires_grad]
        suspects = self._may_have_changed(tensors)
        cached = _cached_in(arguments)
        given = [*_values_in(arguments), [tensor.shape for tensor in cached]]
        other_outline, other_arguments, other_cache, other_values = differ(
            [[outline], given, cached, [list(suspects), *suspects.values()]], self.mesh
        )
        if other_outline:
            raise ValueError(
                f"{name}: every rank of the mesh must have the same adapters, train the same "
                "parameters and be in the same mode"
            )
        if other_arguments and not may_differ:
            raise ValueError(f"{name}: every rank of the mesh must pass the same arguments")
        if other_cache and not may_differ:
            # Each rank computed its own, so they may differ by rounding.
            for tensor in _differing(cached, self.mesh):
                tensor.data.copy_(first_if_near(tensor, "past_key_values", self.mesh))
        if other_values:
            # peft starts each rank's adapters at random values of its own.
            for tensor in _differing(list(tensors.values()), self.mesh):
                tensor.data.copy_(first_ranks(tensor, self.mesh))
        self._compared = {path: _stamp(tensor) for path, tensor in tensors.items()}
        return bool(must_part or (may_differ and (other_arguments or other_cache)))

    def _may_have_changed(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Reading all the embeddings for each token would cost as much as the token. An optimizer
        or peft may write without a trace, so their tensors are always read."""
        base = {path for path, _ in own_modules(self.model)}
        return {
            path: tensor
            for path, tensor in tensors.items()
            if path.rpartition(".")[0] not in base
            or (tensor.requires_grad and torch.is_grad_enabled())
            or self._compared.get(path) != _stamp(tensor)
        }


def _differing(tensors: list[Tensor], mesh: "mm.ProcessMesh") -> list[Tensor]:
    verdicts = differ([[tensor] for tensor in tensors], mesh)
    return [tensor for tensor, differs in zip(tensors, verdicts, strict=True) if differs]


def _stamp(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class _SharedStop(StoppingCriteriaList):
    """Stops a sequence on all ranks once any rank's criteria say so."""

    def __init__(self, criteria: StoppingCriteriaList, mesh: "mm.ProcessMesh") -> None:
        super().__init__(criteria)
        self.mesh = mesh

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = super().__call__(*args, **kwargs)
        return torch.from_numpy(gather(own.tolist(), self.mesh).any(axis=0))


def _get_stopping_criteria(model: Any, *args: Any, **kwargs: Any) -> Any:
    mesh = model._mesh_ranks.mesh
    criteria = type(model)._get_stopping_criteria(model, *args, **kwargs)
    if has_own_batch():
        return criteria
    # These follow from the tokens alone, so they need no vote at each token.
    may_differ = any(type(one) not in (EosTokenCriteria, MaxLengthCriteria) for one in criteria)
    return _SharedStop(criteria, mesh) if gather([may_differ], mesh).any() else criteria


def _get_logits_processor(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Ranks on other processors round differently, and would part at a tie between two words."""
    mesh = model._mesh_ranks.mesh

    def first_ranks_scores(input_ids: Tensor, scores: Tensor) -> Tensor:
        return first_ranks(scores, mesh) if differ([[scores]], mesh)[0] else scores

    processors = type(model)._get_logits_processor(model, *args, **kwargs)
    if has_own_batch():
        return processors
    return type(processors)([*processors, first_ranks_scores])


def _guard(module: nn.Module, name: str) -> None:
    # transformers reads the signature.
    @functools.wraps(getattr(type(module), name))
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._mesh_ranks.call(self, name, args, kwargs)

    vars(module)[f"_unguarded_{name}"] = vars(module).get(name)
    vars(module)[name] = types.MethodType(guarded, module)


def keep_ranks_in_step(model: Any, mesh: "mm.ProcessMesh", experts: list[nn.Module]) -> None:
    """Guards the modules that hold any of `experts`, which compare their inputs themselves."""
    if mesh.size == 1 or hasattr(model, "_mesh_ranks"):
        return
    ranks, inner = _Ranks(model, mesh), set(experts)
    for _, module in own_modules(model):
        if module not in inner and not inner.isdisjoint(module.modules()):
            module._mesh_ranks = ranks
            _guard(module, "forward")
            if hasattr(module, "_get_logits_processor"):
                _guard(module, "generate")
                module._get_stopping_criteria = types.MethodType(_get_stopping_criteria, module)
                module._get_logits_processor = types.MethodType(_get_logits_processor, module)
