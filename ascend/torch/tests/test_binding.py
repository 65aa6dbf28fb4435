"""The binding against float64: on the emulator from `run`, and on a card from report.sh."""

import os

import numpy as np
import pytest
import torch

import reference

torch.ops.load_library(os.environ["MOEMESH_TEST_NPU_BINDING"])
torch.set_default_device(os.environ.get("MOEMESH_TEST_NPU_DEVICE", "cpu"))
ops = torch.ops.moemesh_npu

T, H, I, E, K = 5, 48, 40, 8, 2  # noqa: E741


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def normal(*shape):
    return (torch.randn(shape) / shape[-1] ** 0.5).bfloat16()


def numbers(value):
    if not torch.is_tensor(value):
        return value
    return (value.cpu().double() if value.is_floating_point() else value.cpu()).numpy()


def expected_of(function, *arguments, **options):
    return function(*map(numbers, arguments), **{k: numbers(v) for k, v in options.items()})


def assert_close(result, expected, share):
    assert np.linalg.norm(numbers(result) - expected) < share * np.linalg.norm(expected)


def held_as(holder, first, down):
    """Views of [E, 2I, H] and [E, H, I] that lie in memory as the holder keeps them."""
    if holder != "transformers":
        first, down = (matrices.mT.contiguous().mT for matrices in (first, down))
    return (*((first[:, ::2], first[:, 1::2]) if holder == "gpt-oss" else first.chunk(2, 1)), down)


def layer(x, router, gate, up, down):
    ids, weights = ops.moe_routing_topk(x, router, K)
    out = ops.moe_expert_ffn(x, ids, gate, up, down, dtype=torch.float32)
    return ops.moe_combine(out, ids, weights, addend=x, dtype=x.dtype)


@pytest.mark.parametrize("router", [lambda: normal(E, H), lambda: normal(H, E).T])
def test_routing(router):
    arguments = torch.randn(T, H).bfloat16(), router(), K
    options = {"score": "sigmoid", "scale": 2.5, "renormalize_epsilon": 0.1, "group_score": "max"}
    options |= {"logit_bias": normal(E), "select_bias": normal(E), "groups": 4, "top_groups": 2}
    ids, weights = ops.moe_routing_topk(*arguments, **options)
    expected_ids, expected_weights = expected_of(reference.routing, *arguments, **options)
    np.testing.assert_array_equal(numbers(ids), expected_ids)
    assert_close(weights, expected_weights, 1e-5)


@pytest.mark.parametrize("holder", ["transformers", "vllm-ascend", "gpt-oss"])
@pytest.mark.parametrize("int8", [False, True])
def test_experts_as_engines_hold_them(holder, int8):
    x, ids = torch.randn(T, H).bfloat16(), torch.randint(-1, E, (T, K), dtype=torch.int32)
    stored = normal(E, 2 * I, H), normal(E, H, I)
    if int8:
        stored = [torch.randint(-127, 128, each.shape, dtype=torch.int8) for each in stored]
    held = dict(zip(("gate", "up", "down"), held_as(holder, *stored), strict=True))
    options = {"alpha": 1.7, "clamp": 1.5, "up_offset": 1.0, "input_weights": 1 + torch.rand(T, K)}
    options |= {f"{name}_bias": normal(*each.shape[:2]) for name, each in held.items()}
    scales, values = {}, []
    for name, each in held.items():
        scales[f"{name}_scale"] = 0.5 + torch.rand(E)
        values.append(each.float() * scales[f"{name}_scale"][:, None, None])
        if int8:
            scales[f"{name}_row_scales"] = (1 + torch.rand(each.shape[:2])) / 800
            values[-1] *= scales[f"{name}_row_scales"][..., None]
    out = ops.moe_expert_ffn(x, ids, *held.values(), **options, **scales)
    expected = expected_of(reference.expert_ffn, x, ids, *values, **options)
    assert_close(out, expected, 2e-2 if int8 else 4e-3)


def test_a_layer_compiles_with_any_number_of_tokens():
    weights = normal(E, H), *held_as("vllm-ascend", normal(E, 2 * I, H), normal(E, H, I))
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, stance in [(3, "default"), (9, "fail_on_recompile"), (0, "default")]:
        x = torch.randn(tokens, H).bfloat16()
        with torch.compiler.set_stance(stance):
            y = compiled(x, *weights)
        assert torch.equal(y, layer(x, *weights))
        ids, factors = expected_of(reference.routing, x, weights[0], K)
        out = reference.expert_ffn(numbers(x), ids, *map(numbers, weights[1:]))
        np.testing.assert_allclose(
            numbers(y), numbers(x) + reference.combine(out, ids, factors), rtol=2**-8, atol=5e-3
        )


def test_opcheck():
    x, ids, up = normal(T, H), torch.randint(E, (T, K)), normal(E, I, H)
    torch.library.opcheck(ops.moe_routing_topk, (x, normal(E, H), K))
    torch.library.opcheck(ops.moe_expert_ffn, (x, ids, None, up, up.mT), {"activation": "relu2"})
    torch.library.opcheck(ops.moe_combine, (normal(T, K, H), ids, normal(T, K)))


def test_wrong_arguments_are_named():
    x, ids = normal(T, H), torch.zeros(T, K, dtype=torch.int32)
    gate, up, down = held_as("gpt-oss", normal(E, 2 * I, H), normal(E, H, I))
    for words, weights, options in [
        ("each of up must follow one of gate", (up, gate, down), {}),
        (r"down must be \[8, 48, 40\]", (gate, up, down.mT), {}),
        (r"up_bias must be \[8, 40\]", (gate, up, down), {"up_bias": normal(I, E)}),
        ("relu2, capped_silu, situ; got tanh", (gate, up, down), {"activation": "tanh"}),
        ("needs a gate", (None, up, down), {"gate_bias": normal(E, I)}),
        ("all tensors must be on", (gate, up, down.to("meta")), {}),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.moe_expert_ffn(x, ids, *weights, **options)
