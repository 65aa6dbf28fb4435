"""Runs the manual's examples beside a tiny MODEL and its x.npy, and checks their `y`."""

import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from installed import (
    COMMAND,
    PREFIX,
    ROOT,
    assert_matches_transformers,
    require_program,
    require_wheel,
    run,
    write_example,
)

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("docs/*.md")])
PAGES = [page for page in PAGES if not page.parent.name.startswith(".")]
FENCE = re.compile(r"^(<!-- not run: [^\n]+ -->\n+)?```(\w*)\n(.*?)^```$", re.M | re.S)
COMMAND_LINE = re.compile(r"^(?:\$ )?((?:\w+=\S+ )*(?:mpirun -np? \d )?moemesh .*)$", re.M)

LOADS_A_LAYER = re.compile(
    r'MoeLayer(?:\.|::)load\("MODEL"(?:.*?layer ?= ?(\d))?|describe_layer\((\d)'
)
SAVE = """
for name, value in {"x": globals().get("x"), "y": y}.items():
    if value is not None:
        np.save(f"{name}.npy", value.numpy() if isinstance(value, mm.Tensor) else value)
"""


def blocks(*languages, having=""):
    for page in PAGES:
        text = page.read_text()
        for match in FENCE.finditer(text):
            not_run, language, code = match.groups()
            if language in languages and not not_run and re.search(having, code):
                line = text.count("\n", 0, match.start()) + 1
                yield pytest.param(code, id=f"{page.relative_to(ROOT)}:{line}")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return write_example(tmp_path_factory.mktemp("docs"))


@pytest.fixture
def folder(example, tmp_path):
    return Path(shutil.copytree(example, tmp_path / "example"))


def check_layer(code, folder):
    if match := LOADS_A_LAYER.search(code):
        x, y = np.load(folder / "x.npy"), np.load(folder / "y.npy")
        is_rounded = "quantize" in code or "float16" in code
        atol = 0.02 * np.abs(y).max() if is_rounded else 2e-5
        assert_matches_transformers(y, x, int(match[1] or match[2] or 0), atol)


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python(code, folder):
    (folder / "example.py").write_text(code + SAVE * bool(LOADS_A_LAYER.search(code)))
    run(sys.executable, "example.py", cwd=folder)
    check_layer(code, folder)


def compile_and_run(code, folder, source, *compiler):
    require_wheel()
    (folder / source).write_text(code)
    library = [f"-I{PREFIX}/include", f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lmoemesh"]
    run(*compiler, "-Wall", "-Werror", source, *library, cwd=folder)
    run("./a.out", cwd=folder)
    check_layer(code, folder)


@pytest.mark.parametrize(
    "code", [*blocks("cpp", having=r"int main\("), *blocks("c", having=r"int main\(")]
)
def test_compiled(code, folder):
    if "<moemesh/moemesh.h>" in code:
        compile_and_run(code, folder, "example.cpp", "c++", "-std=c++20")
    else:
        compile_and_run(code, folder, "example.c", "cc", "-std=c99")


@pytest.mark.parametrize("code", list(blocks("sh", "console", having=COMMAND_LINE)))
def test_commands(code, folder):
    if "mpirun" in code:
        require_program("mpirun")
    environment = os.environ | {
        "PATH": f"{COMMAND.parent}{os.pathsep}{os.environ['PATH']}",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    for line in COMMAND_LINE.findall(code.replace("\\\n", " ")):
        run("bash", "-o", "pipefail", "-c", line, cwd=folder, env=environment)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", FENCE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
