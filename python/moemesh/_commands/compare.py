"""`moemesh compare`: is moemesh faster than llama.cpp here, and is the quality the same?"""

import argparse
import json
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import __version__, _announced_rank, cpu_info, num_threads
from .._timing import machine
from .._timing.frozen import BenchError
from .._timing.whole_model import PHASES, Entrant, Field, Turn, best_settings, close_to_the_best
from .compare_report import OURS, PHASE_KEYS, THEIRS, markdown
from .models import Model, find_model
from .programs import MODEL_HELP, CommandError, Parser, bundled, moemesh_program, say

PASSAGE = Path(__file__).with_name("passage.txt")


def _at_least(least: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= 1 << 24:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least}; got '{text}'")
        return int(text)

    return number


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = Parser(
        "compare",
        "MODEL [OPTIONS]",
        "Time a model in llama.cpp with and without moemesh, and compare their answers.",
        "Example:\n  moemesh compare model.gguf --depth 8192 > report.md",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help=MODEL_HELP)
    for name, least, default, meaning in (
        ("--depth", 0, 4096, "The tokens in the deep context"),
        ("--threads", 1, num_threads(), "The threads of both sides"),
        ("--rounds", 2, 3, "The turns that each side takes"),
    ):
        add(
            name,
            type=_at_least(least),
            default=default,
            metavar="N",
            help=f"{meaning}; default: {default}",
        )
    add("--json", action="store_true", help="Print one JSON object instead of Markdown")
    return parser.parse_args(["--help"] if "-h" in words else words)


def _entrants() -> list[Entrant]:
    timer = bundled("moemesh-timer")
    numa = ["", " distribute"] if cpu_info()["numa_nodes"] > 1 else [""]
    settings = [
        f"{weights}{placing}{attention}"
        for weights in ("repack", "plain")
        for placing in numa
        for attention in (" flash", "")
    ]
    # Ours comes first, since it fills the context for all with flash attention.
    ours = Entrant(OURS, "repack flash", timer, (moemesh_program(), "llama"))
    return [ours, *(Entrant(THEIRS, setting, timer) for setting in settings)]


def _first_round(
    field: Field, entrants: Sequence[Entrant], depth: int, notes: list[str]
) -> dict[Entrant, Turn]:
    """A setting that llama.cpp cannot run drops out."""
    first = {}
    for entrant in entrants:
        try:
            first[entrant] = field.turn(entrant, depth)
        except BenchError as error:
            if entrant.contender == OURS or (entrant is entrants[-1] and len(first) == 1):
                raise
            say(str(error))
            notes.append(f"At depth {depth}, {str(error).splitlines()[0]}.")
    return first


def _worth_a_depth(first: Mapping[Entrant, Turn]) -> Iterator[Entrant]:
    """The context changes only which attention is better. So a way to hold the weights that has
    lost every phase, beside the same attention, has lost for good."""
    for has_flash in (True, False):
        yield from close_to_the_best(
            {e: own for e, own in first.items() if e.has_flash == has_flash}
        )


def _speeds(samples: Mapping[Entrant, Sequence[Turn]], depth: int, phase: int) -> dict[str, Any]:
    tokens = list(PHASES.values())[phase]
    best = best_settings(samples, phase)
    ratios = [theirs / ours for ours, theirs in zip(best[OURS][1], best[THEIRS][1], strict=True)]
    return {
        "depth": depth,
        **{name: 1000 * tokens / median(best[name][1]) for name in (OURS, THEIRS)},
        "ratio": median(ratios),
        "ratio_range": [min(ratios), max(ratios)],
        "llama.cpp_setting": best[THEIRS][0].setting,
    }


def _log_odds(field: Field, entrant: Entrant) -> NDArray[np.float64]:
    file = field.folder / "logits"
    (words,) = field.ask(entrant, "scoring a text with", "score", f"{PASSAGE}\n{file}")
    logits = np.fromfile(file, np.float32).reshape(-1, int(words)).astype(np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def kl_divergence(reference: NDArray[np.float64], other: NDArray[np.float64]) -> float:
    """The mean over the rows of log-probabilities."""
    odds = np.exp(reference)
    with np.errstate(invalid="ignore"):
        return float(np.where(odds == 0, 0, odds * (reference - other)).sum(axis=1).mean())


def _quality(field: Field, entrants: Sequence[Entrant]) -> dict[str, Any]:
    ours, reference, *others = entrants
    expected = _log_odds(field, reference)
    own = kl_divergence(expected, _log_odds(field, others[-1])) if others else None
    divergence = kl_divergence(expected, _log_odds(field, ours))
    if not np.isfinite([divergence, own or 0]).all():
        raise CommandError(
            "this model gives logits that are not finite, so its speed means nothing"
        )
    return {
        "kl_divergence": divergence,
        "llama.cpp_kl_divergence": own,
        "kl_settings": [entrant.setting for entrant in (reference, *others[-1:])],
        "kl_tokens": len(expected),
    }


def _measure(field: Field, entrants: list[Entrant], rounds: int) -> dict[str, Any]:
    result: dict[str, Any] = {key: [] for key in (*PHASE_KEYS, "notes")}
    for depth in sorted({0, field.deepest}):
        first = _first_round(field, entrants, depth, result["notes"])
        if depth == 0:
            working, entrants = list(first), list(_worth_a_depth(first))
        samples = field.finish_race(first, depth, rounds)
        for phase, key in enumerate(PHASE_KEYS):
            result[key].append(_speeds(samples, depth, phase))
    result["peak_mib"] = {str(entrant): peak for entrant, peak in field.peak_mib.items()}
    result["llama.cpp_features"] = field.facts[working[1]]["features"].rstrip(",").split(",")
    return result | _quality(field, working)


def _circumstances(model: Model, options: argparse.Namespace) -> dict[str, Any]:
    cpu = cpu_info()
    return {
        "model": model.title,
        "model_bytes": model.bytes,
        "threads": options.threads,
        "rounds": options.rounds,
        "versions": {OURS: __version__, THEIRS: version("moemesh-llama-cpp")},
        "machine": {
            "cpu": machine.cpu_name(),
            **{key: cpu[key] for key in cpu.keys() - {"kernels", "supported"}},
            **machine.layout(),
        },
    }


def compare(words: Sequence[str]) -> int:
    options = _parse(words)
    if _announced_rank() is not None:
        raise CommandError("compare measures one host. Run it without mpirun")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    entrants = _entrants()
    model = find_model(options.model)
    if shortage := model.shortage():
        raise CommandError(f"{shortage}A comparison would only time the disk")
    path = model.fetch()

    start = time.monotonic()
    foreign_cores = machine.watch_foreign_cores()

    def announce(text: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - start), 60)
        print(f"[{minutes:2}:{seconds:02}] {text}", file=sys.stderr, flush=True)

    try:
        with (
            tempfile.TemporaryDirectory(prefix="moemesh-compare-") as folder,
            Field(
                path, model.bytes, options.threads, options.depth, Path(folder), announce
            ) as field,
        ):
            result = _measure(field, entrants, options.rounds)
    except BenchError as error:
        raise CommandError(error) from None
    foreign = foreign_cores()
    result |= _circumstances(model, options)
    result |= {"foreign_cores": foreign, "too_busy": machine.is_too_busy(foreign, options.threads)}
    print(json.dumps(result, indent=2) if options.json else markdown(result))
    return 0
