import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# OpenMP's spinning threads would starve each other where tests run more of them than cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest

pytest.register_assert_rewrite("hosted", "installed")

from gguf_files import write_model  # noqa: E402
from hosted import BIN, Driver, compile_program  # noqa: E402
from installed import require  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def host(tmp_path_factory):
    require(BIN.exists(), "llama.cpp, which `scripts/test llama` builds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return Driver(compile_program("driver", tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "model.gguf")


@pytest.fixture(scope="session")
def expected(driver, model):
    """llama.cpp's own logits of that model."""
    return driver((), model).logits[0]
