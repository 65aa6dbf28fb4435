"""What packing must know of peft's adapters."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.utils.import_utils import is_peft_available

from ._weights import stored_of

# The names under which peft's wrappers keep the module that they wrap.
_WRAPPED_NAMES = ("base_layer", "original_module")


def own_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """As named_modules, without the adapters and trainable copies that peft has added."""
    children = dict(module.named_children())
    wrapped = [name for name in _WRAPPED_NAMES if name in children]
    if not wrapped:
        yield path, module
    for name in wrapped or children:
        yield from own_modules(children[name], f"{path}.{name}" if path else name)


def plain_name(name: str) -> str:
    """What a module or a parameter was called before peft wrapped it."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED_NAMES)


def without_peft_model(model: Any) -> Any:
    """A PeftModel passes attributes on to the model inside, which is the one to change."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: one for name, one in model.named_modules() if hasattr(type(one), "unmerge")}


def unmerge_adapters(model: nn.Module) -> None:
    """peft could not take a merged adapter out of a packed weight, as it does to disable one."""
    merged = {name: layer for name, layer in adapted_layers(model).items() if layer.merged}
    for name, layer in merged.items():
        active = set(layer.active_adapters) & set(layer._all_available_adapter_names())
        if set(layer.merged_adapters) != active:
            raise ValueError(
                f"optimize: {name} has {layer.merged_adapters} merged, but {sorted(active)} "
                "active. Call merge_and_unload() or unmerge_adapter() first"
            )
    for layer in merged.values():
        layer.unmerge()


@functools.cache
def refuse_merges_early() -> None:
    """peft merges and drops layer after layer. Stopped by the first packed weight, it would leave
    an adapter that lacks the layers before it."""
    if not is_peft_available():
        return
    from peft.tuners.tuners_utils import BaseTuner

    check = BaseTuner._check_merge_allowed

    @functools.wraps(check)
    def check_packed_too(tuner: Any) -> None:
        for name, layer in adapted_layers(tuner.model).items():
            weight = getattr(
                layer.get_base_layer(), getattr(layer, "parameter_name", "weight"), None
            )
            if stored_of(weight):
                raise RuntimeError(
                    f"moemesh: a packed weight cannot be changed ({plain_name(name)}). To merge an "
                    "adapter, save it and load it on the plain model, or give llama-export-lora "
                    "the file that save_gguf_adapter writes"
                )
        check(tuner)  # type: ignore[no-untyped-call]

    BaseTuner._check_merge_allowed = check_packed_too  # type: ignore[method-assign]
