import os

# NumPy's own workers would spin on the cores that the library's threads need.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest

import moemesh as mm

pytest.register_assert_rewrite("cases")


@pytest.fixture(autouse=True)
def default_settings():
    """Each test starts with the library's defaults, whatever the one before it set."""
    yield
    mm.set_num_threads(0)
    mm.set_batch_invariant(False)
    mm.set_exact_activations(False)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
