"""grouped_matmul, and the scales for each expert."""

import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, assert_close, assert_same_bits, make_case, normal


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, list, mm.pack])
@pytest.mark.parametrize("tokens, each_slot", [(0, False), (1, True), (7, False), (300, True)])
def test_grouped_matmul_matches_float64(rng, dtype, arrange, tokens, each_slot):
    w = normal(rng, 3, 45, 70, dtype=dtype)
    ids = rng.integers(-1, 3, (tokens, 2))
    x = normal(rng, tokens, 3, 70, dtype=dtype)[:, :2] if each_slot else normal(rng, tokens, 70)
    expected = reference.grouped_matmul(x, ids, w)
    assert_close(mm.grouped_matmul(x, ids, arrange(w)), expected, dtype if each_slot else "float32")


def test_grouped_matmul_works_through_several_rounds(rng):
    x = np.broadcast_to(normal(rng, 2500, 1), (2500, 20000))
    w, ids = normal(rng, 2, 3, 20000), rng.integers(-1, 2, (2500, 1))
    expected = reference.grouped_matmul(x[:, :1], ids, w.sum(2, np.float64, keepdims=True))
    assert_close(mm.grouped_matmul(x, ids, w), expected)


def test_grouped_matmul_of_nothing_is_zero():
    y = mm.grouped_matmul(np.ones((2, 0), "f4"), np.zeros((2, 1), "i4"), np.ones((1, 3, 0), "f4"))
    assert_same_bits(y, np.zeros((2, 1, 3), np.float32))


@pytest.mark.parametrize(
    "x, ids, complaint",
    [
        ((4,), np.zeros((4, 2), "i4"), r"x must have shape \[T, in\] or \[T, K, in\]"),
        ((4, 3, 8), np.zeros((4, 2), "i4"), r"ids must have shape \[T, K\] = \[4, 3\]"),
        ((4, 9), np.zeros((4, 2), "i4"), r"w must have shape \[E, out, in\] = \[any, any, 9\]"),
        ((4, 8), np.full((4, 2), 2), r"ids\[0, 0\] must be -1 or in 0..1; got 2"),
    ],
)
def test_grouped_matmul_names_a_mistake(x, ids, complaint):
    with pytest.raises(ValueError, match=f"^grouped_matmul: {complaint}"):
        mm.grouped_matmul(np.ones(x, "f4"), ids, np.ones((2, 5, 8), "f4"))


@pytest.mark.parametrize("weight_input", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_scale_for_each_expert_is_a_scale_on_its_matrix(rng, weight_input, interleaved):
    case = make_case(rng)
    if interleaved:
        both = np.stack([case.gate, case.up], 2)
        case = case._replace(gate=both[:, :, 0], up=both[:, :, 1])
    scales = dict(zip(("gate", "up", "down"), normal(rng, 3, 4), strict=True))
    options = {"up_bias": normal(rng, 4, 256), "down_bias": normal(rng, 4, 64)}
    options["weight_input"] = weight_input
    scaled = {name: getattr(case, name) * each[:, None, None] for name, each in scales.items()}
    actual = mm.moe_experts(*case, **options, **{f"{k}_scale": v for k, v in scales.items()})
    assert_close(actual, reference.experts(*case._replace(**scaled), **options))


def test_a_small_input_weight_keeps_a_huge_projection_finite(rng):
    case = make_case(rng)
    x, weights = np.full_like(case.x, 1e38), case.weights * np.float32(1e-37)
    case = case._replace(x=x, weights=weights, up=np.abs(case.up))
    expected = reference.experts(*case, weight_input=True)
    assert_close(mm.moe_experts(*case, weight_input=True), expected)
