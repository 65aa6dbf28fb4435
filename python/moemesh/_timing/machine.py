"""The machine that a run is made on."""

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


def layout() -> dict[str, int]:
    sockets = Path("/sys/devices/system/cpu").glob("cpu*/topology/physical_package_id")
    balancing = Path("/proc/sys/kernel/numa_balancing")
    return {
        "sockets": len({path.read_text() for path in sockets}),
        "numa_balancing": int(balancing.read_text()) if balancing.exists() else 0,
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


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


def is_too_busy(foreign_cores: float, threads: int) -> bool:
    """Threads that spin at barriers lose far more to other work than its share of the cores."""
    return foreign_cores > max(0.1, threads / 100)
