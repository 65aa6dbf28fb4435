"""The wheel as other projects use it."""

import importlib.metadata
import re
import sys

import numpy as np
import pytest

from installed import (
    PREFIX,
    ROOT,
    assert_matches_transformers,
    require_program,
    require_wheel,
    run,
    write_example,
)

LIBRARY = PREFIX / "lib" / "libmoemesh.so"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    require_wheel()
    return write_example(tmp_path_factory.mktemp("install"))


def assert_layer_0_was_run(folder, output):
    assert_matches_transformers(np.load(folder / output), np.load(folder / "x.npy"), layer=0)


def test_find_package(example):
    require_program("cmake")
    run("cmake", "-S", ROOT / "tests/install", "-B", "b", f"-Dmoemesh_ROOT={PREFIX}", cwd=example)
    run("cmake", "--build", "b", cwd=example)
    run("b/consumer", "MODEL", "x.npy", "cpp.npy", cwd=example)
    assert_layer_0_was_run(example, "cpp.npy")
    # Exceptions keep their type across the library's boundary.
    assert "FileError" in run("b/consumer", "absent", "x.npy", "y", cwd=example, status=1).stderr


def test_a_float32_layer_imports_only_numpy(example):
    script = """
import sys

class OnlyNumpy:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] not in {"moemesh", "numpy", *sys.stdlib_module_names}:
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, OnlyNumpy())
import numpy, moemesh
numpy.save("python.npy", moemesh.MoeLayer.load("MODEL")(numpy.load("x.npy")))
assert "libmpi" not in open("/proc/self/maps").read()
"""
    run(sys.executable, "-c", script, cwd=example)
    assert_layer_0_was_run(example, "python.npy")


def test_the_licences_are_shipped():
    """The wheel is built from the sdist, and holds what `cmake --install` installs."""
    require_wheel()
    assert "The ggml authors" in (ROOT / "NOTICE").read_text()
    metadata = importlib.metadata.distribution("moemesh")
    for name in ("LICENSE", "NOTICE"):
        assert metadata.read_text(f"licenses/{name}") == (ROOT / name).read_text()
        assert (PREFIX / "share/doc/moemesh" / name).read_text() == (ROOT / name).read_text()


def test_binaries_need_only_the_c_and_cpp_runtimes():
    require_wheel()
    for binary in [LIBRARY, PREFIX / "bin" / "moemesh", *PREFIX.glob("_native*.so")]:
        needed = re.findall(r"NEEDED.*\[(\S+?)\.so", run("readelf", "-d", binary).stdout)
        others = {name for name in needed if not name.startswith("ld-linux")}
        others -= {"libmoemesh", "libstdc++", "libgcc_s", "libc", "libm", "libdl", "libpthread"}
        assert "libc" in needed and not others, binary


def test_the_library_exports_only_what_its_headers_name():
    require_wheel()
    headers = "".join(path.read_text() for path in (PREFIX / "include").rglob("*.h"))
    words = set(re.findall(r"\w+", headers))
    symbols = run("nm", "-DCj", "--defined-only", LIBRARY).stdout.splitlines()
    assert any(symbol.startswith("moemesh::moe_experts(") for symbol in symbols)
    for symbol in symbols:
        name = re.sub(r"^(typeinfo|typeinfo name|vtable) for |[(\[<].*", "", symbol)
        assert name.startswith(("moemesh::", "moemesh_")), symbol
        assert set(re.findall(r"\w+", name)) <= words, symbol
