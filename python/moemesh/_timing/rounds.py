"""The one way in which anything is timed: alternating rounds, and their median."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

Name = TypeVar("Name")
Sample = TypeVar("Sample")


def alternate(
    turns: Mapping[Name, Callable[[int], Sample]], rounds: int, seconds: float = 0
) -> dict[Name, list[Sample]]:
    """Gives each turn the round's number, in rotating order, for at least so many and so long."""
    names = list(turns)
    samples: dict[Name, list[Sample]] = {name: [] for name in names}
    deadline = time.monotonic() + seconds
    number = 0
    while number < max(rounds, 1) or time.monotonic() < deadline:
        shift = number % len(names)
        for name in names[shift:] + names[:shift]:
            samples[name].append(turns[name](number))
        number += 1
    return samples


def timed(call: Callable[[], object]) -> Callable[[int], float]:
    """A turn that gives the seconds of one call."""

    def turn(_round: int) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return turn


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def quartiles(ms: Sequence[float]) -> dict[str, float]:
    values = map(rounded, np.percentile(ms, [50, 25, 75]))
    return dict(zip(("ms", "ms_q1", "ms_q3"), values, strict=True))
