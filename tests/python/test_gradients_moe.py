"""The gradients of the MoE ops against PyTorch's autograd in float64."""

import numpy as np
import pytest

import autograd
import moemesh as mm
from cases import FLOATS, assert_close, assert_same_bits, make_case, normal, unaligned
from model_files import relative_error
from test_formats import FORMATS, random_weight

ODD = (11, 37, 53, 5, 3)
IN_PLACE_AND_PACKED = pytest.mark.parametrize("arrange", [np.asarray, mm.pack])


def with_skipped_slots(case):
    case.ids[::4, 0] = -1
    case.ids[2] = -1
    return case


def all_gradients(case, out_grad, **options):
    """Of x, weights, gate, up and down."""
    of_tokens = mm.moe_experts_grad(*case, out_grad, **options)
    return *of_tokens, *mm.moe_experts_weight_grad(*case, out_grad, **options)


def expected_gradients(case, out_grad, **options):
    def forward(x, *others):
        return autograd.experts(x, case.ids, *others, **options)

    return autograd.gradients(forward, [case.x, *case[2:]], out_grad)


def assert_all_close(actual, expected, dtypes=None):
    dtypes = dtypes or ["float32"] * len(expected)
    for got, wanted, dtype in zip(actual, expected, dtypes, strict=True):
        assert (got is None) == (wanted is None)
        if wanted is not None:
            assert_close(got, wanted, dtype)


OPTIONS = {
    "silu": {},
    "gelu": {"activation": "gelu_tanh"},
    "relu2": {"activation": "relu2"},
    "capped": {"activation": "capped_silu", "clamp": 0.3},
    "situ": {"activation": "situ", "alpha": 0.8, "clamp": 1.5},
    "situ of gate alone": {"activation": "situ", "alpha": 4.0},
    "gpt-oss": {"alpha": 1.702, "clamp": 0.7, "up_offset": 1.0},
    "clamped gelu": {"activation": "gelu_tanh", "clamp": 0.7, "up_offset": -0.5},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_every_option(rng, options, gated, affine):
    case = with_skipped_slots(make_case(rng, ODD))
    given = case.with_matrices(mm.pack) if affine else case
    if not gated:
        case, given = case._replace(gate=None), given._replace(gate=None)
    options = dict(options)
    for name, size in [("gate", 53), ("up", 53), ("down", 37)][not gated :] if affine else []:
        options[f"{name}_bias"], options[f"{name}_scale"] = normal(rng, 5, size), normal(rng, 5)
    for weight_input in (False, True):
        out_grad = normal(rng, 11, 37)
        assert_all_close(
            all_gradients(given, out_grad, weight_input=weight_input, **options),
            expected_gradients(case, out_grad, weight_input=weight_input, **options),
        )

    def ffn(x, *matrices):
        return autograd.expert_ffn(x, case.ids, *matrices, **options)

    out_grad = normal(rng, 11, 3, 37)
    expected = autograd.gradients(ffn, [case.x, *case[3:]], out_grad)
    out_grad[case.ids < 0] = np.nan
    assert_all_close(mm.moe_expert_ffn_grad(*given.ffn_args, out_grad, **options), expected)
    frozen = mm.moe_expert_ffn_grad(*given.ffn_args, out_grad, frozen=True, **options)
    assert_all_close(frozen, [expected[0], None, None, None])


@pytest.mark.parametrize("seed", range(18))
def test_random_odd_shapes_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    tokens, hidden, width, experts = (int(n) for n in rng.integers([1, 8, 1, 1], [70, 300, 300, 6]))
    x_dtype, weight_dtype = list(FLOATS)[seed % 3], list(FLOATS)[seed // 3 % 3]
    top_k = int(rng.integers(1, min(experts, 3) + 1))
    case = make_case(rng, (tokens, hidden, width, experts, top_k), x_dtype, weight_dtype)
    out_grad = normal(rng, tokens, hidden, dtype=x_dtype)
    with mm.Context(exact_activations=True):
        actual = all_gradients(case.with_matrices(mm.pack) if seed % 2 else case, out_grad)
    dtypes = [x_dtype, "float32", *[weight_dtype] * 3]
    assert_all_close(actual, expected_gradients(case, out_grad), dtypes)


def column_major(array):
    return np.ascontiguousarray(array.mT).mT


def interleaved(case, stored_as):
    both = stored_as(np.stack([case.gate, case.up], 2).reshape(len(case.up), -1, case.x.shape[1]))
    return case._replace(gate=both[:, 0::2], up=both[:, 1::2])


ARRANGEMENTS = {
    "column-major": lambda case: case.with_matrices(column_major),
    "unaligned": lambda case: case._make(map(unaligned, case)),
    "lists": lambda case: case._make(map(list, case)),
    "interleaved rows": lambda case: interleaved(case, np.asarray),
    "interleaved columns": lambda case: interleaved(case, column_major),
    "only gate packed": lambda case: case._replace(gate=mm.pack(case.gate)),
}


@pytest.mark.parametrize("arrange", ARRANGEMENTS.values(), ids=ARRANGEMENTS)
@pytest.mark.parametrize("scaled", [False, True])
def test_weights_in_any_arrangement(rng, arrange, scaled):
    case, out_grad = make_case(rng, (40, 72, 70, 3, 2)), normal(rng, 40, 72)
    options = {"gate_scale": normal(rng, 3)} if scaled else {}
    expected = expected_gradients(case, out_grad, **options)
    assert_all_close(all_gradients(arrange(case), out_grad, **options), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format(rng, format):
    """Without exact activations, the forward that is computed again rounds x to int8."""
    case = with_skipped_slots(make_case(rng, (9, 512, 256, 2, 2)))
    matrices, values = zip(*(random_weight(rng, format, m.shape) for m in case[3:]), strict=True)
    case = case._replace(x=case.x / np.float32(values[0].std() * 512**0.5))
    out_grad = normal(rng, 9, 512)
    expected = expected_gradients(case._make([*case[:3], *values]), out_grad)[:2]
    in_place = mm.moe_experts_grad(*case[:3], *matrices, out_grad)
    assert max(map(relative_error, in_place, expected)) < 0.02
    for layout in ("compact", "fast"):
        packed = [mm.pack(matrix, layout) for matrix in matrices]
        assert_same_bits(mm.moe_experts_grad(*case[:3], *packed, out_grad)[0], in_place[0])
    with mm.Context(exact_activations=True):
        assert_all_close(mm.moe_experts_grad(*case[:3], *packed, out_grad), expected)


@pytest.mark.parametrize("format", ["q4_k", "bfloat16"])
def test_bfloat16_gradients_through_packed_weights(rng, format):
    case = make_case(rng, (40, 512, 256, 2, 2), "bfloat16", "bfloat16")
    out_grad = normal(rng, 40, 512, dtype="bfloat16")
    if format != "bfloat16":
        case = case.with_matrices(lambda matrix: mm.quantize(matrix, format))
    expected = expected_gradients(case.with_matrices(mm.dequantize), out_grad)
    actual = mm.moe_experts_grad(*case.with_matrices(mm.pack), out_grad)
    assert max(map(relative_error, actual, expected)) < (0.02 if format == "q4_k" else 8e-3)


def test_only_the_float_matrices_of_a_mix_have_gradients(rng):
    case, out_grad = make_case(rng, (5, 256, 64, 2, 2)), normal(rng, 5, 2, 256)
    gate = mm.quantize(case.gate, "q4_k")
    inputs = [case.x, mm.dequantize(gate), case.up, case.down]
    expected = autograd.gradients(
        lambda x, *matrices: autograd.expert_ffn(x, case.ids, *matrices), inputs, out_grad
    )
    expected[1] = None
    with mm.Context(exact_activations=True):
        actual = mm.moe_expert_ffn_grad(*case._replace(gate=gate).ffn_args, out_grad)
    assert_all_close(actual, expected)


@pytest.mark.parametrize("sizes", [(2500, 24, 40, 2, 2), (60, 520, 700, 3, 2)])
def test_threads_change_no_bit(rng, sizes):
    """The first has several stretches for an expert, and the second shares each among threads."""
    case = make_case(rng, sizes, weight_dtype="bfloat16")
    out_grad, slots_grad = normal(rng, *case.x.shape), normal(rng, sizes[0], 2, sizes[2])

    def on_threads(count):
        with mm.Context(threads=count):
            return (
                *all_gradients(case, out_grad),
                *mm.moe_experts_grad(*case.with_matrices(mm.pack), out_grad),
                *mm.grouped_matmul_grad(case.x, case.ids, case.up, slots_grad),
                *mm.moe_routing_topk_grad(case.x, case.up[0], case.weights, 2),
            )

    alone = on_threads(1)
    dtypes = ["float32", "float32", *["bfloat16"] * 3]
    assert_all_close(alone[:5], expected_gradients(case, out_grad), dtypes)
    for count in (2, 7):
        for actual, expected in zip(on_threads(count), alone, strict=True):
            assert_same_bits(actual, expected)


def test_in_batch_invariant_mode_other_tokens_change_no_bit(rng):
    case, out_grad = make_case(rng, (40, 64, 96, 3, 2)), normal(rng, 40, 64)
    case = case._replace(down=column_major(case.down))
    with mm.Context(batch_invariant=True):
        whole = mm.moe_experts_grad(*case, out_grad)
        part = mm.moe_experts_grad(*case.tokens(slice(7, 9)), out_grad[7:9])
    for actual, expected in zip(part, whole, strict=True):
        assert_same_bits(actual, expected[7:9])


def test_more_tokens_than_the_workspace_holds(rng):
    """Each slot's row of x_grad takes 256 KiB there, whether or not the slot is used."""
    case, out_grad = make_case(rng, (24, 2**16, 1, 2, 2)), normal(rng, 24, 2**16)
    ids, weights = np.full((24, 32), -1), np.ones((24, 32), np.float32)
    ids[:, :2], weights[:, :2] = case.ids, case.weights
    x_grad, weights_grad = mm.moe_experts_grad(case.x, ids, weights, *case[3:], out_grad)
    assert_all_close([x_grad, weights_grad[:, :2]], expected_gradients(case, out_grad)[:2])
    slots_grad = normal(rng, 24, 32, 1)
    x_grad, _ = mm.grouped_matmul_grad(case.x, ids, case.up, slots_grad, frozen=True)
    assert_close(x_grad, np.einsum("tko,tkoi->ti", slots_grad[:, :2], case.up[case.ids]))


@pytest.mark.parametrize("empty", range(5), ids="THIEK")
def test_an_empty_dim_gives_zeros(empty):
    tokens, hidden, width, experts, top_k = np.where(np.arange(5) == empty, 0, [3, 4, 5, 2, 2])
    x, weights = np.ones((tokens, hidden), "f4"), np.ones((tokens, top_k), "f4")
    up, down = np.ones((experts, width, hidden), "f4"), np.ones((experts, hidden, width), "f4")
    ids = np.full((tokens, top_k), experts - 1)
    slots_grad = np.ones((tokens, top_k, width), "f4")
    for op, arguments, inputs in [
        (mm.moe_experts_grad, (x, ids, weights, up, up, down, x), (x, weights)),
        (mm.moe_experts_weight_grad, (x, ids, weights, up, up, down, x), (up, up, down)),
        (mm.grouped_matmul_grad, (x, ids, up, slots_grad), (x, up)),
    ]:
        for gradient in op(*arguments, out=tuple(map(np.copy, inputs))):
            assert not gradient.any()


def test_a_nan_disturbs_no_other_token_or_expert(rng):
    case, out_grad = make_case(rng, ODD), normal(rng, 11, 37)
    case.ids[3] = [0, -1, -1]
    clean = all_gradients(case, out_grad)
    case.x[3, 5] = case.weights[3, 1] = np.nan
    x_grad, weights_grad, *of_matrices = all_gradients(case, out_grad)
    assert np.isnan(x_grad[3]).all()
    assert_same_bits(np.delete(x_grad, 3, 0), np.delete(clean[0], 3, 0))
    assert not weights_grad[3, 1:].any()
    for actual, expected in zip(of_matrices, clean[2:], strict=True):
        assert_same_bits(actual[1:], expected[1:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_combine(rng, dtype):
    case = with_skipped_slots(make_case(rng, ODD))
    expert_out, out_grad = normal(rng, 11, 3, 37, dtype=dtype), normal(rng, 11, 37, dtype=dtype)
    expected = autograd.gradients(
        lambda out, weights: autograd.combine(out, case.ids, weights),
        [expert_out, case.weights],
        out_grad,
    )
    expert_out[case.ids < 0] = case.weights[case.ids < 0] = np.nan
    actual = mm.moe_combine_grad(expert_out, case.ids, case.weights, out_grad)
    assert_all_close(actual, expected, [dtype, "float32"])


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False, "scale": 2.5},
        {"renormalize_epsilon": 0.3, "logit_bias": np.linspace(-1, 1, 12, dtype="f4")},
        {"groups": 4, "top_groups": 2, "select_bias": np.linspace(0.3, 0, 12, dtype="f4")},
    ],
)
def test_routing(rng, score, options):
    x, router, out_grad = normal(rng, 21, 64), normal(rng, 12, 64) / 8, normal(rng, 21, 3)
    quantised = mm.quantize(router, "q8_0")
    router, options = mm.dequantize(quantised), {"score": score, **options}
    expected = autograd.gradients(
        lambda *inputs: autograd.routing(*inputs, 3, **options)[1], [x, router], out_grad
    )
    assert_all_close(mm.moe_routing_topk_grad(x, router, out_grad, 3, **options), expected)
    with mm.Context(exact_activations=True):
        for given, frozen in [(quantised, False), (mm.pack(router), True)]:
            actual = mm.moe_routing_topk_grad(x, given, out_grad, 3, frozen=frozen, **options)
            assert_all_close(actual, [expected[0], None])


def test_saturated_scores_give_finite_gradients():
    x, router = np.eye(2, dtype="f4"), np.float32([[-3e4, 3e4], [-2e4, 1], [-1e4, -3e4]])
    for score in ("softmax", "sigmoid", "sqrt_softplus"):
        for gradient in mm.moe_routing_topk_grad(x, router, x, 2, score=score):
            assert np.isfinite(gradient).all()


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("x_shape", [(11, 64), (11, 3, 64)])
def test_grouped_matmul(rng, x_shape, arrange):
    ids = with_skipped_slots(make_case(rng, ODD)).ids
    x, out_grad = normal(rng, *x_shape), normal(rng, 11, 3, 53)
    quantised = mm.quantize(normal(rng, 6, 53, 64), "q4_0")
    w = mm.dequantize(quantised)
    expected = autograd.gradients(lambda x, w: autograd.grouped_matmul(x, ids, w), [x, w], out_grad)
    out_grad[ids < 0] = np.nan
    assert_all_close(mm.grouped_matmul_grad(x, ids, arrange(w), out_grad), expected)
    for given, frozen in [(quantised, False), (mm.pack(quantised), False), (arrange(w), True)]:
        actual = mm.grouped_matmul_grad(x, ids, given, out_grad, frozen)
        assert_all_close(actual, [expected[0], None])


@pytest.mark.parametrize(
    "x_shape, y_shape",
    [
        ((7, 64), (45, 64)),
        ((2, 3, 64), (45, 64)),
        ((64,), (45, 64)),
        ((3, 1, 7, 64), (2, 45, 64)),
        ((7, 64), (2, 45, 64)),
    ],
)
def test_matmul_with_a_packed_or_quantised_weight(rng, x_shape, y_shape):
    x, quantised = normal(rng, *x_shape), mm.quantize(normal(rng, *y_shape), "q8_0")
    y = mm.dequantize(quantised)
    out_grad = normal(rng, *(x @ y.mT).shape)
    expected = autograd.gradients(lambda x, y: x @ y.mT, [x, y], out_grad)
    assert_all_close(mm.matmul_grad(x, mm.pack(y), out_grad, transpose_y=True), expected)
    for given, frozen in [(quantised, False), (mm.pack(quantised), False), (y, True)]:
        actual = mm.matmul_grad(x, given, out_grad, transpose_y=True, frozen=frozen)
        assert_all_close(actual, [expected[0], None])
    if x.ndim > 1:
        assert_close(mm.matmul_grad(x.mT, quantised, out_grad, True, True)[0], expected[0].mT)
