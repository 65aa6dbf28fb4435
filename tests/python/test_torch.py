"""moemesh.torch, against torch's autograd on the ops' definitions in float64."""

import gc

import pytest

import autograd
import moemesh as mm
from cases import require, run_python

torch = require("torch")
ops = require("moemesh.torch")
# The import has moved every op to torch's threads, but other tests are about the library's own.
mm.use_openmp_threads(False)

F = torch.nn.functional
T, H, WIDTH, E, K = 7, 32, 64, 4, 2
IDS = torch.tensor([[0, 1], [3, -1], [1, 1], [-1, -1], [0, 3], [1, 0], [3, 1]])
SHAPES = {
    "x": (T, H),
    "weights": (T, K),
    "expert_out": (T, K, H),
    "router": (E, H),
    "logit_bias": (E,),
    "gate": (E, WIDTH, H),
    "up": (E, WIDTH, H),
    "down": (E, H, WIDTH),
    "w": (E, WIDTH, H),
    "y": (WIDTH, H),
    "gate_bias": (E, WIDTH),
    "up_bias": (E, WIDTH),
    "down_bias": (E, H),
    "gate_scale": (E,),
    "up_scale": (E,),
    "down_scale": (E,),
}
MATRICES = {"gate", "up", "down", "w", "y", "router"}


def plain_routing(*arguments, **options):
    ids, weights = autograd.routing(*arguments, **options)
    return torch.from_numpy(ids.copy()), weights


PLAIN = {
    "moe_experts": autograd.experts,
    "moe_expert_ffn": autograd.expert_ffn,
    "moe_combine": autograd.combine,
    "moe_routing_topk": plain_routing,
    "grouped_matmul": autograd.grouped_matmul,
    "matmul": lambda x, y, transpose_y: x @ y.T,
}
OSS = {"alpha": 1.702, "clamp": 0.5, "up_offset": 1.0}
SMALL = "gate_bias up_bias down_bias gate_scale up_scale down_scale"
# The op, its trained tensors, its frozen ones, and its other arguments.
CASES = {
    "experts": ("moe_experts", "x weights gate up down", "", {"ids": IDS}),
    "experts-constant-options": (
        "moe_experts",
        "x weights gate up down",
        SMALL,
        {"ids": IDS, **OSS},
    ),
    "experts-options": ("moe_experts", f"x weights gate up down {SMALL}", "", {"ids": IDS, **OSS}),
    "experts-only-down": ("moe_experts", "down", "x weights gate up", {"ids": IDS}),
    "experts-gateless": (
        "moe_experts",
        "x weights up down",
        "",
        {"ids": IDS, "gate": None, "activation": "relu2"},
    ),
    "experts-weighted-input": (
        "moe_experts",
        "x weights down_bias",
        "gate up down",
        {"ids": IDS, "weight_input": True, "activation": "gelu_tanh"},
    ),
    "ffn": ("moe_expert_ffn", "x gate up down", "", {"ids": IDS}),
    "ffn-gateless-bias": (
        "moe_expert_ffn",
        "x up_bias",
        "up down",
        {"ids": IDS, "gate": None, "activation": "relu2", "clamp": 0.5, "up_offset": 0.25},
    ),
    "combine": ("moe_combine", "expert_out weights", "", {"ids": IDS}),
    "routing": ("moe_routing_topk", "x router", "", {"top_k": K}),
    **{
        f"routing-bias-{score}": (
            "moe_routing_topk",
            "x router logit_bias",
            "",
            {"top_k": K, "score": score, "scale": 2.5, "renormalize": score != "softmax"},
        )
        for score in ("softmax", "sigmoid", "sqrt_softplus")
    },
    "grouped": ("grouped_matmul", "x w", "", {"ids": IDS}),
    "matmul": ("matmul", "x y", "", {"transpose_y": True}),
}


def arguments_of(case, dtype=torch.float32):
    _, trained, frozen, others = CASES[case]
    torch.manual_seed(0)
    return others | {
        name: (torch.randn(SHAPES[name]) * (0.2 if name in MATRICES else 1))
        .to(dtype)
        .requires_grad_(name in trained.split())
        for name in f"{trained} {frozen}".split()
    }


def value_and_gradients(function, arguments):
    result = function(**arguments)
    result = result[-1] if isinstance(result, tuple) else result
    trained = [one for one in arguments.values() if getattr(one, "requires_grad", False)]
    direction = torch.arange(result.numel()).view(result.shape).remainder(5) - 1.5
    return [result, *torch.autograd.grad(result, trained, direction.to(result.dtype))]


def in_float64(value):
    if isinstance(value, mm.Tensor):
        return torch.from_numpy(mm.dequantize(value)).double()
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().double().requires_grad_(value.requires_grad)
    return value


def check(function, op, arguments, bound=2e-5):
    wide = {name: in_float64(value) for name, value in arguments.items()}
    expected = value_and_gradients(PLAIN[op], wide)
    for found, wanted in zip(value_and_gradients(function, arguments), expected, strict=True):
        assert (found - wanted).norm() < bound * wanted.norm()


@pytest.mark.parametrize("case", CASES)
def test_gradients(case):
    op = CASES[case][0]
    check(getattr(ops, op), op, arguments_of(case))


@pytest.mark.parametrize("case", ["experts", "experts-weighted-input", "grouped", "matmul"])
def test_gradients_in_bfloat16(case):
    op = CASES[case][0]
    check(getattr(ops, op), op, arguments_of(case, torch.bfloat16), 2e-2)


@pytest.mark.parametrize("case", [case for case in CASES if case != "experts-only-down"])
@pytest.mark.parametrize("held", [MATRICES, {"up"}], ids=["all", "up"])
def test_the_librarys_tensors_are_constants(case, held):
    op, arguments = CASES[case][0], arguments_of(case)
    for name in held & arguments.keys():
        if arguments[name] is not None:
            arguments[name] = mm.pack(mm.quantize(arguments[name], "q4_0"))
    if "down_scale" in arguments:
        arguments["down_scale"] = mm.asarray(arguments["down_scale"])
    mm.set_exact_activations(True)
    check(getattr(ops, op), op, arguments)


@pytest.mark.parametrize(
    "case",
    ["experts", "experts-weighted-input", "ffn", "combine", "routing", "grouped", "matmul"],
)
def test_opcheck(case):
    op = getattr(torch.ops.moemesh, CASES[case][0]).default
    assert set(torch.library.opcheck(op, (), arguments_of(case)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", ["experts", "experts-options", "ffn", "grouped"])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_a_weight_may_be_a_list(case, compiled):
    op = CASES[case][0]

    def with_lists(**given):
        lists = {name: list(given[name]) for name in given if name in MATRICES or "bias" in name}
        return getattr(ops, op)(**given | lists)

    torch.compiler.reset()
    function = torch.compile(with_lists, backend="eager", fullgraph=True)
    check(function if compiled else with_lists, op, arguments_of(case))


def test_a_list_is_not_copied_and_trains_in_part():
    x, frozen, trained = torch.ones(2, H), torch.ones(3, H), torch.ones(3, H, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda t: t):
        y = ops.grouped_matmul(x, torch.tensor([[1], [1]]), [frozen, trained])
    assert list(map(id, kept[-2:])) == [id(frozen), id(trained)]
    y.sum().backward()
    assert torch.equal(trained.grad, torch.full((3, H), 2.0))


@pytest.mark.parametrize("case", ["experts", "ffn", "grouped", "matmul", "routing", "combine"])
def test_autocast_lowers_the_products(case):
    op, arguments = CASES[case][0], arguments_of(case)
    is_product = case not in ("routing", "combine")
    with torch.autocast("cpu", torch.bfloat16):
        dtypes = [
            value_and_gradients(getattr(library, op), arguments)[0].dtype for library in (ops, mm)
        ]
        check(getattr(ops, op), op, arguments, 2e-2 if is_product else 2e-5)
    assert dtypes == [torch.bfloat16 if is_product else torch.float32, torch.float32]


def test_a_compiled_layer_follows_its_weights_and_its_tokens():
    def layer(experts, routing, x, router, gate, up, down):
        return experts(x, *routing(x, router, K), gate=gate, up=up, down=down)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    mm.set_exact_activations(True)
    for tokens in (T, 3):
        arguments = {name: torch.randn(SHAPES[name]) / 4 for name in ("gate", "up", "down")}
        arguments = {name: mm.quantize(value, "q8_0") for name, value in arguments.items()}
        arguments["x"] = torch.randn(tokens, H, requires_grad=True)
        arguments["router"] = torch.randn(E, H, requires_grad=True)
        found = value_and_gradients(
            lambda **given: compiled(ops.moe_experts, ops.moe_routing_topk, **given), arguments
        )
        expected = value_and_gradients(
            lambda **given: layer(autograd.experts, plain_routing, **given),
            {name: in_float64(value) for name, value in arguments.items()},
        )
        for one, other in zip(found, expected, strict=True):
            assert (one - other).norm() < 1e-4 * other.norm()


def test_only_the_inputs_are_kept_and_checkpointing_runs_the_experts_once():
    arguments, kept = arguments_of("experts"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda t: t):
        ops.moe_experts(**arguments)
    assert {id(one) for one in kept} == {id(one) for one in arguments.values()}

    with mm.trace() as trace:
        check(
            lambda **given: torch.utils.checkpoint.checkpoint(
                ops.moe_experts, **given, use_reentrant=False
            ),
            "moe_experts",
            arguments,
        )
    assert [event["op"] for event in trace.events].count("moe_experts") == 1


def test_a_weight_lives_until_the_backward_pass():
    x, weight = torch.ones(2, H, requires_grad=True), torch.randn(3, H)
    y = ops.matmul(x, mm.pack(weight), transpose_y=True)
    gc.collect()
    y.sum().backward()
    assert torch.allclose(x.grad[0], weight.sum(0), atol=1e-6)


def test_mistakes():
    arguments = arguments_of("experts")
    for change, words in [
        ({"out": torch.empty(T, H)}, "moe_experts: there is no argument 'out'"),
        ({"x": arguments["x"].detach().numpy()}, "x must be a torch tensor; got ndarray"),
        ({"ids": IDS + E}, "must be -1 or in 0..3"),
        ({"activation": "tanh"}, "activation"),
    ]:
        with pytest.raises(ValueError, match=words):
            ops.moe_experts(**arguments | change)

    y = ops.moe_experts(**arguments)
    [first] = torch.autograd.grad(y.sum(), arguments["x"], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()
    arguments["up"].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_it_needs_no_transformers():
    code = "import sys, moemesh.torch; print('transformers' in sys.modules)"
    assert run_python(code).strip() == "False"


@pytest.mark.parametrize("op", ["attention", "rope", "take_rows", "set_rows", "causal_conv"])
def test_an_op_without_a_gradient_is_traced_and_refuses_a_backward_pass(op):
    x, rows = torch.randn(2, 4, 8, requires_grad=True), torch.tensor([1, 0])
    arguments = {
        "attention": (x, x[:, :2], x[:, :2, :3]),
        "rope": (x, rows, torch.ones(3)),
        "take_rows": (x, rows[:1]),
        "set_rows": (x, rows, x),
        "causal_conv": (x, torch.ones(8, 3), torch.ones(2, 8, 2)),
    }[op]
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(getattr(torch.ops.moemesh, op).default, arguments, test_utils=checks)
    result = getattr(mm, op)(*arguments)
    with pytest.raises(RuntimeError, match=f"moemesh.{op}.* no autograd formula"):
        (result[0] if isinstance(result, tuple) else result).sum().backward()
