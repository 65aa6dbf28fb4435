"""moe_expert_ffn, moe_combine and moe_experts against the float64 reference."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import moemesh as mm
import reference
from cases import (
    FLOATS,
    SMALL,
    assert_close,
    assert_layer_close,
    assert_same_bits,
    make_case,
    normal,
    unaligned,
)

ODD = (11, 37, 53, 5, 3)
# Few tokens for each expert take other kernels than many do.
FEW_AND_MANY = [(2, 72, 88, 3, 2), (90, 72, 88, 3, 2)]
IN_PLACE_AND_PACKED = pytest.mark.parametrize("arrange", [np.asarray, mm.pack])


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("weight_dtype", FLOATS)
def test_small(rng, x_dtype, weight_dtype, arrange):
    case = make_case(rng, SMALL, x_dtype, weight_dtype)
    given = case.with_matrices(arrange)
    assert_layer_close(mm.moe_experts(*given), reference.experts(*case), x_dtype)
    expert_out = mm.moe_expert_ffn(*given.ffn_args)
    assert_layer_close(expert_out, reference.expert_ffn(*case.ffn_args), x_dtype)
    y = mm.moe_combine(expert_out, case.ids, case.weights)
    assert_layer_close(y, reference.experts(*case), x_dtype)


def test_base(rng):
    tokens, hidden, width, experts, top_k = 128, 2048, 8192, 16, 2
    # All 48 matrices are shifted windows on one pool, whose values every dtype holds exactly.
    shift = 1024
    pool = rng.integers(-127, 128, hidden * width + 3 * experts * shift, np.int8)
    pool = pool.astype(np.float32) / 4096
    case = make_case(rng, (tokens, hidden, 1, experts, top_k), "bfloat16")

    def with_dtype(dtype):
        values = pool.astype(dtype)

        def matrices(index, rows, columns):
            steps = np.array([shift, columns, 1]) * values.itemsize
            return np.ndarray(
                (experts, rows, columns), dtype, values, index * experts * steps[0], tuple(steps)
            )

        return case._replace(
            x=case.x.astype(np.float16).astype(dtype),
            gate=matrices(0, width, hidden),
            up=matrices(1, width, hidden),
            down=matrices(2, hidden, width),
        )

    expected = reference.experts(*with_dtype(np.float64))
    assert 0.3 < expected.std() < 3
    for name, dtype in FLOATS.items():
        assert_layer_close(mm.moe_experts(*with_dtype(dtype)), expected, name)


@pytest.mark.parametrize("seed", range(40))
def test_random_odd_shapes(seed):
    rng = np.random.default_rng(seed)
    tokens, hidden, width, experts = (int(n) for n in rng.integers([1, 8, 1, 1], [70, 300, 300, 9]))
    x_dtype, weight_dtype = rng.choice(list(FLOATS), 2)
    top_k = int(rng.integers(1, min(experts, 4) + 1))
    case = make_case(rng, (tokens, hidden, width, experts, top_k), x_dtype, weight_dtype)
    given = case.with_matrices(mm.pack) if seed % 2 else case
    assert_close(mm.moe_experts(*given), reference.experts(*case), x_dtype)


OPTIONS = {
    "gelu": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
    "capped": {"activation": "capped_silu", "clamp": 0.3},
    "situ": {"activation": "situ", "alpha": 0.8, "clamp": 1.5},
    "situ of gate alone": {"activation": "situ", "alpha": 4.0},
    "alpha": {"alpha": 1.702},
    "clamp": {"clamp": 0.5},
    "offset": {"up_offset": 1.0},
    "gpt-oss": {"alpha": 1.702, "clamp": 0.7, "up_offset": 1.0},
    "clamped gelu": {"activation": "gelu_tanh", "clamp": 0.7, "up_offset": -0.5},
}


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("biased", [True, False])
def test_options(rng, options, gated, biased, arrange):
    case = make_case(rng, ODD)
    given = case.with_matrices(arrange)
    if biased:
        options = {**options, "up_bias": normal(rng, 5, 53), "down_bias": normal(rng, 5, 37)}
        options["gate_bias"] = normal(rng, 5, 53) if gated else None
    if not gated:
        case, given = case._replace(gate=None), given._replace(gate=None)
    expected = reference.expert_ffn(*case.ffn_args, **options)
    assert_close(mm.moe_expert_ffn(*given.ffn_args, **options), expected)
    for weight_input in (False, True):
        expected = reference.experts(*case, weight_input=weight_input, **options)
        assert_close(mm.moe_experts(*given, weight_input=weight_input, **options), expected)


@pytest.mark.parametrize("name, size", [("gate_bias", 53), ("up_bias", 53), ("down_bias", 37)])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("arrange", [np.asfortranarray, unaligned, list])
def test_each_bias_in_any_arrangement(rng, name, size, dtype, arrange):
    case, bias = make_case(rng, ODD), normal(rng, 5, size, dtype=dtype)
    expected = reference.experts(*case, **{name: bias})
    assert_close(mm.moe_experts(*case, **{name: arrange(bias)}), expected)


def transposed(array):
    return np.ascontiguousarray(array.swapaxes(-1, -2)).swapaxes(-1, -2)


def spaced(array):
    return np.repeat(np.repeat(array, 2, axis=-1), 2, axis=-2)[..., ::2, ::2]


def backwards(array):
    return np.flip(np.flip(array).copy())


def rows_an_odd_byte_count_apart(array):
    row_bytes = array.shape[-1] * array.itemsize
    padded = np.zeros((*array.shape[:-1], row_bytes + 1), np.uint8)
    padded[..., :-1] = array.view(np.uint8)
    return np.ndarray(array.shape, array.dtype, padded, 0, (*padded.strides[:-1], array.itemsize))


def fused(case, axis, interleave, layout):
    pair = np.stack([case.gate, case.up], axis + interleave)
    both = layout(pair.reshape(len(pair), -1, pair.shape[-1]))
    gate, up = (both[:, 0::2], both[:, 1::2]) if interleave else np.split(both, 2, axis)
    return case._replace(gate=gate, up=up, down=layout(case.down))


def three_in_one(case):
    array = np.concatenate([case.gate, case.up, case.down.swapaxes(1, 2)], axis=1)
    gate, up, down = mm.split_expert_weights(array)
    assert all(np.shares_memory(part, array) for part in (gate, up, down))
    return case._replace(gate=gate, up=up, down=down)


def each(change):
    return lambda case: case.with_matrices(change)


ARRANGEMENTS = {
    "transposed": each(transposed),
    "spaced": each(spaced),
    "backwards": each(backwards),
    "experts innermost": each(np.asfortranarray),
    "unaligned": each(unaligned),
    "odd row stride": each(rows_an_odd_byte_count_apart),
    "list": each(lambda array: [matrix.copy() for matrix in array]),
    "mixed list": each(lambda array: (transposed(array[0]), unaligned(array[1]), spaced(array[2]))),
    "list of packed": each(lambda array: [mm.pack(matrix) for matrix in array]),
    "halves": lambda case: fused(case, 1, False, np.asarray),
    "transposed halves": lambda case: fused(case, 1, False, transposed),
    "interleaved": lambda case: fused(case, 1, True, np.asarray),
    "transposed and interleaved": lambda case: fused(case, 1, True, transposed),
    "three in one": three_in_one,
    "all different": lambda case: case._replace(
        gate=mm.pack(case.gate), up=transposed(case.up.astype(np.float32)), down=list(case.down)
    ),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("weight_dtype", FLOATS)
@pytest.mark.parametrize("sizes", FEW_AND_MANY, ids=["few", "many"])
def test_weight_arrangements(rng, arrange, weight_dtype, sizes):
    case = make_case(rng, sizes, weight_dtype=weight_dtype)
    given, expected = arrange(case), reference.experts(*case)
    assert_close(mm.moe_experts(*given), expected)
    packed = given.with_matrices(mm.pack)
    assert_close(mm.moe_experts(*packed), expected)
    assert_same_bits(mm.dequantize(packed.down), case.down.astype(np.float32))


def test_one_matrix_repeated_by_a_stride_of_zero(rng):
    case = make_case(rng, ODD).with_matrices(lambda w: as_strided(w, strides=(0, *w.strides[1:])))
    assert_close(mm.moe_experts(*case), reference.experts(*case))


@pytest.mark.parametrize("arrange", [transposed, spaced, backwards, unaligned, list])
@pytest.mark.parametrize("dtype", FLOATS)
def test_token_arrangements(rng, arrange, dtype):
    case = make_case(rng, ODD, dtype)
    case = case._replace(ids=case.ids.astype(np.int64), weights=case.weights.astype(FLOATS[dtype]))
    x, ids, weights = map(arrange, case[:3])
    assert_close(mm.moe_experts(x, ids, weights, *case[3:]), reference.experts(*case), dtype)
    expert_out = mm.moe_expert_ffn(x, ids, *case[3:])
    assert_close(expert_out, reference.expert_ffn(*case.ffn_args), dtype)
    expected = reference.combine(expert_out, case.ids, case.weights)
    assert_close(mm.moe_combine(arrange(expert_out), ids, weights), expected, dtype)


@IN_PLACE_AND_PACKED
def test_no_token_is_dropped_when_all_choose_one_expert_again_and_again(rng, arrange):
    case = make_case(rng, (5000, 24, 40, 4, 3))
    case.ids[:] = 2
    assert_close(mm.moe_experts(*case.with_matrices(arrange)), reference.experts(*case))


@pytest.mark.parametrize("weight_input", [False, True])
def test_skipped_slots_add_nothing_whatever_they_hold(rng, weight_input):
    case = make_case(rng, ODD)
    skipped = rng.random(case.ids.shape) < 0.4
    skipped[3] = True
    case.ids[skipped], case.weights[skipped] = -1, np.nan
    bias = {"down_bias": normal(rng, 5, 37)}
    y = mm.moe_experts(*case, weight_input=weight_input, **bias)
    assert_close(y, reference.experts(*case, weight_input=weight_input, **bias))
    assert not y[3].any()
    expert_out = mm.moe_expert_ffn(*case.ffn_args, **bias)
    assert not expert_out[skipped].any()
    expert_out[skipped] = np.nan
    assert_close(mm.moe_combine(expert_out, *case[1:3]), reference.experts(*case, **bias))


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("empty", ["T", "H", "I", "E", "K"])
def test_empty_dims(rng, empty, arrange):
    t, h, i, e, k = (0 if name == empty else 3 for name in "THIEK")
    ids = np.full((t, k), e - 1, np.int32)
    args = normal(rng, t, h), ids, normal(rng, t, k)
    matrices = normal(rng, e, i, h), normal(rng, e, i, h), normal(rng, e, h, i)
    bias = {"down_bias": normal(rng, e, h)}
    given = [arrange(matrix) for matrix in matrices]
    assert_close(mm.moe_experts(*args, *given, **bias), reference.experts(*args, *matrices, **bias))
    expert_out = mm.moe_expert_ffn(*args[:2], *given, **bias)
    assert_close(expert_out, reference.expert_ffn(*args[:2], *matrices, **bias))
    assert_close(mm.moe_combine(expert_out, *args[1:]), reference.combine(expert_out, *args[1:]))


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("sizes", FEW_AND_MANY, ids=["few", "many"])
def test_a_row_that_is_not_finite_disturbs_no_other(rng, poison, sizes, arrange):
    case = make_case(rng, sizes).with_matrices(arrange)
    clean = mm.moe_experts(*case, clamp=7.0)
    case.x[0, :2] = poison
    y = mm.moe_experts(*case, clamp=7.0)
    assert not np.isfinite(y[0]).any()
    assert_same_bits(y[1:], clean[1:])


def test_situ_is_accurate_at_every_size():
    x = np.geomspace(1e-6, 100, 400, dtype=np.float32)[:, None] * np.float32([1, -1])
    first, second = np.eye(2, dtype=np.float32).reshape(2, 1, 1, 2)
    arguments = x, np.zeros((len(x), 1), np.int32), first, second, first.swapaxes(1, 2)
    options = {"activation": "situ", "alpha": 4.0, "clamp": 25.0}
    expected = reference.expert_ffn(*arguments, **options)
    np.testing.assert_allclose(mm.moe_expert_ffn(*arguments, **options), expected, rtol=2e-6)
