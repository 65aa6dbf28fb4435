"""Races whole models behind llama.h, each contender in its best setting."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from .._native import _available_memory
from .frozen import PEER_ENVIRONMENT, BenchError, Frozen
from .rounds import alternate

# The tokens of a batch in each phase of a turn.
PHASES = {"prompt": 512, "one token": 1, "four tokens": 4}
TURN_TOKENS = 768
# A setting that comes this close to its contender's best in the first round runs in the others.
CLOSE = 0.95

Turn = list[float]  # the ms of each phase


@dataclass(frozen=True)
class Entrant:
    contender: str
    setting: str  # the timer's words, such as "repack flash"
    timer: Path
    launcher: tuple[str, ...] = ()  # ends in `moemesh llama`, for ours
    threads: int | None = None  # if not the field's

    def __str__(self) -> str:
        return f"{self.contender} ({self.setting})"

    @property
    def has_flash(self) -> bool:
        return "flash" in self.setting.split()


@dataclass
class Field(AbstractContextManager["Field"]):
    """The entrants' processes. They stay loaded side by side while the memory allows."""

    model: Path
    model_bytes: int
    threads: int
    deepest: int
    folder: Path  # for logs and filled contexts
    announce: Callable[[str], None]
    cache: str = "f16"
    seconds_between_turns: float = 0  # for processes that are not stopped, and spin for a while

    def __post_init__(self) -> None:
        self._loaded: dict[Entrant, Frozen] = {}
        self.facts: dict[Entrant, dict[str, str]] = {}
        self.peak_mib: dict[Entrant, int] = {}

    def __exit__(self, *_exception: object) -> None:
        self._unload()

    def _unload(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].close()

    def _log(self, entrant: Entrant) -> Path:
        return self.folder / f"{entrant}.log"

    def said_by(self, entrant: Entrant) -> str:
        return self._log(entrant).read_text(errors="replace")

    def _load(self, entrant: Entrant) -> None:
        # Repacking takes a copy beside the file's pages, and the context needs room too.
        if (
            _available_memory()
            < 2 * self.model_bytes + max(self.peak_mib.values(), default=0) * 2**20
        ):
            self._unload()
        self.announce(f"loading {entrant}")
        threads = entrant.threads or self.threads
        words = [entrant.timer, self.model, threads, self.deepest + TURN_TOKENS, self.cache]
        command = [*entrant.launcher, *map(str, words), *entrant.setting.split()]
        with self._log(entrant).open("w") as log:
            timer = Frozen(str(entrant), command, os.environ | PEER_ENVIRONMENT, log)
        self._loaded[entrant] = timer
        self.facts[entrant] = timer.facts("facts")
        is_ours = "moemesh: took over" in self.said_by(entrant)
        if is_ours != ("llama" in entrant.launcher):
            raise BenchError(f"{entrant} must {'not ' if is_ours else ''}run on moemesh")

    def ask(self, entrant: Entrant, activity: str, *words: object) -> list[str]:
        try:
            if entrant not in self._loaded:
                self._load(entrant)
            self.announce(f"{activity} {entrant}")
            return self._loaded[entrant].ask(*words)
        except BenchError as error:
            if entrant in self._loaded:
                self._loaded.pop(entrant).close()
            last_words = self.said_by(entrant).splitlines()[-8:]
            raise BenchError("\n".join([str(error), *last_words])) from None

    def turn(self, entrant: Entrant, depth: int, _round: int = 0) -> Turn:
        # All entrants of one program with one format of the cache share its file.
        form = (self.model.stem, entrant.timer.name, self.cache, entrant.has_flash, depth)
        state = self.folder / "-".join(map(str, form))
        activity = "timing" if depth == 0 or state.exists() else "filling the context of"
        times = self.ask(entrant, f"depth {depth}: {activity}", "time", depth, state)
        time.sleep(self.seconds_between_turns)
        peak = int(self._loaded[entrant].facts("facts")["peak_mib"])
        self.peak_mib[entrant] = max(peak, self.peak_mib.get(entrant, 0))
        return [float(ms) for ms in times]

    def finish_race(
        self, first: Mapping[Entrant, Turn], depth: int, rounds: int
    ) -> dict[Entrant, list[Turn]]:
        """All the turns of those that came close in the `first` round."""
        turns = {each: partial(self.turn, each, depth) for each in close_to_the_best(first)}
        return {each: [first[each], *own] for each, own in alternate(turns, rounds - 1).items()}


def close_to_the_best(first: Mapping[Entrant, Turn]) -> Iterator[Entrant]:
    for entrant, times in first.items():
        rivals = [own for other, own in first.items() if other.contender == entrant.contender]
        if any(CLOSE * ms <= min(phase) for ms, *phase in zip(times, *rivals, strict=True)):
            yield entrant


def best_settings(
    samples: Mapping[Entrant, Sequence[Turn]], phase: int
) -> dict[str, tuple[Entrant, list[float]]]:
    """For each contender, the entrant with the least median in that phase, and its ms."""
    own = [(entrant, [turn[phase] for turn in turns]) for entrant, turns in samples.items()]
    own.sort(key=lambda pair: -median(pair[1]))
    return {entrant.contender: (entrant, ms) for entrant, ms in own}
