"""Inputs that have broken other MoE kernels."""

import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, Case, assert_close, assert_same_bits, make_case, normal, run_python

SCORES = pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrt_softplus"])
IN_PLACE_AND_PACKED = pytest.mark.parametrize("arrange", [np.asarray, mm.pack])


@SCORES
@pytest.mark.parametrize("tokens", [1, 40])
def test_equal_logits_choose_the_lowest_ids(score, tokens):
    x, router = np.zeros((tokens, 4), np.float32), np.ones((8, 4), np.float32)
    ids, weights = mm.moe_routing_topk(x, router, 2, score=score)
    assert ids.tolist() == [[0, 1]] * tokens
    np.testing.assert_allclose(weights, 0.5, rtol=1e-6)


@SCORES
def test_bfloat16_logits_tie_at_the_cut(rng, score):
    logits = normal(rng, 400, 128, dtype="bfloat16")
    ranked = -np.sort(-reference.f64(logits))
    assert (ranked[:, 7] == ranked[:, 8]).sum() > 5
    ids, _ = mm.moe_routing_topk(logits, np.eye(128, dtype=logits.dtype), 8, score=score)
    np.testing.assert_array_equal(ids, reference.best_first(reference.f64(logits))[:, :8])


def assert_distinct_and_valid(ids, experts):
    assert all(len(set(row)) == len(row) for row in ids.tolist())
    assert ((ids >= 0) & (ids < experts)).all()


@SCORES
@pytest.mark.parametrize("groups", [{}, {"groups": 4, "top_groups": 2}])
@pytest.mark.parametrize("row", [[np.nan] * 2, [np.inf, 0], [-np.inf] * 2, [np.inf, -np.inf]])
def test_a_row_that_is_not_finite_gets_valid_ids(rng, score, groups, row):
    x, router = normal(rng, 3, 2), np.abs(normal(rng, 8, 2))
    clean = mm.moe_routing_topk(x, router, 3, score=score, **groups)
    x[1] = row
    routed = mm.moe_routing_topk(x, router, 3, score=score, **groups)
    assert_distinct_and_valid(routed[0], 8)
    for actual, expected in zip(routed, clean, strict=True):
        assert_same_bits(actual[::2], expected[::2])


@SCORES
@pytest.mark.parametrize("groups", [{}, {"groups": 4, "top_groups": 2}])
@pytest.mark.parametrize("name", ["select_bias", "logit_bias"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("places", [slice(2, 3), slice(None)])
def test_a_bias_that_is_not_finite_gives_valid_ids(rng, score, groups, name, value, places):
    bias = np.zeros(8, np.float32)
    bias[places] = value
    x, router = normal(rng, 3, 5), normal(rng, 8, 5)
    ids, _ = mm.moe_routing_topk(x, router, 4, score=score, **groups, **{name: bias})
    assert_distinct_and_valid(ids, 8)


@pytest.mark.parametrize("bad_id", [4, 5, -2, 2**32 + 1, -(2**32) - 1])
def test_ids_out_of_range_are_errors(rng, bad_id):
    case = make_case(rng, (1, 8, 8, 4, 2))._replace(ids=np.array([[1, bad_id]]))
    with pytest.raises(ValueError, match=rf"^moe_experts: .*ids.*{bad_id}"):
        mm.moe_experts(*case)
    with pytest.raises(ValueError, match=rf"^moe_expert_ffn: .*ids.*{bad_id}"):
        mm.moe_expert_ffn(*case.ffn_args)
    if bad_id < 0:
        with pytest.raises(ValueError, match=rf"^moe_combine: .*ids.*{bad_id}"):
            mm.moe_combine(normal(rng, 1, 2, 8), case.ids, case.weights)


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("tokens", [2, 50])
def test_idle_experts_are_not_read(rng, arrange, tokens):
    case = make_case(rng, (tokens, 40, 56, 8, 1))
    case.ids[:] = 3 + np.arange(tokens)[:, None] % 2
    for matrices in case[3:]:
        matrices[:3] = matrices[5:] = np.nan
    assert_close(mm.moe_experts(*case.with_matrices(arrange)), reference.experts(*case))


@pytest.mark.parametrize("width", [1, 33, 704, 1408, 1856])
@pytest.mark.parametrize("hidden, experts", [(7, 60), (96, 1), (2880, 1)])
def test_sizes_that_fill_no_tile(rng, width, hidden, experts):
    case = make_case(rng, (9, hidden, width, experts, 1), weight_dtype="bfloat16")
    expected = reference.experts(*case)
    for given in (case, case.with_matrices(mm.pack)):
        assert_close(mm.moe_experts(*given), expected)
        assert_close(mm.moe_experts(*given.tokens(slice(1))), expected[:1])


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("weight, expected", [(10, 3200), (2, 128)])
def test_values_past_float16_on_the_way(arrange, dtype, tokens, weight, expected):
    def full(shape, value):
        return np.full(shape, value, FLOATS[dtype])

    gate = full((1, 32, 32), weight)
    ids = np.zeros((tokens, 1), np.int32)
    case = Case(
        full((tokens, 32), 1), ids, full(ids.shape, 1), gate, gate, full(gate.shape, 2**-10)
    )
    y = mm.moe_experts(*case.with_matrices(arrange))
    np.testing.assert_allclose(reference.f64(y), expected, rtol=1e-6)


def test_terms_past_float16_cancel_in_the_sum():
    x, ids = np.ones((1, 1), np.float16), np.array([[0, 1]])
    up = np.full((2, 1, 1), 512, np.float16)
    down = np.array([1, -0.875], np.float16).reshape(2, 1, 1)
    y = mm.moe_experts(x, ids, np.ones((1, 2), np.float32), None, up, down, activation="relu2")
    assert y == 512**2 / 8
    expert_out = np.array([[[60000], [60000]]], np.float16)
    assert mm.moe_combine(expert_out, ids, np.array([[2, -1]], np.float32)) == 60000


def test_strided_weights_are_not_copied():
    grown_mb = run_python("""
        import resource
        import numpy as np
        import moemesh as mm

        fused = np.full((8, 2 * 2048, 1024), 0.01, np.float16)
        down = np.full((8, 2048, 1024), 0.01, np.float16).swapaxes(1, 2)
        x = np.ones((16, 1024), np.float32)[::2]
        ids = np.repeat(np.arange(8), 3).reshape(8, 3)[:, :1]
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        mm.set_num_threads(2)
        for gate, up in (np.split(fused, 2, 1), (fused[:, ::2], list(fused[:, 1::2]))):
            mm.moe_experts(x, ids, x[:, :1], gate, up, down)
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10)
    """)
    assert int(grown_mb) < 24  # A copy of one projection would take 32.


@IN_PLACE_AND_PACKED
@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("weight_dtype", FLOATS)
def test_batch_invariance(rng, arrange, x_dtype, weight_dtype):
    mm.set_batch_invariant(True)
    case = make_case(rng, (513, 136, 72, 4, 3), x_dtype, weight_dtype)
    router = arrange(case.gate[0, :16])
    case = case._replace(down=np.asfortranarray(case.down)).with_matrices(arrange)

    def results(rows):
        part = case.tokens(rows)
        yield from mm.moe_routing_topk(part.x, router, 3)
        yield mm.matmul(part.x, router, transpose_y=True)
        yield mm.moe_expert_ffn(*part.ffn_args)
        yield mm.moe_experts(*part)

    alone = list(results([0]))
    for threads, (tokens, place) in enumerate([(2, 1), (17, 0), (17, 9), (513, 300), (513, 512)]):
        mm.set_num_threads(1 + threads % 3)
        for batched, expected in zip(results(np.roll(range(tokens), place)), alone, strict=True):
            assert_same_bits(batched[place], expected[0])


@pytest.mark.parametrize("tokens", [1, 17, 513])
def test_the_order_of_the_sum_does_not_depend_on_the_batch(tokens):
    mm.set_batch_invariant(True)
    terms = np.array([1e8, 1, -1e8], np.float32)
    orders = np.array([[0, 1, 2], [0, 2, 1], [2, 1, 0]])
    ones = np.ones((tokens, 3), np.float32)
    up, down = np.ones((3, 1, 1), np.float32), terms.reshape(3, 1, 1)

    def run(ids):
        x, weights = ones[: len(ids), :1], ones[: len(ids)]
        return mm.moe_experts(x, ids, weights, None, up, down, activation="relu2")

    ids = orders[np.arange(tokens) % 3]
    alone = np.concatenate([run(order[None]) for order in orders])
    assert_same_bits(run(ids), alone[np.arange(tokens) % 3])
    combined = mm.moe_combine(terms[ids][..., None], ids, ones)
    assert combined.ravel().tolist() == ([0, 1, 0] * tokens)[:tokens]


@pytest.mark.parametrize("isa", mm.cpu_info()["supported"])
def test_each_instruction_set_gives_the_right_result(isa):
    run_python(
        f"""
        import numpy as np
        import moemesh as mm
        import reference
        from cases import FLOATS, assert_close, make_case

        assert mm.cpu_info()["isa"] == "{isa}"
        for dtype in FLOATS:
            for tokens in (1, 40):
                case = make_case(np.random.default_rng(0), (tokens, 70, 90, 2, 2), dtype, dtype)
                for given in (case, case.with_matrices(mm.pack)):
                    assert_close(mm.moe_experts(*given), reference.experts(*case), dtype)
        """,
        MOEMESH_ISA=isa,
    )
