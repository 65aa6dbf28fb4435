#!/usr/bin/env python3
"""Accounts for a generated token's time, and estimates how well many workers would share it.
bench/README.md gives the method."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import schedule

TOKENS = 7
# Each worker counts itself in and out of a run, and through ggml's barrier after it.
ATOMICS_OF_A_VISIT = 3


def profile(args: argparse.Namespace, workers: int) -> list[schedule.Run]:
    command = [args.moemesh, "llama", args.llama / "llama-bench", "-m", args.model, "-fa", 1]
    command += ["-p", 0, "-n", TOKENS + 1, "-d", args.depth, "-r", 1, "-t", 1]
    with tempfile.NamedTemporaryFile("r") as file:
        environment = os.environ | {"MOEMESH_PROFILE": file.name, "MOEMESH_NUMA": "off"}
        environment["MOEMESH_PROFILE_WORKERS"] = str(workers)
        done = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
        runs = schedule.parse(file.read())
    if done.returncode != 0 or not runs:
        sys.exit(done.stderr)
    return schedule.typical_token(runs, TOKENS)


def print_ops(token: list[schedule.Run]) -> None:
    times: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    for stage in (stage for run in token for stage in run.stages):
        times[stage.is_brief][stage.op] += round(1e3 * sum(stage.tasks))
    print("| Op | Shared, µs of one core | Serial |\n|---|---|---|")
    for op, _ in (times[False] + times[True]).most_common():
        print(f"| {op} | {times[False][op] / 1e3:.0f} | {times[True][op] / 1e3:.1f} |")
    print(f"| Between the runs | | {sum(run.host for run in token):.0f} |\n")


def print_estimate(token: list[schedule.Run], workers: int, args: argparse.Namespace) -> None:
    stages = [stage for run in token for stage in run.stages]
    shared = [stage for stage in stages if not stage.is_brief]
    shared_work = sum(sum(stage.tasks) for stage in shared)
    host = sum(run.host for run in token)
    serial = host + sum(sum(stage.tasks) for stage in stages if stage.is_brief)
    visits = len(token) * workers * ATOMICS_OF_A_VISIT * args.atomic

    def efficiency(saturating: float) -> str:
        machine = schedule.Machine(
            workers, saturating, args.hand_over, args.atomic, args.cache_time
        )
        taken = host + visits + sum(schedule.play(run.stages, machine) for run in token)
        return f"{(shared_work + serial) / min(workers, saturating) / taken:.0%}"

    chain = sum(schedule.longest_chain(run.stages) for run in token)
    cells = (workers, len(token), len(stages), len(shared), chain, round(serial))
    print("|", " | ".join([*map(str, cells), *map(efficiency, (args.saturating, workers))]), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL.gguf")
    add("--llama", type=Path, required=True, metavar="FOLDER", help="with llama-bench")
    add("--moemesh", default=shutil.which("moemesh") or "moemesh")
    add("--depth", type=int, default=0)
    add("--workers", nargs="+", type=int, default=[2, 16, 64, 128])
    add("--hand-over", type=float, default=0.3, metavar="µS", help="from one core to the others")
    add("--atomic", type=float, default=0.03, metavar="µS", help="one contended addition")
    add("--cache-time", type=float, default=15, metavar="µS", help="to read half a core's L2 cache")
    add("--saturating", type=float, default=24, metavar="CORES", help="that use all the bandwidth")
    args = parser.parse_args()
    tokens = {workers: profile(args, workers) for workers in args.workers}
    print_ops(tokens[args.workers[0]])
    counts = "Workers | Runs | Stages | Shared | Longest chain | Serial, µs"
    print(f"| {counts} | Efficiency | With unlimited bandwidth |")
    print("|---" * 8 + "|")
    for workers, token in tokens.items():
        print_estimate(token, workers, args)


if __name__ == "__main__":
    main()
