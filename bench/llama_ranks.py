#!/usr/bin/env python3
"""Times GGUF models on two slices of one core each, beside one process and llama.cpp's RPC servers,
and compares what `moemesh plan` foretells. bench/README.md gives the method."""

import argparse
import contextlib
import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from moemesh import cpu_info
from moemesh._timing import machine
from moemesh._timing.frozen import BenchError
from moemesh._timing.whole_model import Entrant, Field, best_settings

ONE, RANKS, NODES, TCP, RPC = "one process", "two ranks", "two nodes", "two ranks, TCP", "RPC"
RATIOS = ((RANKS, ONE), (NODES, ONE), (TCP, RPC))
TOKENS = (512, 1)
RPC_PORTS = (50052, 50053)

Speeds = dict[str, list[float]]  # tokens a second for each contender, in a prompt and one by one


def enter_private_network() -> None:
    """An RPC server listens on all interfaces while it pairs with the other."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextlib.contextmanager
def rpc_server(program: Path, core: int, port: int) -> Iterator[None]:
    command = ["taskset", "-c", str(core), str(program), "-t", "1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield
        finally:
            server.kill()


def our_entrants(timer: Path, moemesh: str) -> list[Entrant]:
    mpirun = ("mpirun", "--allow-run-as-root", "-n", "2", "--bind-to", "core")
    tcp = ("--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo")
    nodes = f"HWLOC_SYNTHETIC=pack:2 [numa] l2:1(size={cpu_info()['l2_bytes']}) core:1 pu:1"
    starts = {
        ONE: (),
        NODES: ("env", "HWLOC_THISSYSTEM=1", nodes),
        RANKS: mpirun,
        TCP: mpirun + tcp,
    }
    return [
        Entrant(
            name, "repack flash", timer, (*start, moemesh, "llama"), 1 if "mpirun" in start else 2
        )
        for name, start in starts.items()
    ]


def speeds_at(depth: int, field: Field, entrants: Sequence[Entrant], rounds: int) -> Speeds:
    first = {entrant: field.turn(entrant, depth) for entrant in entrants}
    samples = field.finish_race(first, depth, rounds)
    phases = [best_settings(samples, phase) for phase in range(len(TOKENS))]
    return {
        name: [
            1000 * tokens / median(best[name][1])
            for tokens, best in zip(TOKENS, phases, strict=True)
        ]
        for name in phases[0]
    }


def foretold(model: Path, depth: int, moemesh: str) -> list[float]:
    """The two ranks share this machine's limits."""

    def plan(*options: object) -> dict[str, Any]:
        words = [moemesh, "plan", model, "--context", depth + TOKENS[0], "--json", *options]
        answer: dict[str, Any] = json.loads(subprocess.check_output(list(map(str, words))))
        return answer

    probes = [plan("--threads", 2)["machine"] for _ in range(3)]
    flops, bandwidth = (
        median(each[key] for each in probes) / 2e9 for key in ("flops", "bandwidth")
    )
    estimate = plan("--ranks", 2, "--flops", f"{flops}G", "--bandwidth", f"{bandwidth}G")
    return [estimate["prompt_tokens_per_second"], estimate["tokens_per_second"]]


def measure(model: Path, args: argparse.Namespace) -> Iterator[tuple[int, Speeds, str]]:
    """For each depth, the speeds and the busier rank's share of the weights."""
    timer = args.llama / "moemesh-timer"
    entrants = our_entrants(timer, args.moemesh)
    announce = partial(print, f"{model.stem}:", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        if model.stem not in args.without_rpc:
            cores = sorted(os.sched_getaffinity(0))
            # A server has one client, so each of llama.cpp's two ways to add has its own pair.
            for way, start in enumerate([(), ("env", "GGML_RPC_NO_COMM=1")]):
                ports = [port + 2 * way for port in RPC_PORTS]
                for core, port in zip(cores, ports, strict=False):
                    stack.enter_context(rpc_server(args.llama / "ggml-rpc-server", core, port))
                servers = " ".join(f"rpc=127.0.0.1:{port}" for port in ports)
                entrants.append(Entrant(RPC, f"flash {servers}", timer, start, 1))
        sizes = (model.stat().st_size, 2, max(args.depths))
        field = stack.enter_context(
            Field(model, *sizes, args.states, announce, seconds_between_turns=0.25)
        )
        for depth in args.depths:
            speeds = speeds_at(depth, field, entrants, args.rounds)
            speeds["plan"] = foretold(model, depth, args.moemesh)
            yield depth, speeds, re.findall(r"busiest reads (\S+)", field.said_by(entrants[2]))[-1]


def print_table(rows: Mapping[tuple[str, int], tuple[Speeds, str]]) -> None:
    pairs = [*RATIOS, ("plan", RANKS)]
    heads = [
        "Model",
        "Depth",
        "One process, tokens/s",
        *(f"{one} over {other}" for one, other in pairs),
    ]
    print("|", " | ".join([*heads, "The busier rank's weights"]), "|\n" + "|---" * 8 + "|")
    ratios: dict[tuple[str, str], list[list[float]]] = {pair: [] for pair in pairs}

    def cell(values: Sequence[float], digits: int = 2) -> str:
        return " / ".join(f"{value:.{digits}f}" for value in values)

    for (model, depth), (speeds, share) in rows.items():
        cells = [model, str(depth), cell(speeds[ONE], 0)]
        for one, other in pairs:
            own = [a / b for a, b in zip(speeds[one], speeds.get(other, []), strict=False)]
            ratios[one, other] += [own] if own else []
            cells.append(cell(own))
        print("|", " | ".join([*cells, share]), "|")
    means = (
        cell([geometric_mean(phase) for phase in zip(*own, strict=True)]) for own in ratios.values()
    )
    print("| Geometric mean | | |", " | ".join(means), "| |")


@contextlib.contextmanager
def adopting_orphans() -> Iterator[None]:
    """Ranks outlive an mpirun that is killed, and their time must not count as another's."""
    pr_set_child_subreaper = 36
    ctypes.CDLL(None).prctl(pr_set_child_subreaper, 1)
    yield
    with contextlib.suppress(ChildProcessError):
        while os.wait():
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL.gguf")
    add(
        "--llama",
        type=Path,
        required=True,
        metavar="FOLDER",
        help="with moemesh-timer and ggml-rpc-server",
    )
    add(
        "--without-rpc", nargs="+", default=[], metavar="NAME", help="those that -sm tensor refuses"
    )
    add("--moemesh", default=shutil.which("moemesh") or "moemesh")
    add("--depths", nargs="+", type=int, default=[0, 8192])
    add("--rounds", type=int, default=3)
    add("--states", type=Path, metavar="FOLDER", help="keeps the filled contexts for later runs")
    args = parser.parse_args()
    enter_private_network()
    foreign_cores = machine.watch_foreign_cores()
    with adopting_orphans(), tempfile.TemporaryDirectory() as folder:
        args.states = args.states or Path(folder)
        print_table(
            {
                (model.stem, depth): (speeds, share)
                for model in args.models
                for depth, speeds, share in measure(model, args)
            }
        )
    print(f"\n{machine.cpu_name()}; other processes used {foreign_cores()} cores")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"llama_ranks.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
