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


def in_fractals(matrices):
    """What vllm-ascend makes of its [E, in, out]."""
    if matrices.device.type != "cpu":
        import torch_npu

        torch.npu.config.allow_internal_format = True
        return torch_npu.npu_format_cast(matrices, 29)
    strip = 32 // matrices.element_size()
    stored = matrices.unflatten(2, (-1, strip)).unflatten(1, (-1, 16)).permute(0, 3, 1, 2, 4)
    stored = stored.contiguous()
    torch.ops.npu_stand_in.mark_as_fractals(stored)
    return stored.view(matrices.shape)


def test_the_int8_experts_of_vllm_ascend_in_the_format_nz():
    x, ids = torch.randn(T, 64).bfloat16(), torch.randint(E - 1, (T, K))
    w13 = torch.randint(-127, 128, (E, 64, 2 * 96), dtype=torch.int8)
    w2 = torch.randint(-127, 128, (E, 96, 64), dtype=torch.int8)
    sizes = {"gate": 96, "up": 96, "down": 64}
    scales = {f"{name}_row_scales": (1 + torch.rand(E - 1, n)) / 800 for name, n in sizes.items()}

    def experts(first, down):
        return ops.moe_expert_ffn(x, ids, *first.mT[1:].chunk(2, 1), down.mT[1:], **scales)

    assert torch.equal(experts(in_fractals(w13), in_fractals(w2)), experts(w13, w2))
    for first in (
        in_fractals(w13.mT.contiguous()).mT,
        in_fractals(w13.repeat(1, 1, 2))[..., 16:208],
        in_fractals(w13.repeat(1, 2, 1))[:, 64:],
        in_fractals(w13.bfloat16()),
    ):
        with pytest.raises(ValueError, match="up in FRACTAL_NZ must be the transpose of int8"):
            experts(first, w2)


def quantised(rows, columns, kind, group):
    """Codes, their other arguments, and the values that they mean."""
    shape = E, rows, columns // group
    parts = {"group_scales": ((1 + torch.rand(shape)) / (900 if kind == "q8_0" else 60)).half()}
    groups = (torch.arange(columns) // group).repeat(E, 1)
    if kind == "act-order":
        groups = groups.gather(1, torch.rand(E, columns).argsort(1))
        parts["order"] = groups.argsort(1)
    each = groups[:, None].expand(E, rows, columns)
    scales = parts["group_scales"].float().gather(2, each)
    if kind == "q8_0":
        codes = torch.randint(-128, 128, each.shape, dtype=torch.int8)
        return codes, parts, codes * scales
    codes, zeros = torch.randint(16, each.shape), torch.randint(16, shape)
    values = (codes - (8 if kind == "q4_0" else zeros.gather(2, each))) * scales
    if kind != "q4_0":
        parts["zero_points"] = zeros.to(torch.int8)
    if kind == "act-order":
        codes = codes.gather(2, parts["order"][:, None].expand_as(codes))
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8), parts, values


def quantised_experts(kind, group=32):
    """Gate and up are the halves of one tensor."""
    first, parts, first_values = quantised(2 * 64, 128, kind, group)
    down, down_parts, down_values = quantised(128, 64, kind, group)
    options = {f"down_{name}": part for name, part in down_parts.items()} | {"group_size": group}
    for name, part in parts.items():
        halves = (part, part) if name == "order" else part.chunk(2, 1)
        options[f"gate_{name}"], options[f"up_{name}"] = halves
    return (*first.chunk(2, 1), down), options, (*first_values.chunk(2, 1), down_values)


@pytest.mark.parametrize("cores", ["cube", "vector"])
@pytest.mark.parametrize(
    ("kind", "group"), [("q4_0", 32), ("q8_0", 32), ("awq", 64), ("act-order", 32)]
)
def test_experts_with_a_scale_for_each_group(kind, group, cores):
    x, ids = torch.randn(T, 128).bfloat16(), torch.randint(-1, E, (T, K))
    codes, options, values = quantised_experts(kind, group)
    bias = {"up_bias": normal(E, 64)}
    out = ops.moe_expert_ffn(x, ids, *codes, **options, **bias, cores=cores, dtype=torch.float32)
    assert_close(out, expected_of(reference.expert_ffn, x, ids, *values, **bias), 1e-3)


@pytest.mark.parametrize("place", [-(2**31), -1, 64, 2**31 - 1])
def test_an_order_that_leaves_the_row_gives_nan(place):
    codes, options, _ = quantised_experts("act-order")
    options["down_order"][1, 5] = place
    out = ops.moe_expert_ffn(normal(1, 128), torch.tensor([[0, 1]]), *codes, **options)
    assert out[0, 0].isfinite().all()
    assert out[0, 1].isnan().all()


def test_wrong_groups_are_named():
    x, ids = normal(T, 128), torch.zeros(T, K, dtype=torch.int32)
    codes, right, _ = quantised_experts("awq")
    scales, zero_points = right["up_group_scales"], right["up_zero_points"]
    for words, wrong in [
        ("group_size must be 32, 64 or 128; got 16", {"group_size": 16}),
        (r"up_group_scales must be \[8, 64, 2\]", {"group_size": 64}),
        ("up_group_scales must be Half", {"up_group_scales": scales.bfloat16()}),
        ("contiguous for each expert", {"up_group_scales": scales.mT.contiguous().mT}),
        ("must have the strides of its group scales", {"up_zero_points": zero_points.clone()}),
        ("down must have group scales", {"down_group_scales": None}),
        ("need up_group_scales", {"up_group_scales": None}),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.moe_expert_ffn(x, ids, *codes, **(right | wrong))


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
