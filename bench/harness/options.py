"""The options that say which machine a run is made on."""

import argparse
import os

from moemesh._timing.machine import cpu_flags, cpu_name


def native_isa() -> str:
    flags = cpu_flags()
    return "avx512" if "avx512bw" in flags else "neon" if "asimd" in flags else "avx2"


def add_machine_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cpu", default=cpu_name(), help="the name to keep the rows under (default: %(default)s)")
    add("--isa", choices=("avx2", "avx512", "neon"), default=native_isa())
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
