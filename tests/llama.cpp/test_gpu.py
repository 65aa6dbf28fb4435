"""Placement beside a GPU, with the experts on the CPU. The GPU is ggml's RPC device on loopback,
with the rules of ggml's GPU back ends."""

import re

import pytest

from gguf_files import LAYERS
from hosted import LAUNCH, TOLERANCE, error, on_ranks, taken_over, weights

LARGE_BATCH = 40
DEBUG = {"GGML_SCHED_DEBUG": "2"}


def placements(stderr):
    """For each graph that the scheduler printed, its nodes' ops and devices."""
    node = re.compile(r"^node #\s*\d+ \(\s*(\w+)\):.*?\(\s*\w+\) \[\s*(\S+)", re.M)
    return [node.findall(graph) for graph in stderr.split("## SPLIT #0:")[1:]]


def expert_devices(stderr):
    return {device for graph in placements(stderr) for op, device in graph if op == "MUL_MAT_ID"}


@pytest.mark.parametrize("mode", ["mmap", "none"])
@pytest.mark.parametrize(
    ("options", "devices", "state"),
    [
        ({"offload": 1, "repack": 0}, {"CPU", "RPC0["}, "in place"),
        # No GPU fetches weights that ggml would have repacked.
        ({"offload": 1}, {"CPU"}, "packed"),
        ({"offload": 1, "repack": 0, "op_offload": 0}, {"CPU"}, "packed"),
        ({"repack": 0}, {"CPU"}, "packed"),
    ],
)
def test_the_splits_are_those_without_us(driver, model, rpc, mode, options, devices, state):
    options = {"rpc": rpc, "tokens": LARGE_BATCH, "mode": mode, "env": DEBUG, **options}
    theirs, ours = driver((), model, **options), driver(LAUNCH, model, **options)
    assert error(ours.logits[0], theirs.logits[0]) < TOLERANCE
    assert placements(ours.stderr) == placements(theirs.stderr)
    assert expert_devices(ours.stderr) == devices
    assert taken_over(ours.stderr) == {"fused expert layer": LAYERS}
    assert list(weights(ours.stderr)) == [state]
    assert ("large batches stay with the GPU" in ours.stderr) == (state == "in place")


def test_experts_on_ranks_keep_even_the_large_batches(driver, model, rpc):
    options = {"rpc": rpc, "offload": 1, "tokens": LARGE_BATCH, "env": DEBUG}
    ours = driver(on_ranks(2), model, **options)
    assert error(ours.logits[0], driver((), model, tokens=LARGE_BATCH).logits[0]) < TOLERANCE
    assert expert_devices(ours.stderr) == {"CPU"}
    assert list(weights(ours.stderr)) == ["in slices"]
