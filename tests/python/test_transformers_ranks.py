"""One model on two real ranks. Run as a script, this file is one of them."""

import sys
import types

import pytest

import moemesh as mm
from test_dist_mpi import mpirun
from tiny_families import torch
from tuning import assert_close, gradients, with_lora
from whole_models import IDS, error, mt, outputs, save_gguf, wide_model


def test_ranks_share_the_experts_and_agree_on_text_and_gradients(tmp_path):
    save_gguf(wide_model("gpt-oss"), "gpt-oss", tmp_path / "model.gguf", "mxfp4")
    wide_model("qwen3moe").save_pretrained(tmp_path / "folder")
    mpirun(2, sys.executable, __file__, tmp_path)
    first, second = (torch.load(tmp_path / f"sampled{rank}") for rank in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(*first)
    assert_close(*(torch.load(tmp_path / f"gradients{rank}") for rank in range(2)), bound=1e-6)


def run_rank(folder):
    mesh = mm.ProcessMesh((2,))
    mm.set_exact_activations(True)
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
    train_on_rank(folder, mesh)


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


if __name__ == "__main__":
    run_rank(sys.argv[1])
