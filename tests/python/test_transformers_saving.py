"""What trains on a packed model is saved, and a saved adapter comes back whole."""

import copy
import json
import shutil
from pathlib import Path

import pytest

import moemesh as mm
from cases import require
from model_files import gguf
from tiny_families import torch, transformers
from tuning import lora, peft, with_lora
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

accelerate, safetensors = require("accelerate"), require("safetensors.torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*(config file|save_embedding_layers|tie_word)")


@pytest.fixture(autouse=True)
def exact():
    mm.set_exact_activations(True)


def quantised(architecture="llama"):
    return mt.optimize(wide_model(architecture), "q4_0", dense_format="q4_0")


def assert_same(first, second):
    assert error(outputs(first), outputs(second)) < 1e-5


def assert_other(first, second):
    assert error(outputs(first), outputs(second)) > 0.01


@pytest.mark.parametrize("way", ["accelerate", "torch", "assigned"])
@pytest.mark.parametrize("with_adapter", [False, True])
def test_a_state_brings_back_all_that_trains(way, with_adapter, tmp_path):
    trained, fresh = (with_lora(quantised()) if with_adapter else quantised() for _ in range(2))
    for parameter in trained.parameters():
        if parameter.requires_grad:
            parameter.mul_(1.5)
    assert_other(fresh, trained)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(mt._weights.Stored, "values")  # No weight may be expanded.
        if way == "accelerate":
            saver, loader = (accelerate.Accelerator(cpu=True) for _ in range(2))
            saver.prepare(trained), loader.prepare(fresh)
            loader.load_state(saver.save_state(tmp_path))
        else:
            torch.save(trained.state_dict(), tmp_path / "state")
            fresh.load_state_dict(torch.load(tmp_path / "state"), assign=way == "assigned")
    assert torch.equal(outputs(fresh), outputs(trained))


def test_a_state_that_lacks_an_ordinary_weight_is_refused():
    with pytest.raises(RuntimeError, match=r"Missing key.*q_proj"):
        wide_model("llama").load_state_dict(quantised().state_dict())
    state = quantised().state_dict()
    del state["model.norm.weight"]
    with pytest.raises(
        RuntimeError, match=r'Missing key\(s\) in state_dict: "model.norm.weight"\.'
    ):
        quantised().load_state_dict(state)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_saves_a_checkpoint_that_transformers_loads(name, tmp_path):
    plain = family_model(name)
    mt.optimize(family_model(name)).save_pretrained(tmp_path)
    loaded = type(plain).from_pretrained(tmp_path, experts_implementation="eager")
    assert torch.equal(outputs(loaded), outputs(plain))
    assert_same(mt.from_pretrained(tmp_path), plain)


def test_shards_ties_and_a_save_that_fails(tmp_path, monkeypatch):
    plain, folder = wide_model("granitemoe"), tmp_path / "saved"
    tied = mt.from_pretrained(save_gguf(plain, "granitemoe", tmp_path / "m.gguf"))
    for model, size in (tied, "1GB"), (quantised("granitemoe"), "100KB"), (tied, "200KB"):
        model.save_pretrained(folder, max_shard_size=size)
        assert_same(type(plain).from_pretrained(folder), model)
        assert_same(mt.from_pretrained(folder), model)
    files = {file: file.read_bytes() for file in folder.iterdir()}
    index = json.loads(files[folder / "model.safetensors.index.json"])
    assert {file.name for file in folder.glob("*.safetensors")} == {*index["weight_map"].values()}

    def fill_the_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(mt._state, "_write_configs", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        quantised("granitemoe").save_pretrained(folder, max_shard_size="200KB")
    assert {file: file.read_bytes() for file in folder.iterdir()} == files


def test_save_pretrained_takes_the_arguments_of_older_recipes(tmp_path):
    model = quantised()
    with pytest.raises(ValueError, match="cannot be saved with variant"):
        model.save_pretrained(tmp_path, variant="small")
    assert not any(tmp_path.iterdir())
    model.save_pretrained(tmp_path, save_function=torch.save, safe_serialization=True)
    assert_same(mt.from_pretrained(tmp_path), model)


def test_trainer_saves_and_resumes_what_is_not_packed(tmp_path):
    def train(**options):
        model = quantised()
        head = model.lm_head
        head.weight = torch.nn.Parameter(head.weight.clone())
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        with torch.enable_grad():
            transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return model.eval()

    trained = train()
    assert_other(trained, quantised())
    assert_same(mt.from_pretrained(tmp_path / "checkpoint-2"), trained)
    assert_same(train(resume_from_checkpoint=str(tmp_path / "checkpoint-1")), trained)


def from_gguf(architecture, folder):
    return mt.from_pretrained(save_gguf(wide_model(architecture), architecture, folder / "m.gguf"))


@pytest.mark.parametrize("architecture", ["llama", "granitemoe"])
@pytest.mark.parametrize("end", ["embed_tokens", "lm_head"])
def test_an_adapter_on_an_end_carries_the_right_base(architecture, end, tmp_path):
    targets = {"target_modules": [end], "target_parameters": None}
    with_lora(from_gguf(architecture, tmp_path), **targets).save_pretrained(tmp_path / "ours")
    on_plain = peft.PeftModel.from_pretrained(wide_model(architecture), tmp_path / "ours")
    assert torch.equal(outputs(on_plain), outputs(with_lora(wide_model(architecture), **targets)))

    # peft stores the plain model's weight, which may have been trained too.
    plain = wide_model(architecture)
    path = save_gguf(plain, architecture, tmp_path / "m.gguf")
    tuned = with_lora(plain, **targets)
    [weight] = [
        one for name, one in plain.named_parameters(remove_duplicate=False) if f"{end}.base" in name
    ]
    weight.mul_(1.01)
    tuned.save_pretrained(tmp_path)
    assert_same(mt.from_pretrained(path), tuned)
    (tmp_path / "base").mkdir()
    base = mt.from_pretrained(path.rename(tmp_path / "base/m.gguf"))
    assert_same(peft.PeftModel.from_pretrained(base, tmp_path), tuned)


def test_optimize_takes_a_merged_adapter_out_first():
    expected, model = (with_lora(wide_model("llama")) for _ in range(2))
    model.merge_adapter()
    mt.optimize(model)
    with model.disable_adapter():
        assert_same(model, wide_model("llama"))
    assert_same(model, expected)

    expected.add_adapter("other", lora())
    expected.merge_adapter(["other"])
    with pytest.raises(ValueError, match=r"has \['other'\] merged, but \['default'\] active"):
        mt.optimize(expected)


def test_a_refused_merge_leaves_the_whole_adapter(tmp_path):
    tuned = with_lora(mt.optimize(wide_model("llama")), target_modules=["embed_tokens", "v_proj"])
    with pytest.raises(RuntimeError, match="To merge an adapter"):
        tuned.merge_and_unload()
    tuned.save_pretrained(tmp_path)
    assert_same(peft.PeftModel.from_pretrained(wide_model("llama"), tmp_path), tuned)


def test_an_adapter_beside_a_gguf_file_or_apart_from_it(tmp_path):
    tuned = with_lora(from_gguf("granitemoe", tmp_path))
    tuned.save_pretrained(tmp_path / "apart")
    mt.save_gguf_adapter(tuned, tmp_path / "apart/adapter.gguf")
    assert_same(mt.from_pretrained(tmp_path / "apart"), tuned)
    tuned.save_pretrained(tmp_path)
    assert_same(mt.from_pretrained(tmp_path), tuned)

    other = mt.from_pretrained(shutil.copy(tmp_path / "m.gguf", tmp_path / "other.gguf"))
    assert_same(mt.from_pretrained(tmp_path / "m.gguf"), tuned)
    assert_same(other, tuned.unload())
    (tmp_path / "m.gguf").unlink()
    with pytest.raises(FileNotFoundError, match=r"adapter's base model is missing.*m\.gguf"):
        mt.from_pretrained(tmp_path / "apart")


def test_an_adapter_finds_its_base_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned = with_lora(from_gguf("llama", Path()))
    tuned.save_pretrained("adapter")
    monkeypatch.chdir("adapter")
    assert_same(mt.from_pretrained("."), tuned)
    assert mt.load_tokenizer(".")("hi").input_ids == [256]


@pytest.mark.parametrize("name", ["owner/model", "owner/gguf/q8/m.gguf", "owner/adapter"])
def test_an_adapter_on_the_hub(name, tmp_path, monkeypatch):
    hub, cache, plain = tmp_path / "hub", tmp_path / "cache", wide_model("qwen3moe")
    (hub / "owner/gguf/q8").mkdir(parents=True)
    save_gguf(plain, "qwen3moe", hub / "owner/gguf/q8/m.gguf")
    plain.save_pretrained(hub / "owner/model")
    tuned = with_lora(plain)
    tuned.peft_config["default"].base_model_name_or_path = "owner/model"
    tuned.save_pretrained(hub / name.removesuffix("m.gguf"), save_embedding_layers=False)

    def snapshot_download(repo, allow_patterns):
        for file in (file for pattern in allow_patterns for file in (hub / repo).glob(pattern)):
            (cache / file.relative_to(hub)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, cache / file.relative_to(hub))
        return cache / repo

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    loaded = mt.from_pretrained(name)
    assert_same(loaded, tuned)
    # peft gives this to the next adapter as its base.
    assert loaded.name_or_path == name.replace("adapter", "model")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(min(tensors)), "the adapter has no tensor for"),
        (
            lambda tensors: tensors.update(stray=torch.ones(1)),
            "no use for the adapter's tensor stray",
        ),
    ],
)
def test_a_damaged_adapter_is_refused(change, words, tmp_path):
    with_lora(from_gguf("llama", tmp_path)).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    tensors = copy.deepcopy(safetensors.load_file(file))
    change(tensors)
    safetensors.save_file(tensors, file)
    with pytest.raises(ValueError, match=words):
        mt.from_pretrained(tmp_path)


def dense_lora(**changes):
    return lambda model: with_lora(model, target_parameters=None, **changes)


def after_lora(change):
    def prepare(model):
        tuned = with_lora(model)
        change(model.model.layers[0])
        return tuned

    return prepare


def replace_by_a_copy(linear):
    linear.weight = torch.nn.Parameter(linear.weight.clone(), requires_grad=False)


NOT_FOR_LLAMA_CPP = {
    "without one": lambda model: model,
    "is IA3": lambda model: peft.get_peft_model(
        model, peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
    ),
    "has DoraLinearVariant": dense_lora(use_dora=True),
    "lora_bias=True": dense_lora(lora_bias=True),
    "modules_to_save=": dense_lora(modules_to_save=["norm"]),
    "init_lora_weights='pissa'": lambda _: dense_lora(init_lora_weights="pissa")(
        wide_model("llama")
    ),
    "embed_tokens of a model whose output layer is tied": dense_lora(
        target_modules=["embed_tokens"]
    ),
    "lm_head of a model whose output layer is tied": dense_lora(target_modules=["lm_head"]),
    "input_layernorm.weight trains": after_lora(
        lambda layer: layer.input_layernorm.requires_grad_()
    ),
    "v_proj.weight is no longer": after_lora(
        lambda layer: replace_by_a_copy(layer.self_attn.v_proj.base_layer)
    ),
    "not finite": after_lora(lambda layer: layer.self_attn.v_proj.lora_B.default.weight.div_(0)),
    "type must be one of .* got 'llama4": lambda _: with_lora(family_model("llama4")),
}


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("words", NOT_FOR_LLAMA_CPP)
def test_what_llama_cpp_cannot_apply_is_refused(words, tmp_path):
    model = NOT_FOR_LLAMA_CPP[words](from_gguf("granitemoe", tmp_path))
    with pytest.raises(ValueError, match=f"save_gguf_adapter: .*{words}"):
        mt.save_gguf_adapter(model, tmp_path / "adapter.gguf")
    assert [file.name for file in tmp_path.iterdir()] == ["m.gguf"]


def test_a_gguf_adapter_replaces_an_adapter_but_no_model(tmp_path):
    tuned = with_lora(from_gguf("llama", tmp_path))
    for _ in range(2):
        mt.save_gguf_adapter(tuned, tmp_path / "new/adapter.gguf")
    with pytest.raises(ValueError, match=r"m\.gguf holds a model"):
        mt.save_gguf_adapter(tuned, tmp_path / "m.gguf")
    assert_same(mt.from_pretrained(tmp_path / "m.gguf"), tuned.unload())


def test_a_gguf_adapter_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    def interrupt(writer):
        raise KeyboardInterrupt

    (tmp_path / "adapter.gguf").write_text("the last one")
    monkeypatch.setattr(gguf.GGUFWriter, "write_tensors_to_file", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mt.save_gguf_adapter(with_lora(wide_model("llama")), tmp_path / "adapter.gguf")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last one"]
