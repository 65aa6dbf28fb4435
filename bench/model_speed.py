#!/usr/bin/env python3
"""Times a whole model's prefill and decode: in bfloat16 beside transformers' own experts, or
from a GGUF file beside llama.cpp. docs/transformers.md has the method."""

import argparse
import copy
import json
import shutil
import subprocess
import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import mean, median
from typing import Any, NamedTuple

import torch
import transformers
from harness.tables import markdown
from model_random import CONFIGS, checkpoint_of, random_model

import moemesh as mm
import moemesh.transformers
from moemesh._timing.rounds import alternate

PREFILL_TOKENS, DECODE_STEPS = 512, 32
RUNS = 2  # in one turn beside llama.cpp


class Timing(NamedTuple):
    seconds: float
    in_experts: float


class Stopwatch:
    """Times a model's calls, and the part of them inside its experts modules."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._in_experts = 0.0
        for name, module in model.named_modules():
            if name.endswith(".experts"):
                module.forward = self._timed(module.forward)

    def _timed(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            result = forward(*args)
            self._in_experts += time.perf_counter() - start
            return result

        return timed

    def _call(self, tokens: int, cache: Any = None) -> tuple[Timing, Any]:
        ids = torch.randint(self.model.config.vocab_size, (1, tokens))
        self._in_experts, start = 0.0, time.perf_counter()
        # The cache is the fourth argument, by whichever name this transformers gives it.
        _, cache = self.model(ids, None, None, cache, logits_to_keep=1).to_tuple()
        return Timing(time.perf_counter() - start, self._in_experts), cache

    def prefill(self) -> list[Timing]:
        return [self._call(PREFILL_TOKENS)[0]]

    def decode(self) -> list[Timing]:
        timings, cache = [], None
        for _ in range(DECODE_STEPS):
            timing, cache = self._call(1, cache)
            timings.append(timing)
        return timings


def medians(timings: list[Timing]) -> Timing:
    return Timing(*map(median, zip(*timings, strict=True)))


def layer_alone(command: str, config: Any) -> dict[str, float]:
    """What `moemesh bench` takes for as many layers as the model has, routing included."""
    shape = [1, config.hidden_size, config.intermediate_size, config.num_local_experts]
    options = f"--format bf16 --dtype bf16 --tokens {PREFILL_TOKENS},1 --json".split()
    options += ["--shape", ",".join(map(str, [*shape, config.num_experts_per_tok]))]
    options += ["--threads", str(torch.get_num_threads())]
    report = json.loads(subprocess.check_output([command, "bench", *options]))
    times = [row["ms"] * config.num_hidden_layers / 1e3 for row in report["results"][0]["rows"]]
    return dict(zip(("prefill", "decode"), times, strict=True))


def beside_transformers(args: argparse.Namespace) -> None:
    model = random_model(args.model)
    shared = {id(weight): weight for weight in model.parameters()}
    packed = Stopwatch(moemesh.transformers.optimize(copy.deepcopy(model, shared)))
    plain = Stopwatch(model)
    builtins = args.builtins.split(",")
    # Each contender's model, experts implementation, and whether it shares torch's threads.
    contenders = {name: (plain, name, True) for name in builtins} | {
        "moemesh": (plain, "moemesh", True),
        "moemesh, optimized": (packed, "moemesh", True),
        "moemesh, optimized, own threads": (packed, "moemesh", False),
    }

    def turn(phase: str, name: str, _round: int) -> list[Timing]:
        watch, implementation, openmp = contenders[name]
        watch.model.set_experts_implementation(implementation)
        mm.use_openmp_threads(openmp)
        return watch.prefill() if phase == "prefill" else watch.decode()

    cases = [(phase, name) for name in contenders for phase in ("decode", "prefill")]
    # In a prefill, batched_mm would copy an expert for each of 4096 slots.
    turns = {case: partial(turn, *case) for case in cases if case != ("prefill", "batched_mm")}
    timings = {case: [*chain(*each)] for case, each in alternate(turns, args.rounds).items()}

    alone = layer_alone(args.moemesh, model.config) if args.moemesh else {}
    lines = []
    for phase, tokens in (("prefill", PREFILL_TOKENS), ("decode", 1)):
        rows = {name: medians(times) for (kind, name), times in timings.items() if kind == phase}
        theirs = [rows[name] for name in builtins if name in rows]
        best = Timing(*map(min, zip(*theirs, strict=True)))
        for name, (seconds, in_experts) in rows.items():
            ratio = f"{in_experts / alone[phase]:.2f}x" if alone and name not in builtins else ""
            times = [f"{1e3 * part:.1f}" for part in (in_experts, seconds - in_experts)]
            gains = [f"{best.in_experts / in_experts:.2f}x", f"{best.seconds / seconds:.2f}x"]
            lines.append([phase, name, *times, f"{tokens / seconds:.1f}", *gains, ratio])
    header = ["Phase", "Experts", "In experts, ms", "Rest, ms", "Tokens/s", "Experts' speedup"]
    print(markdown([*header, "Model's speedup", "Time over `moemesh bench`"], lines))


def llama_seconds(command: str, path: Path) -> dict[str, list[float]]:
    options = f"-p {PREFILL_TOKENS} -n {DECODE_STEPS} -r {RUNS} -t {torch.get_num_threads()}"
    output = subprocess.check_output(
        [command, "-m", path, *options.split(), "-o", "json"], stderr=subprocess.DEVNULL
    )
    prefill, decode = json.loads(output)
    return {
        "prefill": [sample / 1e9 for sample in prefill["samples_ns"]],
        "decode": [sample / 1e9 / DECODE_STEPS for sample in decode["samples_ns"]],
    }


def beside_llama(args: argparse.Namespace, path: Path) -> None:
    watch = Stopwatch(moemesh.transformers.from_pretrained(path, dtype=args.dtype))
    watch.prefill()  # As llama-bench warms up.

    def ours(_round: int) -> dict[str, list[Timing]]:
        runs: dict[str, list[Timing]] = {"prefill": [], "decode": []}
        for _ in range(RUNS):
            runs["prefill"] += watch.prefill()
            # llama-bench reports the mean of a run's steps.
            runs["decode"].append(Timing(*map(mean, zip(*watch.decode(), strict=True))))
        return runs

    turns: dict[str, Callable[[int], dict[str, list[Any]]]] = {
        "ours": ours,
        "theirs": lambda _round: llama_seconds(args.llama_bench, path),
    }
    samples = alternate(turns, args.rounds)
    lines = []
    for phase, tokens in (("prefill", PREFILL_TOKENS), ("decode", 1)):
        own, theirs = ([run for runs in samples[name] for run in runs[phase]] for name in turns)
        (seconds, in_experts), peer = medians(own), median(theirs)
        figures = [1e3 * in_experts, 1e3 * (seconds - in_experts), tokens / seconds, tokens / peer]
        lines.append([phase, *(f"{figure:.1f}" for figure in figures), f"{peer / seconds:.2f}x"])
    header = ["Phase", "In experts, ms", "Rest, ms", "Tokens/s", "llama.cpp's tokens/s", "Ratio"]
    print(markdown(header, lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", help=f"{' or '.join(CONFIGS)}; with --llama-bench also a GGUF file"
    )
    parser.add_argument("--llama-bench", help="compare with this llama.cpp program")
    parser.add_argument("--dtype", default="float32", help="of the activations of a GGUF model")
    parser.add_argument("--builtins", default="eager,grouped_mm", help="transformers' experts")
    parser.add_argument("--moemesh", default=shutil.which("moemesh"), help="the command's path")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.model not in CONFIGS and not args.llama_bench:
        parser.error(f"model must be {' or '.join(CONFIGS)}")

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    print(
        f"{args.model}, {torch.get_num_threads()} threads, {mm.cpu_info()['isa']}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    if args.llama_bench:
        with checkpoint_of(args.model) as path:
            beside_llama(args, path)
    else:
        beside_transformers(args)


if __name__ == "__main__":
    main()
