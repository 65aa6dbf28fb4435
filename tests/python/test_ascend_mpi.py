"""Sharded ops and layers on ascend-sim. Under mpirun, each rank runs this file as a script."""

import sys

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
    x = np.random.default_rng(1).standard_normal((7, 64), np.float32)
    expected = mm.MoeLayer.load(model, layer=1, device=SIM)(x)
    for plan in ("ep", "ep-a2a", "tp"):
        layer = mm.MoeLayer.load(model, layer=1, device=SIM, mesh=mesh, plan=plan)
        with mm.trace() as trace:
            y = layer(x)
        assert_ran_on_the_device(trace)
        np.testing.assert_allclose(y, expected, atol=1e-5)


def test_two_ranks(tmp_path):
    from installed import write_example
    from test_dist_mpi import mpirun

    result = mpirun(2, sys.executable, __file__, write_example(tmp_path) / "MODEL")
    assert result.stdout.count("checked") == 2


if __name__ == "__main__":
    world = mm.ProcessMesh((mm.world_size(),))
    check_ops(world)
    check_layer(world, sys.argv[1])
    print("checked")
