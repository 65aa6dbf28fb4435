"""mm's own functions and MoeLayer on torch tensors that autograd or a tracer is following. Run as
a script, this file is one of two ranks."""

import copy
import io
import sys

import numpy as np
import pytest

import moemesh as mm
from model_files import relative_error
from test_dist_mpi import mpirun
from test_torch import CASES, PLAIN, F, arguments_of, check, in_float64, ops, value_and_gradients
from tiny_families import LAYER, VARIANTS, H, block_of, tiny_model, torch

forward_ad = torch.autograd.forward_ad
ROW, MATRIX = (6,), (4, 6)
# The call, what it means in torch, and the shapes of its arguments.
GENERAL = {
    "add": (mm.add, torch.add, MATRIX, ROW),
    "subtract": (mm.subtract, torch.sub, ROW, MATRIX),
    "multiply": (mm.multiply, torch.mul, MATRIX, ROW),
    "divide": (mm.divide, torch.div, MATRIX, ROW),
    "by-a-number": (lambda x: mm.multiply(x, 3), lambda x: 3 * x, MATRIX),
    "by-numpy": (lambda x: mm.divide(x, np.full(6, 2, "f4")), lambda x: x / 2, MATRIX),
    "by-keyword": (lambda x, y: mm.add(y=y, x=x), torch.add, MATRIX, ROW),
    "silu": (mm.silu, F.silu, MATRIX),
    "swiglu": (mm.swiglu, lambda gate, up: F.silu(gate) * up, ROW, MATRIX),
    "softmax": (lambda x: mm.softmax(x, 0), lambda x: x.softmax(0), MATRIX),
    "rms_norm": (mm.rms_norm, lambda x, w: F.rms_norm(x, ROW, w, 1e-6), MATRIX, ROW),
    "rms_norm-alone": (mm.rms_norm, lambda x: F.rms_norm(x, ROW, eps=1e-6), MATRIX),
    "topk": (lambda x: mm.topk(x, 2)[0], lambda x: x.topk(2)[0], MATRIX),
    "sum": (mm.sum, torch.sum, MATRIX),
    "mean": (lambda x: mm.mean(x, 1, True), lambda x: x.mean(1, True), MATRIX),
    "transpose": (lambda x: mm.transpose(x, (1, 0)), torch.t, MATRIX),
    "reshape": (lambda x: mm.reshape(x, [0, -1, 2]), lambda x: x.view(4, 3, 2), MATRIX),
    "list": (lambda x, y: mm.sum([x, y], 0), torch.add, MATRIX, MATRIX),
    "dequantize": (mm.dequantize, torch.clone, MATRIX),
    "split": (lambda w: mm.split_expert_weights(w)[2], lambda w: w[:, 4:].mT, (2, 6, 4)),
}


def inputs_of(case):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in GENERAL[case][2:]]


def results_of(function, inputs):
    named = {str(index): one for index, one in enumerate(inputs)}
    return value_and_gradients(lambda **given: function(*given.values()), named)


def assert_all_close(found, expected, bound=2e-5):
    for one, other in zip(found, expected, strict=True):
        assert one.shape == other.shape
        assert relative_error(one.detach(), other.detach()) < bound


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def test_every_op_with_a_gradient_has_a_case():
    tested = {case[0] for case in CASES.values()} | GENERAL.keys()
    assert {name for name in dir(mm) if hasattr(mm, f"{name}_grad")} <= tested


@pytest.mark.parametrize("case", GENERAL)
def test_gradients_of_the_general_ops(case):
    ours, plain, *_ = GENERAL[case]
    inputs = inputs_of(case)
    assert_all_close(results_of(ours, inputs), results_of(plain, inputs))
    with torch.no_grad():
        unfollowed = ours(*inputs)
    assert torch.equal(ours(*inputs), unfollowed)


@pytest.mark.parametrize("case", CASES)
def test_gradients_of_the_moe_ops(case):
    op, arguments = CASES[case][0], arguments_of(case)
    check(getattr(mm, op), op, arguments)
    if op == "moe_experts":
        check(lambda **given: mm.submit_moe_experts(**given).result(), op, arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", GENERAL)
@pytest.mark.parametrize("tracer", ["jit", "export"])
def test_a_trace_follows_its_inputs(case, tracer):
    ours, plain, *_ = GENERAL[case]
    inputs = inputs_of(case)
    examples = tuple(torch.ones(one.shape) for one in inputs)
    if tracer == "jit":
        traced = torch.jit.trace(Calls(ours), examples, check_trace=False)
    else:
        traced = torch.export.export(Calls(ours), examples).module()
    assert_all_close(results_of(traced, inputs), results_of(plain, inputs))


def tangent_of(function, inputs):
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(one.shape, generator=generator).to(one.dtype) for one in inputs]
    return torch.func.jvp(function, tuple(inputs), tuple(directions))


@pytest.mark.parametrize("case", GENERAL)
def test_tangents_of_the_general_ops(case):
    ours, plain, *_ = GENERAL[case]
    assert_all_close(tangent_of(ours, inputs_of(case)), tangent_of(plain, inputs_of(case)))


@pytest.mark.parametrize("case", CASES)
def test_tangents_of_the_moe_ops(case):
    op, names, arguments = CASES[case][0], CASES[case][1].split(), arguments_of(case)
    wide = {name: in_float64(value) for name, value in arguments.items()}

    def last(result):
        return result[-1] if isinstance(result, tuple) else result

    def ours(*inputs):
        return last(getattr(mm, op)(**arguments | dict(zip(names, inputs, strict=True))))

    inputs = [arguments[name] for name in names]
    # A tangent of the oracle from reverse mode alone, along the same directions.
    expected = torch.autograd.functional.jvp(
        lambda *inputs: last(PLAIN[op](**wide | dict(zip(names, inputs, strict=True)))),
        tuple(wide[name] for name in names),
        tuple(one.double() for one in tangent_of(lambda *inputs: inputs, inputs)[1]),
    )
    assert_all_close(tangent_of(ours, inputs), expected)


@pytest.mark.parametrize("grad_mode", [True, False])
def test_every_way_into_forward_mode(grad_mode):
    x, w = torch.randn(2, 4, 4)
    packed = mm.pack(w)

    def ours(x):
        return torch.ops.moemesh.matmul(mm.softmax(ops.matmul(x, packed, transpose_y=True)), x)

    def derivatives(function):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.clone().requires_grad_(), w)
            tangent = forward_ad.unpack_dual(function(dual)).tangent
        second = tangent_of(lambda x: tangent_of(function, [x])[1], [x])[1]
        return tangent, second, torch.func.jacfwd(function)(x)

    with torch.set_grad_enabled(grad_mode):
        assert_all_close(derivatives(ours), derivatives(lambda x: (x @ w.T).softmax(1) @ x))


def test_a_gradient_has_no_tangent():
    x = torch.randn(4, requires_grad=True)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones(4))
        for call in (lambda: mm.silu(dual).sum().backward(), lambda: mm.silu_grad(dual, x)):
            with pytest.raises(NotImplementedError, match="forward-mode derivatives of gradients"):
                call()
        with pytest.raises(ValueError, match="has a tangent, and none can pass through out="):
            mm.silu(dual, out=torch.empty(4))
    with pytest.raises(RuntimeError):
        torch.func.hessian(lambda x: mm.silu(x).sum())(x)


def test_where_there_is_no_gradient():
    x, mesh = torch.ones(2, 2, requires_grad=True), mm.ProcessMesh(1)
    spread = mm.shard_tensor(x.detach(), mesh, [mm.Shard(0)])
    for call in (
        lambda: mm.add(x, x, out=torch.empty(2, 2)),
        lambda: mm.shard_tensor(x, mesh, [mm.Shard(0)]),
        lambda: mm.from_local(x, mesh, [mm.Shard(0)], x.shape),
        lambda: mm.matmul(x, spread),
        lambda: spread * x,
    ):
        with pytest.raises(ValueError, match="requires a gradient, and none can pass"):
            call()
        with torch.no_grad():
            call()
    x_grad, y_grad = mm.matmul_grad(x, x, x, frozen=True)
    assert (x_grad.tolist(), y_grad) == ([[2, 2], [2, 2]], None)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        x_grad.sum().backward()


def of_block(parts):
    def run(x):
        outputs = [part(x.clone()) for part in parts]
        return sum((out[0] if isinstance(out, tuple) else out).reshape(x.shape) for out in outputs)

    return run


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "kimi-k2"])
def test_a_layer_of_every_family(name, tmp_path):
    model, _, x, _ = tiny_model(name)
    model.save_pretrained(tmp_path)
    layer, x = mm.MoeLayer.load(tmp_path, LAYER), torch.tensor(x, requires_grad=True)
    found = results_of(layer, [x])
    assert_all_close(found, results_of(of_block(block_of(model)), [x]), 1e-4)
    assert torch.equal(found[0], layer(x.detach()))
    direction = torch.arange(x.numel()).view(x.shape).remainder(5) - 1.5
    tangent = torch.func.jvp(layer, (x,), (found[1],))[1]
    assert (tangent * direction).sum().item() == pytest.approx(found[1].square().sum().item(), 1e-3)


@pytest.mark.filterwarnings("ignore:.*(jit|trace)")
def test_a_layers_other_calls(tmp_path):
    model, _, x, _ = tiny_model("qwen3")
    model.save_pretrained(tmp_path)
    layer, x = mm.MoeLayer.load(tmp_path, LAYER), torch.tensor(x, requires_grad=True)
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(Calls(layer), torch.ones(x.shape), check_trace=False), file)
    for call in (
        lambda x: layer.experts(x, *layer.route(x)),
        lambda x: layer.submit(x=x).result(),
        lambda x: layer.submit_experts(x, *layer.route(x)).result(),
        torch.jit.load(io.BytesIO(file.getvalue())),
    ):
        assert_all_close(results_of(call, [x]), results_of(of_block(block_of(model)), [x]))
    assert layer(x[:0]).shape == x[:0].shape
    with pytest.raises(ValueError, match=rf"MoeLayer: x must be .*{H}"):
        layer(x[..., 1:])
    with pytest.raises(ValueError, match="leading dims of x"):
        layer.experts(x, *layer.route(x[:1]))


def test_a_layer_that_routes_by_token_id(tmp_path):
    model = copy.deepcopy(tiny_model("deepseek-v4")[0])
    block = model.model.layers[0].mlp
    torch.manual_seed(1)
    for weight in block.parameters():
        weight.data.normal_(std=0.3)
    model.save_pretrained(tmp_path)
    x, token_ids = torch.randn(2, 5, H, requires_grad=True), torch.randint(16, (2, 5))
    layer = mm.MoeLayer.load(tmp_path)
    assert_all_close(*(results_of(lambda x, f=f: f(x, token_ids), [x]) for f in (layer, block)))
    for given, words in [
        (None, "needs token_ids"),
        (token_ids - 16, r"must be in 0\.\.15"),
        (token_ids[0], "leading dims of x"),
    ]:
        with pytest.raises(ValueError, match=words):
            layer(x, given)


def test_a_layer_on_a_mesh(tmp_path):
    tiny_model("qwen2")[0].save_pretrained(tmp_path)
    assert mpirun(2, sys.executable, __file__, tmp_path).stdout.count("finished") == 2


def run_rank(folder):
    torch.manual_seed(0)
    x = torch.randn(2, 5, H, requires_grad=True)
    expected = results_of(mm.MoeLayer.load(folder, LAYER), [x])
    for plan in ("ep", "ep-a2a", "tp"):
        layer = mm.MoeLayer.load(folder, LAYER, pack=False, mesh=mm.ProcessMesh(2), plan=plan)
        assert_all_close(results_of(layer, [x]), expected)
    print("finished")


if __name__ == "__main__":
    run_rank(sys.argv[1])
