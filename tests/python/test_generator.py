"""The generator, run as the build runs it, on the real YAML with one change at a time."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import moemesh as mm

ROOT = Path(__file__).parents[2]

NEW_OP = """
  - op: scale
    doc: x times a number.
    args:
      - {name: x, type: Tensor, doc: Any shape.}
      - {name: factor, type: float, default: 1.0, doc: The number.}
    output:
      - {name: out, doc: Like x.}
    infer_meta: {func: unary, param: [x]}
    kernel: {func: scale}
"""


def generate(folder, added=""):
    shutil.copy(ROOT / "ops/backward.yaml", folder)
    (folder / "ops.yaml").write_text((ROOT / "ops/ops.yaml").read_text() + added)
    command = [sys.executable, "-B", "-m", "generator", folder, folder / "out"]
    return subprocess.run(command, cwd=ROOT / "ops", capture_output=True, text=True)


def test_one_entry_reaches_every_front_end(tmp_path):
    assert generate(tmp_path, NEW_OP).returncode == 0
    expected = {
        "include/moemesh/ops.h": "Tensor scale(const Tensor& x, float factor = 1.0F);",
        "src/core/kernel_types.h": "void (*)(const Tensor& x, float factor, const Tensor& out);",
        "src/api/ops.cpp": "api::ArgumentWriter(x, factor, out)",
        "src/api/op_types.cpp": "using Kernel = kernel::Scale;",
        "python/ops.cpp": 'module.def("scale"',
        "python/ops.pyi": "def scale(x: ArrayOrList, factor: float = 1.0, *, out: Array",
        "docs/op-reference.md": "| `factor` | `float` | `1.0` | The number. |",
    }
    for name, text in expected.items():
        assert text in (tmp_path / "out" / name).read_text()


def test_an_optional_output_is_declared_so(tmp_path):
    both = "Like x.}\n      - {name: rest, optional: true, doc: With a factor above 1.}"
    assert generate(tmp_path, NEW_OP.replace("Like x.}", both)).returncode == 0
    stub = (tmp_path / "out/python/ops.pyi").read_text().split("def scale(")[1]
    assert stub.splitlines()[0].endswith("-> tuple[Any, Any | None]:")
    assert "rest: With a factor above 1. Otherwise none." in stub


MISTAKES = [
    ("type: float,", "type: double,", "argument 'factor': unknown type 'double'"),
    ("default: 1.0", "default: fast", "argument 'factor': default 'fast' is no float"),
    ("type: float, default: 1.0", "type: Score, default: relu", "default 'relu' is no Score"),
    ("type: float, default: 1.0", "type: int, default: true", "default True is no int"),
    ("name: factor", "name: x", "argument 'x' appears twice"),
    ("name: factor", "name: lambda", "'lambda' cannot be a name"),
    ("name: factor", "name: double", "'double' cannot be a name"),
    ("name: out", "name: factor", "name 'factor' appears twice"),
    ("x, type: Tensor", "x, type: int", "the first argument must be a Tensor"),
    ("The number.}", "A.}\n      - {name: n, type: int}", "argument 'n' needs a default"),
    ("doc: The number.", "doc: One, two.", "argument 'factor': unknown key 'two.'"),
    ("    kernel: {func: scale}\n", "", "'kernel' is missing"),
    ("kernel:", "kernal:", "unknown key 'kernal'"),
    ("kernel: {func: scale}", "kernel: scale", "kernel: expected a mapping with func"),
    ("{func: scale}", "{func: silu}", "kernel 'silu' takes other arguments in op 'silu'"),
    ("param: [x]", "param: [y]", "infer_meta: param 'y' is not an argument"),
    (", param: [x]", "", "infer_meta 'unary' takes other arguments"),
    ("func: unary", "func: unray", "infer_meta: no file in src/meta defines 'unray'"),
    ("[x]", "[x], spmd_rule: {func: f, param: [y]}", "spmd_rule: param 'y' is not an argument"),
    ("[x]", "[x], spmd_rule: softmax", "spmd_rule 'softmax' takes other arguments"),
    ("{func: scale}", "{func: scale}\n    backward: g", "backward 'g' is not in backward.yaml"),
    ("Like x.}", "Like x., optional: true}", "one output must not be optional"),
    ("Like x.}", "Like x., inplace: [factor]}", "inplace 'factor' is not a tensor argument"),
    ("Like x.}", "Like x., optional: 1}", "output 'out': 'optional' must be true or false"),
    ("\n      - {name: out, doc: Like x.}", " []", "'output' must be a list"),
]


@pytest.mark.parametrize("right, wrong, complaint", MISTAKES, ids=[m[2] for m in MISTAKES])
def test_a_mistake_fails_and_names_its_entry(tmp_path, right, wrong, complaint):
    assert right in NEW_OP
    finished = generate(tmp_path, NEW_OP.replace(right, wrong))
    assert finished.returncode == 1
    assert finished.stderr.startswith("error: ops.yaml: op 'scale': ")
    assert complaint in finished.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "added, complaint",
    [
        (NEW_OP.replace("op: scale", "op: silu"), "op 'silu' appears twice"),
        (NEW_OP + "    doc: Again.\n", "key 'doc' appears twice"),
        (NEW_OP.replace("[x]", "[x"), "line "),
    ],
)
def test_a_mistake_in_the_file_as_a_whole(tmp_path, added, complaint):
    finished = generate(tmp_path, added)
    assert finished.returncode == 1
    assert finished.stderr.startswith("error: ops.yaml: ")
    assert complaint in finished.stderr


def test_the_reference_page_in_the_docs_is_current(tmp_path):
    assert generate(tmp_path).returncode == 0
    generated = (tmp_path / "out/docs/op-reference.md").read_text()
    assert (ROOT / "docs/op-reference.md").read_text() == generated, "build update_op_reference"


def test_the_stubs_declare_all_that_the_extension_has():
    declared = {}
    for stub in (Path(mm.__file__).parent / "_native").glob("*.pyi"):
        for node in ast.parse(stub.read_text()).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                declared[node.name] = node
    for name, value in vars(mm._native).items():
        if name.startswith("_"):
            continue
        assert name in declared
        if isinstance(value, type):
            members = {ast.unparse(getattr(item, "target", item)) for item in declared[name].body}
            members |= {getattr(item, "name", "") for item in declared[name].body}
            assert {member for member in vars(value) if not member.startswith("_")} <= members
