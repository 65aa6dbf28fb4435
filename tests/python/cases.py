"""Random inputs, the library's stated tolerances, and other helpers of the tests."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import reference

FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
RELATIVE_L2_LIMITS = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}

SMALL = (8, 64, 256, 4, 2)


class Case(NamedTuple):
    """The positional arguments of moe_experts."""

    x: Any
    ids: Any
    weights: Any
    gate: Any
    up: Any
    down: Any

    def with_matrices(self, change):
        return self._replace(gate=change(self.gate), up=change(self.up), down=change(self.down))

    def tokens(self, rows):
        return self._replace(x=self.x[rows], ids=self.ids[rows], weights=self.weights[rows])

    @property
    def ffn_args(self):
        return self.x, self.ids, self.gate, self.up, self.down


def normal(rng, *shape, dtype="float32", deviation=1.0):
    return np.asarray(rng.standard_normal(shape, np.float32) * deviation).astype(FLOATS[dtype])


def make_case(rng, sizes=SMALL, x_dtype="float32", weight_dtype="float32"):
    """`sizes` is (T, H, I, E, K). The outputs are of order 1."""
    tokens, hidden, width, experts, top_k = sizes

    def matrices(rows, columns):
        return normal(rng, experts, rows, columns, dtype=weight_dtype, deviation=columns**-0.5)

    return Case(
        x=normal(rng, tokens, hidden, dtype=x_dtype),
        ids=rng.random((tokens, experts)).argsort(1)[:, :top_k].astype(np.int32),
        weights=rng.uniform(0.2, 1, (tokens, top_k)).astype(np.float32),
        gate=matrices(width, hidden),
        up=matrices(width, hidden),
        down=matrices(hidden, width),
    )


def assert_close(actual, expected, dtype="float32"):
    """Checks the shape, the dtype and the relative L2 error that the dtype is promised."""
    assert actual.shape == expected.shape
    assert actual.dtype == FLOATS[dtype]
    error = np.linalg.norm((reference.f64(actual) - expected).ravel())
    assert error <= RELATIVE_L2_LIMITS[dtype] * np.linalg.norm(expected.ravel())


def assert_layer_close(actual, expected, dtype="float32"):
    """assert_close, and the absolute limits for outputs of order 1."""
    assert_close(actual, expected, dtype)
    actual, expected = reference.f64(actual).ravel(), expected.ravel()
    assert np.abs(actual - expected).max() < 0.05
    assert np.abs(actual - expected).mean() < 0.01
    assert actual @ expected > 0.999 * np.linalg.norm(actual) * np.linalg.norm(expected)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tobytes() == expected.tobytes()


def unaligned(array):
    """A read-only copy at an odd address, as a safetensors file may hold it."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def require(module):
    """Imports an optional dependency. Without it the test skips, except in CI."""
    import pytest  # Here, so that run_python's interpreters start without it.

    return importlib.import_module(module) if os.environ.get("CI") else pytest.importorskip(module)


def run_python(code, timeout=120, **environment):
    """Runs `code` in a new interpreter that can import these helpers, and returns its output."""
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
    finished = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
