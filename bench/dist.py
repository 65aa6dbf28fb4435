#!/usr/bin/env python3
"""Measures speed, memory and traffic on two ranks of one thread each; see docs/parallel.md.

    bench/dist.py [scaling] [memory] [bytes] [dtensor]

Needs the installed package, mpirun, safetensors, torch for `dtensor`, and 1.7 GB of temporary disk.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from numpy.typing import NDArray

import moemesh as mm
from moemesh._timing.rounds import alternate, timed

TOKENS, HIDDEN, WIDTH, EXPERTS, TOP_K = 512, 2048, 8192, 16, 2
PLANS: tuple[Literal["ep", "ep-a2a", "tp"], ...] = ("ep", "ep-a2a", "tp")
ROUNDS = 9


def gaussian(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    return rng.standard_normal(shape, np.float32)


def write_base_layer(folder: Path) -> None:
    """The `base` shape in float16, as a Mixtral checkpoint whose experts hold the same values."""
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    inward = (gaussian(rng, WIDTH, HIDDEN) / HIDDEN**0.5).astype(np.float16)
    block = "model.layers.0.block_sparse_moe"
    tensors = {
        f"{block}.gate.weight": (gaussian(rng, EXPERTS, HIDDEN) / HIDDEN**0.5).astype(np.float16)
    }
    for expert in range(EXPERTS):
        for name, weight in ("w1", inward), ("w3", inward), ("w2", inward.reshape(HIDDEN, WIDTH)):
            tensors[f"{block}.experts.{expert}.{name}.weight"] = weight
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "mixtral",
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
    }
    (folder / "config.json").write_text(json.dumps(config))


def say(line: str) -> None:
    if mm.rank() == 0:
        print(line, flush=True)


def from_all_ranks(mesh: mm.ProcessMesh, value: float) -> Any:
    return mm.from_local(np.array([value], np.float64), mesh, [mm.Shard(0)], [mesh.size]).full()


def slowest(mesh: mm.ProcessMesh, call: Callable[[], object], repeats: int, number: int) -> float:
    """A turn that all ranks start together: the slowest one's seconds for one call."""

    def calls() -> None:
        for _ in range(repeats):
            call()

    mm.barrier(mesh)
    return float(from_all_ranks(mesh, timed(calls)(number)).max()) / repeats


def scaling(mesh: mm.ProcessMesh, model: str) -> None:
    """Each round times one rank, while the other sleeps, and every plan, on the same input."""
    layers: dict[str, Callable[[Any], object]] = {
        "one rank": mm.MoeLayer.load(model) if mm.rank() == 0 else lambda _: None
    }
    layers |= {plan: mm.MoeLayer.load(model, mesh=mesh, plan=plan) for plan in PLANS}
    inputs = gaussian(np.random.default_rng(1), ROUNDS + 1, TOKENS, HIDDEN)

    def turn(layer: Callable[[Any], object], number: int) -> float:
        return slowest(mesh, partial(layer, inputs[number]), 1, number)

    samples = alternate({name: partial(turn, layer) for name, layer in layers.items()}, ROUNDS + 1)
    for name, times in samples.items():
        # The first round warms up.
        seconds = statistics.median(times[1:])
        ratios = sorted(np.divide(samples["one rank"], times)[1:])
        say(
            f"{name:9} {1e3 * seconds:7.1f} ms  {statistics.median(ratios):.2f}x"
            f"  (rounds from {ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def memory(mesh: mm.ProcessMesh, model: str) -> None:
    """The whole process's peak while it loads a layer and calls it, Python and MPI included."""
    x = gaussian(np.random.default_rng(1), TOKENS, HIDDEN)
    share = 3 * EXPERTS * WIDTH * HIDDEN * 2 / mesh.size
    for plan in PLANS:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        mm.MoeLayer.load(model, mesh=mesh, plan=plan)(x)
        status = Path("/proc/self/status").read_text()
        peak = from_all_ranks(mesh, 1024 * int(status.split("VmHWM:")[1].split()[0])).max()
        say(f"{plan:9} peak {peak / 1e6:.0f} MB for a share of {share / 1e6:.0f} MB")


def traffic(mesh: mm.ProcessMesh, model: str) -> None:
    """The traced bytes, averaged over the ranks and four batches."""
    rng = np.random.default_rng(1)
    batches = [gaussian(rng, TOKENS, HIDDEN) for _ in range(4)]
    for plan, invariant in [*((plan, False) for plan in PLANS), (PLANS[1], True)]:
        mm.set_batch_invariant(invariant)
        layer = mm.MoeLayer.load(model, mesh=mesh, plan=plan, pack=False)
        with mm.trace() as trace:
            for x in batches:
                layer(x)
        sent: dict[str, float] = {}
        for collective in (entry for event in trace.events for entry in event["collectives"]):
            name = collective["name"]
            sent[name] = sent.get(name, 0) + collective["bytes_sent"] / len(batches)
        parts = [f"{name} {from_all_ranks(mesh, own).mean():.0f}" for name, own in sent.items()]
        say(f"{plan + (' invariant' if invariant else ''):17} {', '.join(parts)}")


def dtensor(mesh: mm.ProcessMesh, model: str) -> None:
    """A [16, 64] by [64, 64] product in float32, in turns with PyTorch's DTensor over Gloo."""
    import torch
    import torch.distributed as dist
    from torch.distributed import tensor as peer
    from torch.distributed.device_mesh import init_device_mesh

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{model}/store", rank=mm.rank(), world_size=mesh.size)
    their_mesh = init_device_mesh("cpu", mesh.shape)
    torch.manual_seed(0)
    operands = torch.randn(16, 64), torch.randn(64, 64)

    def calls(dims: tuple[int | None, int], whole: bool) -> list[Callable[[], Any]]:
        pairs = list(zip(operands, dims, strict=True))
        ours = [
            mm.shard_tensor(t, mesh, [mm.Replicate() if d is None else mm.Shard(d)])
            for t, d in pairs
        ]
        theirs: list[Any] = [
            peer.distribute_tensor(
                t, their_mesh, [peer.Replicate() if d is None else peer.Shard(d)]
            )
            for t, d in pairs
        ]
        both = [
            lambda: mm.matmul(ours[0], ours[1]).full(),
            lambda: (theirs[0] @ theirs[1]).full_tensor(),
        ]
        torch.testing.assert_close(both[0](), both[1](), atol=1e-4, rtol=0)
        return (
            both if whole else [lambda: mm.matmul(ours[0], ours[1]), lambda: theirs[0] @ theirs[1]]
        )

    for name, dims, whole in [
        ("R by S(1)", (None, 1), False),
        ("S(1) by S(0), left Partial", (1, 0), False),
        ("S(1) by S(0), then the whole value", (1, 0), True),
    ]:
        turns = {n: partial(slowest, mesh, call, 200) for n, call in enumerate(calls(dims, whole))}
        own, other = (1e6 * statistics.median(each) for each in alternate(turns, ROUNDS).values())
        say(f"{name:36} moemesh {own:6.1f} us, DTensor {other:6.1f} us, ratio {own / other:.2f}")
    dist.destroy_process_group()


PARTS = {"scaling": scaling, "memory": memory, "bytes": traffic, "dtensor": dtensor}


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--as-rank"]:
        mm.set_num_threads(1)
        PARTS[arguments[1]](mm.ProcessMesh((mm.world_size(),)), arguments[2])
        return 0
    if not set(arguments) <= set(PARTS):
        print(__doc__, file=sys.stderr)
        return 2
    with tempfile.TemporaryDirectory() as folder:
        if arguments != ["dtensor"]:
            write_base_layer(Path(folder))
        for part in arguments or PARTS:
            print(f"\n{part}", flush=True)
            command = ["mpirun", "-n", "2", sys.executable, __file__, "--as-rank", part, folder]
            subprocess.run(command, check=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
