"""Rope, the rows of a cache and the recurrent ops, against float64."""

import numpy as np
import pytest

import moemesh as mm
import sequence_reference
from cases import FLOATS, assert_close, assert_same_bits, normal
from model_files import gguf, gguf_type, gguf_values, relative_error


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "options", [{}, {"interleaved": True}, {"offset": 6, "magnitude": 1.3}, {"axes": True}], ids=str
)
def test_rope_is_right_at_a_million_tokens(rng, dtype, options):
    x = normal(rng, 2, 9, 3, 50, dtype=dtype)
    frequencies = (1e4 ** -np.linspace(0, 1, 21)).astype(np.float32)
    positions = rng.integers(0, 1 << 20, (4, 9) if "axes" in options else 9)
    if "axes" in options:
        options = {"axes": rng.integers(0, 4, 21)}
    expected = sequence_reference.rope(x, positions, frequencies, **options)
    assert_close(mm.rope(x, positions, frequencies, **options), expected, dtype)
    assert_close(mm.rope(x, positions, frequencies, **options, out=x), expected, dtype)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 64, 512])
def test_hadamard(rng, size):
    x = normal(rng, 3, 5, size)
    assert_close(mm.hadamard(x), sequence_reference.hadamard(x))


@pytest.mark.parametrize("shape", [(3,), (2, 70), (20000,)])
def test_rows_are_taken_and_set(rng, shape):
    table, indices = normal(rng, 9, *shape, dtype="float16"), np.int64([7, 0, 7, 3])
    assert_same_bits(mm.take_rows(table, indices), table[indices])
    rows, expected = normal(rng, 4, *shape), table.copy()
    expected[indices[1:]] = rows[1:]
    assert_same_bits(mm.set_rows(table, indices, rows), expected)
    assert not np.array_equal(table, expected)
    assert_same_bits(mm.set_rows(table, indices, rows, out=table), expected)


@pytest.mark.parametrize("format", ["q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl"])
def test_rows_are_rounded_to_a_caches_format(rng, format):
    table, rows = mm.quantize(np.zeros((6, 2, 64), np.float32), format), normal(rng, 3, 2, 64)
    rows[2, 1, 40] = np.inf
    mm.set_rows(table, np.int32([4, 1, 5]), rows, out=table)
    values = gguf_values(table.raw(), format)
    assert not values[[0, 2, 3]].any()
    assert np.isnan(values[5, 1, 32:]).all()
    plainest = "q4_0" if format == "iq4_nl" else format
    theirs = gguf_values(gguf.quantize(rows[:2], gguf_type(plainest)), plainest)
    assert relative_error(values[[4, 1]], rows[:2]) <= 1.01 * relative_error(theirs, rows[:2])


def test_a_bad_index_writes_nothing(rng):
    table = np.zeros((4, 8), np.float32)
    with pytest.raises(ValueError, match="set_rows: indices must be from 0 to 3; got 4"):
        mm.set_rows(table, np.int32([0, 4]), normal(rng, 2, 8), out=table)
    assert not table.any()
    with pytest.raises(ValueError, match="take_rows: indices must be from 0 to 3; got -1"):
        mm.take_rows(table, np.int32([-1]))


def convolution(rng, sequences, tokens, rows, is_ragged):
    channels, taps = (37, 2) if is_ragged else (640, 4)
    x, weight = normal(rng, sequences, tokens, channels), normal(rng, channels, taps)
    return [x, weight, normal(rng, rows, channels, taps - 1)], {"silu": not is_ragged}


def delta_net(rng, sequences, tokens, rows, is_ragged):
    size, width = (20, 7) if is_ragged else (64, 48)
    q, k = normal(rng, 2, sequences, tokens, 2, size, deviation=size**-0.5)
    g = -abs(normal(rng, sequences, tokens, 6, size if is_ragged else 1, deviation=0.2))
    v, beta = normal(rng, sequences, tokens, 6, width), rng.random((sequences, tokens, 6), "f4")
    options = {"tiled": True, "scale": 0.7} if is_ragged else {}
    return [q, k, v, g, beta, normal(rng, rows, 6, width, size)], options


def scan(rng, sequences, tokens, rows, is_ragged):
    size, width = (10, 1) if is_ragged else (32, 64)
    x, dt = normal(rng, sequences, tokens, 6, width), normal(rng, sequences, tokens, 6, deviation=9)
    a = -rng.random((6, size if is_ragged else 1), "f4")
    b, c = normal(rng, 2, sequences, tokens, 3, size)
    return [x, dt, a, b, c, normal(rng, rows, 6, width, size)], {}


RECURRENT = {"causal_conv": convolution, "gated_delta_net": delta_net, "ssm_scan": scan}
ROWS = {
    "own": (2, {}),
    "chosen": (5, {"sources": [4, 1]}),
    "swapped": (2, {"sources": [0, 1], "destinations": [[1, 0]]}),
    "forked": (3, {"sources": [0, 0], "destinations": [[0, 2]]}),
    "snapshots": (6, {"sources": [1, 3], "destinations": [[0, 3], [2, -1], [1, 5]]}),
}


@pytest.mark.parametrize("op", RECURRENT)
@pytest.mark.parametrize("tokens", [0, 1, 2, 75])
@pytest.mark.parametrize("is_ragged", [False, True])
@pytest.mark.parametrize("rows", ROWS)
def test_recurrent_ops_apart_and_in_place(rng, op, tokens, is_ragged, rows):
    arrays, options = RECURRENT[op](rng, 2, tokens, ROWS[rows][0], is_ragged)
    options |= {name: np.int32(value) for name, value in ROWS[rows][1].items()}
    expected = getattr(sequence_reference, op)(*arrays, **options)
    for out in (None, (None, arrays[-1])):
        results = getattr(mm, op)(*arrays, **options, out=out)
        for result, wanted in zip(results, expected, strict=True):
            assert_close(result, wanted)


@pytest.mark.parametrize("op", RECURRENT)
def test_neither_threads_nor_the_cut_into_batches_change_a_bit(rng, op):
    (*arrays, state), options = RECURRENT[op](rng, 1, 50, 1, False)
    with mm.Context(threads=1):
        expected, last_state = getattr(mm, op)(*arrays, state, **options)
    for tokens, threads in [(np.s_[:1], 64), (np.s_[1:40], 3), (np.s_[40:], 2)]:
        part = [array[:, tokens] if array.ndim > 2 else array for array in arrays]
        with mm.Context(threads=threads):
            y, state = getattr(mm, op)(*part, state, **options)
        assert_same_bits(y, expected[:, tokens])
    assert_same_bits(state, last_state)


@pytest.mark.parametrize("op", RECURRENT)
@pytest.mark.parametrize(
    "rows, complaint",
    [
        ({}, "a row for each of the 2 sequences"),
        ({"sources": [0, 3]}, "sources must be from 0 to 2; got 3"),
        ({"sources": [1, 1]}, "two states would be written to row 1"),
        ({"sources": [0, 1], "destinations": [[0, -2]]}, "destinations must be from -1"),
    ],
)
def test_wrong_rows_leave_the_state_as_it_was(rng, op, rows, complaint):
    arrays, _ = RECURRENT[op](rng, 2, 3, 3, True)
    before = arrays[-1].copy()
    rows = {name: np.int32(value) for name, value in rows.items()}
    with pytest.raises(ValueError, match=complaint):
        getattr(mm, op)(*arrays, **rows, out=(None, arrays[-1]))
    assert_same_bits(arrays[-1], before)


def test_gates_and_maximum(rng):
    x = np.concatenate([normal(rng, 70, deviation=5), np.float32([-200, -30, 0, 30, 200])])
    np.testing.assert_allclose(mm.sigmoid(x), 1 / (1 + np.exp(-x.astype("f8"))), 2e-6, 1e-30)
    np.testing.assert_allclose(mm.softplus(x), np.logaddexp(0, x.astype("f8")), 2e-6, 1e-30)
    x[3], y = np.nan, np.float32([[1], [np.nan], [-np.inf]])
    np.testing.assert_array_equal(mm.maximum(x, y), np.maximum(x, y))
    assert_same_bits(mm.copy(x[::-2]), x[::-2].copy())
