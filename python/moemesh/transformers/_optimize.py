"""Moves a model's weights out of torch and into the library's layouts."""

import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

import moemesh as mm

from ._activation import Activation, activation_of
from ._experts import ExpertTensors, describe_mismatch, is_experts, tensors_of
from ._hook import NAME, supply_missing_hooks
from ._modules import PackedExperts, PackedLinear, packed_experts
from ._ops import follow_torch_threads, refuse_saving
from ._ranks import keep_ranks_in_step, on_all_ranks, own_experts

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
    still runs, and another call packs the rest.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize: model must be a torch module; got {type(model).__name__}")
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

    follow_torch_threads()
    try:
        with torch.no_grad():
            for name, activation in experts.items():
                tensors = tensors_of(_module(model, name))
                replace_experts(model, name, tensors, activation, convert_experts, mesh)
                del tensors
    finally:
        # A model that was stopped before its first change can still be saved.
        if packed_experts(model):
            seal(model, mesh)
    replace_linears(model, linears, convert_dense, in_place_if_tied=dense_format is None)
    return model


def _module(model: nn.Module, name: str) -> Any:
    return model.get_submodule(name)


def checked_experts(model: nn.Module) -> dict[str, Activation]:
    """The activation of each experts module that is not yet packed, by the module's name."""
    replaced = {packed.source for packed in packed_experts(model)}
    found = {}
    for name, module in model.named_modules():
        if is_experts(module) and module not in replaced:
            if (dtype := module.down_proj.dtype) not in FLOATS:
                raise ValueError(
                    f"{name}: expected float32, float16 or bfloat16 experts; got {dtype}. "
                    "moemesh.transformers.from_pretrained loads quantised checkpoints"
                )
            if (activation := activation_of(module)) is None:
                raise ValueError(f"{name}: {describe_mismatch(module)}")
            found[name] = activation
    if not found and not replaced:
        raise ValueError(
            f"{type(model).__name__} has no experts that moemesh can run: none of its modules uses "
            "transformers' experts hook"
        )
    return found


def linear_names(model: nn.Module) -> list[str]:
    """Routers stay in torch: they are small, and rounding them would change the experts chosen."""
    return [
        name
        for name, module in model.named_modules()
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
                stacklevel=4,
            )

    def convert(weight: Any) -> mm.Tensor:
        used = formats[weight.shape[-1]]
        if weight.ndim == 2 or len(weight) == 0:
            return mm.pack(mm.quantize(weight, used))
        # An expert at a time, since Python hears Ctrl-C only between the calls.
        return mm.pack([mm.quantize(matrix, used) for matrix in weight])

    return convert


def replace_experts(
    model: nn.Module,
    name: str,
    tensors: ExpertTensors,
    activation: Activation,
    convert: Convert,
    mesh: "mm.ProcessMesh | None",
) -> None:
    def float_copy(bias: Any) -> mm.Tensor:
        return mm.asarray(mm.dequantize(bias))

    def place(tensor: Any, change: Convert) -> Any:
        if tensor is None:
            return None
        return change(tensor) if mesh is None else own_experts(tensor, mesh, change)

    placed = ExpertTensors(
        *(place(matrix, convert) for matrix in tensors[:3]),
        *(place(bias, float_copy) for bias in tensors[3:]),
    )
    packed = PackedExperts(_module(model, name), placed, activation)
    # In this order, the model is whole wherever Ctrl-C falls.
    model.set_submodule(name, packed)
    packed.free_source_weights()


def replace_linear(model: nn.Module, name: str, weight: mm.Tensor, factor: float = 1) -> None:
    linear = _module(model, name)
    model.set_submodule(name, PackedLinear(weight, linear.bias, linear.weight.dtype, factor))


def replace_linears(
    model: nn.Module, names: list[str], convert: Convert, in_place_if_tied: bool
) -> None:
    """A weight that is tied to the embeddings cannot be freed, so a copy would only add memory."""
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for name in names:
        weight = _module(model, name).weight
        in_place = in_place_if_tied and uses[id(weight)] > 1
        replace_linear(model, name, (mm.asarray if in_place else convert)(weight.detach()))


def seal(model: Any, mesh: "mm.ProcessMesh | None") -> None:
    """Prepares the model as a whole for holding packed modules."""
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation(NAME)
        # It would write the config and only then ask for the weights.
        model.save_pretrained = refuse_saving
    if mesh is not None and hasattr(model, "generate"):
        keep_ranks_in_step(model, mesh)
