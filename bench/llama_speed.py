#!/usr/bin/env python3
"""Times whole GGUF models at several depths: llama.cpp with and without moemesh, and ik_llama.cpp.
bench/README.md gives the method."""

import argparse
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import gguf
from harness import data, options, tables
from harness.contenders import ROOT, check_features, link_peer

import moemesh
from moemesh._timing import machine
from moemesh._timing.frozen import BenchError
from moemesh._timing.rounds import quartiles, rounded
from moemesh._timing.whole_model import PHASES, Entrant, Field, best_settings

CACHES = ("f16", "q8_0")
# With the unified cache of llama-server, moemesh has rows of its own, beside the same peers.
OURS = {"packed": "repack flash", "unified": "repack flash unified"}


def ik_rounds_to_bf16(model: Path) -> bool:
    """Whether its repacking would change the experts' values."""
    if "avx512_bf16" not in machine.cpu_flags():
        return False
    experts = (tensor for tensor in gguf.GGUFReader(model).tensors if "_exps." in tensor.name)
    return any(tensor.tensor_type == gguf.GGMLQuantizationType.F16 for tensor in experts)


def token_bytes(model: Path) -> float | None:
    """The weights that one token reads, if they are in one file. Its caches are not counted."""
    file = gguf.GGUFReader(model)

    def count(ending: str) -> int:
        found = (field.contents() for key, field in file.fields.items() if key.endswith(ending))
        return max(int(next(found, 1)), 1)

    if count("split.count") > 1:
        return None
    used, experts = count(".expert_used_count"), count(".expert_count")
    sizes = {tensor.name: int(tensor.n_bytes) for tensor in file.tensors}
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    return sum(size * (used / experts if "_exps." in name else 1) for name, size in sizes.items())


def bandwidth(threads: int) -> float:
    with moemesh.Context(threads=threads):
        return moemesh.measure_roofline("q4_k")["bytes_per_second"]


def entrants_for(model: Path, cache: str, args: argparse.Namespace) -> list[Entrant]:
    ik = ["plain", "merge"] if ik_rounds_to_bf16(model) else ["repack", "repack merge"]
    layouts = {"ggml": ["repack", "plain"], "ik": ik if args.ik else []}
    # Without flash attention, the values cannot be quantised.
    attention = [" flash"] if cache == "q8_0" else [" flash", ""]

    def timer(peer: str) -> Path:
        return link_peer(peer, getattr(args, peer), args.build / "bench", is_whole_model=True)

    ours = [Entrant(*pair, timer("ggml"), (args.moemesh, "llama")) for pair in OURS.items()]
    return ours[: 2 if cache == "f16" else 1] + [
        Entrant(peer, own + kind, timer(peer))
        for peer in args.peers
        for own in layouts[peer]
        for kind in attention
    ]


def rows_at(
    depth: int, field: Field, entrants: list[Entrant], args: argparse.Namespace
) -> Iterator[data.Row]:
    """A row for each phase, with each contender in its best setting for that phase."""
    weights = token_bytes(field.model) if depth == 0 else None
    probes = [bandwidth(args.threads)] if weights else []
    first = {
        entrant: field.turn(entrant, depth)
        for entrant in entrants
        if depth == 0 or entrant.has_flash or entrant.contender not in args.flash_only
    }
    for entrant in first:
        check_features(str(entrant), field.facts[entrant]["features"], args.isa)
    probes += [bandwidth(args.threads)] if probes else []
    samples = field.finish_race(first, depth, args.rounds)
    probes += [bandwidth(args.threads)] if probes else []
    for phase, tokens in enumerate(PHASES.values()):
        results = {
            name: {"setting": entrant.setting, **quartiles(ms)}
            for name, (entrant, ms) in best_settings(samples, phase).items()
        }
        unified = results.pop("unified", None)
        row = {"input": f"depth {depth}", "tokens": tokens, "rounds": max(args.rounds, 2)}
        if weights and tokens == 1:
            row["bandwidth_ms"] = rounded(1e3 * weights / median(probes))
        yield row | {"results": results}
        if unified:
            results = {name: own for name, own in results.items() if name == "ik"}
            yield row | {"format": "f16 unified", "results": results | {"packed": unified}}


def rows_for(model: Path, cache: str, args: argparse.Namespace) -> list[data.Row]:
    entrants = entrants_for(model, cache, args)
    foreign_cores = machine.watch_foreign_cores()
    sizes = (model.stat().st_size, args.threads, max(args.depths))
    announce = partial(print, f"{model.stem}, {cache}:", file=sys.stderr)
    with Field(model, *sizes, args.states, announce, cache) as field:
        rows = [row for depth in args.depths for row in rows_at(depth, field, entrants, args)]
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
    options.add_machine_options(parser)
    data.add_options(parser)
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    if args.isa != options.native_isa():
        os.environ["MOEMESH_ISA"] = args.isa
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
