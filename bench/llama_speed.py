#!/usr/bin/env python3
"""Times whole GGUF models with llama-bench: llama.cpp with and without moemesh, and ik_llama.cpp.
docs/llama-cpp.md has the method."""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from harness.measure import foreign_cpu_seconds
from harness.tables import MOST_FOREIGN_CORES, markdown

OURS = "llama.cpp with moemesh"
PHASES = ("prompt", "generation")
# A setting that comes this close to its contender's best in the first round runs in all rounds.
CLOSE = 0.95
ENVIRONMENT = {
    "OMP_PROC_BIND": "true",
    "OMP_PLACES": "cores",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}

Speeds = dict[str, float]
Run = dict[str, Any]


def combinations(*choices: list[str]) -> list[str]:
    return [" ".join(filter(None, words)) for words in itertools.product(*choices)]


def contenders(args: argparse.Namespace) -> dict[str, tuple[list[str], list[str]]]:
    """Each one's command, and the settings to try."""
    attention = ["-fa on", "-fa off"]
    found = {
        OURS: ([args.moemesh, "llama", args.llama_bench], attention),
        "llama.cpp": ([args.llama_bench], combinations(["--repack 1", "--repack 0"], attention)),
    }
    if args.ik_bench:
        layouts = ["-rtr 0", "-rtr 1", "-rtr 1 -mqkv 1 -muge 1"]
        found["ik_llama.cpp"] = ([args.ik_bench], combinations(layouts, ["-fa 1", "-fa 0"]))
    return found


def measure(command: list[str], setting: str, args: argparse.Namespace) -> Speeds:
    options = f"-p 512 -n 64 -r 1 -t {args.threads} -o json {setting}".split()
    result = subprocess.run(
        [*command, "-m", args.model, *options],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    is_ours = command[0] == args.moemesh
    if result.returncode != 0 or is_ours != ("fused expert layer" in result.stderr):
        sys.exit(f"{' '.join(command)} {setting} did not run as it should:\n{result.stderr}")
    # ik_llama.cpp logs to standard output too.
    speeds = re.findall(r'"avg_ts": ([\d.]+)', result.stdout)
    return dict(zip(PHASES, map(float, speeds), strict=True))


def is_close(speeds: Speeds, rivals: list[Speeds]) -> bool:
    return any(speeds[phase] >= CLOSE * max(r[phase] for r in rivals) for phase in PHASES)


def run(args: argparse.Namespace) -> Run:
    began, foreign = time.monotonic(), foreign_cpu_seconds()
    turns = []
    for name, (command, settings) in contenders(args).items():
        first = {setting: measure(command, setting, args) for setting in settings}
        print(name, first, file=sys.stderr)
        turns += [(name, command, s) for s in settings if is_close(first[s], [*first.values()])]
    samples: dict[str, dict[str, list[Speeds]]] = defaultdict(lambda: defaultdict(list))
    for number in range(args.rounds):
        for name, command, setting in turns if number % 2 == 0 else reversed(turns):
            samples[name][setting].append(measure(command, setting, args))
    return {
        "model": args.name or Path(args.model).stem,
        "threads": args.threads,
        "foreign_cores": (foreign_cpu_seconds() - foreign) / (time.monotonic() - began),
        "samples": samples,
    }


def best(run: Run, name: str, phase: str) -> tuple[float, str]:
    """The median of the contender's best setting for this phase, and that setting."""
    settings = run["samples"][name].items()
    return max((median(speeds[phase] for speeds in rounds), words) for words, rounds in settings)


def tables(runs: list[Run]) -> str:
    names = list(runs[0]["samples"])
    rows = [
        [run["model"], name, *("{:.1f} (`{}`)".format(*best(run, name, p)) for p in PHASES)]
        for run in runs
        for name in names
    ]

    def gain(peer: str, phase: str) -> str:
        ratios = [best(run, OURS, phase)[0] / best(run, peer, phase)[0] for run in runs]
        return f"{geometric_mean(ratios):.2f}x"

    peers = [name for name in names if name != OURS]
    gains = [[phase.title(), *(gain(peer, phase) for peer in peers)] for phase in PHASES]
    parts = [
        markdown(["Model", "Program", "Prompt", "Generation"], rows),
        markdown(["", *(f"Over {peer}" for peer in peers)], gains),
    ]
    if any(run["foreign_cores"] > MOST_FOREIGN_CORES for run in runs):
        parts.append("Unreliable: other processes were busy on these cores.")
    return "\n\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    timer = commands.add_parser("run", help="time one model")
    timer.add_argument("model", help="a GGUF file")
    timer.add_argument("--name", help="of the model, for the tables")
    timer.add_argument("--llama-bench", required=True, help="llama.cpp's program")
    timer.add_argument("--ik-bench", help="ik_llama.cpp's llama-bench")
    timer.add_argument("--moemesh", default=shutil.which("moemesh") or "moemesh")
    timer.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    timer.add_argument("--rounds", type=int, default=5)
    timer.add_argument("--json", type=Path, help="where to save the run")
    reporter = commands.add_parser("report", help="combine saved runs")
    reporter.add_argument("runs", type=Path, nargs="+")
    reporter.add_argument("--chart", type=Path, help="an .svg or .png to write; needs matplotlib")
    args = parser.parse_args()

    if args.command == "run":
        runs = [run(args)]
        if args.json:
            args.json.write_text(json.dumps(runs[0]))
    else:
        runs = [json.loads(path.read_text()) for path in args.runs]
    print(tables(runs))
    if args.command == "report" and args.chart:
        from harness.chart import draw_models

        speeds = {
            phase: {r["model"]: {n: best(r, n, phase)[0] for n in r["samples"]} for r in runs}
            for phase in PHASES
        }
        draw_models(speeds, args.chart)


if __name__ == "__main__":
    main()
