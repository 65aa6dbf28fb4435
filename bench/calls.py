#!/usr/bin/env python3
"""What a call from Python costs beside its arithmetic: tiny ops, eager and compiled."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from timeit import timeit
from typing import Any

import numpy as np

CALLS_PER_TURN = 200
CHAIN, COMPILED_CHAIN = "100 ops", "100 ops, compiled"


def tiny_calls() -> dict[str, Callable[[], object]]:
    import moemesh as mm

    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 1, 64), np.float32)
    w = mm.pack(rng.standard_normal((4, 64, 64), np.float32) / 8)
    matrix, router, out = w[0], rng.standard_normal((4, 64), np.float32), np.empty_like(x)
    ids, weights = mm.moe_routing_topk(x, router, 2)

    def chain(x: Any) -> Any:
        for _ in range(25):
            x = mm.add(x, mm.multiply(mm.silu(mm.rms_norm(x)), y))
        return x

    calls: dict[str, Callable[[], object]] = {
        "add": lambda: mm.add(x, y),
        "add with out": lambda: mm.add(x, y, out=out),
        "silu": lambda: mm.silu(x),
        "softmax": lambda: mm.softmax(x),
        "rms_norm": lambda: mm.rms_norm(x),
        "sum": lambda: mm.sum(x),
        "reshape": lambda: mm.reshape(x, (8, 8)),
        "matmul": lambda: mm.matmul(x, matrix, transpose_y=True),
        "moe_routing_topk": lambda: mm.moe_routing_topk(x, router, 2),
        "moe_experts": lambda: mm.moe_experts(x, ids, weights, w, w, w),
        CHAIN: partial(chain, x),
    }
    if hasattr(mm, "compile"):
        calls[COMPILED_CHAIN] = partial(mm.compile(chain), x)
    return calls


def serve() -> None:
    """Names its calls, and then answers each name with the microseconds of that call."""
    calls = tiny_calls()

    print(*calls, sep=";", flush=True)
    for line in sys.stdin:
        print(timeit(calls[line.strip()], number=CALLS_PER_TURN) / CALLS_PER_TURN * 1e6, flush=True)


def turns_of(package_folder: str | None) -> dict[str, Callable[[int], float]]:
    """Those of a new process, which finds moemesh in that folder or as this one would."""
    process = subprocess.Popen(
        [sys.executable, __file__, "--serve"],
        env=os.environ | ({"PYTHONPATH": package_folder} if package_folder else {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )

    def answer() -> str:
        assert process.stdout
        return str(process.stdout.readline().strip() or sys.exit("calls.py: a process has ended"))

    def turn(name: str, _round: int) -> float:
        print(name, file=process.stdin, flush=True)
        return float(answer())

    return {name: partial(turn, name) for name in answer().split(";")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", metavar="FOLDER", help="holds another build's package")
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve()
    # Not at the top, since the other build may be from before it had this.
    from moemesh._timing.rounds import alternate

    # A hop between cores would cost more than a call.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    builds = [turns_of(None), *([turns_of(options.against)] if options.against else [])]
    turns = {(name, side): turn for side, of in enumerate(builds) for name, turn in of.items()}
    samples = alternate(dict(sorted(turns.items())), options.rounds)

    def ratio(above: tuple[str, int], below: tuple[str, int]) -> float:
        return float(np.median(np.divide(samples[above], samples[below])))

    for name in builds[0]:
        line = f"{name:20}{median(samples[name, 0]):9.2f} us"
        if (name, 1) in samples:
            line += f"  {ratio((name, 0), (name, 1)):.2f} of the other build's time"
        print(line)
    print(f"compiled over eager: {ratio((COMPILED_CHAIN, 0), (CHAIN, 0)):.3f}")


if __name__ == "__main__":
    main()
