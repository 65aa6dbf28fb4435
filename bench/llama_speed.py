#!/usr/bin/env python3
"""Times whole GGUF models with llama-bench: llama.cpp with and without moemesh, and ik_llama.cpp.
bench/README.md gives the method."""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import report
from harness import data, machine, tables
from harness.contenders import PEER_ENVIRONMENT, BenchError
from harness.names import MODEL_TITLES
from harness.rounds import alternate, quartiles
from harness.tables import MODEL_PHASES

# A setting that comes this close to its contender's best in the first pass runs in all rounds.
CLOSE = 0.95

Speeds = dict[str, float]
Samples = dict[str, dict[str, list[Speeds]]]  # by contender and setting


def combinations(*choices: list[str]) -> list[str]:
    return [" ".join(words) for words in itertools.product(*choices)]


def ik_rounds_to_bf16(model: str) -> bool:
    """Whether its repacking would change the experts' values."""
    if "avx512_bf16" not in machine.cpu_flags():
        return False
    import gguf

    experts = (tensor for tensor in gguf.GGUFReader(model).tensors if "_exps." in tensor.name)
    return any(tensor.tensor_type == gguf.GGMLQuantizationType.F16 for tensor in experts)


def settings_to_try(args: argparse.Namespace) -> dict[str, list[str]]:
    attention = ["-fa on", "-fa off"]
    found = {"packed": attention, "ggml": combinations(["--repack 1", "--repack 0"], attention)}
    if args.ik_bench:
        layouts = ["-rtr 0", "-rtr 1", "-rtr 1 -mqkv 1 -muge 1"]
        if ik_rounds_to_bf16(args.model):
            layouts = ["-rtr 0", "-rtr 0 -mqkv 1 -muge 1"]
        found["ik"] = combinations(layouts, ["-fa 1", "-fa 0"])
    return found


def measure(name: str, setting: str, args: argparse.Namespace) -> Speeds:
    launcher = [args.moemesh, "llama"] if name == "packed" else []
    command = [*launcher, args.ik_bench if name == "ik" else args.llama_bench, "-m", args.model]
    options = f"-p {MODEL_PHASES['prompt']} -n 64 -r 1 -t {args.threads} -o json {setting}"
    cap = {} if args.isa == machine.native_isa() else {"MOEMESH_ISA": args.isa}
    result = subprocess.run(
        command + options.split(),
        env=os.environ | PEER_ENVIRONMENT | cap,
        capture_output=True,
        text=True,
    )
    if result.returncode != 0 or bool(launcher) != ("fused expert layer" in result.stderr):
        raise BenchError(
            f"{' '.join(command)} {setting} did not run as it should:\n{result.stderr}"
        )
    # ik_llama.cpp logs to standard output too.
    found = re.findall(r'"avg_ts": ([\d.]+)', result.stdout)
    speeds = dict(zip(MODEL_PHASES, map(float, found), strict=True))
    print(MODEL_TITLES[name], setting, speeds, file=sys.stderr)
    return speeds


def sample(settings: dict[str, list[str]], rounds: int, args: argparse.Namespace) -> Samples:
    def turn(name: str, setting: str) -> Any:
        return lambda _round: measure(name, setting, args)

    taken = alternate({(n, s): turn(n, s) for n, own in settings.items() for s in own}, rounds)
    return {name: {s: taken[name, s] for s in own} for name, own in settings.items()}


def close_to_the_best(tried: dict[str, list[Speeds]]) -> list[str]:
    best = {phase: max(speeds[phase] for (speeds,) in tried.values()) for phase in MODEL_PHASES}
    return [s for s, (speeds,) in tried.items() if any(speeds[p] >= CLOSE * best[p] for p in best)]


def rows_of(samples: Samples) -> Iterator[data.Row]:
    """A row for each phase, with each contender in its best setting for that phase."""
    for phase, tokens in MODEL_PHASES.items():
        results = {}
        for name, settings in samples.items():
            timed: list[data.Row] = [
                {"setting": setting, **quartiles([1e3 * tokens / turn[phase] for turn in turns])}
                for setting, turns in settings.items()
            ]
            results[name] = min(timed, key=lambda result: result["ms"])
        yield {"tokens": tokens, "results": results}


def run(args: argparse.Namespace) -> None:
    foreign_cores = machine.watch_foreign_cores()
    first_pass = sample(settings_to_try(args), 1, args)
    chosen = {name: close_to_the_best(tried) for name, tried in first_pass.items()}
    samples = sample(chosen, args.rounds, args)
    model = args.name or Path(args.model).stem
    shared = {key: getattr(args, key) for key in data.MACHINE} | {"foreign_cores": foreign_cores()}
    case = {"mode": "model", "shape": model, "format": "", "skew": 0.0, "input": ""}
    rows = [shared | case | {"rounds": args.rounds} | row for row in rows_of(samples)]
    print(tables.report(rows, in_full=True))
    if args.data:
        data.update(args.data, rows)
    if args.json:
        titled = {MODEL_TITLES[name]: own for name, own in samples.items()}
        saved = shared | {"model": model, "samples": titled, "rows": rows}
        data.write_whole(args.json, json.dumps(saved) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timer = commands.add_parser("run", help="time one model")
    timer.add_argument("model", help="a GGUF file")
    timer.add_argument("--name", help="of the model, for the tables")
    timer.add_argument("--llama-bench", required=True, help="llama.cpp's program")
    timer.add_argument("--ik-bench", help="ik_llama.cpp's llama-bench")
    timer.add_argument("--moemesh", default=shutil.which("moemesh") or "moemesh")
    timer.add_argument("--rounds", type=int, default=5)
    machine.add_options(timer)
    data.add_options(timer)
    report.add_options(commands.add_parser("report", help="the same as report.py"))
    args = parser.parse_args()
    (run if args.command == "run" else report.show)(args)


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"llama_speed.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
