"""Loads a whole model without ever expanding its large weights."""

import functools
import os
import re
from collections import defaultdict
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack

import moemesh as mm
from moemesh.torch._held import Held
from moemesh.torch._operator import follow_torch_threads
from moemesh.torch._unfused import Projection

from ._adapter_files import load_adapter, open_with_adapter
from ._experts import projections_of
from ._gguf import GgufSource
from ._hook import NAME
from ._layout import EXPERT_PARAMETERS, is_experts
from ._modules import PackedLinear, QuantizedEmbedding
from ._optimize import (
    FLOATS,
    Convert,
    checked_experts,
    linear_names,
    pack_experts,
    pack_linears,
    seal,
)
from ._ranks import on_all_ranks, require_same
from ._safetensors import SafetensorsSource
from ._stored import Stored, expand
from ._weights import packed_parameter

Source = GgufSource | SafetensorsSource

_PLAIN = {"float32", "float16", "bfloat16", "float64", "int32", "int64", "int8", "uint8"}


@on_all_ranks
def from_pretrained(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str | None = None,
    pack: bool | Literal["off", "compact", "fast"] = True,
    mesh: "mm.ProcessMesh | None" = None,
    attn_implementation: str | dict[str, str] | None = None,
    experts_implementation: str = NAME,
    **options: Any,
) -> Any:
    """A transformers model whose experts and linear layers keep the format of the file.

    `path` is whatever Checkpoint.open takes. `dtype` is that of the activations: by default the
    config's, or float32 for GGUF. `pack` may name a layout of mm.pack; without it, weights are read
    from the mapped file. With `mesh`, each rank keeps only its share of the experts. `options`
    override config values. A peft adapter in the model's folder is loaded too, and the folder of an
    adapter alone gives its base model with it.
    """
    if experts_implementation != NAME:
        raise ValueError(f'from_pretrained: experts_implementation can only be "{NAME}"')
    convert = _converter(pack)
    checkpoint, model_name, adapter = open_with_adapter(path)
    if not checkpoint.moe_layers():
        raise ValueError(f"{checkpoint.path}: the model has no MoE layers")
    source = (GgufSource if checkpoint.container == "gguf" else SafetensorsSource)(checkpoint)
    config = source.config
    _override(config, options)
    dtype = _activation_dtype(dtype, config)
    follow_torch_threads()

    # transformers loads the small weights. For the large ones it gets stand-ins that take no
    # memory, and are replaced afterwards.
    with torch.device("meta"):
        outline = source.model_class._from_config(config, dtype=dtype, experts_implementation=NAME)
    state, matrices = _sort_weights(source, outline)
    model, report = source.model_class.from_pretrained(
        None,
        config=config,
        state_dict=state,
        dtype=dtype,
        experts_implementation=NAME,
        output_loading_info=True,
        # None would override the choice in config.json.
        **({"attn_implementation": attn_implementation} if attn_implementation else {}),
    )
    if report["missing_keys"]:
        raise ValueError(f"{checkpoint.path}: no tensor holds {min(report['missing_keys'])}")
    model.config.name_or_path = model.name_or_path = model_name
    if generation_config := source.generation_config():
        model.generation_config = generation_config

    if checkpoint.container == "gguf":
        model._gguf_tensor_names = frozenset(checkpoint.weight_names())

    experts = checked_experts(model)
    for name in experts:
        module = model.get_submodule(name)
        pack_experts(module, _stored_experts(checkpoint, name, module), convert, mesh)
    seal(model, mesh)
    _pack_matrices(model, source, matrices, convert, mesh)
    pack_linears(model, linear_names(model), convert, mesh, in_place_if_tied=True)
    if adapter is not None:
        load_adapter(model, adapter)
    return model.requires_grad_(False)


def _converter(pack: bool | str) -> Convert:
    if not pack or pack == "off":
        return mm.asarray
    if isinstance(pack, str) and pack not in ("compact", "fast"):
        raise ValueError(
            f"from_pretrained: pack must be off, compact, fast or a bool; got {pack!r}"
        )
    return functools.partial(mm.pack, layout="fast") if pack == "fast" else mm.pack


def _override(config: Any, options: dict[str, Any]) -> None:
    """transformers opens no file here, so it would silently ignore a `revision` or the like."""
    for name, value in options.items():
        if config.attribute_map.get(name, name) not in vars(config):
            raise mm.ArgumentTypeError(
                f"from_pretrained: {name!r} is neither one of its arguments nor a value of "
                f"{type(config).__name__}"
            )
        setattr(config, name, value)


def _activation_dtype(asked: torch.dtype | str | None, config: Any) -> torch.dtype:
    if asked is None or asked == "auto":
        return config.dtype if config.dtype in FLOATS else torch.float32
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if dtype not in FLOATS:
        raise ValueError(
            f"from_pretrained: dtype must be float32, float16 or bfloat16; got {asked}"
        )
    return dtype


def _sort_weights(source: Source, outline: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The state dict for transformers, and the stored names of the modules that it leaves to us."""
    wanted: dict[str, Tensor] = outline.state_dict()

    def stand_in(name: str) -> Tensor:
        return torch.zeros((), dtype=wanted[name].dtype).expand(wanted[name].shape)

    state = {
        name: stand_in(name)
        for prefix, module in outline.named_modules()
        if is_experts(module)
        for leaf in EXPERT_PARAMETERS
        if (name := f"{prefix}.{leaf}") in wanted
    }
    expert_names = set(state)
    # transformers compares tied weights, and may fill either from the other.
    tied = {name.removesuffix(".weight") for name in outline.all_tied_weights_keys}
    linears = set(linear_names(outline)) - tied
    matrices = {}
    for stored, key, target, converted in source.weights(outline):
        if target in expert_names:
            continue
        weight = source.read(stored)
        if not converted and weight.shape != wanted[target].shape:
            raise ValueError(
                f"{source.checkpoint.path}: tensor {stored} is {list(weight.shape)}; "
                f"expected {list(wanted[target].shape)} from the model's configuration"
            )
        owner, _, leaf = target.rpartition(".")
        is_table = type(outline.get_submodule(owner)) is nn.Embedding and source.keeps_embeddings
        if leaf == "weight" and not converted and (owner in linears or is_table):
            matrices[owner] = stored
            state[key] = stand_in(target)
        else:
            state[key] = _copy(weight, wanted[target].dtype, source.factor(stored))
    return state, matrices


def _copy(weight: mm.Tensor, dtype: torch.dtype, factor: float) -> Tensor:
    """The file is mapped read-only, which torch cannot express."""
    if weight.dtype not in _PLAIN or weight.scales is not None or factor != 1:
        values = expand(weight, dtype, factor)
    elif weight.ndim < 2:
        values = from_dlpack(weight).to(dtype, copy=True)
    else:
        # In bands, so that the file's pages and the copy are never both resident in full.
        values = torch.empty(weight.shape, dtype=dtype)
        band = max(1, len(weight) * 2**24 // max(weight.nbytes, 1))
        for first in range(0, len(weight), band):
            values[first : first + band] = from_dlpack(weight[first : first + band])
            mm.drop_pages(weight[first : first + band])
    mm.drop_pages(weight)
    return values


def _stored_experts(checkpoint: mm.Checkpoint, name: str, module: nn.Module) -> list[Projection]:
    number = re.search(r"\blayers\.(\d+)\.", name)
    if number is None:
        raise ValueError(f"{checkpoint.path}: cannot tell which layer {name} belongs to")
    spec = checkpoint.describe_layer(int(number[1]))
    # Beside safetensors, a scale for each expert is the router's, which applies it itself.
    options = spec.expert_options | ({} if checkpoint.container == "gguf" else {"down_scale": None})
    stored = {
        role: (weight, options[f"{role}_bias"], options[f"{role}_scale"])
        for role, weight in zip(("gate", "up", "down"), spec.experts, strict=True)
    }
    wanted = [Projection(None), *projections_of(module)][-3:]
    for (role, parts), projection in zip(stored.items(), wanted, strict=True):
        for field, *pair in zip((role, f"{role}_bias"), parts, projection, strict=False):
            found, expected = (None if tensor is None else list(tensor.shape) for tensor in pair)
            if found != expected:
                raise ValueError(
                    f"{checkpoint.path}: {field} of {name} is {found}; "
                    f"expected {expected} from the model's configuration"
                )
    return [
        Projection(weight, *(None if one is None else expand(one, torch.float32) for one in small))
        for weight, *small in stored.values()
        if weight is not None
    ]


def _pack_matrices(
    model: Any,
    source: Source,
    matrices: dict[str, str],
    convert: Convert,
    mesh: "mm.ProcessMesh | None",
) -> None:
    for name, tied_to in model.all_tied_weights_keys.items():
        if stored := matrices.get(tied_to.removesuffix(".weight")):
            matrices.setdefault(name.removesuffix(".weight"), stored)
    users = defaultdict(list)
    for name, stored in matrices.items():
        users[stored].append(model.get_submodule(name))
    for stored, modules in users.items():
        weight, factor = source.read(stored), source.factor(stored)
        require_same(f"weights; they differ in {stored}", [weight, factor], mesh)
        kept = Stored((Held(convert(weight)),), (None if factor == 1 else factor,))
        parameter = packed_parameter(kept, modules[0].weight)
        for module in modules:
            is_table = isinstance(module, nn.Embedding)
            module.__class__ = QuantizedEmbedding if is_table else PackedLinear
            module.weight = parameter
