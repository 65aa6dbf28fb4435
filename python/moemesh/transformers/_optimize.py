"""Moves a model's weights out of torch and into the library's layouts."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._operator import follow_torch_threads
from moemesh.torch._unfused import Projection

from ._activation import activation_of, is_hooked
from ._experts import describe_mismatch, projections_of
from ._hook import NAME, supply_missing_hooks
from ._in_step import keep_ranks_in_step
from ._layout import arrangement_of, is_experts, matrix_names
from ._loss import use_banded_loss
from ._modules import PackedExperts, PackedLinear, packed_experts, packed_experts_class
from ._peft import own_modules, refuse_merges_early, unmerge_adapters, without_peft_model
from ._ranks import on_all_ranks, own_experts, require_same
from ._state import keep_packed_out_of_state
from ._stored import Stored
from ._weights import packed_parameter

Model = TypeVar("Model", bound=nn.Module)
Convert = Callable[[Any], mm.Tensor]

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# For rows that are no multiple of 256: a format with blocks of 32 that is at least as precise.
_SMALL_BLOCKS = {"q3_k": "q4_0", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"}
_ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}


@on_all_ranks
def optimize(
    model: Model,
    format: str | None = None,
    *,
    dense_format: str | None = None,
    mesh: "mm.ProcessMesh | None" = None,
) -> Model:
    """Packs a model's experts and linear layers one by one, freeing the originals. Returns it.

    `format` quantises the experts and `dense_format` the linear layers; None keeps their values.
    With `mesh`, each rank keeps only its share of the experts. If the call is stopped, the model
    still runs, and another call packs the rest. peft's adapters stay, unmerged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch module; got {type(model).__name__}")
    _pack_model(without_peft_model(model), format, dense_format, mesh)
    return model


def _pack_model(
    model: nn.Module, format: str | None, dense_format: str | None, mesh: "mm.ProcessMesh | None"
) -> None:
    supply_missing_hooks(model, True)
    experts = checked_experts(model)
    linears = linear_names(model)
    if not experts and not linears:
        raise ValueError("optimize: this model is already packed")
    for name, parameter in model.named_parameters():
        if parameter.device.type != "cpu":
            raise ValueError(f"optimize: the model must be on the CPU; {name} is on another device")
    # Whatever can be refused is refused before the model changes.
    depths = [size for name in experts for size in _module(model, name).down_proj.shape[1:]]
    convert_experts = _converter("format", format, depths)
    depths = [_module(model, name).in_features for name in linears]
    convert_dense = _converter("dense_format", dense_format, depths)

    unmerge_adapters(model)
    follow_torch_threads()
    try:
        with torch.no_grad():
            for name in experts:
                module = _module(model, name)
                pack_experts(module, projections_of(module), convert_experts, mesh)
    finally:
        if packed_experts(model):
            seal(model, mesh)
    pack_linears(model, linears, convert_dense, mesh, in_place_if_tied=dense_format is None)


def _module(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name)


def checked_experts(model: nn.Module) -> list[str]:
    """The names of the experts modules that are not yet packed."""
    found = []
    for name, module in own_modules(model):
        if is_experts(module) and not isinstance(module, PackedExperts):
            if (dtype := module.down_proj.dtype) not in FLOATS:
                raise ValueError(
                    f"{name}: expected float32, float16 or bfloat16 experts; got {dtype}. "
                    "moemesh.transformers.from_pretrained loads quantised checkpoints"
                )
            if not is_hooked(module) and activation_of(module) is None:
                raise ValueError(f"{name}: {describe_mismatch(type(module).__name__)}")
            found.append(name)
    if not found and not packed_experts(model):
        raise ValueError(
            f"{type(model).__name__} has no experts that moemesh can run: none of its modules uses "
            "transformers' experts hook"
        )
    return found


def linear_names(model: nn.Module) -> list[str]:
    """Routers stay in torch: they are small, and rounding them would change the experts chosen."""
    return [
        name
        for name, module in own_modules(model)
        if type(module) is nn.Linear and _ROUTER_NAMES.isdisjoint(name.split("."))
    ]


def _converter(argument: str, format: str | None, depths: list[int]) -> Convert:
    """Packs in `format`, once that is known to suit rows of all these lengths."""
    if format is None:
        return mm.pack
    formats = {}
    for depth in sorted(set(depths)):
        formats[depth] = _SMALL_BLOCKS.get(format, format) if depth % 256 else format
        try:
            mm.quantize(torch.zeros(1, depth, dtype=torch.float32), formats[depth])
        except ValueError as error:
            raise ValueError(f"optimize: cannot use {argument}={format!r}: {error}") from None
    for depth, used in formats.items():
        if used != format:
            warnings.warn(
                f"{format} needs rows of a multiple of 256, so rows of {depth} become {used}",
                stacklevel=5,
            )

    def convert(weight: Any) -> mm.Tensor:
        used = formats[weight.shape[-1]]
        if weight.ndim == 2 or len(weight) == 0:
            return mm.pack(mm.quantize(weight, used))
        # An expert at a time, since Python hears Ctrl-C only between the calls.
        return mm.pack([mm.quantize(matrix, used) for matrix in weight])

    return convert


def pack_experts(
    module: Any,
    projections: list[Projection],
    convert: Convert,
    mesh: "mm.ProcessMesh | None",
) -> None:
    def place(weight: Any) -> Held:
        return Held(convert(weight) if mesh is None else own_experts(weight, mesh, convert))

    arrangement, parameters = arrangement_of(module), {}
    for name, parts in zip(matrix_names(module), (projections[:-1], projections[-1:]), strict=True):
        matrices = tuple(place(part.weight) for part in parts)
        stored = Stored(matrices, tuple(part.scale for part in parts), arrangement)
        parameters[name] = packed_parameter(stored, getattr(module, name))
        if module.has_bias:
            bias = arrangement.join([part.bias for part in parts]).to(parameters[name].dtype)
            parameters[f"{name}_bias"] = nn.Parameter(bias, requires_grad=False)
    # Either class runs on either kind of parameter, so the model is whole wherever Ctrl-C falls.
    module.__class__ = packed_experts_class(module.__class__)
    module._parameters.update(parameters)


def pack_linears(
    model: nn.Module,
    names: list[str],
    convert: Convert,
    mesh: "mm.ProcessMesh | None",
    in_place_if_tied: bool,
) -> None:
    """A weight that is tied to the embeddings cannot be freed, so a copy would only add memory."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for name in names:
        linear = _module(model, name)
        weight: Tensor = linear.weight
        if not (in_place_if_tied and uses[id(weight)] > 1):
            require_same(f"weights; they differ in {name}", [weight], mesh)
            weight = packed_parameter(Stored((Held(convert(weight.detach())),), (None,)), weight)
        linear.__class__, linear.weight = PackedLinear, weight


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    tensors = [*model.parameters(), *(model.buffers() if return_buffers else [])]
    return sum(tensor.nbytes for tensor in tensors)


def seal(model: Any, mesh: "mm.ProcessMesh | None") -> None:
    """Prepares the model as a whole for holding packed modules."""
    keep_packed_out_of_state(model)
    refuse_merges_early()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation(NAME)
        model.get_memory_footprint = functools.partial(_memory_footprint, model)
        use_banded_loss(model)
    if mesh is not None:
        keep_ranks_in_step(model, mesh, [one for one in model.modules() if is_experts(one)])
