"""The check of includes, on a tree with one wrong include at a time."""

import subprocess
import sys
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "scripts/check_rooms.py"


@pytest.mark.parametrize(
    "source, include, complaint",
    [
        ("src/cpu/moe/a.cpp", '"cpu/gemm/b.h"', ""),
        ("src/cpu/gemm/a.cpp", '"cpu/moe/b.h"', "cpu/gemm may not include cpu/moe/b.h"),
        ("src/io/a.cpp", '"../api/b.h"', "io may not include ../api/b.h"),
        ("src/api/a.cpp", "<cpu/gemm/b.h>", "api may not include"),
        ("src/io/a.cpp", '"moemesh/layer.h"', "io may not include moemesh/layer.h, of layer"),
        ("cli/a.cpp", '"moemesh/layer.h"', ""),
        ("cli/a.cpp", '"api/b.h"', "cli may not include"),
        ("src/cpu/a.cpp", "<vector>", "lies in no room"),
    ],
)
def test_only_a_forbidden_include_fails(tmp_path, source, include, complaint):
    files = {"src/api/b.h": "", "src/cpu/gemm/b.h": "", "include/moemesh/layer.h": ""}
    for name, text in {**files, source: f"#include {include}\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    finished = subprocess.run([sys.executable, CHECK, tmp_path], capture_output=True, text=True)
    assert finished.returncode == bool(complaint)
    assert complaint in finished.stderr
