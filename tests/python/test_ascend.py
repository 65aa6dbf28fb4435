"""The library on the ascend-sim device: the Ascend kernels, on their emulator."""

import json

import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, assert_close, assert_layer_close, make_case, normal, unaligned
from installed import COMMAND, require, run, write_example

SIM = "ascend-sim"
HALVES = ["float16", "bfloat16"]
TINY = (5, 24, 40, 3, 2)


def on_device(case):
    """With the experts in one [E, 3I, H] array."""
    fused = np.concatenate([case.gate, case.up, case.down.swapaxes(1, 2)], axis=1)
    gate, up, down = mm.split_expert_weights(mm.asarray(fused, device=SIM))
    x, ids, weights = (mm.asarray(array, device=SIM) for array in case[:3])
    return case._make([x, ids, weights, gate, up, down])


def without_fallback(op, *arguments, **options):
    with mm.trace() as trace:
        result = op(*arguments, **options)
    assert {(event["backend"], event["fallback"]) for event in trace.events} == {(SIM, False)}
    return result


def in_place(op, x, ids, *arguments, **options):
    """Only the ids may go to the host, where a blocking call checks them."""
    with mm.trace() as trace:
        result = without_fallback(op, x, ids, *arguments, **options)
    assert [event["host_copy_bytes"] for event in trace.events] == [ids.nbytes]
    return result.numpy()


def reason_for_fallback(op, *arguments, **options):
    with mm.trace() as trace:
        result = op(*arguments, **options)
    [event] = trace.events
    assert (event["backend"], event["fallback"]) == ("cpu", True)
    return result, event["fallback_reason"]


@pytest.mark.parametrize("dtype", HALVES)
def test_experts_whole_and_in_steps(rng, dtype):
    case = make_case(rng, x_dtype=dtype, weight_dtype=dtype)
    case.ids[2, 1] = -1
    placed = on_device(case)
    y = without_fallback(mm.moe_experts, *placed)
    assert y.device == SIM
    assert_layer_close(y.numpy(), reference.experts(*case), dtype)
    out = without_fallback(mm.moe_expert_ffn, *placed.ffn_args)
    assert_close(out.numpy(), reference.expert_ffn(*case.ffn_args), dtype)
    y = without_fallback(mm.moe_combine, out, placed.ids, placed.weights)
    assert_layer_close(y.numpy(), reference.experts(*case), dtype)
    y = without_fallback(mm.moe_experts, *placed, weight_input=True)
    assert_close(y.numpy(), reference.experts(*case, weight_input=True), dtype)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"renormalize": False, "scale": 2.5},
        {"score": "sigmoid", "renormalize_epsilon": 0.25},
        {"groups": 2, "top_groups": 2},
        {
            "groups": 8,
            "top_groups": 3,
            "score": "sigmoid",
            "select_bias": np.cos(np.arange(40, dtype="f4")),
        },
        {"groups": 5, "group_score": "max", "logit_bias": np.sin(np.arange(40, dtype="f2"))},
        {"score": "sqrt_softplus"},
    ],
)
@pytest.mark.parametrize("stored_by_column", [False, True])
def test_routing(rng, options, stored_by_column):
    x = normal(rng, 9, 32, dtype="float16")
    router = normal(rng, 40, 32, dtype="float16", deviation=0.2)
    placed = mm.asarray(router, device=SIM)
    if stored_by_column:
        # down is the only transposed view that Python can make of a device array.
        thrice = np.tile(router.T, (1, 3, 1))
        placed = mm.split_expert_weights(mm.asarray(thrice, device=SIM))[2][0]
    ids, weights = without_fallback(mm.moe_routing_topk, x, placed, 4, **options)
    expected_ids, expected_weights = reference.routing(x, router, 4, **options)
    np.testing.assert_array_equal(ids, expected_ids)
    assert_close(weights, expected_weights)


def test_inputs_of_any_form_move_to_the_device(rng):
    case = make_case(rng, TINY, "float16", "float16")
    wide_ids = np.tile(case.ids.astype(np.int64), 2)
    y = without_fallback(
        mm.moe_experts,
        mm.asarray(np.repeat(case.x, 2, axis=0), device=SIM)[::2],
        wide_ids[:, :2],
        case.weights,
        [mm.asarray(matrix, device=SIM) for matrix in case.gate],
        unaligned(case.up),
        case.down,
    )
    np.testing.assert_array_equal(y.numpy(), mm.moe_experts(*on_device(case)).numpy())


@pytest.mark.parametrize("x_dtype", ["float32", "bfloat16"])
def test_x_is_rounded_to_the_dtype_of_the_weights(rng, x_dtype):
    case = make_case(rng, TINY, x_dtype, "float16")
    placed = on_device(case)._replace(x=case.x)
    for op, arguments, expected in [
        (mm.moe_experts, placed, reference.experts(*case)),
        (mm.moe_expert_ffn, placed.ffn_args, reference.expert_ffn(*case.ffn_args)),
    ]:
        result = without_fallback(op, *arguments)
        assert result.dtype == FLOATS[x_dtype]
        np.testing.assert_allclose(reference.f64(result), expected, atol=2e-3, rtol=4e-3)

    large = case.x * FLOATS[x_dtype](1e5)
    y, reason = reason_for_fallback(mm.moe_experts, *placed._replace(x=large))
    assert "does not fit float16" in reason
    assert_close(y, reference.experts(*case._replace(x=large)), x_dtype)
    mm.set_exact_activations(True)
    assert "exact" in reason_for_fallback(mm.moe_experts, *placed)[1]


def test_nothing_overflows_on_the_way_to_a_result_that_fits(rng):
    """SwiGLU gives 102400 and each expert 3276800, and the weighted sum 3200."""
    case = make_case(rng, (1, 32, 32, 1, 1), "float16", "float16")
    case.x[:], case.gate[:], case.up[:], case.down[:], case.weights[:] = 1, 10, 10, 1, 2.0**-10
    assert (without_fallback(mm.moe_experts, *on_device(case)).numpy() == 3200).all()


def test_more_slots_than_one_launch_takes(rng):
    case = make_case(rng, (70, 2, 2, 2, 2), "bfloat16", "bfloat16")
    ids = np.full((70, 256), -1, np.int32)
    ids[:, ::128] = case.ids
    case = case._replace(ids=ids, weights=np.repeat(case.weights, 128, axis=1))
    y = without_fallback(mm.moe_experts, *on_device(case))
    assert_close(y.numpy(), reference.experts(*case), "bfloat16")


def test_empty_inputs(rng):
    case = make_case(rng, TINY, "float16", "float16")
    assert without_fallback(mm.moe_experts, *on_device(case.tokens(slice(0)))).shape == (0, 24)
    for empty in [
        case._replace(ids=case.ids[:, :0], weights=case.weights[:, :0]),
        case._replace(gate=case.gate[:, :0], up=case.up[:, :0], down=case.down[:, :, :0]),
        case.with_matrices(lambda matrices: matrices[:0])._replace(ids=np.full((5, 2), -1)),
    ]:
        y = without_fallback(mm.moe_experts, *on_device(empty))
        np.testing.assert_array_equal(y.numpy(), np.zeros((5, 24)))


@pytest.mark.parametrize("bad", [3, -2, 2**32 + 1])
def test_an_id_out_of_range_is_an_error(rng, bad):
    case = make_case(rng, TINY, "float16", "float16")
    case = case._replace(ids=case.ids.astype(np.int64))
    case.ids[4, 1] = bad
    with pytest.raises(ValueError, match=rf"moe_experts: ids\[4, 1\] .* 0\.\.2; got {bad}"):
        mm.moe_experts(*on_device(case))


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "relu2", "capped_silu", "situ"])
def test_every_expert_option_on_weights_that_lie_apart(rng, activation, gated):
    case = make_case(rng, TINY, "float16", "float16")
    biases = {"up_bias": normal(rng, 3, 40), "down_bias": normal(rng, 3, 24, dtype="float16")}
    if gated:
        biases["gate_bias"] = normal(rng, 3, 40, dtype="bfloat16")
    else:
        case = case._replace(gate=None)
    options = {"activation": activation, "alpha": 1.7, "clamp": 1.5, "up_offset": 1.0}
    placed = [None if array is None else mm.asarray(array, SIM) for array in case]
    placed_biases = {name: mm.asarray(bias, SIM) for name, bias in biases.items()}
    y = in_place(mm.moe_experts, *placed, **options, **placed_biases)
    assert_close(y, reference.experts(*case, **options, **biases), "float16")


@pytest.mark.parametrize("x_dtype", list(FLOATS))
def test_int8_with_the_options_of_gpt_oss(rng, x_dtype):
    case = make_case(rng, x_dtype=x_dtype)
    options = {"alpha": 1.702, "clamp": 2.0, "up_offset": 1.0}
    stored, meant, biases = [], [], {}
    for name in ("gate", "up", "down"):
        values = getattr(case, name)
        scales = np.abs(values).max(2, keepdims=True) / 127
        codes = np.rint(values / scales).astype(np.int8)
        weight = mm.from_blocks(codes, "int8", codes.shape, scales, (1, codes.shape[2]))
        stored.append(mm.asarray(weight, SIM))
        meant.append(codes * reference.f64(scales))
        biases[f"{name}_bias"] = normal(rng, *values.shape[:2], deviation=0.3)
    inputs = [mm.asarray(array, SIM) for array in case[:3]]
    placed_biases = {name: mm.asarray(bias, SIM) for name, bias in biases.items()}
    y = in_place(mm.moe_experts, *inputs, *stored, **options, **placed_biases)
    expected = reference.experts(*case[:3], *meant, **options, **biases)
    assert np.linalg.norm(reference.f64(y) - expected) < 0.015 * np.linalg.norm(expected)
    mm.set_exact_activations(True)
    y, reason = reason_for_fallback(mm.moe_experts, *inputs, *stored, **options, **biases)
    assert "exact" in reason
    assert_close(y.numpy(), expected, x_dtype)


def test_matmul_and_add(rng):
    x, w = normal(rng, 5, 24, dtype="bfloat16"), normal(rng, 70, 24, dtype="bfloat16")
    product = reference.f64(x) @ reference.f64(w).T
    for y in (
        without_fallback(mm.matmul, x, mm.asarray(w, SIM), transpose_y=True),
        without_fallback(mm.matmul, x, mm.asarray(w.T.copy(), SIM)),
    ):
        assert_close(y, product, "bfloat16")
    total = without_fallback(mm.add, mm.asarray(x, SIM), w[:5])
    np.testing.assert_array_equal(total.numpy(), x + w[:5])
    assert "broadcasting" in reason_for_fallback(mm.add, mm.asarray(x, SIM), w[0])[1]


@pytest.mark.parametrize(
    ("experts", "top_k", "words"), [(40, 33, "top_k up to 32"), (1025, 2, "E up to 1024")]
)
def test_routing_past_the_limits_falls_back(rng, experts, top_k, words):
    x, router = normal(rng, 3, 8, dtype="float16"), normal(rng, experts, 8, dtype="float16")
    placed = mm.asarray(router, device=SIM)
    (ids, _), reason = reason_for_fallback(mm.moe_routing_topk, x, placed, top_k)
    assert words in reason
    np.testing.assert_array_equal(ids, reference.routing(x, router, top_k)[0])


def test_ops_and_weights_without_a_kernel_fall_back(rng):
    case = make_case(rng, TINY)
    y, reason = reason_for_fallback(mm.moe_experts, *on_device(case))
    assert "float32 weights" in reason
    assert_close(y.numpy(), reference.experts(*case))
    halves = on_device(make_case(rng, TINY, "float16", "float16"))
    assert "no kernel" in reason_for_fallback(mm.silu, halves.x)[1]


@pytest.mark.parametrize(
    "arguments",
    ["--shape small", "--shape small --format bf16", "MODEL --layer 1 --input x.npy"],
)
def test_the_command(arguments, tmp_path):
    require(COMMAND.exists(), "the moemesh command")
    if "MODEL" in arguments:
        write_example(tmp_path)
    command = [COMMAND, "run", *arguments.split(), "--device", SIM, "--check", "--json"]
    report = json.loads(run(*command, cwd=tmp_path).stdout)
    assert report["check"]["passed"]
    assert report["fallbacks"] == []


def test_the_check_leaves_an_input_past_float16_as_it_is(tmp_path):
    require(COMMAND.exists(), "the moemesh command")
    np.save(tmp_path / "x.npy", 1e5 * np.random.default_rng(0).standard_normal((3, 64), np.float32))
    command = [COMMAND, "run", "--shape", "small", "--format", "q5_0", "--input", "x.npy"]
    report = json.loads(run(*command, "--device", SIM, "--check", "--json", cwd=tmp_path).stdout)
    assert report["check"]["relative_error"] < report["check"]["tolerance"] == 1e-3
    assert "does not fit float16" in report["fallbacks"][0]
