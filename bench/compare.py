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
import time
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path

from harness import contenders, measure, tables
from harness.contenders import CONTENDERS, BenchError, Settings
from harness.problem import CODEBOOK_FORMATS, FLOAT_FORMATS, FORMATS, SHAPES, Problem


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


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ggml", type=Path, metavar="PREFIX", help="where ggml is installed")
    add("--ik", type=Path, metavar="PREFIX", help="where ik_llama.cpp's ggml is installed")
    add("--transformers", action="store_true", help="add transformers, for the float formats")
    add("--contenders", type=some_of(CONTENDERS), help=f"only these of {','.join(CONTENDERS)}")
    add("--shapes", type=some_of(SHAPES), default="base,qwen3-30b")
    add("--formats", type=some_of(FORMATS), default="f16,bf16,q8_0,q4_0,q4_k,q6_k,mxfp4")
    add("--tokens", type=counts, help="default: 1,8,128,512, or 1,128 with --accuracy")
    add("--isa", choices=contenders.REQUIRED_FEATURES, default=contenders.native_isa())
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--skew", type=float, default=0.0, help="Zipf exponent of the routing; 1 is strong")
    add("--accuracy", action="store_true", help="measure errors, with and without outliers")
    add("--rounds", type=int, default=3, help="the least rounds of a row (default: 3)")
    add("--seconds", type=float, default=1.0, help="the least time of a row (default: 1)")
    add("--build", type=Path, default=contenders.ROOT / "build/release", help="moemesh's build")
    add("--json", type=Path, metavar="FILE", help="save the run for report.py")
    options = parser.parse_args()

    options.tokens = options.tokens or ([1, 128] if options.accuracy else [1, 8, 128, 512])
    usable = [
        name
        for name, (program, _) in CONTENDERS.items()
        if program == "moemesh" or getattr(options, program)
    ]
    options.contenders = [name for name in CONTENDERS if name in (options.contenders or usable)]
    for name in set(options.contenders) - set(usable):
        parser.error(f"the contender {name} needs --{CONTENDERS[name][0]}")
    return options


def command_of(program: str, options: argparse.Namespace) -> list[str]:
    if program == "moemesh":
        return [str(contenders.build_moemesh(options.build))]
    if program == "transformers":
        return [sys.executable, str(contenders.SOURCES / "hugging_face.py")]
    return [str(contenders.link_peer(program, getattr(options, program), options.build / "peers"))]


def compare(
    case: dict[str, str], options: argparse.Namespace, settings: Settings
) -> tuple[tables.Row, list[tables.Row]]:
    """The set-up of one shape, format and kind of input, and a row for each token count."""
    problem = Problem(
        SHAPES[case["shape"]],
        case["format"],
        skew=options.skew,
        outliers=case["input"] == "outliers",
        input_count=max(1024, 3 * max(options.tokens)),
    )
    only_for = {"transformers": FLOAT_FORMATS, "fast": CODEBOOK_FORMATS}
    names = [n for n in options.contenders if problem.format in only_for.get(n, FORMATS)]
    rows: list[tables.Row] = []
    limits: dict[str, float] = {}
    start, foreign = time.monotonic(), measure.foreign_cpu_seconds()
    with measure.started(problem, names, settings) as (running, facts):
        for tokens in options.tokens:
            if options.accuracy:
                row = measure.accuracy_row(problem, running, tokens)
            else:
                row = measure.speed_row(
                    problem, running, tokens, rounds=options.rounds, seconds=options.seconds
                )
                # A busy host only ever lowers a limit, so the best of several is the true one.
                measured = running[0].facts("roofline") if "packed" in names else {}
                for key, rate in measured.items():
                    limits[key] = max(limits.get(key, 0), float(rate))
            rows.append(case | {"tokens": tokens} | row)
            figures = (f"{n} {r.get('ms', r['error']):.4g}" for n, r in row["results"].items())
            print(*case.values(), f"T={tokens}:", ", ".join(figures), file=sys.stderr)
    busy = (measure.foreign_cpu_seconds() - foreign) / (time.monotonic() - start)
    for row in rows if limits else []:
        row["bandwidth_ms"] = 1e3 * row["bytes"] / limits["bytes_per_second"]
        arithmetic_ms = 1e3 * row["operations"] / limits["ops_per_second"]
        row["roofline_ms"] = max(row["bandwidth_ms"], arithmetic_ms)
    return case | {"contenders": facts, "limits": limits, "foreign_cores": round(busy, 2)}, rows


def main() -> None:
    options = parse_options()
    programs = {CONTENDERS[name][0] for name in options.contenders}
    commands = {program: command_of(program, options) for program in sorted(programs)}
    settings = Settings(commands, options.isa, options.threads)
    run: tables.Run = {
        "mode": "accuracy" if options.accuracy else "speed",
        "cpu": contenders.cpu_facts().get("model name", os.uname().machine),
        "isa": options.isa,
        "threads": options.threads,
        "skew": options.skew,
        "setups": [],
        "rows": [],
    }
    inputs = ["gaussian", "outliers"] if options.accuracy else ["gaussian"]
    for shape, format_name, kind in product(options.shapes, options.formats, inputs):
        case = {"shape": shape, "format": format_name, "input": kind}
        setup, rows = compare(case, options, settings)
        run["setups"].append(setup)
        run["rows"] += rows
        if options.json:  # after every case, so that an interrupted run keeps what it measured
            partial = options.json.with_suffix(".partial")
            partial.write_text(json.dumps(run) + "\n")
            partial.replace(options.json)
    print(tables.report(run))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
