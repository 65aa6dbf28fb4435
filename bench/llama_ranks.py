#!/usr/bin/env python3
"""Times a GGUF model on several ranks of one thread each, beside one rank and llama.cpp's RPC, and
compares what `moemesh plan` foretells. bench/README.md gives the method."""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from harness.contenders import BenchError

from moemesh._timing import machine
from moemesh._timing.rounds import alternate

PROMPT, GENERATED = 512, 64
TESTS = {"prompt": f"-p {PROMPT} -n 0", "generation": f"-p 0 -n {GENERATED}"}

Figures = dict[str, float]


def output_of(*words: object) -> str:
    command = [str(word) for word in words]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        raise BenchError(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def speeds(args: argparse.Namespace, launcher: list[object], options: str) -> Figures:
    words = f"-p {PROMPT} -n {GENERATED} -r 1 -o json {options}".split()
    tests = json.loads(output_of(*launcher, args.llama_bench, "-m", args.model, *words))
    return {name: test["avg_ts"] for name, test in zip(TESTS, tests, strict=True)}


def expert_seconds(trace: Path, is_spread: bool) -> Figures:
    """Of the timed prompt and tokens, as rank 0 waits for them. Each follows one to warm up."""
    name = "all_ranks" if is_spread else "moe_experts"
    events = json.loads(trace.read_text())["traceEvents"]
    passes = np.reshape([e["dur"] for e in events if e["name"] == name], (3 + GENERATED, -1))
    return {"prompt experts": passes[1].sum(), "generation experts": passes[3:].sum()}


def on_ranks(args: argparse.Namespace, ranks: int, plan: str, *, folder: Path) -> Figures:
    peak = ["sh", "-c", f'exec time -f %M -o {folder}/$OMPI_COMM_WORLD_RANK "$@"', "sh"]
    trace = folder / "trace.json"
    mpirun = ["mpirun", "-n", ranks, "--bind-to", "core", *peak]
    figures = speeds(
        args, [*mpirun, args.moemesh, "llama", "--plan", plan, "--trace", trace], "-t 1"
    )
    peaks = {f"rank {rank}": 1024 * int((folder / str(rank)).read_text()) for rank in range(ranks)}
    return figures | peaks | expert_seconds(trace, ranks > 1)


def foretold(args: argparse.Namespace, ranks: int, plan: str) -> Figures:
    options = f"--ranks {ranks} --plan {plan} --threads 1 --context {PROMPT} --json"
    estimate = json.loads(output_of(args.moemesh, "plan", args.model, *options.split()))
    peaks = {f"rank {rank}": size for rank, size in enumerate(estimate["bytes_per_rank"])}
    rates = estimate["prompt_tokens_per_second"], estimate["tokens_per_second"]
    return dict(zip(TESTS, rates, strict=True)) | peaks


@contextlib.contextmanager
def rpc_server(program: Path, core: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["taskset", "-c", str(core), str(program), "-t", "1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


def over_rpc(args: argparse.Namespace) -> Figures:
    program = args.llama_bench.with_name("ggml-rpc-server")
    cores = sorted(os.sched_getaffinity(0))[: args.ranks]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(rpc_server(program, core)) for core in cores]
        return speeds(args, [], f"-t 1 --rpc {','.join(servers)}")


def print_tables(measured: dict[str, Figures], estimates: dict[str, Figures]) -> None:
    one = measured["one rank"]
    print("| | Prompt | Generation | Experts' time, prompt | Generation |\n|---|---|---|---|---|")
    for name, own in measured.items():
        cells = [f"{own[test]:.4g} ({own[test] / one[test]:.2f}x)" for test in TESTS]
        shares = (f"{test} experts" for test in TESTS)
        cells += [f"{own[share] / one[share]:.2f}" if share in own else "" for share in shares]
        print("|", " | ".join([name, *cells]), "|")
    print("\n| | Figure | Measured | `moemesh plan` | Error |\n|---|---|---|---|---|")
    for name, own in estimates.items():
        for figure, estimate in own.items():
            real, unit = measured[name][figure], 1 if figure in TESTS else 1e6
            values = f"{real / unit:.4g} | {estimate / unit:.4g} | {estimate / real - 1:+.1%}"
            print(f"| {name} | {figure}, {'tokens/s' if unit == 1 else 'MB'} | {values} |")


def run(args: argparse.Namespace, folder: Path) -> None:
    jobs = {"one rank": (1, "auto")}
    jobs |= {f"{args.ranks} ranks, {plan}": (args.ranks, plan) for plan in ("tp", "ep")}
    turns: dict[str, Callable[[], Figures]] = {
        name: partial(on_ranks, args, *job, folder=folder) for name, job in jobs.items()
    }
    turns["llama.cpp, one thread"] = partial(speeds, args, [], "-t 1")
    turns[f"llama.cpp, {args.ranks} RPC servers"] = partial(over_rpc, args)
    turns |= {f"plan: {name}": partial(foretold, args, *job) for name, job in jobs.items()}

    def in_any_round(turn: Callable[[], Figures]) -> Callable[[int], Figures]:
        return lambda _round: turn()

    foreign_cores = machine.watch_foreign_cores()
    samples = alternate({name: in_any_round(turn) for name, turn in turns.items()}, args.rounds)
    medians = {
        name: {figure: float(np.median([turn[figure] for turn in own])) for figure in own[0]}
        for name, own in samples.items()
    }
    estimates = {name: medians.pop(f"plan: {name}") for name in jobs}
    print_tables(medians, estimates)
    print(f"\n{machine.cpu_name()}; other processes used {foreign_cores()} cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--llama-bench", type=Path, required=True, help="built with GGML_RPC=ON")
    parser.add_argument("--moemesh", default=shutil.which("moemesh") or "moemesh")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as folder:
        run(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"llama_ranks.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
