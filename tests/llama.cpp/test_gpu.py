"""Placement beside a GPU, with the experts on the CPU. The GPU is ggml's RPC device on loopback."""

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


def expert_devices(graph):
    return {device for op, device in graph if op == "MUL_MAT_ID"}


@pytest.mark.parametrize("mode", ["mmap", "none"])
@pytest.mark.parametrize("pack", ["auto", "compact"])
def test_a_gpu_keeps_its_large_batches(driver, model, rpc, mode, pack):
    options = {"rpc": rpc, "offload": 1, "tokens": LARGE_BATCH, "mode": mode, "env": DEBUG}
    # A real GPU's pinned memory keeps the experts from ggml's own repacking.
    theirs = driver((), model, repack=0, **options)
    ours = driver((*LAUNCH, "--pack", pack), model, repack=0, **options)
    assert error(ours.logits[0], theirs.logits[0]) < TOLERANCE

    pairs = list(zip(placements(theirs.stderr), placements(ours.stderr), strict=True))
    large = [pair for pair in pairs if expert_devices(pair[0]) == {"RPC0["}]
    small = [pair for pair in pairs if expert_devices(pair[0]) == {"CPU"}]
    assert large and small
    assert all(with_us == without for without, with_us in large)
    assert all(expert_devices(with_us) == {"moeme"} for _, with_us in small)
    assert taken_over(ours.stderr) == {"fused expert layer": LAYERS}
    assert list(weights(ours.stderr)) == ["in place"]
    assert "large batches stay with the GPU" in ours.stderr


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_a_device_that_takes_no_batches_leaves_them_to_us(driver, model, rpc, mode):
    options = {"rpc": rpc, "tokens": LARGE_BATCH, "mode": mode, "env": DEBUG}
    theirs, ours = driver((), model, **options), driver(LAUNCH, model, **options)
    assert error(ours.logits[0], theirs.logits[0]) < TOLERANCE
    assert set().union(*map(expert_devices, placements(theirs.stderr))) == {"CPU"}
    assert set().union(*map(expert_devices, placements(ours.stderr))) == {"moeme"}
    assert taken_over(ours.stderr) == {"fused expert layer": LAYERS}
    assert list(weights(ours.stderr)) == ["packed"]


def test_experts_on_ranks_keep_even_the_large_batches(driver, model, rpc):
    options = {"rpc": rpc, "offload": 1, "tokens": LARGE_BATCH, "env": DEBUG}
    ours = driver(on_ranks(2), model, **options)
    assert error(ours.logits[0], driver((), model, tokens=LARGE_BATCH).logits[0]) < TOLERANCE
    assert set().union(*map(expert_devices, placements(ours.stderr))) == {"moeme"}
    assert list(weights(ours.stderr)) == ["on the ranks"]
