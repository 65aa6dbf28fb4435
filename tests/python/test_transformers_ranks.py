"""One model on two real ranks. Run as a script, this file is one of them."""

import copy
import os
import socket
import sys
import types

import pytest

import moemesh as mm
from cases import require
from test_dist_mpi import mpirun
from tiny_families import torch, transformers
from tuning import assert_close, gradients, with_lora
from whole_models import IDS, error, mt, outputs, save_gguf, wide_model

load_model = require("safetensors.torch").load_model


def test_ranks_share_the_experts_and_agree_on_text_and_gradients(tmp_path):
    save_gguf(wide_model("gpt-oss"), "gpt-oss", tmp_path / "model.gguf", "mxfp4")
    wide_model("qwen3moe").save_pretrained(tmp_path / "folder")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    mpirun(2, sys.executable, __file__, tmp_path, port)
    first, second = (torch.load(tmp_path / f"sampled{rank}") for rank in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(*first)
    assert_close(*(torch.load(tmp_path / f"gradients{rank}") for rank in range(2)), bound=1e-6)

    # Two ranks with a batch of one each take the steps of one with a batch of two.
    mm.set_exact_activations(True)
    alone = with_lora(mt.from_pretrained(tmp_path / "model.gguf"))
    before = outputs(alone)
    loss = run_trainer(alone, tmp_path / "alone", batch=2)
    assert torch.load(tmp_path / "loss") == pytest.approx(loss, rel=1e-4)
    for name in "on a mesh", "without one":
        saved = mt.from_pretrained(tmp_path / name / "checkpoint-2")
        assert error(outputs(saved), outputs(alone)) < 1e-4 < 0.01 < error(outputs(alone), before)


def run_trainer(model, folder, batch=1):
    """Returns the loss of an evaluation."""
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=batch,
        per_device_eval_batch_size=1,
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        activation_checkpointing=True,
        use_cpu=True,
        disable_tqdm=True,
    )

    def pad(rows):
        ids = [row["input_ids"] for row in rows]
        labels = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "labels": labels}

    data = [{"input_ids": IDS[0]}, {"input_ids": IDS[1, :5]}]
    trainer = transformers.Trainer(model, arguments, pad, train_dataset=data)
    with torch.enable_grad():
        trainer.train()
    return trainer.evaluate([data[0], {"input_ids": IDS[1]}])["eval_loss"]


def run_rank(folder, mesh):
    packed_experts, pack = [], mm.pack

    def counting_pack(weight):
        packed_experts.extend([len(weight)] if isinstance(weight, list) else weight.shape[:-2])
        return pack(weight)

    greedy = {"max_new_tokens": 6, "do_sample": False}
    for load in (
        lambda **where: mt.from_pretrained(f"{folder}/model.gguf", **where),
        lambda **where: mt.from_pretrained(f"{folder}/folder", **where),
        lambda **where: mt.optimize(wide_model("llama"), "q8_0", **where),
    ):
        alone = load()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mm, "pack", counting_pack)
            model = load(mesh=mesh)
        assert error(outputs(model), outputs(alone)) < 1e-5
        assert torch.equal(model.generate(IDS, **greedy), alone.generate(IDS, **greedy))
    assert set(packed_experts) == {3}

    with pytest.raises(ValueError, match="same arguments"):
        model.generate(IDS + mm.rank(), **greedy)
    expected = alone.generate(IDS, **greedy)
    length = IDS.shape[1] + 2

    def stop(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] >= length)

    stopped = model.generate(IDS, stopping_criteria=[stop] * mm.rank(), **greedy)
    assert torch.equal(stopped, expected[:, :length])

    def cancel(tokens):
        if mm.rank() == 1 and tokens.ndim == 1:
            raise TimeoutError("the client has gone")

    with pytest.raises((TimeoutError, mm.CommunicationError), match="the client has gone"):
        model.generate(IDS, streamer=types.SimpleNamespace(put=cancel), **greedy)
    assert torch.equal(model.generate(IDS, **greedy), expected)

    weights = torch.full((2, 2, 32), float(mm.rank()), dtype=torch.bfloat16)
    with pytest.raises(mm.CommunicationError, match="disagree on the values"):
        mt._ranks.own_experts(weights, mesh, mm.pack)
    with pytest.raises((OSError, mm.CommunicationError), match="missing"):
        mt.from_pretrained(f"{folder}/{'missing' if mm.rank() else 'model.gguf'}", mesh=mesh)

    torch.manual_seed(mm.rank())
    sampled = [model.generate(IDS, max_new_tokens=6, do_sample=True) for _ in range(2)]
    torch.save(torch.stack(sampled), f"{folder}/sampled{mm.rank()}")


def train_on_rank(folder, mesh):
    def one_expert(**where):
        """The second rank has none."""
        sizes = {"num_local_experts": 1, "num_experts_per_tok": 1}
        return mt.optimize(wide_model("llama", **sizes), **where)

    def quantised(**where):
        return mt.from_pretrained(f"{folder}/model.gguf", **where)

    for load, changes in (
        (one_expert, {}),
        (quantised, {"target_parameters": None}),
        (quantised, {}),
    ):
        # The ranks start with different adapters, and the first one's count.
        model = with_lora(load(mesh=mesh), seed=mm.rank(), **changes).train()
        model.activation_checkpointing_enable()
        alone = with_lora(load(), **changes).train()
        assert_close(gradients(model, labels=IDS), gradients(alone, labels=IDS))
    assert error(outputs(model.eval()), outputs(alone.eval())) < 1e-5
    name = "base_model.model.model.layers.0.mlp.experts.base_layer.base_layer.gate_up_proj"
    assert torch.equal(model.get_parameter(name), alone.get_parameter(name))
    with pytest.raises(ValueError, match="forward: every rank of the mesh must pass the same"):
        model(IDS, labels=IDS + mm.rank())
    if mm.rank() == 0:
        model.save_pretrained(f"{folder}/adapter")

    dropping = with_lora(quantised(mesh=mesh), mm.rank(), target_parameters=None, lora_dropout=0.5)
    torch.save(gradients(dropping.train()), f"{folder}/gradients{mm.rank()}")


def enter_anywhere(mesh):
    """However the model is entered, the first rank's adapters and dropout count."""
    hidden = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0))

    def layer(model, x):
        angles = model.model.rotary_emb(x, torch.arange(9)[None])
        return model.model.layers[1](x, position_embeddings=angles)

    entries = {
        "the decoder": lambda model, x: model.model(inputs_embeds=x, use_cache=False)[0],
        "a layer": layer,
        "its block": lambda model, x: model.model.layers[1].mlp(x),
        "a checkpoint": lambda *both: torch.utils.checkpoint.checkpoint(
            layer, *both, use_reentrant=False
        ),
    }
    for enter in entries.values():
        found = []
        for seed, where in (mm.rank(), {"mesh": mesh}), (0, {}):
            model = mt.optimize(wide_model("llama", attention_dropout=0.5), **where)
            model.activation_checkpointing_enable()
            with_lora(model, seed).train()
            for path, parameter in model.named_parameters():
                parameter.requires_grad_("lora_B" in path)
            enter(model, hidden).sin().sum().backward()
            found.append(
                {path: one.grad for path, one in model.named_parameters() if one.grad is not None}
            )
            if where:
                other = hidden.clone()
                other[1, 7, 33] += 1e-3 * mm.rank()
                with pytest.raises(ValueError, match="must pass the same arguments"):
                    enter(model, other)
        assert_close(*found)


@torch.no_grad()
def differ_between_ranks(mesh):
    def load(**where):
        return mt.optimize(wide_model("llama"), **where).requires_grad_(False)

    model, alone = load(mesh=mesh), load()
    ids = torch.randint(16, (20, 60), generator=torch.Generator().manual_seed(0))
    with pytest.raises(ValueError, match="forward: every rank of the mesh must pass the same"):
        model(ids.index_put((torch.tensor(19), torch.tensor(57)), torch.tensor(mm.rank())))
    with pytest.raises(ValueError, match="must pass the experts the same arguments"):
        model.model.layers[0].mlp.experts(
            torch.ones(1, 64), torch.tensor([[mm.rank()]]), torch.ones(1, 1)
        )

    config = transformers.GenerationConfig(max_new_tokens=2, do_sample=bool(mm.rank()))
    for options in {"generation_config": config}, {"max_new_tokens": 2, "word": "ab"[mm.rank()]}:
        with pytest.raises(ValueError, match="generate: every rank of the mesh must pass the same"):
            model.generate(IDS, **options)

    # Two long texts that differ in one token, and so hardly in what follows.
    texts = ids[:1], ids[:1].index_fill(1, torch.tensor(30), 17)
    caches = [model(text).past_key_values for text in texts]
    with pytest.raises(ValueError, match="must have the same past_key_values"):
        model(IDS[:1], past_key_values=caches[mm.rank()])
    caches[0].layers[1].values.mul_(1 + 0.01 * mm.rank())
    resumed = model(IDS[:1], past_key_values=caches[0]).logits
    assert error(resumed, outputs(alone, torch.cat([texts[0], IDS[:1]], 1))[:, 60:]) < 1e-5

    patched = wide_model("llama")
    patched.forward = lambda *args, **kwargs: "its own"
    assert mt.optimize(patched, mesh=mesh)(IDS) == "its own"

    expected = outputs(alone)
    assert error(outputs(model), expected) < 1e-5
    model.model.norm.weight.add_(mm.rank())
    assert error(outputs(copy.deepcopy(model)), expected) < 1e-5
    assert error(outputs(torch.compile(model, backend="eager")), expected) < 1e-5

    # The second rank rounds so differently that it would choose other experts, and other words.
    block = model.model.layers[0].mlp
    block.gate.register_forward_pre_hook(lambda _, x: (x[0].roll(mm.rank(), -1),))
    norm = model.model.layers[0].post_attention_layernorm
    norm.register_forward_hook(lambda _, x, y: y * (1 + 0.01 * mm.rank()))
    assert error(outputs(model), expected) < 1e-5
    model.lm_head.register_forward_hook(lambda _, x, y: y.roll(mm.rank(), -1))
    assert torch.equal(
        *(one.generate(IDS, max_new_tokens=3, do_sample=False) for one in (model, alone))
    )
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: y.roll(mm.rank(), 1))
    with pytest.raises(ValueError, match="must have the same input to the experts"):
        outputs(model)

    with pytest.raises(ValueError, match="must have the same adapters"):
        outputs(with_lora(load(mesh=mesh), lora_alpha=1 + mm.rank()))
    with torch.enable_grad(), pytest.raises(ValueError, match="same gradient of the experts"):
        outputs(with_lora(load(mesh=mesh)))[mm.rank()].sum().backward()
    other = wide_model("llama")
    other.model.layers[1].self_attn.o_proj.weight[40, 9] += mm.rank()
    with pytest.raises(ValueError, match=r"same weights; they differ in .*1\.self_attn\.o_proj"):
        mt.optimize(other, mesh=mesh)


def run_trainers(folder, mesh):
    def load(**where):
        return with_lora(mt.from_pretrained(f"{folder}/model.gguf", **where), seed=mm.rank())

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(mt._weights.Stored, "values")  # No weight may be expanded.
        run_trainer(load(), f"{folder}/without one")
        loss = run_trainer(load(mesh=mesh), f"{folder}/on a mesh")
    if mm.rank() == 0:
        torch.save(loss, f"{folder}/loss")

    trained, fresh = (mt.optimize(wide_model("llama"), mesh=mesh) for _ in range(2))
    run_trainer(trained, f"{folder}/no adapter")
    mm.barrier(mesh)
    with torch.no_grad():
        assert error(outputs(fresh), outputs(trained)) > 0.01
        load_model(fresh, f"{folder}/no adapter/checkpoint-2/model.safetensors")
        assert error(outputs(fresh), outputs(trained)) < 1e-5
    with pytest.raises(ValueError, match="holds a model"):
        trained.save_pretrained(f"{folder}/folder")


def train_an_activation(mesh):
    """Each rank has a batch of its own, and the activation sees both."""
    plain, packed = wide_model("qwen3moe"), mt.optimize(wide_model("qwen3moe"), mesh=mesh)
    found = []
    with torch.enable_grad(), pytest.warns(UserWarning, match="matches none"):
        for model, ids in (plain, IDS), (packed, IDS[mm.rank()][None]):
            activation = model.model.layers[0].mlp.experts.act_fn = torch.nn.PReLU()
            model(ids, labels=ids).loss.backward()
            found.append(activation.weight.grad)
    assert error(*found) < 1e-4


def generate_own_texts(mesh):
    """With torch.distributed, each rank gets what it would get alone."""
    model, alone = (mt.optimize(wide_model("llama"), **where) for where in ({"mesh": mesh}, {}))
    own = IDS[mm.rank() :, : 9 - 4 * mm.rank()]
    for prompts, options in (
        (IDS, {"max_new_tokens": 4, "do_sample": True}),
        (own, {"max_new_tokens": 2 + 3 * mm.rank()}),
        (own, {"max_new_tokens": 4 - mm.rank(), "num_beams": 2, "prefill_chunk_size": 3}),
    ):
        results = []
        for one in model, alone:
            torch.manual_seed(mm.rank())
            results.append(one.generate(prompts, return_dict_in_generate=True, **options))
        assert torch.equal(*(result.sequences for result in results))
        assert error(*(result.past_key_values.layers[1].values for result in results)) < 1e-5


if __name__ == "__main__":
    folder, port = sys.argv[1:]
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1"
    )
    mesh = mm.ProcessMesh((2,))
    mm.set_exact_activations(True)
    run_rank(folder, mesh)
    train_on_rank(folder, mesh)
    enter_anywhere(mesh)
    differ_between_ranks(mesh)
    # This starts torch.distributed.
    run_trainers(folder, mesh)
    train_an_activation(mesh)
    generate_own_texts(mesh)
