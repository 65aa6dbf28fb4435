"""Sharded ops and layers on ascend-sim. Under mpirun, each rank runs this file as a script."""

import sys
from pathlib import Path

import numpy as np

import moemesh as mm
import reference
from cases import assert_close, make_case

SIM = "ascend-sim"


def assert_ran_on_the_device(trace):
    ops = [event for event in trace.events if event["op"].startswith("moe_")]
    assert {(event["backend"], event["fallback"]) for event in ops} == {(SIM, False)}, ops


def check_ops(mesh):
    # Three experts and five tokens split unevenly; one expert leaves a rank with none.
    for experts, tokens, cut in [
        (3, mm.Replicate(), "experts"),
        (3, mm.Shard(0), "experts"),
        (1, mm.Shard(0), "experts"),
        (3, mm.Replicate(), "width"),
    ]:
        sizes = (5, 24, 40, experts, min(experts, 2))
        case = make_case(np.random.default_rng(0), sizes, "float16", "float16")
        dims = (0, 0, 0) if cut == "experts" else (1, 1, 2)
        placements = [tokens] * 3 + [mm.Shard(dim) for dim in dims]
        sharded = case._make(
            mm.shard_tensor(mm.asarray(array, device=SIM), mesh, [placement])
            for array, placement in zip(case, placements, strict=True)
        )
        with mm.trace() as trace:
            y = mm.moe_experts(*sharded)
            out = mm.moe_expert_ffn(*sharded.ffn_args)
            combined = mm.moe_combine(out, sharded.ids, sharded.weights)
        assert_ran_on_the_device(trace)
        assert y.local().device == SIM
        for result in (y, combined):
            assert_close(result.full().numpy(), reference.experts(*case), "float16")


def check_layer(mesh, model):
    whole = mm.MoeLayer.load(model, layer=1, device=SIM)
    x = np.random.default_rng(1).standard_normal((7, whole.spec.hidden_size), np.float32)
    expected = whole(x)
    for plan in ("ep", "ep-a2a", "tp"):
        layer = mm.MoeLayer.load(model, layer=1, device=SIM, mesh=mesh, plan=plan)
        with mm.trace() as trace:
            y = layer(x)
        assert_ran_on_the_device(trace)
        assert layer.spec.experts[1].dtype == whole.spec.experts[1].dtype
        # A rank rounds its own slice of the activations, and its own latent sums.
        bound = 0.015 if model.endswith("int8") else 1e-3 if "latent" in model else 1e-6
        assert np.linalg.norm(y - expected) < bound * np.linalg.norm(expected), (model, plan)


def check_groups(mesh, model):
    whole = mm.MoeLayer.load(model, device=SIM)
    x = np.random.default_rng(1).standard_normal((2, whole.spec.hidden_size), np.float32)
    expected = whole(x)
    for plan in ("ep", "tp"):
        layer = mm.MoeLayer.load(model, device=SIM, mesh=mesh, plan=plan)
        with mm.trace() as trace:
            y = layer(x)
        assert_ran_on_the_device(trace)
        # A slice of act-order's columns has groups of all sizes.
        is_expanded = plan == "tp" and model.endswith("reordered gptq")
        held = "float16" if is_expanded else whole.spec.experts[1].dtype
        assert layer.spec.experts[1].dtype == held
        assert np.linalg.norm(y - expected) < 1e-3 * np.linalg.norm(expected), (model, plan)


def check_overflow_on_one_rank(mesh):
    """A rank that raised alone would go on to its next batch, and mix it with the others' last."""
    rng = np.random.default_rng(2)
    case = make_case(rng, (4, 24, 40, 2, 2), "float32", "float16")
    case.x[-1, 0] = 1e5
    router = rng.standard_normal((2, 24)).astype(np.float16)
    x = mm.shard_tensor(mm.asarray(case.x, device=SIM), mesh, [mm.Shard(0)])
    with mm.trace() as trace:
        ids, _ = mm.moe_routing_topk(x, router, 2)
    assert trace.events[0]["fallback"] == (mm.rank() == 1)
    np.testing.assert_array_equal(ids.full().numpy(), reference.routing(case.x, router, 2)[0])

    def run_experts(*placements):
        weights = (case.gate, case.up, case.down)
        sharded = (mm.shard_tensor(w, mesh, [p]) for w, p in zip(weights, placements, strict=True))
        return mm.moe_experts(x, case.ids, case.weights, *sharded).full().numpy()

    by_width = [mm.Shard(1), mm.Shard(1), mm.Shard(2)]
    for placements in ([mm.Replicate()] * 3, by_width, [mm.Shard(0)] * 3):
        np.testing.assert_allclose(
            run_experts(*placements), reference.experts(*case), rtol=2e-3, atol=5e-3
        )


def test_two_ranks(tmp_path):
    from model_files import write_folder
    from test_ascend_layers import write_w8a8
    from test_dist_mpi import mpirun
    from test_makers import quantised_layer
    from tiny_families import tiny_model

    write_w8a8(tmp_path)
    names = ["qwen2", "gpt-oss", "nemotron-latent"]
    for name in names:
        tiny_model(name)[0].save_pretrained(tmp_path / name)
    schemes = ["gptq of whole rows", "reordered gptq"]
    for name in schemes:
        write_folder(tmp_path / name, *quantised_layer(np.random.default_rng(0), name)[:2])
    folders = [tmp_path / name for name in (*names, "plain", "int8", *schemes)]
    result = mpirun(2, sys.executable, __file__, *folders)
    assert result.stdout.count("checked") == 2


if __name__ == "__main__":
    world = mm.ProcessMesh((mm.world_size(),))
    check_ops(world)
    check_overflow_on_one_rank(world)
    for folder in sys.argv[1:]:
        (check_groups if "gptq" in Path(folder).name else check_layer)(world, folder)
    print("checked")
