"""Weights with a scale for each group on ascend-sim."""

import json

import ml_dtypes
import numpy as np
import pytest

import moemesh as mm
import reference
from cases import assert_close, make_case
from installed import COMMAND, require, run
from model_files import write_folder
from test_ascend import SIM, in_place, reason_for_fallback, without_fallback

SIZES = (3, 128, 96, 4, 2)


def with_codes(rng, shape, name, block, scale_dtype="f2"):
    """Seeded weights. Scales that cover `block` are given in `scale_dtype`."""
    experts, rows, columns = shape
    grid = experts, -(-rows // block[0]), -(-columns // block[1])
    scales = rng.uniform(1, 2, grid).astype("f2") / (1024 if name == "int8" else 64)
    sides = {"scales": scales.astype(scale_dtype), "block": block}
    if name not in ("int8", "int4_ct"):
        sides["zero_points"] = rng.integers(16, size=grid)
    if name == "int4_reordered":
        groups = np.tile(np.arange(columns) // block[1], (experts, 1))
        sides["groups"] = rng.permuted(groups, axis=1)
    raw = rng.integers(256, size=np.prod(shape) // (1 if name == "int8" else 2), dtype="u1")
    return mm.from_blocks(raw, name, shape, **sides)


def experts_in(rng, case, *form):
    if len(form) == 1:
        return [mm.quantize(values, *form) for values in case[3:]]
    return [with_codes(rng, values.shape, *form) for values in case[3:]]


def expected_of(case, experts):
    return reference.experts(*case[:3], *map(mm.dequantize, experts))


def assert_near(y, expected):
    assert np.linalg.norm(reference.f64(y) - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("tokens", [3, 20])
@pytest.mark.parametrize(
    "form",
    [("int4_ct", (1, 32)), ("int8", (1, 64)), ("int4_zp", (1, 128)), ("int4_reordered", (1, 32))],
    ids=str,
)
def test_the_forms_that_are_read_in_place(rng, form, tokens):
    case = make_case(rng, (tokens, *SIZES[1:]))
    experts = experts_in(rng, case, *form)
    placed = [mm.asarray(array, SIM) for array in (*case[:3], *experts)]
    assert_near(in_place(mm.moe_experts, *placed), expected_of(case, experts))
    later = [placed[0], mm.asarray(case.ids % 3, SIM), placed[2], *(w[1:] for w in placed[3:])]
    expected = expected_of(case._replace(ids=case.ids % 3 + 1), experts)
    assert_near(in_place(mm.moe_experts, *later), expected)

    mm.set_exact_activations(True)
    y, reason = reason_for_fallback(mm.moe_experts, *placed)
    assert "exact" in reason
    assert_close(y.numpy(), expected_of(case, experts))


@pytest.mark.parametrize(
    "form",
    [
        ("q4_0",),
        ("q8_0",),
        ("int4_ct",),
        ("int4_awq", (1, 32)),
        ("int4_zp", (1, 96), "f4"),
        ("int4_zp", (1, 1000)),
        ("int8", (64, 64)),
    ],
    ids=str,
)
def test_other_forms_are_converted(rng, form):
    case = make_case(rng, SIZES)
    experts = experts_in(rng, case, *form)
    y = without_fallback(mm.moe_experts, mm.asarray(case.x, SIM), *case[1:3], *experts)
    assert_near(y.numpy(), expected_of(case, experts))


def test_formats_mix_and_tokens_may_pass_float16(rng):
    case = make_case(rng, SIZES)
    case = case._replace(x=case.x * np.float32(1e6))
    experts = list(map(mm.quantize, case[3:], ["q4_0", "int4_ct", "q8_0"]))
    y = without_fallback(mm.moe_experts, mm.asarray(case.x, SIM), *case[1:3], *experts)
    assert_near(y.numpy(), expected_of(case, experts))


def test_batch_invariant_mode_keeps_to_one_kind_of_core(rng):
    case = make_case(rng, (12, *SIZES[1:]))
    experts = [mm.asarray(w, SIM) for w in experts_in(rng, case, "int4_ct", (1, 32))]
    for invariant in (False, True):
        mm.set_batch_invariant(invariant)
        among_all = mm.moe_experts(*case[:3], *experts)[:1]
        alone = mm.moe_experts(*case.tokens(slice(1))[:3], *experts)
        assert np.array_equal(among_all, alone) == invariant


def test_weights_without_a_kernel_say_so(rng):
    case = make_case(rng, SIZES)
    x = mm.asarray(case.x, SIM)
    for form, words in [
        (("q5_0",), "no Ascend kernel for q5_0 weights"),
        (("mxfp4_hf",), "mxfp4_hf weights stay on the CPU"),
        (("int4_reordered", (1, 32)), "must be on the device already"),
    ]:
        experts = experts_in(rng, case, *form)
        assert words in reason_for_fallback(mm.moe_experts, x, *case[1:3], *experts)[1]
    with pytest.raises(ValueError, match="its groups differ in size"):
        mm.asarray(with_codes(rng, (2, 8, 96), "int4_reordered", (1, 64)), SIM)
    huge = [mm.quantize(values * 1e6, "q4_0") for values in case[3:]]
    with pytest.raises(ValueError, match="does not fit float16"):
        mm.moe_experts(x, *case[1:3], *huge)


@pytest.mark.parametrize("factor", [2.0**-14, 2.0**27])
def test_scales_that_float16_cannot_hold_are_not_rounded(rng, factor):
    case = make_case(rng, SIZES)
    gate, up, down = experts_in(rng, case, "int8", (1, 32), "f4")
    scales = down.scales.numpy() * np.float32(factor)
    experts = gate, up, mm.from_blocks(down.raw(), "int8", down.shape, scales=scales, block=(1, 32))
    y, reason = reason_for_fallback(mm.moe_experts, mm.asarray(case.x, SIM), *case[1:3], *experts)
    assert reason == "the scales of the weights do not fit float16"
    assert np.array_equal(y.numpy(), mm.moe_experts(*case[:3], *experts))


def test_sorted_columns_cannot_be_cut(rng):
    placed = mm.asarray(with_codes(rng, (2, 8, 64), "int4_reordered", (1, 32)), SIM)
    with pytest.raises(ValueError, match="can only be cut at multiples of 64"):
        placed[:, :, :32]


@pytest.mark.parametrize(
    ("scheme", "held_as"),
    [
        ("int4", "int4_ct"),
        ("awq", "int4_zp"),
        ("gptq", "int4_zp"),
        ("gptq of whole rows", "int4_zp"),
        ("reordered gptq", "int4_reordered"),
    ],
)
def test_a_layer_keeps_the_codes_of_its_makers_file(rng, tmp_path, scheme, held_as):
    from test_makers import quantised_layer
    from tiny_layers import MLP, H, K

    config, tensors, values = quantised_layer(rng, scheme)
    layer = mm.MoeLayer.load(write_folder(tmp_path, config, tensors), device=SIM)
    assert {(matrix.dtype, matrix.device) for matrix in layer.spec.experts} == {(held_as, SIM)}
    assert layer.spec.nbytes < 1.2 * sum(tensor.nbytes for tensor in tensors.values())
    x = rng.standard_normal((2, H)).astype("f2")
    y = without_fallback(layer, mm.asarray(x.astype("f4"), SIM))
    routing = reference.routing(x, tensors[MLP + "gate.weight"].astype("f2"), K)
    assert_near(y.numpy(), reference.experts(x, *routing, *values))


@pytest.mark.parametrize(("tiny", "held_as"), [(".0.down", "int4_ct"), (".down", "float16")])
def test_a_layer_is_expanded_if_its_scales_would_underflow(rng, tmp_path, tiny, held_as):
    """One expert that is all but dead must not cost the layer four times the memory."""
    from test_makers import quantised_layer

    config, tensors, _ = quantised_layer(rng, "int4")
    for name, scales in tensors.items():
        if name.endswith(f"{tiny}_proj.weight_scale"):
            tensors[name] = np.asarray(scales).astype("f4") * np.float32(1e-4)
        elif name.endswith("weight_scale"):
            tensors[name] = np.asarray(scales).astype("f4")
    layer = mm.MoeLayer.load(write_folder(tmp_path, config, tensors), device=SIM)
    assert {matrix.dtype for matrix in layer.spec.experts} == {held_as}


def test_a_bfloat16_router_costs_groups_no_accuracy(rng, tmp_path):
    from test_makers import quantised_layer
    from tiny_layers import MLP, H, K

    config, tensors, values = quantised_layer(rng, "int4")
    router = tensors[MLP + "gate.weight"] = tensors[MLP + "gate.weight"].astype(ml_dtypes.bfloat16)
    layer = mm.MoeLayer.load(write_folder(tmp_path, config, tensors), device=SIM)
    x = rng.standard_normal((4, H), "f4")
    assert_near(layer(x), reference.experts(x, *reference.routing(x, router, K), *values))


@pytest.mark.parametrize("name", ["q4_0", "q8_0"])
def test_the_command_holds_them_to_the_bound_of_float16(name):
    require(COMMAND.exists(), "the moemesh command")
    command = [COMMAND, "run", "--shape", "small", "--format", name, "--device", SIM]
    report = json.loads(run(*command, "--check", "--json").stdout)
    assert report["check"]["relative_error"] < report["check"]["tolerance"] == 1e-3
    assert report["fallbacks"] == []
