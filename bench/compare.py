#!/usr/bin/env python3
"""Compares the whole MoE layer of moemesh with ggml, ik_llama.cpp and transformers in one run.

Needs numpy and gguf. bench/README.md gives the method.
"""

import os

# NumPy's own threads would go on spinning during a contender's turn.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path
from statistics import median

from harness import contenders, data, measure, tables
from harness.contenders import Settings
from harness.data import Row
from harness.names import COMMON_FORMATS, CONTENDERS
from harness.options import add_machine_options
from harness.problem import FORMATS, SHAPES, Problem

from moemesh._timing import machine
from moemesh._timing.frozen import BenchError


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if not set(text.split(",")) <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}; got {text}")
        return list(dict.fromkeys(text.split(",")))

    return parse


def counts(text: str) -> list[int]:
    values = [int(word) for word in text.split(",")]
    if min(values) < 1:
        raise ValueError(text)
    return values


def exponents(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ggml", type=Path, metavar="PREFIX", help="where ggml is installed")
    add("--ik", type=Path, metavar="PREFIX", help="where ik_llama.cpp's ggml is installed")
    add("--transformers", action="store_true", help="add transformers, for the float formats")
    add("--contenders", type=some_of(CONTENDERS), help=f"only these of {','.join(CONTENDERS)}")
    add("--shapes", type=some_of(SHAPES), default="qwen3-30b,wide", help=",".join(SHAPES))
    formats = ",".join((*COMMON_FORMATS, "f16", "bf16"))
    add("--formats", type=some_of(FORMATS), default=formats, help=", ".join(FORMATS))
    add("--tokens", type=counts, help="default: 1,4,8,32,128,512, or 1,128 with --accuracy")
    add("--skew", type=exponents, default="0", help="Zipf exponents of the routing; 1 is strong")
    add("--accuracy", action="store_true", help="measure errors, with and without outliers")
    add("--rounds", type=int, default=5, help="the least rounds of a row (default: 5)")
    add("--seconds", type=float, default=1.0, help="the least time of a row (default: 1)")
    add("--build", type=Path, default=contenders.ROOT / "build/release", help="moemesh's build")
    add_machine_options(parser)
    data.add_options(parser)
    options = parser.parse_args()

    options.tokens = options.tokens or counts("1,128" if options.accuracy else "1,4,8,32,128,512")
    usable = [
        name
        for name, entry in CONTENDERS.items()
        if entry.program == "moemesh" or getattr(options, entry.program)
    ]
    chosen = options.contenders or [name for name in usable if CONTENDERS[name].by_default]
    options.contenders = [name for name in CONTENDERS if name in chosen]
    for name in set(options.contenders) - set(usable):
        parser.error(f"the contender {name} needs --{CONTENDERS[name].program}")
    return options


def command_of(program: str, options: argparse.Namespace) -> list[str]:
    if program == "moemesh":
        return [str(contenders.build_moemesh(options.build))]
    if program == "transformers":
        return [sys.executable, str(contenders.SOURCES / "hugging_face.py")]
    return [str(contenders.link_peer(program, getattr(options, program), options.build / "peers"))]


def compare(case: Row, options: argparse.Namespace, settings: Settings) -> tuple[Row, list[Row]]:
    """The set-up of one shape, format and kind of input, and a row for each token count."""
    names = [n for n in options.contenders if case["format"] in (CONTENDERS[n].formats or FORMATS)]
    if not names:
        raise BenchError(f"none of {','.join(options.contenders)} runs {case['format']}")
    problem = Problem(
        SHAPES[case["shape"]],
        case["format"],
        skew=case["skew"],
        outliers=case["input"] == "outliers",
        input_count=max(1024, 3 * max(options.tokens)),
    )
    rows: list[Row] = []
    foreign_cores = machine.watch_foreign_cores()
    with measure.started(problem, names, settings) as (running, facts):
        for tokens in options.tokens:
            if options.accuracy:
                row = measure.accuracy_row(problem, running, tokens)
            else:
                row = measure.speed_row(
                    problem, running, tokens, rounds=options.rounds, seconds=options.seconds
                )
            figures = (f"{n} {r.get('ms', r['error']):.4g}" for n, r in row["results"].items())
            label = f"{tables.subject_of(case)} {case['format']} {case['input']} T={tokens}:"
            print(label, ", ".join(figures), file=sys.stderr)
            rows.append(
                row | {"tokens": tokens, "results": measure.described(row["results"], facts)}
            )
    shared = case | {"foreign_cores": foreign_cores()}
    limits = {key: median(row["limits"][key] for row in rows) for key in rows[0].get("limits", {})}
    return shared | {"contenders": facts, "limits": limits}, [shared | row for row in rows]


def main() -> None:
    options = parse_options()
    programs = {CONTENDERS[name].program for name in options.contenders}
    commands = {program: command_of(program, options) for program in sorted(programs)}
    settings = Settings(commands, options.isa, options.threads)
    shared = {key: getattr(options, key) for key in data.MACHINE}
    shared["mode"] = "accuracy" if options.accuracy else "speed"
    run: Row = shared | {"skew": options.skew[0], "setups": [], "rows": []}
    inputs = ["gaussian", "outliers"] if options.accuracy else ["gaussian"]
    for values in product(options.shapes, options.skew, options.formats, inputs):
        case = shared | dict(zip(("shape", "skew", "format", "input"), values, strict=True))
        setup, rows = compare(case, options, settings)
        run["setups"].append(setup)
        run["rows"] += rows
        # After every case, so that an interrupted run keeps what it measured.
        if options.data:
            data.update(options.data, rows)
        if options.json:
            data.write_whole(options.json, json.dumps(run) + "\n")
    print(tables.report(run["rows"], in_full=True))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
