#!/usr/bin/env python3
"""Times the backward pass of one MoE layer with frozen, packed experts, beside its forward pass.

Needs the installed package and gguf. docs/training.md has the method.
"""

import argparse
import os
from itertools import product
from statistics import median

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
from harness.problem import FORMATS, SHAPES, Problem, Weight
from harness.tables import markdown

import moemesh as mm
from moemesh._timing.rounds import alternate, timed

DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def packed(weight: Weight, format_name: str, cols: int) -> mm.Tensor:
    name = DTYPES.get(format_name, format_name)
    return mm.pack(mm.from_blocks(weight.pool[weight.picks], name, (*weight.picks.shape, cols)))


def measure(problem: Problem, rounds: int) -> tuple[float, float]:
    """The median seconds of the forward pass and of the backward pass."""
    shape = problem.shape
    gate = packed(problem.gate, problem.format, shape.hidden)
    up = packed(problem.up, problem.format, shape.hidden)
    down = packed(problem.down, problem.format, shape.width)
    dtype = "bfloat16" if problem.format == "bf16" else "float32"
    x = mm.asarray(problem.inputs.astype(np.float32)).astype(dtype)
    router = problem.router.astype(np.float32)
    ids, weights = mm.moe_routing_topk(x, router, shape.top_k)
    out_grad = mm.asarray(np.random.default_rng(1).standard_normal(x.shape, np.float32)).astype(
        dtype
    )

    def forward() -> None:
        mm.moe_experts(x, *mm.moe_routing_topk(x, router, shape.top_k), gate, up, down)

    def backward() -> None:
        x_grad, weights_grad = mm.moe_experts_grad(x, ids, weights, gate, up, down, out_grad)
        routed, _ = mm.moe_routing_topk_grad(x, router, weights_grad, shape.top_k, frozen=True)
        mm.add(x_grad, routed)

    forward()
    backward()
    seconds = alternate({"forward": timed(forward), "backward": timed(backward)}, rounds)
    return median(seconds["forward"]), median(seconds["backward"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["qwen3-30b", "wide"])
    add("--formats", nargs="+", choices=FORMATS, default=["f32", "bf16", "q8_0", "q4_k"])
    add("--tokens", type=int, default=512)
    add("--rounds", type=int, default=5)
    args = parser.parse_args()

    lines = []
    for shape, name in product(args.shapes, args.formats):
        problem = Problem(SHAPES[shape], name, skew=0, outliers=False, input_count=args.tokens)
        forward, backward = measure(problem, args.rounds)
        times = [f"{1e3 * seconds:.0f}" for seconds in (forward, backward)]
        lines.append([f"`{shape}`", name, *times, f"{1 + backward / forward:.2f}x"])
    print(f"{args.tokens} tokens, {mm.num_threads()} threads, {mm.cpu_info()['isa']}\n")
    header = ["Shape", "Format", "Forward, ms", "Backward, ms", "Both over the forward"]
    print(markdown(header, lines))


if __name__ == "__main__":
    main()
