"""A packed weight reads as the plain one, and a change to it takes effect or raises."""

import copy
import operator

import numpy as np
import pytest

import moemesh as mm
from tiny_families import torch
from tuning import assert_close, gradients, peft, with_lora
from whole_models import (
    error,
    inference,  # noqa: F401 (a fixture)
    mt,
    outputs,
    save_gguf,
    wide_model,
)

NAMES = [
    "model.embed_tokens.weight",
    "model.layers.0.self_attn.v_proj.weight",
    "model.layers.0.mlp.experts.gate_up_proj",
    "model.layers.0.mlp.experts.down_proj",
]
CHANGES = {
    "add_": lambda weight: weight.add_(1),
    "data +=": lambda weight: operator.iadd(weight.data, 1),
    "data =": lambda weight: setattr(weight, "data", torch.zeros(weight.shape)),
    "copy_": lambda weight: weight.copy_(torch.zeros(weight.shape)),
    "set_": lambda weight: weight.set_(torch.zeros(weight.shape)),
    "item": lambda weight: operator.setitem(weight, 0, 1),
    "mask": lambda weight: operator.setitem(weight.data, weight > 0, 1),
    "view": lambda weight: weight.detach().mT[1:].unbind()[0].zero_(),
    "out": lambda weight: torch.neg(torch.zeros(weight.shape), out=weight),
    "init": torch.nn.init.normal_,
    "foreach": lambda weight: torch._foreach_mul_([weight], 2),
    "numpy": lambda weight: weight.detach().numpy().fill(0),
    "train": lambda weight: weight.requires_grad_(),
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    plain = wide_model("gpt-oss")
    path = save_gguf(plain, "gpt-oss", tmp_path_factory.mktemp("packed") / "m.gguf", "mxfp4")
    return plain, mt.from_pretrained(path)


@pytest.fixture
def models(pair):
    mm.set_exact_activations(True)
    return copy.deepcopy(pair)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_reads_as_the_plain_weight(models, mode):
    plain, packed = (dict(model.named_parameters()) for model in models)
    assert list(packed) == list(plain)
    with mode():
        for name, weight in packed.items():
            assert torch.equal(weight, plain[name])
            assert torch.equal(weight[1:].double(), plain[name][1:].double())
            assert torch.equal(weight.clone().neg_(), -plain[name])
            for values in weight.numpy(), mm.dequantize(weight), np.array(weight.tolist()):
                assert np.array_equal(values, plain[name].detach())


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_raises(pair, change, mode):
    for name in NAMES:
        with mode(), pytest.raises((RuntimeError, ValueError), match=r"packed weight|read-only"):
            CHANGES[change](pair[1].get_parameter(name))


@pytest.mark.parametrize("name", NAMES)
def test_a_weight_in_its_place_takes_effect_and_trains(models, name):
    owner, _, leaf = name.rpartition(".")
    swapped = []
    for model in models:
        changed = model.requires_grad_(False).get_parameter(name) * 2
        call = torch.func.functional_call(model, {name: changed}, torch.tensor([[1, 2, 3]]))
        swapped.append(call.logits)
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(changed))
    assert error(*swapped) < 1e-5
    assert_close(*map(gradients, models))


def test_a_state_with_other_values_is_refused(models):
    plain, packed = models
    packed.load_state_dict(plain.state_dict())
    plain.get_parameter(NAMES[2]).neg_()
    with pytest.raises(RuntimeError, match=r"(?s)gate_up_proj.*packed weight cannot be changed"):
        packed.load_state_dict(plain.state_dict(), strict=False)


@pytest.mark.parametrize("only", ["target_modules", "target_parameters"])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_is_refused_and_the_adapter_stays(models, only, safe):
    tuned = with_lora(models[1], **{only: []})
    expected = outputs(tuned)
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        tuned.merge_and_unload(safe_merge=safe)
    assert torch.equal(outputs(tuned), expected)
    assert error(outputs(tuned.unload()), outputs(models[0])) < 1e-5


@pytest.mark.parametrize(
    "changes", [{"init_lora_weights": "pissa"}, {"modules_to_save": ["lm_head"]}]
)
def test_adapters_that_would_change_the_base_are_refused(models, changes):
    with pytest.raises(RuntimeError, match="packed weight cannot be changed"):
        with_lora(models[1], target_parameters=None, **changes)


def test_another_dtype_leaves_it_packed(models):
    plain, packed = models
    footprint = packed.get_memory_footprint()
    assert plain.get_memory_footprint() / 8 < footprint < plain.get_memory_footprint() / 3
    assert outputs(packed.to(torch.bfloat16)).dtype == torch.bfloat16
    assert torch.equal(packed.get_parameter(NAMES[2]), plain.get_parameter(NAMES[2]).bfloat16())
    assert outputs(peft.prepare_model_for_kbit_training(packed)).dtype == torch.float32
    assert packed.get_memory_footprint() <= footprint


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", "cpu:0", "cpu:1"])
def test_a_move_to_the_cpu_by_any_name_leaves_it_packed(models, device, dtype):
    expected = copy.deepcopy(models[1]).to(dtype)
    moved = models[1].to(device, dtype, non_blocking=True)
    assert torch.equal(outputs(moved), outputs(expected))
    assert moved.get_memory_footprint() == expected.get_memory_footprint()
    assert moved.get_parameter(NAMES[2]).to("cpu", copy=True).zero_().count_nonzero() == 0


READS = {
    "band": lambda weight: weight[1:3],
    "one": lambda weight: weight[-1],
    "nested": lambda weight: weight[1:][2:4][1, ::2],
    "split": lambda weight: weight.data.split(2)[1].double(),
    "transposed": lambda weight: weight.transpose(0, -1)[..., 2:4].reshape(-1),
    "bits": lambda weight: weight.view(torch.int16)[3],
    "empty": lambda weight: weight[2:2],
    "gathered": lambda weight: weight[torch.tensor([[-1, 2], [2, 1]])],
    "selected": lambda weight: weight.index_select(0, torch.tensor([3, 0])),
    "in another dtype": lambda weight: weight.bfloat16()[4:5],
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("name", [NAMES[0], NAMES[2]])
def test_reading_some_rows_expands_only_those(pair, name, read, monkeypatch):
    plain, packed = (model.get_parameter(name) for model in pair)
    expanded, dequantize = [], mm.dequantize
    monkeypatch.setattr(mm, "dequantize", lambda w: expanded.append(w.shape) or dequantize(w))
    assert torch.equal(READS[read](packed), READS[read](plain))
    assert sum(map(np.prod, expanded)) <= plain.numel() / 2


def test_forward_mode_gives_the_plain_models_tangent(models):
    def tangent(model):
        model.set_attn_implementation("eager")
        x = model.get_input_embeddings()(torch.tensor([[1, 2, 3]]))
        return torch.func.jvp(lambda x: model(inputs_embeds=x).logits, (x,), (x.flip(1),))[1]

    plain, packed = map(copy.deepcopy, models)
    plain.set_experts_implementation("eager")
    assert error(tangent(packed), tangent(plain)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_the_plain_models_dtypes(models, dtype):
    x = torch.randn(3, 64)
    with torch.autocast("cpu", dtype):
        linears = [model.model.layers[0].self_attn.v_proj(x) for model in models]
        logits = [outputs(model, torch.tensor([[1]])) for model in models]
    for expected, found in (linears, logits):
        assert found.dtype == expected.dtype == dtype
        assert error(found, expected) < 4 * torch.finfo(dtype).eps
