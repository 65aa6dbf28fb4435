"""Checks and times the contenders on one problem."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from .contenders import BenchError, Contender, Settings, check_features
from .problem import Problem

# Rounding activations to int8 costs a few percent; a wrong expert or layout costs about 100%.
MOST_ERROR = 0.1
TOKENS_PER_TURN = 24
CHECKED_TOKENS = 64

Row = dict[str, Any]


def foreign_cpu_seconds() -> float:
    """The time that our cores have spent on other processes, once our contenders have ended."""
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    ticks = 0
    for name, *fields in map(str.split, Path("/proc/stat").read_text().splitlines()):
        if name in ours:
            user, nice, system, _idle, _waiting, _irq, _softirq, stolen = map(int, fields[:8])
            ticks += user + nice + system + stolen
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


@contextmanager
def started(
    problem: Problem, names: list[str], settings: Settings
) -> Iterator[tuple[list[Contender], dict[str, dict[str, str]]]]:
    """The contenders with their weights loaded, and what each says of itself."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moemesh-bench-")))
        problem.write(folder)
        contenders, facts = [], {}
        for name in names:
            contenders.append(stack.enter_context(closing(Contender(name, folder, settings))))
            if name == "packed":  # its packing is timed, so it loads alone
                facts[name] = contenders[-1].facts("describe")
        for contender in contenders:
            facts[contender.name] = contender.facts("describe")
            if contender.program in ("ggml", "ik"):
                check_features(contender.name, facts[contender.name]["features"], settings.isa)
        yield contenders, facts


def errors(
    problem: Problem, contenders: list[Contender], tokens: int, firsts: list[int]
) -> dict[str, float]:
    """Each contender's relative L2 error on these batches."""
    sample = np.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).astype(np.intp)
    expected = problem.expected(np.concatenate([first + sample for first in firsts]))
    result = {}
    for contender in contenders:
        actual = np.concatenate([contender.output(tokens, first)[sample] for first in firsts])
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        if not error < MOST_ERROR:
            raise BenchError(f"{contender.name} is wrong at T = {tokens}: error {error:.3g}")
        result[contender.name] = error
    return result


def accuracy_row(problem: Problem, contenders: list[Contender], tokens: int) -> Row:
    firsts = list(islice(problem.batches(tokens), max(1, CHECKED_TOKENS // tokens)))
    measured = errors(problem, contenders, tokens, firsts)
    return {"results": {name: {"error": error} for name, error in measured.items()}}


def speed_row(
    problem: Problem, contenders: list[Contender], tokens: int, *, rounds: int, seconds: float
) -> Row:
    """In a round each contender has one turn, on the same fresh batches as the others."""
    batches = problem.batches(tokens)
    measured = errors(problem, contenders, tokens, [next(batches)])  # also the warm-up
    turns: dict[str, list[float]] = {contender.name: [] for contender in contenders}
    bytes_read: list[float] = []
    deadline = time.monotonic() + seconds
    while len(bytes_read) < rounds or time.monotonic() < deadline:
        firsts = list(islice(batches, max(1, TOKENS_PER_TURN // tokens)))
        shift = len(bytes_read) % len(contenders)
        for contender in contenders[shift:] + contenders[:shift]:
            turns[contender.name].append(1e3 * statistics.median(contender.time(tokens, firsts)))
        bytes_read.append(statistics.median(problem.bytes_read(f, tokens) for f in firsts))

    def summary(name: str) -> dict[str, float]:
        low, median, high = (round(float(ms), 4) for ms in np.percentile(turns[name], [25, 50, 75]))
        return {"ms": median, "ms_q1": low, "ms_q3": high, "error": float(f"{measured[name]:.3g}")}

    return {
        "rounds": len(bytes_read),
        "bytes": statistics.median(bytes_read),
        "operations": problem.operations(tokens),
        "results": {name: summary(name) for name in turns},
    }
