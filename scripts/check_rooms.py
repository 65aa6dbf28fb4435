"""Fails on an include that the table of rooms in docs/architecture.md forbids."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

MAY_USE = {
    "core": "",
    "meta": "core",
    "spmd": "core",
    "dist": "core spmd",
    "program": "core spmd",
    "workers": "core",
    "cpu/gemm": "core workers",
    "cpu/moe": "core workers cpu/gemm",
    "cpu/ops": "core workers cpu/gemm",
    "cpu/quantize": "core workers",
    "cpu/sequence": "core workers cpu/gemm cpu/quantize",
    "ascend": "core operators",
    "api": "core meta spmd dist program workers",
    "lead": "core spmd dist program workers api",
    "io": "core",
    "models": "core io",
    "layer": "core api dist spmd lead io models",
    "c_api": "core api dist lead layer",
}

# The room that defines what a public header declares. The others are core's.
PUBLIC_HEADERS = {
    "spmd": "mesh placement spmd",
    "dist": "dist_tensor",
    "ascend": "ascend",
    "api": "ops pending program",
    "io": "checkpoint files",
    "models": "gguf_names layer_spec model_outline",
    "layer": "layer layer_plan machine model_plan",
    "c_api": "c_api c_ops",
    "everything": "moemesh",
}

# These see the library only through include/moemesh. ascend/ is the room "operators".
FRONT_ENDS = ("cli", "python", "hosts", "examples")

INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def room_of(path: Path) -> str | None:
    """Of a path from the root; None for what is no part of the library."""
    if path.is_relative_to("include/moemesh"):
        rooms = (room for room, names in PUBLIC_HEADERS.items() if path.stem in names.split())
        return next(rooms, "core")
    if path.is_relative_to("src"):
        rooms = (room for room in MAY_USE if path.is_relative_to(Path("src", room)))
        return next(rooms, "no room")
    return "operators" if path.is_relative_to("ascend") else None


def locate(root: Path, source: Path, name: str) -> Path | None:
    """Where an include leads. The first folder decides, since generated files are not here yet."""
    beside = (root / source.parent / name).resolve()
    if beside.is_file():
        return beside.relative_to(root)
    for base in ("src", "include", "ascend"):
        if "/" in name and (root / base / name.split("/")[0]).is_dir():
            return Path(base, name)
    return None


def is_allowed(source: Path, target: Path) -> bool:
    user, used = room_of(source), room_of(target)
    if source.parts[0] in FRONT_ENDS:
        return used is None or target.parts[0] == "include"
    return user == "everything" or used in (user, *MAY_USE.get(str(user), "").split())


def complaints(root: Path) -> Iterator[str]:
    for folder in ("src", "include", "ascend", *FRONT_ENDS):
        for file in sorted(filter(Path.is_file, (root / folder).rglob("*"))):
            source = file.relative_to(root)
            if file.suffix not in (".h", ".c", ".cpp", ".inc") or "build" in source.parts[1]:
                continue
            if room_of(source) == "no room":
                yield f"{source}: lies in no room"
            for name in INCLUDE.findall(file.read_text("utf-8")):
                target = locate(root, source, name)
                if target is not None and not is_allowed(source, target):
                    user = room_of(source) or source.parts[0]
                    yield f"{source}: {user} may not include {name}, of {room_of(target)}"


if __name__ == "__main__":
    found = list(complaints(Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else ROOT))
    sys.exit("\n".join(found) or 0)
