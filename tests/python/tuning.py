"""Helpers for the tests that train whole models."""

from cases import require
from tiny_families import torch
from whole_models import IDS, error

peft = require("peft")

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def lora(**changes):
    """Both factors start at random values, so that each has a gradient and an effect."""
    settings = {"r": 4, "lora_alpha": 6, "init_lora_weights": False}
    targets = {"target_modules": ATTENTION, "target_parameters": EXPERTS}
    return peft.LoraConfig(**settings | targets | changes)


def with_lora(model, seed=0, **changes):
    torch.manual_seed(seed)
    return peft.get_peft_model(model, lora(**changes))


def gradients(model, ids=IDS, **options):
    """The loss, and its gradient for each trained parameter that it depends on."""
    model.zero_grad()
    with torch.enable_grad():
        result = model(ids, use_cache=False, **options)
        loss = result.loss if "labels" in options else result[0].sin().mean()
        loss.backward()
    found = {name: one.grad for name, one in model.named_parameters() if one.grad is not None}
    return found | {"loss": loss}


def assert_close(found, expected, bound=1e-4):
    assert found.keys() == expected.keys()
    assert len(found) > 1
    for name, wanted in expected.items():
        # Some are zero but for rounding, such as that of a key's bias.
        if max(wanted.norm(), found[name].norm()) > 1e-7:
            assert error(found[name], wanted) < bound, name
