#!/usr/bin/env python3
"""Times whole GGUF models at several depths: llama.cpp with and without moemesh, and ik_llama.cpp.
bench/README.md gives the method."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from harness import data, machine, tables
from harness.contenders import PEER_ENVIRONMENT, ROOT, BenchError, Frozen, check_features, link_peer
from harness.rounds import alternate, quartiles
from harness.tables import MODEL_PHASES

# A setting that comes this close to its contender's best in the first round runs in the others.
CLOSE = 0.95
CACHES = ("f16", "q8_0")
# With the unified cache of llama-server, moemesh has rows of its own, beside the same peers.
OURS = {"packed": "repack flash", "unified": "repack flash unified"}
TURN_TOKENS = 768

Entrant = tuple[str, str]  # a contender and its setting
Turn = list[float]  # the ms of each phase


def ik_rounds_to_bf16(model: Path) -> bool:
    """Whether its repacking would change the experts' values."""
    if "avx512_bf16" not in machine.cpu_flags():
        return False
    import gguf

    experts = (tensor for tensor in gguf.GGUFReader(model).tensors if "_exps." in tensor.name)
    return any(tensor.tensor_type == gguf.GGMLQuantizationType.F16 for tensor in experts)


def entrants_for(model: Path, cache: str, args: argparse.Namespace) -> list[Entrant]:
    ik = ["plain", "merge"] if ik_rounds_to_bf16(model) else ["repack", "repack merge"]
    layouts = {"ggml": ["repack", "plain"], "ik": ik if args.ik else []}
    # Without flash attention, the values cannot be quantised.
    attention = [" flash"] if cache == "q8_0" else [" flash", ""]
    peers = [
        (peer, own + kind) for peer in args.peers for own in layouts[peer] for kind in attention
    ]
    return [*list(OURS.items())[: 2 if cache == "f16" else 1], *peers]


class Host(Frozen):
    """One entrant, with the model loaded."""

    def __init__(self, entrant: Entrant, model: Path, cache: str, args: argparse.Namespace) -> None:
        name, setting = entrant
        peer = "ik" if name == "ik" else "ggml"
        program = link_peer(peer, getattr(args, peer), args.build / "bench", is_whole_model=True)
        launcher = [args.moemesh, "llama"] if name in OURS else []
        sizes = [args.threads, max(args.depths) + TURN_TOKENS]
        command = [*launcher, *map(str, (program, model, *sizes, cache)), *setting.split()]
        cap = {} if args.isa == machine.native_isa() else {"MOEMESH_ISA": args.isa}
        # All entrants with one format of the cache share its file.
        form = (peer, cache, "flash" if "flash" in setting else "plain")
        self._state = args.states / "-".join(map(str, (model.stem, *form)))
        self._title = f"{model.stem}, {cache}, {name}, {setting}"
        self._log = args.states / f"{self._title}.log"
        with self._log.open("w") as log:
            super().__init__(self._title, command, os.environ | PEER_ENVIRONMENT | cap, log)
        with self._telling_its_log():
            check_features(self._title, self.facts("facts")["features"], args.isa)
            if bool(launcher) != ("fused expert layer" in self._log.read_text(errors="replace")):
                raise BenchError(f"{self._title} must {'' if launcher else 'not '}run on moemesh")

    @contextlib.contextmanager
    def _telling_its_log(self) -> Iterator[None]:
        try:
            yield
        except BenchError as error:
            raise BenchError(f"{error}\n{self._log.read_text(errors='replace')[-2000:]}") from None

    def turn(self, depth: int, _round: int = 0) -> Turn:
        with self._telling_its_log():
            times = [float(ms) for ms in self.ask("time", depth, f"{self._state}-{depth}")]
        print(f"{self._title}, depth {depth}:", *times, file=sys.stderr)
        return times


def close_to_the_best(first: dict[Entrant, Turn]) -> Iterator[Entrant]:
    for (name, setting), times in first.items():
        rivals = [other for (owner, _), other in first.items() if owner == name]
        if any(CLOSE * ms <= min(phase) for ms, *phase in zip(times, *rivals, strict=True)):
            yield name, setting


def rows_at(depth: int, hosts: dict[Entrant, Host], args: argparse.Namespace) -> Iterator[data.Row]:
    """A row for each phase, with each contender in its best setting for that phase."""
    first = {
        (name, setting): host.turn(depth)
        for (name, setting), host in hosts.items()
        if depth == 0 or "flash" in setting or name not in args.flash_only
    }
    turns = {each: partial(hosts[each].turn, depth) for each in close_to_the_best(first)}
    samples = {each: [first[each], *own] for each, own in alternate(turns, args.rounds - 1).items()}
    for phase, tokens in enumerate(MODEL_PHASES.values()):
        timed = {each: quartiles([turn[phase] for turn in own]) for each, own in samples.items()}
        slowest_first = sorted(timed.items(), key=lambda pair: -pair[1]["ms"])
        results = {name: {"setting": setting, **ms} for (name, setting), ms in slowest_first}
        unified = results.pop("unified", None)
        row = {"input": f"depth {depth}", "tokens": tokens, "rounds": max(args.rounds, 2)}
        yield row | {"results": results}
        if unified:
            results = {name: own for name, own in results.items() if name == "ik"}
            yield row | {"format": "f16 unified", "results": results | {"packed": unified}}


def rows_for(model: Path, cache: str, args: argparse.Namespace) -> list[data.Row]:
    foreign_cores = machine.watch_foreign_cores()
    with contextlib.ExitStack() as stack:
        hosts = {
            entrant: stack.enter_context(contextlib.closing(Host(entrant, model, cache, args)))
            for entrant in entrants_for(model, cache, args)
        }
        rows = [row for depth in args.depths for row in rows_at(depth, hosts, args)]
    case = {"mode": "model", "shape": model.stem, "format": cache, "skew": 0.0}
    case |= {key: getattr(args, key) for key in data.MACHINE} | {"foreign_cores": foreign_cores()}
    return [case | row for row in rows]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", type=Path, nargs="+", metavar="MODEL.gguf")
    add("--ggml", type=Path, required=True, metavar="PREFIX", help="llama.cpp's include and lib")
    add("--ik", type=Path, metavar="PREFIX", help="the same of ik_llama.cpp")
    add("--peers", nargs="*", choices=("ggml", "ik"), default=["ggml", "ik"])
    only_flash = "peers that try only flash attention at a depth, which saves filling a context"
    add("--flash-only", nargs="+", choices=("ggml", "ik"), default=[], help=only_flash)
    add("--caches", nargs="+", choices=CACHES, default=CACHES)
    add("--depths", nargs="+", type=int, default=[0, 8192])
    add("--rounds", type=int, default=5)
    add("--states", type=Path, metavar="FOLDER", help="keeps the filled contexts for later runs")
    add("--build", type=Path, default=ROOT / "build" / "release", metavar="FOLDER")
    add("--moemesh", default=shutil.which("moemesh") or "moemesh")
    machine.add_options(parser)
    data.add_options(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    rows: list[data.Row] = []
    with tempfile.TemporaryDirectory() as folder:
        args.states = args.states or Path(folder)
        for model in args.models:
            for cache in args.caches:
                rows += rows_for(model, cache, args)
                if args.data:
                    data.update(args.data, rows)
    print(tables.report(rows, in_full=True))
    if args.json:
        data.write_whole(args.json, json.dumps({"rows": rows}) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (BenchError, OSError) as error:
        sys.exit(f"llama_speed.py: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
