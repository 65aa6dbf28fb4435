import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, assert_close, normal, unaligned

SCORES = ["softmax", "sigmoid", "sqrt_softplus"]


def inputs(rng, tokens=19, hidden=45, experts=24, x_dtype="float32", weight_dtype="float32"):
    return (
        normal(rng, tokens, hidden, dtype=x_dtype),
        normal(rng, experts, hidden, dtype=weight_dtype, deviation=hidden**-0.5),
    )


def check(x, router, top_k, given_router=None, **options):
    given_router = router if given_router is None else given_router
    ids, weights = mm.moe_routing_topk(x, given_router, top_k, **options)
    expected_ids, expected_weights = reference.routing(x, router, top_k, **options)
    assert ids.dtype == np.int32
    np.testing.assert_array_equal(ids, expected_ids)
    assert_close(weights, expected_weights)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.parametrize("biases", ["", "logit_bias", "select_bias", "logit_bias select_bias"])
def test_scores_and_biases(rng, score, renormalize, biases):
    options = {name: normal(rng, 24, deviation=0.3) for name in biases.split()}
    check(*inputs(rng), 4, score=score, renormalize=renormalize, scale=2.5, **options)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("group_score", ["top2", "max"])
@pytest.mark.parametrize(
    "groups, top_groups, top_k", [(4, 2, 5), (8, 1, 3), (3, 3, 24), (24, 5, 4)]
)
def test_groups(rng, score, group_score, groups, top_groups, top_k):
    # A bias that makes scores negative shows whether dropped groups count as 0 or as -inf.
    bias = normal(rng, 24, deviation=0.2) - 2
    options = {"groups": groups, "top_groups": top_groups, "group_score": group_score}
    check(*inputs(rng), top_k, score=score, select_bias=bias, **options)


@pytest.mark.parametrize("hidden", [1024, 1100, 2880])
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, mm.pack])
def test_a_deep_router_is_summed_in_parts(rng, hidden, arrange):
    x, router = inputs(rng, hidden=hidden, experts=40, weight_dtype="bfloat16")
    check(x, router, 3, given_router=arrange(router))
    check(np.asfortranarray(x)[:2], router, 3, given_router=arrange(router))


@pytest.mark.parametrize("arrange", [np.asarray, mm.pack])
def test_parts_that_overflow_and_cancel(arrange):
    x = np.full((1, 1024), 2.0**120, np.float32)
    router = np.zeros((2, 1024), np.float32)
    router[0] = np.repeat([1, -1], 512)
    check(x, router, 2, given_router=arrange(router))


def test_renormalize_epsilon(rng):
    check(*inputs(rng), 2, score="sigmoid", renormalize_epsilon=0.25)


@pytest.mark.parametrize("x_dtype", FLOATS)
@pytest.mark.parametrize("weight_dtype", FLOATS)
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, unaligned, list, mm.pack])
def test_dtypes_and_arrangements(rng, x_dtype, weight_dtype, arrange):
    x, router = inputs(rng, x_dtype=x_dtype, weight_dtype=weight_dtype)
    bias = normal(rng, 48, dtype=weight_dtype)[::2]
    check(x, router, 3, given_router=arrange(router), logit_bias=bias)


@pytest.mark.parametrize(
    "tokens, hidden, experts, top_k",
    [(0, 8, 4, 2), (1, 1, 1, 1), (3, 7, 60, 60), (130, 96, 512, 10), (2100, 16, 9, 2)],
)
def test_sizes(rng, tokens, hidden, experts, top_k):
    check(*inputs(rng, tokens, hidden, experts), top_k)


@pytest.mark.parametrize("score", SCORES)
def test_large_logits_do_not_overflow(score):
    logits = np.array([[300, -300, 100, 299], [-90, -3, -80, -1]], np.float32)
    ids, weights = mm.moe_routing_topk(logits, np.eye(4, dtype=np.float32), 1, score=score)
    assert ids.tolist() == [[0], [3]]
    np.testing.assert_allclose(weights, 1, rtol=1e-6)


def test_tied_groups_go_to_the_lower_id():
    x, router = np.zeros((1, 4), np.float32), np.ones((8, 4), np.float32)
    ids, _ = mm.moe_routing_topk(x, router, 4, groups=4, top_groups=2)
    assert ids.tolist() == [[0, 1, 2, 3]]
