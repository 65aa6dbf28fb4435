"""Saves and loads the state of a model whose weights are packed.

Packed weights never change, so the state leaves them out. It holds all that can train.
"""

import copy
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import convert_file_size_to_int

import moemesh as mm

from ._peft import own_modules
from ._weights import stored_of

State = dict[str, Tensor]

_UNSUPPORTED_OPTIONS = ("push_to_hub", "variant", "save_original_format", "distributed_checkpoint")


def _packed(model: nn.Module) -> State:
    named = model.named_parameters(remove_duplicate=False)
    return {name: weight for name, weight in named if stored_of(weight)}


def _leave_out_packed(model: nn.Module, state: State, prefix: str, metadata: Any) -> None:
    for name, weight in _packed(model).items():
        # With keep_vars, the caller wants the parameters themselves.
        if state.get(prefix + name) is not weight:
            state.pop(prefix + name, None)


def _prepare_to_load(model: Any, state: State, prefix: str, *_: Any) -> None:
    ends = _end_weights(model)
    for name, weight in _packed(model).items():
        given = state.get(prefix + name, weight)
        if id(weight) in ends and _has_other_values(given, weight):
            _unpack(model, weight)
    for name, weight in _packed(model).items():
        state.setdefault(prefix + name, weight)


def _end_weights(model: Any) -> set[int]:
    """peft stores the embeddings and the output layer in an adapter that touches them. Whether they
    were trained, or only not rounded as here, no file says. So they take effect."""
    if not hasattr(model, "get_output_embeddings"):
        return set()
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    return {id(one._parameters.get("weight")) for end in ends for _, one in own_modules(end)}


def _has_other_values(given: Tensor, weight: Tensor) -> bool:
    if stored_of(given) is stored_of(weight) or given.shape != weight.shape:
        return False
    return not torch.equal(weight, given.to(weight.dtype))


def _unpack(model: nn.Module, weight: Tensor) -> None:
    ordinary = nn.Parameter(weight.clone(), requires_grad=False)
    for module in model.modules():
        if module._parameters.get("weight") is weight:
            module.weight = ordinary


def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    save = type(model).save_pretrained if model._hf_peft_config_loaded else _save_whole
    return save(model, *args, **kwargs)


def _save_whole(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    *,
    max_shard_size: int | str = "2GB",
    **options: Any,
) -> None:
    """An ordinary checkpoint, for which packed weights are expanded a shard at a time. The tensors
    keep the parameters' names, since Trainer resumes by those.

    Trainer saves on one rank, which cannot read the others' experts. So on a mesh only the state is
    written, and no config that would pass it off as a model.
    """
    # transformers ignores whatever else older recipes pass, such as safe_serialization.
    for name in filter(options.get, _UNSUPPORTED_OPTIONS):
        raise ValueError(f"save_pretrained: a packed model cannot be saved with {name}")
    if not is_main_process:
        return
    packed = _packed(model)
    is_whole = not any(map(_is_on_ranks, packed.values()))
    tensors = dict(model.state_dict() if state_dict is None else state_dict)
    tensors = _without_ties(model, tensors | packed if is_whole else tensors)
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    if not is_whole and (folder / "config.json").exists():
        raise ValueError(
            f"save_pretrained: {folder} holds a model, which a state without the experts of other "
            "ranks cannot replace"
        )
    with tempfile.TemporaryDirectory(dir=folder, prefix=".unfinished-") as unfinished:
        limit = convert_file_size_to_int(max_shard_size) if is_whole else float("inf")
        _write_shards(tensors, limit, Path(unfinished))
        if is_whole:
            _write_configs(model, Path(unfinished))
        written = [file.replace(folder / file.name) for file in list(Path(unfinished).iterdir())]
    for file in set(folder.iterdir()).difference(written):
        if re.fullmatch(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?", file.name):
            file.unlink(missing_ok=True)


def _is_on_ranks(weight: Tensor) -> bool:
    stored = stored_of(weight)
    held = stored and stored.matrices[0].tensor
    return isinstance(held, mm.DistTensor) and held.mesh.size > 1


def _without_ties(model: nn.Module, tensors: State) -> State:
    every = dict(model.named_parameters(remove_duplicate=False))
    repeated = every.keys() - dict(model.named_parameters())
    return {name: tensor for name, tensor in tensors.items() if name not in repeated}


def _write_configs(model: Any, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    head = model.get_output_embeddings()
    if head is not None and head.weight is not model.get_input_embeddings().weight:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _write_shards(tensors: State, limit: float, folder: Path) -> None:
    sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and size + sum(map(sizes.__getitem__, shards[-1])) > limit:
            shards.append([])
        shards[-1].append(name)
    files = [
        f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))
    ]
    if len(shards) == 1:
        files = [SAFE_WEIGHTS_NAME]
    else:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2))
    for file, names in zip(files, shards, strict=True):
        values = {
            name: tensors[name].clone(memory_format=torch.contiguous_format) for name in names
        }
        save_file(values, folder / file, metadata={"format": "pt"})


class _PackedNames:
    """DistributedDataParallel would expand and send each weight that this does not name. It asks
    the outermost module, and a PeftModel passes the question on."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    def __iter__(self) -> Iterator[str]:
        prefixes = ("", "base_model.", "base_model.model.")
        return (prefix + name for name in _packed(self.model) for prefix in prefixes)


def keep_packed_out_of_state(model: Any) -> None:
    if _leave_out_packed in model._state_dict_hooks.values():
        return
    model.register_state_dict_post_hook(_leave_out_packed)
    model.register_load_state_dict_pre_hook(_prepare_to_load)
    model._ddp_params_and_buffers_to_ignore = _PackedNames(model)
    if hasattr(model, "_hf_peft_config_loaded"):
        model.save_pretrained = functools.partial(_save_pretrained, model)
