"""The machine that a run is made on."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path


def cpu_facts() -> dict[str, str]:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


def cpu_flags() -> set[str]:
    facts = cpu_facts()
    return set(facts.get("flags", facts.get("Features", "")).split())


def cpu_name() -> str:
    """With its numbers, since virtual machines give several generations one name."""
    facts = cpu_facts()
    numbers = "/".join(facts[key] for key in ("cpu family", "model", "CPU part") if key in facts)
    return f"{facts.get('model name', os.uname().machine)} {numbers}".strip()


def native_isa() -> str:
    flags = cpu_flags()
    return "avx512" if "avx512bw" in flags else "neon" if "asimd" in flags else "avx2"


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cpu", default=cpu_name(), help="the name to keep the rows under (default: %(default)s)")
    add("--isa", choices=("avx2", "avx512", "neon"), default=native_isa())
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))


def foreign_cpu_seconds() -> float:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _idle, _waiting, _irq, _softirq, stolen = map(int, fields[:8])
            ticks += user + nice + system + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def watch_foreign_cores() -> Callable[[], float]:
    """Tells how many cores other processes have kept busy since. Ask once our own have ended."""
    start, before = time.monotonic(), foreign_cpu_seconds()
    return lambda: round(max(0, foreign_cpu_seconds() - before) / (time.monotonic() - start), 2)
