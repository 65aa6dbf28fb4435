"""The general ops' results and gradients against PyTorch in float64."""

import numpy as np
import pytest

import autograd
import moemesh as mm
from autograd import torch
from cases import FLOATS, assert_close, assert_same_bits, normal


def check(op, oracle, inputs, attributes=(), dtype="float32"):
    """Both directions of the op, whose gradient must not depend on the threads."""
    expected = oracle(*(None if x is None else autograd.tensor(x) for x in inputs)).numpy()
    result = getattr(mm, op)(*inputs, *attributes)
    assert_close(result[0] if op == "topk" else result, expected, dtype)
    out_grad = normal(np.random.default_rng(1), *expected.shape, dtype=dtype)

    def on_threads(count):
        with mm.Context(threads=count):
            results = getattr(mm, f"{op}_grad")(*inputs, out_grad, *attributes)
        return results if isinstance(results, tuple) else (results,)

    wanted = autograd.gradients(oracle, inputs, out_grad)
    for one, three, gradient in zip(on_threads(1), on_threads(3), wanted, strict=True):
        assert (one is None) == (gradient is None)
        if gradient is not None:
            assert_close(one, gradient, dtype)
            assert_same_bits(three, one)


BINARY = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "swiglu": lambda gate, up: torch.nn.functional.silu(gate) * up,
}


@pytest.mark.parametrize("op", BINARY)
@pytest.mark.parametrize(
    "shapes",
    [((5, 37), (5, 37)), ((3, 1, 7), (4, 1)), ((), (9,)), ((300, 200), (200,)), ((0, 3), (1, 3))],
)
def test_elementwise(rng, op, shapes):
    check(op, BINARY[op], [normal(rng, *shape) for shape in shapes])


@pytest.mark.parametrize("dtype", FLOATS)
def test_each_dtype(rng, dtype):
    x, y = normal(rng, 70, 300, dtype=dtype).T, normal(rng, 70, dtype=dtype)
    check("multiply", torch.mul, [x, y], dtype=dtype)
    check("silu", torch.nn.functional.silu, [x], dtype=dtype)
    check("rms_norm", autograd.rms_norm, [x, y], dtype=dtype)
    check("mean", lambda x: x.mean(0), [x], [0], dtype)


def test_silu_far_from_zero():
    x = np.float32([-3e38, -200, 0, 200, 3e38, np.nan])
    np.testing.assert_array_equal(mm.silu_grad(x, np.ones_like(x)), [0, 0, 0.5, 1, 1, np.nan])


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_along_an_axis(rng, axis):
    x = normal(rng, 40, 5, 130)
    check("softmax", lambda x: x.softmax(axis), [x], [axis])
    for k in (0, 3):
        check("topk", lambda x, k=k: x.topk(k, axis).values, [x], [k, axis])


def test_a_tie_in_topk_gives_the_gradient_to_the_lower_index():
    assert mm.topk_grad(np.float32([1, 2, 2, 2]), np.float32([5, 6]), 2).tolist() == [0, 5, 6, 0]


@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("axis", [None, 1, (-1, 0)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_sums(rng, op, axis, keepdim):
    x = normal(rng, 40, 5, 130)
    check(op, lambda x: getattr(x, op)(axis, keepdim), [x], [axis, keepdim])


def test_the_mean_of_nothing_is_nan():
    assert np.isnan(mm.mean(np.ones((0, 3), np.float32), 0)).all()


@pytest.mark.parametrize("shape", [(37,), (4, 0, 8), (3, 90, 100)])
@pytest.mark.parametrize("weighted", [False, True])
def test_rms_norm(rng, shape, weighted):
    inputs = [normal(rng, *shape), normal(rng, shape[-1]) if weighted else None]
    check("rms_norm", lambda x, weight: autograd.rms_norm(x, weight, 0.25), inputs, [0.25])


def test_rms_norm_of_values_whose_squares_overflow(rng):
    check("rms_norm", autograd.rms_norm, [normal(rng, 3, 20) * 1e30, None])


def test_transpose_and_reshape(rng):
    x = normal(rng, 4, 5, 6)
    check("transpose", lambda x: x.permute(2, 0, 1), [x], [(-1, 0, 1)])
    check("reshape", lambda x: x.reshape(4, 2, 15), [x], [(0, 2, -1)])
