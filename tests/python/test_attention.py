"""attention against float64, on both of its routes: by token, and by tile."""

import numpy as np
import pytest

import moemesh as mm
import sequence_reference
from cases import FLOATS, assert_close, assert_same_bits, normal, run_python
from model_files import gguf_values, random_blocks

TOKENS = [1, 3, 70]
BLOCK_FORMATS = ["q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "iq4_nl", "f8_e4m3"]


def operands(rng, tokens, cells=300, heads=(8, 2), sizes=(64, 64), dtype="float16"):
    return (
        normal(rng, tokens, heads[0], sizes[0]),
        normal(rng, cells, heads[1], sizes[0], dtype=dtype),
        normal(rng, cells, heads[1], sizes[1], dtype=dtype),
    )


def hiding(is_hidden):
    return np.where(is_hidden, -np.inf, 0).astype(np.float16)


def assert_rows_close(actual, expected, limit):
    """Each token and head by itself, so that a large row hides no wrong one."""
    assert actual.shape == expected.shape
    errors = np.linalg.norm(actual - expected, axis=-1)
    assert (errors <= limit * np.linalg.norm(expected, axis=-1)).all()


def check(q, k, v, values=None, exact_limit=2e-5, **options):
    expected = sequence_reference.attention(q, *values or (k, v), **options)
    assert_rows_close(mm.attention(q, k, v, **options), expected, 2e-3)
    with mm.Context(exact_activations=True):
        assert_rows_close(mm.attention(q, k, v, **options), expected, exact_limit)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(
    "heads, sizes",
    [
        ((4, 4), (64, 64)),
        ((16, 2), (128, 128)),
        ((12, 1), (256, 256)),
        ((14, 2), (80, 40)),
        ((3, 1), (1, 33)),
        ((10, 2), (192, 128)),
    ],
)
def test_any_heads_and_sizes(rng, tokens, heads, sizes):
    check(*operands(rng, tokens, 1100, heads, sizes), causal=True)


@pytest.mark.parametrize("tokens", TOKENS)
def test_latent_values_are_a_view_of_the_keys(rng, tokens):
    q, k, _ = operands(rng, tokens, 600, (20, 1), (576, 1))
    check(q, k, k[..., :512], scale=0.06, causal=True)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("format", [*FLOATS, *BLOCK_FORMATS])
def test_every_type_of_cache(rng, tokens, format):
    q, k, v = operands(rng, tokens, dtype=format if format in FLOATS else "float16")
    values = None
    if format not in FLOATS:
        blocks = [random_blocks(rng, format, k.shape) for _ in "kv"]
        values = [gguf_values(each, format) for each in blocks]
        check(q, k, mm.from_blocks(blocks[1], format, k.shape), (k, values[1]))
        q, (k, v) = 20 * q, (mm.from_blocks(each, format, k.shape) for each in blocks)
    check(q, k, v, values, causal=True)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_result_has_the_dtype_of_q(rng, dtype):
    q, k, v = operands(rng, 40)
    q = q.astype(FLOATS[dtype])
    assert_close(mm.attention(q, k, v), sequence_reference.attention(q, k, v), dtype)


@pytest.mark.parametrize("tokens", TOKENS)
def test_any_strides(rng, tokens):
    q, k, v = operands(rng, tokens)
    mask = hiding(rng.random((300, tokens)) < 0.5).T
    check(q[::-1], np.asfortranarray(k), v.swapaxes(0, 1).copy().swapaxes(0, 1)[::-1], mask=mask)


@pytest.mark.parametrize("tokens", [*TOKENS, 530])
@pytest.mark.parametrize("cells", [77, 1300])
def test_each_option_alone_and_all_together(rng, tokens, cells):
    q, k, v = operands(rng, tokens, cells, (4, 2), (32, 32))
    mask = normal(rng, tokens, cells, dtype="float16") + hiding(rng.random((tokens, cells)) < 0.3)
    options = {
        "mask": mask,
        "sinks": normal(rng, 4, deviation=4),
        "scale": 0.4,
        "softcap": 2.0,
        "causal": True,
        "cells": np.where(rng.random(cells) < 0.1, -1, rng.permutation(cells)).astype(np.int32),
    }
    for name, value in options.items():
        check(q, k, v, **{name: value})
    slopes = np.float32([1, 0.5, 0.25, 0.125])
    check(q, k, v, **options, slopes=slopes)
    check(q, k, v, **options | {"mask": np.stack([mask, mask[::-1], -abs(mask), mask[:, ::-1]])})


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("stale", [np.nan, np.inf, 6e4])
def test_what_no_token_sees_changes_no_bit(rng, tokens, stale):
    q, k, v = operands(rng, tokens, 1500)
    is_stale = (rng.random(1500) < 0.3) | (np.arange(1500) // 256 == 2)
    mask = hiding(is_stale | (rng.random((tokens, 1500)) < 0.1))
    expected = mm.attention(q, k, v, mask)
    k[is_stale] = v[is_stale] = stale
    assert_same_bits(mm.attention(q, k, v, mask), expected)


@pytest.mark.parametrize("tokens", [2, 70])
@pytest.mark.parametrize("stale", [np.nan, np.inf, 6e4])
@pytest.mark.parametrize("side", [1, 2], ids=["k", "v"])
def test_another_tokens_cell_spoils_only_that_token(rng, tokens, stale, side):
    arrays = operands(rng, tokens)
    expected = sequence_reference.attention(*arrays, causal=True)
    arrays[side][-1] = stale
    y = mm.attention(*arrays, causal=True)
    assert_rows_close(y[:-1], expected[:-1], 2e-3)
    assert np.isfinite(y[-1]).all() == np.isfinite(stale)


def test_a_query_with_nan_spoils_only_its_row(rng):
    q, k, v = operands(rng, 70)
    expected = sequence_reference.attention(q, k, v)
    q[5, 3, 0] = np.nan
    y = mm.attention(q, k, v)
    assert np.isnan(y[5, 3]).all()
    y[5, 3] = expected[5, 3]
    assert_rows_close(y, expected, 2e-3)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("cells", [0, 100, 2000])
def test_a_row_that_sees_nothing_gives_zeros(rng, tokens, cells):
    q, k, v = operands(rng, tokens, cells)
    mask = hiding(np.arange(tokens)[:, None] % 3 + np.zeros(cells) == 0)
    for sinks in (None, normal(rng, 8)):
        assert not mm.attention(q, k, v, mask, sinks)[::3].any()
        check(q, k, v, mask=mask, sinks=sinks)


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("side", range(3), ids="qkv")
@pytest.mark.parametrize("place", [np.s_[..., 5::40], np.s_[0], np.s_[::17]], ids=str)
@pytest.mark.parametrize("factor", [4, 30, 1000])
def test_outliers(rng, tokens, side, place, factor):
    arrays = operands(rng, tokens, 400, sizes=(128, 128))
    arrays[side][place] *= factor
    # float32 itself rounds a score by 1e-7 of its size.
    check(*arrays, causal=True, exact_limit=2e-5 if side == 2 else max(2e-5, factor * 2e-6))


@pytest.mark.parametrize("tokens", [1, 16])
def test_128k_cells(rng, tokens):
    q, k, v = operands(rng, tokens, 1 << 17, (2, 1), (32, 32))
    check(q, k, v + np.float16(1), causal=True)
    check(2 * q, k, v)


def test_a_sparse_mask(rng):
    q, k, v = operands(rng, 40, 5000)
    check(q, k, v, mask=hiding(rng.random((40, 5000)) > 0.01))


@pytest.mark.parametrize("tokens", [1, 4, 13, 150])
@pytest.mark.parametrize("heads", [(8, 2), (21, 1)])
def test_threads_change_no_bit(rng, tokens, heads):
    arrays = operands(rng, tokens, 2500, heads)
    results = []
    for threads in (1, 2, 7, 64):
        with mm.Context(threads=threads):
            results.append(mm.attention(*arrays, causal=True))
        assert_same_bits(results[-1], results[0])


def test_in_batch_invariant_mode_a_token_is_as_if_alone(rng):
    q, k, v = operands(rng, 40, 1400)
    mm.set_batch_invariant(True)
    together = mm.attention(q, k, v, causal=True)
    for token in (0, 17, 39):
        end = 1400 - 39 + token
        assert_same_bits(mm.attention(q[token, None], k[:end], v[:end])[0], together[token])


@pytest.mark.parametrize("isa", mm.cpu_info()["supported"])
def test_each_instruction_set(isa):
    run_python(
        """
        import numpy as np
        from test_attention import TOKENS, check, operands

        for tokens in TOKENS:
            check(*operands(np.random.default_rng(0), tokens, heads=(14, 2)), causal=True)
        """,
        MOEMESH_ISA=isa,
    )


@pytest.mark.parametrize(
    "change, complaint",
    [
        ({"k": np.zeros((9, 3, 8), "f2")}, "heads of k must divide all 4"),
        ({"v": np.zeros((8, 2, 8), "f2")}, r"v must have shape \[N, Hkv, Dv\]"),
        ({"k": np.zeros((9, 2, 8), "i4")}, "k must be floats, q8_0"),
        ({"mask": np.zeros((9, 3), "f2")}, "mask must have shape"),
        ({"cells": np.int32([0, 9])}, "cells must be from 0 to 8; got 9"),
        ({"softcap": -1.0}, "softcap must not be negative"),
        ({"scale": np.nan}, "scale must be"),
    ],
)
def test_refusals(rng, change, complaint):
    arguments = dict(zip("qkv", operands(rng, 3, 9, (4, 2), (8, 8)), strict=True))
    with pytest.raises(ValueError, match=f"^attention: .*{complaint}"):
        mm.attention(**arguments | change)
