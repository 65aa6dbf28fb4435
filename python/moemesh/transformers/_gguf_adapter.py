"""Writes a model's LoRA adapter as llama.cpp's --lora reads it."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from ._adapter_files import is_gguf_adapter
from ._gguf import ARCHITECTURES, transformers_order
from ._gguf_names import BLOCK_MODULES, LAYER_MODULES, MODEL_MODULES, QKV, Name
from ._layout import is_transposed, split_gate_and_up
from ._modules import PackedExperts, PackedLinear, QuantizedEmbedding
from ._peft import adapted_layers, own_modules, plain_name, without_peft_model
from ._weights import stored_of

# The other ways to start an adapter change the base weights, which llama.cpp would not.
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")
_UNSUPPORTED_SETTINGS = (
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
)


class _Term(NamedTuple):
    """b @ a is added to a matrix [..., rows, columns]."""

    a: Tensor
    b: Tensor


def save_gguf_adapter(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes the active LoRA adapters as one GGUF file, for llama.cpp's --lora.

    The file fits the GGUF file that the model was loaded from, or else the one that llama.cpp's
    converter makes of it. Whatever llama.cpp would leave out raises ValueError.
    """
    import gguf

    model = without_peft_model(model)
    if not isinstance(model, nn.Module) or not getattr(model, "peft_config", None):
        _refuse(f"expected a model with a peft adapter; got a {type(model).__name__} without one")
    architecture = _architecture_of(model)
    _check_base(model)
    with torch.no_grad():
        terms = _terms_by_tensor(model, ARCHITECTURES[architecture].interleaves_heads)

    path = Path(path)
    if _holds_a_model(path):
        _refuse(f"{path} holds a model, which the adapter would replace")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".unfinished-") as folder:
        writer = gguf.GGUFWriter(Path(folder, path.name), architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # llama.cpp scales each product by alpha / rank. It has one alpha, and peft one a module.
        alpha = max(term.b.shape[-1] for term in terms.values())
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
        for name, (a, b) in terms.items():
            b = b * (b.shape[-1] / alpha)
            for half, factor in zip(
                "ab", (b, a.mT) if name.role == "embedding" else (a, b), strict=True
            ):
                writer.add_tensor(f"{name}.lora_{half}", factor.detach().contiguous().numpy())
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        Path(folder, path.name).replace(path)


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"save_gguf_adapter: {reason}")


def _holds_a_model(path: Path) -> bool:
    try:
        return path.is_file() and not is_gguf_adapter(path)
    except ValueError:  # It is no checkpoint at all.
        return False


def _architecture_of(model: Any) -> str:
    known = {kind: name for name, one in ARCHITECTURES.items() for kind in one.model_types}
    if (kind := model.config.model_type) not in known:
        _refuse(f"the model's type must be one of {', '.join(known)}; got {kind!r}")
    return known[kind]


def _check_base(model: Any) -> None:
    """An adapter's file has no place for a change to the base."""
    is_from_gguf = hasattr(model, "_gguf_tensor_names")
    for path, module in own_modules(model):
        is_packed = isinstance(module, PackedExperts | PackedLinear | QuantizedEmbedding)
        for leaf, weight in module.named_parameters(recurse=False):
            name = plain_name(f"{path}.{leaf}")
            if weight.requires_grad:
                _refuse(f"{name} trains, and llama.cpp can apply only low-rank terms")
            if is_from_gguf and is_packed and not leaf.endswith("bias") and not stored_of(weight):
                _refuse(f"{name} is no longer the GGUF file's, and llama.cpp would use the file's")


def _check_config(adapter: str, config: Any) -> None:
    if config.peft_type != "LORA":
        _refuse(f"llama.cpp applies only LoRA; the adapter {adapter!r} is {config.peft_type.value}")
    changed = [name for name in _UNSUPPORTED_SETTINGS if getattr(config, name)]
    changed += ["bias"] * (config.bias != "none")
    changed += ["init_lora_weights"] * (config.init_lora_weights not in _KEEP_THE_BASE)
    for name in changed:
        _refuse(f"llama.cpp cannot apply an adapter with {name}={getattr(config, name)!r}")


def _terms(model: Any) -> Iterator[tuple[str, Any, _Term]]:
    """Each with the name of the module or parameter that it adapts, and the module."""
    for path, layer in adapted_layers(model).items():
        module = layer.get_base_layer()
        name = plain_name(f"{path}.{getattr(layer, 'parameter_name', 'weight')}")
        for adapter in layer.merged_adapters or layer.active_adapters:
            _check_config(adapter, model.peft_config[adapter])
            if adapter not in layer._all_available_adapter_names():
                continue
            if variant := layer.lora_variant.get(adapter):
                _refuse(f"llama.cpp applies only plain LoRA; {name} has {type(variant).__name__}")
            a, b = _factors(layer, adapter)
            term = _Term(a.float(), b.float() * layer.scaling[adapter])
            if not all(factor.isfinite().all() for factor in term):
                _refuse(f"the adapter of {name} holds values that are not finite")
            yield name.removesuffix(".weight"), module, term


def _factors(layer: Any, adapter: str) -> tuple[Tensor, Tensor]:
    if adapter in layer.lora_embedding_A:
        return layer.lora_embedding_B[adapter].mT, layer.lora_embedding_A[adapter].mT
    if not hasattr(layer, "parameter_name") or layer.get_param().ndim == 2:
        return layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    left, right, _ = layer.get_delta_factors(adapter)
    return (left.mT, right.mT) if is_transposed(layer.get_base_layer()) else (right, left)


def _name_of(target: str) -> Name:
    names = {module: Name(role) for role, module in MODEL_MODULES.items()}
    if layer := re.match(r"model\.layers\.(\d+)\.", target):
        for role, modules in (LAYER_MODULES | BLOCK_MODULES).items():
            names |= {layer[0] + module: Name(role, int(layer[1])) for module in modules}
    if target not in names:
        _refuse(f"llama.cpp has no place for an adapter on {target}")
    return names[target]


def _in_gguf_order(
    model: Any, name: Name, module: Any, b: Tensor, interleaves_heads: bool
) -> dict[str, Tensor]:
    """The rows of b, for each tensor that the file has in place of the module's matrix."""
    in_file = getattr(model, "_gguf_tensor_names", ())
    if name.role in ("embedding", "head") and model.config.tie_word_embeddings:
        _refuse(
            f"llama.cpp cannot adapt {MODEL_MODULES[name.role]} of a model whose output layer is "
            "tied to its embeddings"
        )
    if name.role == "gate_up":
        halves: Any = split_gate_and_up(module, b)
        if str(name) in in_file:
            return {"gate_up": torch.cat(halves, 1)}
        return dict(zip(("gate", "up"), halves, strict=True))
    if name.role == "shared_gate_up":
        return dict(zip(("shared_gate", "shared_up"), b.chunk(2), strict=True))
    if name.role not in QKV:
        return {name.role: b}
    config = model.config
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if interleaves_heads and name.role != "value":
        b = b[np.argsort(transformers_order(len(b), head_dim))]
    if str(name._replace(role="query_key_value")) not in in_file:
        return {name.role: b}
    heads = config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads
    rows = [
        b if role == name.role else b.new_zeros(count * head_dim, b.shape[1])
        for role, count in zip(QKV, heads, strict=True)
    ]
    return {"query_key_value": torch.cat(rows)}


def _terms_by_tensor(model: Any, interleaves_heads: bool) -> dict[Name, _Term]:
    """Several terms of one tensor become one, whose rank is the sum of theirs."""
    found = defaultdict(list)
    for target, module, (a, b) in _terms(model):
        name = _name_of(target)
        for role, rows in _in_gguf_order(model, name, module, b, interleaves_heads).items():
            found[name._replace(role=role)].append(_Term(a, rows))
    if not found:
        _refuse("none of the model's layers has an active LoRA adapter")
    for name in found:
        if str(name) not in getattr(model, "_gguf_tensor_names", [str(name)]):
            _refuse(f"the model's GGUF file has no tensor {name}")
    return {
        name: _Term(torch.cat([a for a, _ in terms], -2), torch.cat([b for _, b in terms], -1))
        for name, terms in found.items()
    }
