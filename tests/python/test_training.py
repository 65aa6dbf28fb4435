"""Training whole models, against transformers' eager experts on the same weights."""

import copy
import re
import runpy
import sys

import pytest

import moemesh as mm
from installed import ROOT
from tiny_families import torch, transformers
from tuning import ATTENTION, assert_close, gradients, lora, peft, with_lora
from whole_models import (
    FAMILIES,
    IDS,
    error,
    family_model,
    inference,  # noqa: F401 (a fixture)
    mt,
    outputs,
    save_gguf,
    wide_model,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*(config file|save_embedding_layers)")
BALANCED = {"labels": IDS, "output_router_logits": True}


@pytest.fixture(autouse=True)
def exact():
    mm.set_exact_activations(True)


def plain_and_quantised(architecture, folder):
    plain = wide_model(architecture)
    format = "mxfp4" if architecture == "gpt-oss" else "q4_0"
    return plain, mt.from_pretrained(save_gguf(plain, architecture, folder / "m.gguf", format))


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gets_the_same_gradients(name):
    model = family_model(name)
    expected = gradients(model)
    model.set_experts_implementation("moemesh")
    with mm.trace() as trace:
        assert_close(gradients(model), expected)
    assert any(event["op"].endswith("_grad") for event in trace.events)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_the_balance_loss(reentrant):
    model = wide_model("granitemoe", router_aux_loss_coef=1.0).train()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    expected = gradients(model, **BALANCED)
    model.set_experts_implementation("moemesh")
    assert_close(gradients(model, **BALANCED), expected)

    # What is not packed still trains, the output layer that is tied to the embeddings too.
    kept = {name: value for name, value in expected.items() if "_proj" not in name}
    assert_close(gradients(mt.optimize(model), **BALANCED), kept)


@pytest.mark.parametrize("architecture", ["granitemoe", "gpt-oss", "qwen2moe"])
def test_lora_on_a_quantised_file(architecture, tmp_path):
    plain, packed = plain_and_quantised(architecture, tmp_path)
    assert packed.num_parameters() == plain.num_parameters()
    packed.activation_checkpointing_enable()
    targets = r".*(attn\.[qkvo]|shared_expert\.(gate|up|down))_proj"
    plain, packed = (with_lora(one, target_modules=targets).train() for one in (plain, packed))
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(mt._weights.Stored, "values")  # No weight may be expanded.
        assert_close(gradients(packed, **BALANCED), gradients(plain, **BALANCED))
    with plain.disable_adapter(), packed.disable_adapter():
        assert error(outputs(packed), outputs(plain)) < 1e-5


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3", {"target_modules": "all-linear", "target_parameters": None}),
        ("qwen3", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("qwen3", {"target_parameters": None, "use_dora": True}),
        ("llama4", {}),
        (
            "nemotron",
            {"target_modules": [], "target_parameters": ["experts.up_proj"]},
        ),
    ],
    ids=["all-linear", "down", "dora", "llama4", "gateless"],
)
@pytest.mark.parametrize("order", ["before", "after"])
def test_lora_before_or_after_optimize(name, changes, order):
    if order == "before":
        packed = mt.optimize(with_lora(family_model(name), **changes))
    else:
        packed = with_lora(mt.optimize(family_model(name)), **changes)
    assert_close(gradients(packed), gradients(with_lora(family_model(name), **changes)))


def test_lora_on_packed_experts_in_bfloat16():
    packed = with_lora(mt.optimize(wide_model("llama", num_local_experts=2).bfloat16()))
    plain = with_lora(wide_model("llama", num_local_experts=2).bfloat16().float())
    assert_close(gradients(packed, labels=IDS), gradients(plain, labels=IDS), bound=0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shifted", [False, True])
def test_the_banded_loss_is_transformers_own(dtype, shifted):
    plain, packed = wide_model("llama"), mt.optimize(wide_model("llama"))
    assert packed.loss_function is not plain.loss_function
    logits = torch.randn(2, 15, 50_000, dtype=dtype, requires_grad=True)
    labels = torch.randint(50_000, (2, 15)).index_fill(1, torch.tensor([0, 3, 9]), -100)
    options = {"shift_labels": labels, "num_items_in_batch": 7} if shifted else {}
    results = []
    for model in packed, plain:
        with torch.enable_grad():
            loss = model.loss_function(logits, labels, 50_000, **options)
        results.append({"loss": loss, "logits": torch.autograd.grad(loss, logits)[0]})
    assert_close(*results, bound=1e-6 if dtype == torch.float32 else 1e-4)
    with pytest.raises(ValueError, match="a label for each of 30 tokens; got 15"):
        packed.loss_function(logits, labels[:1], 50_000)

    plain.loss_function = print
    assert mt.optimize(plain).loss_function is print


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["gpt-oss", "qwen3"])
def test_lora_on_the_drop_in(name, checkpointing):
    model = with_lora(family_model(name)).train()
    if checkpointing:
        model.activation_checkpointing_enable()
    expected = gradients(model)
    model.set_experts_implementation("moemesh")
    assert_close(gradients(model), expected)


def test_optimize_leaves_what_peft_trains():
    model = with_lora(wide_model("llama"), modules_to_save=["lm_head"])
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    mt.optimize(model, "q8_0", dense_format="q8_0")
    assert all(model.get_parameter(name) is one for name, one in trained.items())
    assert gradients(model).keys() == {*trained, "loss"}


def test_two_adapters_at_once():
    models = [with_lora(model) for model in (wide_model("llama"), mt.optimize(wide_model("llama")))]
    for model in models:
        torch.manual_seed(1)
        model.add_adapter("other", lora())
        model.base_model.set_adapter(["default", "other"])
    assert_close(*map(gradients, models))


@pytest.mark.parametrize("targets", [ATTENTION, ["embed_tokens", "lm_head"]], ids=["attn", "ends"])
def test_adapters_go_both_ways_in_pefts_format(targets, tmp_path):
    plain, packed = plain_and_quantised("qwen3moe", tmp_path)
    for source, target in (packed, plain), (plain, packed):
        tuned = with_lora(copy.deepcopy(source), target_modules=targets)
        tuned.save_pretrained(tmp_path / "adapter")
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(target), tmp_path / "adapter")
        assert error(outputs(loaded), outputs(tuned)) < 1e-5
        assert error(outputs(loaded), outputs(target)) > 0.01


def test_an_adapter_in_the_models_folder(tmp_path):
    plain = wide_model("qwen3moe")
    plain.save_pretrained(tmp_path / "model")
    tuned = with_lora(plain)
    tuned.save_pretrained(tmp_path / "model")
    packed = mt.from_pretrained(tmp_path / "model")
    assert error(outputs(packed), outputs(tuned)) < 1e-5

    packed.save_pretrained(tmp_path / "again")
    again = peft.PeftModel.from_pretrained(wide_model("qwen3moe"), tmp_path / "again")
    assert error(outputs(again), outputs(tuned)) < 1e-5


def test_transformers_trainer(tmp_path):
    tuned = with_lora(mt.optimize(wide_model("llama")))
    before = outputs(tuned)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=2, learning_rate=0.01, use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": ids, "labels": ids} for ids in IDS]
    with torch.enable_grad():
        transformers.Trainer(tuned, arguments, train_dataset=data).train()
    loaded = peft.PeftModel.from_pretrained(wide_model("llama"), tmp_path / "checkpoint-2")
    assert error(outputs(loaded), outputs(tuned)) < 1e-5 < 0.01 < error(outputs(tuned), before)


def test_the_example_follows_its_reference(tmp_path, monkeypatch, capsys):
    path = save_gguf(wide_model("granitemoe"), "granitemoe", tmp_path / "m.gguf", "q4_0")
    (tmp_path / "text").write_text("hi, this is all of it")
    options = f"--steps 4 --tokens 16 --learning-rate 0.01 --output {tmp_path}/adapter".split()
    options += ["--gguf-output", f"{tmp_path}/adapter.gguf"]
    curves = []
    for reference in [], ["--reference"]:
        monkeypatch.setattr(sys, "argv", ["", str(path), f"{tmp_path}/text", *options, *reference])
        with torch.enable_grad():
            runpy.run_path(str(ROOT / "examples/finetune.py"))
        curves.append([float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)])
    assert curves[0] == pytest.approx(curves[1], abs=2e-3)
    assert curves[0][3] < curves[0][0] - 0.1
    assert (tmp_path / "adapter/adapter_model.safetensors").exists()
    assert (
        "blk.1.ffn_up_exps.weight.lora_b" in mm.Checkpoint.open(tmp_path / "adapter.gguf").tensors()
    )
