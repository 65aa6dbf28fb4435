"""matmul, matmul_grad and the small general ops against NumPy in float64."""

import itertools

import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, assert_close, assert_same_bits, normal, unaligned
from reference import f64

PRODUCTS = [
    ((5, 7), (7, 3)),
    ((70, 130), (130, 90)),
    ((7,), (7,)),
    ((7,), (2, 7, 3)),
    ((2, 5, 7), (7,)),
    ((2, 3, 5, 7), (7, 4)),
    ((5, 7), (2, 3, 7, 4)),
    ((2, 1, 5, 7), (3, 7, 4)),
    ((1, 3, 1, 5, 7), (2, 3, 4, 7, 1)),
    ((0, 7), (7, 3)),
    ((5, 0), (0, 3)),
    ((0, 5, 7), (1, 7, 3)),
]
TRANSPOSES = list(itertools.product([False, True], repeat=2))
ARRANGEMENTS = [np.asarray, np.asfortranarray, unaligned, list]


def stored(array, transposed):
    return array.swapaxes(-1, -2).copy() if transposed and array.ndim > 1 else array


@pytest.mark.parametrize("x_shape, y_shape", PRODUCTS)
@pytest.mark.parametrize("transpose_x, transpose_y", TRANSPOSES)
def test_matmul(rng, x_shape, y_shape, transpose_x, transpose_y):
    x, y = normal(rng, *x_shape), normal(rng, *y_shape)
    out = mm.matmul(stored(x, transpose_x), stored(y, transpose_y), transpose_x, transpose_y)
    assert_close(out, f64(x) @ f64(y))


@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("y_dtype", FLOATS)
@pytest.mark.parametrize("arrange", [*ARRANGEMENTS, mm.pack])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_matmul_with_a_weight(rng, x_dtype, y_dtype, arrange, batch):
    x, y = normal(rng, 2, 9, 70, dtype=x_dtype), normal(rng, *batch, 21, 70, dtype=y_dtype)
    out = mm.matmul(x, arrange(y), transpose_y=True)
    assert_close(out, f64(x) @ f64(y).swapaxes(-1, -2), x_dtype)


@pytest.mark.parametrize("shape", [(64,), (20, 64), (2, 20, 64)])
def test_matmul_with_a_quantised_weight(rng, shape):
    mm.set_exact_activations(True)
    # q8_0 is a float16 scale and then 32 signed bytes.
    blocks = np.zeros((*shape[:-1], 2), [("scale", "<f2"), ("codes", "i1", 32)])
    blocks["scale"] = rng.uniform(0.01, 0.02, blocks.shape)
    blocks["codes"] = rng.integers(-127, 128, blocks["codes"].shape)
    y = (f64(blocks["scale"])[..., None] * blocks["codes"]).reshape(shape)
    x = normal(rng, 2, 3, 64)
    out = mm.matmul(x, mm.from_blocks(blocks.view(np.uint8), "q8_0", shape), transpose_y=True)
    assert_close(out, f64(x) @ stored(y, True))


def gradient_by_definition(product, operand, out_grad):
    """The product is linear in each operand, so unit operands give the exact gradient."""
    units = np.eye(operand.size).reshape(operand.size, *operand.shape)
    return np.array([(product(unit) * out_grad).sum() for unit in units]).reshape(operand.shape)


@pytest.mark.parametrize("x_shape, y_shape", [p for p in PRODUCTS if p[0] != (70, 130)])
@pytest.mark.parametrize("transpose_x, transpose_y", TRANSPOSES)
def test_matmul_grad(rng, x_shape, y_shape, transpose_x, transpose_y):
    x, y = normal(rng, *x_shape), normal(rng, *y_shape, dtype="float16")
    out_grad = normal(rng, *(x @ y).shape)
    x_grad, y_grad = mm.matmul_grad(
        stored(x, transpose_x), stored(y, transpose_y), out_grad, transpose_x, transpose_y
    )
    expected_x = gradient_by_definition(lambda unit: unit @ f64(y), x, out_grad)
    expected_y = gradient_by_definition(lambda unit: f64(x) @ unit, y, out_grad)
    assert_close(x_grad, stored(expected_x, transpose_x))
    assert_close(y_grad, stored(expected_y, transpose_y), "float16")


BINARY = {
    mm.add: np.add,
    mm.multiply: np.multiply,
    mm.swiglu: lambda gate, up: gate * reference.sigmoid(gate) * up,
}
BROADCASTS = [
    ((), ()),
    ((3, 4), ()),
    ((3, 1, 5), (4, 1)),
    ((5,), (2, 3, 5)),
    ((0, 3), (1, 3)),
    ((1, 3, 40001), (40001,)),
    ((301, 1), (1, 257)),
]


@pytest.mark.parametrize("op", BINARY, ids=lambda op: op.__name__)
@pytest.mark.parametrize("x_shape, y_shape", BROADCASTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_ops(rng, op, x_shape, y_shape, dtype):
    x, y = normal(rng, *x_shape, dtype=dtype), normal(rng, *y_shape)
    assert_close(op(x, y), BINARY[op](f64(x), f64(y)), dtype)


def test_a_number_counts_as_a_scalar(rng):
    x = normal(rng, 3, dtype="float16")
    assert_close(mm.multiply(x, 0.5), f64(x) / 2, "float16")


@pytest.mark.parametrize("arrange", ARRANGEMENTS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_ops_of_one_input(rng, arrange, dtype, axis):
    x = normal(rng, 21, 37, 50, dtype=dtype, deviation=3)
    given, exact = arrange(x), f64(x)
    assert_close(mm.silu(given), exact * reference.sigmoid(exact), dtype)
    assert_close(mm.softmax(given, axis), reference.softmax(exact, axis), dtype)
    assert_close(mm.sum(given, axis), exact.sum(axis), dtype)
    assert_same_bits(mm.transpose(given, [2, 0, -2]), x.transpose(2, 0, 1))
    assert_same_bits(mm.reshape(given, [0, -1, 10]), x.reshape(21, -1, 10))
    values, indices = mm.topk(given, 5, axis)
    expected = np.argsort(-exact, axis, kind="stable").take(range(5), axis)
    assert_same_bits(indices, expected)
    assert_same_bits(values, np.take_along_axis(x, expected, axis))


@pytest.mark.parametrize("shape", [(3, 4, 5), (3, 0, 5), (0, 4, 5)])
@pytest.mark.parametrize("axis", [None, 1, (0, 2), (-1, 0), (0, 1, 2)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_sum_over_several_axes(rng, shape, axis, keepdim):
    x = normal(rng, *shape)
    assert_close(mm.sum(x, axis, keepdim), f64(x).sum(axis, keepdims=keepdim))


def test_sums_neither_overflow_nor_stall():
    assert mm.sum(np.array([60000, 60000, -60000, -59968], np.float16)) == 32
    assert mm.sum(np.ones(5000, np.float16)) == 5000
    x = np.array([[30000, 30000, -30000]], np.float16)
    assert mm.matmul(x, np.full(3, 2, np.float16)) == 60000


def test_extreme_values():
    x = np.array([-1e30, -100, 0, 100, 1e30], np.float32)
    np.testing.assert_allclose(mm.silu(x), [0, 0, 0, 100, 1e30], atol=1e-30)
    logits = np.array([[1000, 1000, -np.inf], [np.nan, 0, 0]], np.float32)
    np.testing.assert_array_equal(mm.softmax(logits), [[0.5, 0.5, 0], [np.nan] * 3])


def test_topk_puts_nan_first_and_ties_in_order():
    x = np.array([1, np.nan, 3, 3, np.inf, np.nan, -np.inf], np.float32)
    assert mm.topk(x, 7)[1].tolist() == [1, 5, 4, 2, 3, 0, 6]
    assert mm.topk(x, 0)[1].shape == (0,)


def test_empty_inputs():
    x = np.empty((0, 3), np.float32)
    assert mm.silu(x).shape == mm.softmax(x, 0).shape == mm.softmax(x, 1).shape == (0, 3)
    assert mm.topk(x, 2)[0].shape == (0, 2)
    assert mm.transpose(x, (1, 0)).shape == (3, 0)
    assert mm.reshape(x, (-1, 3, 1)).shape == (0, 3, 1)


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4))))
def test_integers_are_rearranged_exactly(perm):
    x = (np.arange(120) + 2**60).reshape(2, 3, 4, 5)
    assert_same_bits(mm.transpose(x, perm), x.transpose(perm))
    assert_same_bits(mm.reshape(x.transpose(perm), -1), x.transpose(perm).ravel())
