"""A Hugging Face checkpoint as the config and weights of a transformers model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

import moemesh as mm


class SafetensorsSource:
    # Models read these embeddings' attributes, and a tied output layer shares their memory.
    keeps_embeddings = False

    def __init__(self, checkpoint: mm.Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.read = checkpoint.weight
        self._folder = Path(checkpoint.files[0]).parent
        values, _ = transformers.PreTrainedConfig.get_config_dict(self._folder)
        # The library decodes the weights, so transformers must take the model for a plain one.
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
        self.model_class = self._find_class(values)
        # Some checkpoints, such as Kimi-K2's, have a type of their own and another's code.
        del values["model_type"]
        self.config: Any = self.model_class.config_class.from_dict(values)

    def _find_class(self, values: dict[str, Any]) -> Any:
        for name in values.get("architectures") or []:
            if hasattr(transformers, name):
                return getattr(transformers, name)
        model_type = values["model_type"]
        if model_type in transformers.CONFIG_MAPPING:
            config_class = transformers.CONFIG_MAPPING[model_type]
            if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
                return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
        raise ValueError(f"{self._folder}: transformers has no language model of type {model_type}")

    def weights(self, outline: Any) -> Iterator[tuple[str, str, str, bool]]:
        """Each stored name, its key for transformers, the parameter that it becomes, and whether
        more than its name changes on the way. A tensor of one of the model's modules that the
        module has no use for is an error."""
        transforms = get_model_conversion_mapping(outline)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        wanted = outline.state_dict()
        modules = dict(outline.named_modules())
        in_blocks = {
            name
            for layer in self.checkpoint.moe_layers()
            if any(re.search(rf"\blayers\.{layer}$", module) for module in modules)
            for name in self.checkpoint.describe_layer(layer).stored_names
        }
        for name in self.checkpoint.weight_names():
            target, pattern = rename_source_key(
                name, renamings, converters, outline.base_model_prefix, wanted
            )
            if target not in wanted and name in wanted:
                target, pattern = name, None
            if target in wanted:
                yield name, name, target, pattern is not None
            elif name not in in_blocks and not self._can_drop(name, target, outline, modules):
                raise ValueError(
                    f"{self.checkpoint.path}: {type(outline).__name__} has no use for the "
                    f"tensor {name!r}"
                )

    def _can_drop(self, name: str, target: str, outline: Any, modules: dict[str, Any]) -> bool:
        """Whole parts that the model leaves out, such as a draft layer, can go."""
        ignored = getattr(outline, "_keys_to_ignore_on_load_unexpected", None) or []
        if self.checkpoint.is_harmless(name) or any(re.search(one, target) for one in ignored):
            return True
        layer = re.match(r".*?\blayers\.\d+", target)
        return target.rpartition(".")[0] not in modules and not (layer and layer[0] in modules)

    def factor(self, stored: str) -> float:
        return 1  # Here every scale is part of its weight.

    def generation_config(self) -> Any:
        if not (self._folder / "generation_config.json").exists():
            return None
        return transformers.GenerationConfig.from_pretrained(self._folder)
