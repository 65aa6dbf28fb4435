"""Checks and times the contenders on one problem."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from moemesh._timing.frozen import BenchError
from moemesh._timing.rounds import alternate, quartiles, rounded

from .contenders import Contender, Settings, check_features
from .data import Row
from .problem import Problem

# Rounding activations to int8 costs a few percent; a wrong expert or layout costs about 100%.
MOST_ERROR = 0.1
TOKENS_PER_TURN = 24
CHECKED_TOKENS = 64

Facts = dict[str, dict[str, str]]


@contextmanager
def started(
    problem: Problem, names: list[str], settings: Settings
) -> Iterator[tuple[list[Contender], Facts]]:
    """The contenders with their weights loaded, and what each says of itself.

    A peer that repacks nothing runs once, and its other name says which one it is the "same_as".
    """
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="moemesh-bench-")))
        problem.write(folder)
        contenders = []
        for name in names:
            contenders.append(stack.enter_context(closing(Contender(name, folder, settings))))
            if name == "packed":  # its packing is timed, so it loads alone
                contenders[-1].facts("describe")
        facts = {contender.name: contender.facts("describe") for contender in contenders}
        layouts: dict[tuple[str, str], str] = {}
        for peer in [each for each in contenders if each.program in ("ggml", "ik")]:
            check_features(peer.name, facts[peer.name]["features"], settings.isa)
            first = layouts.setdefault((peer.program, facts[peer.name]["layout"]), peer.name)
            if first != peer.name:
                facts[peer.name]["same_as"] = first
                contenders.remove(peer)
                peer.close()
        yield contenders, facts


def described(results: dict[str, Row], facts: Facts) -> dict[str, Row]:
    """A result for each name, with the version and the layout or kernel that gave it."""
    return {
        name: results[own.get("same_as", name)]
        | {"version": own["version"], "setting": own.get("layout", own["features"])}
        for name, own in facts.items()
    }


def errors(
    problem: Problem, contenders: list[Contender], tokens: int, firsts: list[int]
) -> dict[str, Row]:
    """Each contender's relative L2 error on these batches."""
    sample = np.linspace(0, tokens - 1, min(tokens, CHECKED_TOKENS)).astype(np.intp)
    expected = problem.expected(np.concatenate([first + sample for first in firsts]))
    results = {}
    for contender in contenders:
        actual = np.concatenate([contender.output(tokens, first)[sample] for first in firsts])
        error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
        if not error < MOST_ERROR:
            raise BenchError(f"{contender.name} is wrong at T = {tokens}: error {error:.3g}")
        results[contender.name] = {"error": rounded(error)}
    return results


def accuracy_row(problem: Problem, contenders: list[Contender], tokens: int) -> Row:
    firsts = list(islice(problem.batches(tokens), max(1, CHECKED_TOKENS // tokens)))
    return {"results": errors(problem, contenders, tokens, firsts)}


def speed_row(
    problem: Problem, contenders: list[Contender], tokens: int, *, rounds: int, seconds: float
) -> Row:
    """In a round each contender has one turn, on the same fresh batches as the others."""
    batches = problem.batches(tokens)
    results = errors(problem, contenders, tokens, [next(batches)])  # also the warm-up

    @cache
    def firsts(_round: int) -> list[int]:
        return list(islice(batches, max(1, TOKENS_PER_TURN // tokens)))

    def turn(contender: Contender, number: int) -> float:
        return 1e3 * median(contender.time(tokens, firsts(number)))

    turns: dict[str, Callable[[int], Any]] = {c.name: partial(turn, c) for c in contenders}
    if contenders[0].name == "packed":
        turns["probe"] = lambda _round: contenders[0].facts("roofline")
    samples = alternate(turns, rounds, seconds)

    count = len(samples[contenders[0].name])
    row: Row = {
        "rounds": count,
        "bytes": median(problem.bytes_read(f, tokens) for n in range(count) for f in firsts(n)),
        "operations": problem.operations(tokens),
        "results": {name: quartiles(samples[name]) | error for name, error in results.items()},
    }
    if probes := samples.get("probe"):
        limits = {key: median(float(probe[key]) for probe in probes) for key in probes[0]}
        bandwidth_ms = rounded(1e3 * row["bytes"] / limits["bytes_per_second"])
        arithmetic_ms = rounded(1e3 * row["operations"] / limits["ops_per_second"])
        row |= {"bandwidth_ms": bandwidth_ms, "roofline_ms": max(bandwidth_ms, arithmetic_ms)}
        row["limits"] = limits
    return row
