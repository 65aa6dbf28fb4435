"""Registers the implementation, and sees to it that choosing it has an effect or is reported."""

import functools
import sys
import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from ._activation import activation_of, is_hooked
from ._experts import experts_forward
from ._layout import is_experts
from ._modules import packed_experts

NAME = "moemesh"


def supply_missing_hooks(model: nn.Module, wanted: bool) -> None:
    if "transformers.models.llama4.modeling_llama4" in sys.modules:
        from ._llama4 import set_hooked

        set_hooked(model, wanted)


def _report_if_unused(model: Any) -> None:
    if not any(map(is_experts, model.modules())) and not packed_experts(model):
        warnings.warn(
            f'experts_implementation="{NAME}" has no effect on {type(model).__name__}: none of its '
            "modules uses transformers' experts hook, so it never calls moemesh",
            stacklevel=3,
        )


def _measure_activations(model: nn.Module) -> None:
    """A layer that torch.compile meets unmeasured gets a graph of its own."""
    for module in model.modules():
        if is_experts(module) and not is_hooked(module):
            activation_of(module)


def _after_init(model: Any) -> None:
    if getattr(model.config, "_experts_implementation", None) != NAME:
        return
    supply_missing_hooks(model, True)
    _measure_activations(model)
    # The choice also reaches parts of a model, such as a vision tower, that should have no experts.
    if model.can_generate() or any(name.endswith("experts") for name, _ in model.named_modules()):
        _report_if_unused(model)


def register() -> None:
    ExpertsInterface.register(NAME, experts_forward)

    # transformers accepts any registered name for any model, and offers no place to object.
    post_init = PreTrainedModel.post_init
    set_implementation = PreTrainedModel.set_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(self: Any) -> None:
        post_init(self)  # type: ignore[no-untyped-call]
        _after_init(self)

    @functools.wraps(set_implementation)
    def checked_set_implementation(self: Any, experts_implementation: Any) -> None:
        choice = experts_implementation
        chosen = NAME in (choice.values() if isinstance(choice, dict) else [choice])
        if not chosen and packed_experts(self):
            raise ValueError(
                f"cannot switch to experts_implementation={choice!r}: this model's experts are "
                "packed, and only moemesh can read them"
            )
        set_implementation(self, choice)
        supply_missing_hooks(self, chosen)
        if chosen:
            _measure_activations(self)
            _report_if_unused(self)

    PreTrainedModel.post_init = checked_post_init  # type: ignore[method-assign]
    PreTrainedModel.set_experts_implementation = checked_set_implementation  # type: ignore[method-assign]
