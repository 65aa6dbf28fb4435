import os
import shutil

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# OpenMP's spinning threads would starve each other where tests run more of them than cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest

pytest.register_assert_rewrite("chatting", "hosted", "installed")

from gguf_files import write_model  # noqa: E402
from hosted import BIN, Driver, compile_program, serving  # noqa: E402
from installed import OPEN_MPI_SETTINGS, require, run  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def host():
    require(BIN.exists(), "llama.cpp, which `scripts/test llama` builds")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in OPEN_MPI_SETTINGS.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return Driver(compile_program("driver", tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """llama.cpp's own tiny model of each MoE architecture."""
    folder = tmp_path_factory.mktemp("architectures")
    run(BIN / "test-llama-archs", "--seed", 1, "--out", folder)
    yield {path.name.removesuffix("-moe.gguf"): path for path in folder.glob("*-moe.gguf")}
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def expected(driver, model):
    """llama.cpp's own logits of that model."""
    return driver((), model).logits[0]


@pytest.fixture(scope="session")
def large_model(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("large") / "model.gguf", experts=512)
    yield path
    path.unlink()


@pytest.fixture(scope="session")
def rpc(tmp_path_factory):
    log = tmp_path_factory.mktemp("rpc") / "log"
    with serving(BIN / "ggml-rpc-server", "-t", 1, log=log) as (_, port):
        yield f"127.0.0.1:{port}"
