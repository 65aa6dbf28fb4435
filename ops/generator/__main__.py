"""python -m generator DEFINITIONS OUTPUT"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from . import (
    c,
    cpp_functions,
    cpp_headers,
    cpp_op_types,
    cpp_sharded,
    python_binding,
    python_stub,
    reference,
    torch_schemas,
)
from .load import DefinitionError, load
from .model import Api

META_FOLDER = Path(__file__).resolve().parents[2] / "src" / "meta"

FILES: dict[str, Callable[[Api], str]] = {
    "include/moemesh/op_options.h": cpp_headers.options_header,
    "include/moemesh/ops.h": cpp_headers.ops_header,
    "include/moemesh/c_ops.h": c.header,
    "src/c_api/ops.cpp": c.source,
    "src/core/kernel_types.h": cpp_headers.kernels_header,
    "src/meta/infer.h": cpp_headers.meta_header,
    "src/api/ops.cpp": cpp_functions.source,
    "src/api/op_types.cpp": cpp_op_types.source,
    "src/api/dist_kernels.h": cpp_sharded.dist_kernels_header,
    "src/api/outlines.cpp": cpp_sharded.outlines_source,
    "src/spmd/rules.h": cpp_sharded.rules_header,
    "python/ops.cpp": python_binding.source,
    "python/ops.pyi": python_stub.source,
    "python/torch_schemas.py": torch_schemas.source,
    "docs/op-reference.md": reference.page,
}


def _write_if_changed(path: Path, text: str) -> None:
    """A file that keeps its time is not compiled again."""
    if not path.exists() or path.read_text("utf-8") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(prog="generator")
    parser.add_argument("definitions", type=Path, help="the folder of ops.yaml and backward.yaml")
    parser.add_argument("output", type=Path, help="the folder to write into")
    parser.add_argument("--list", action="store_true", help="only print what would be written")
    arguments = parser.parse_args()
    if arguments.list:
        print(";".join((arguments.output / name).as_posix() for name in FILES), end="")
        return 0
    try:
        api = load(arguments.definitions, META_FOLDER)
    except DefinitionError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for name, render in FILES.items():
        _write_if_changed(arguments.output / name, render(api))
    return 0


if __name__ == "__main__":
    sys.exit(main())
