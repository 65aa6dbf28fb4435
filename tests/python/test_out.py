"""Results in the caller's memory."""

import numpy as np
import pytest

import moemesh as mm
from cases import FLOATS, assert_same_bits, make_case, normal, require


def calls(rng, dtype):
    case = make_case(rng, (9, 40, 48, 4, 2), dtype)
    case.ids[3, 1] = -1
    x, y = normal(rng, 2, 3, 5, 40, dtype=dtype)
    slots = normal(rng, 9, 2, 40, dtype=dtype)
    heads = normal(rng, 2, 3, 4, 32, dtype=dtype, deviation=0.2)
    rows = np.int32([2, 0, 1])
    return {
        "moe_routing_topk": (case.x, case.up[0], 3),
        "moe_expert_ffn": case.ffn_args,
        "moe_combine": (slots, case.ids, case.weights),
        "moe_experts": case,
        "grouped_matmul": (case.x, case.ids, case.up),
        "matmul": (x, case.down[0]),
        "matmul_grad": (x, case.down[0], normal(rng, 3, 5, 48)),
        "add": (x, y),
        "multiply": (x, y[0]),
        "silu": (x,),
        "swiglu": (x, y),
        "softmax": (x, 1),
        "topk": (x, 2),
        "sum": (x, 1),
        "transpose": (x, (2, 0, 1)),
        "reshape": (x, (15, 40)),
        "subtract": (x, y),
        "divide": (x, y[0]),
        "mean": (x, 1),
        "rms_norm": (x, y[0, 0]),
        **dict.fromkeys(("sigmoid", "softplus", "copy"), (x,)),
        "maximum": (x, y[0]),
        "attention": (x, y[:, :1], y[:, 1:2]),
        "rope": (x, rows, y[0, 0, :8]),
        "hadamard": (heads,),
        "take_rows": (x, rows),
        "set_rows": (x, rows[:1], y[:1]),
        "causal_conv": (x, y[0].T, normal(rng, 3, 40, 4)),
        "gated_delta_net": (heads, heads, heads, -heads, heads[..., 0], normal(rng, 2, 4, 32, 32)),
        "ssm_scan": (heads, heads[..., 0], heads[0, 0], heads, heads, normal(rng, 2, 4, 32, 32)),
        "moe_routing_topk_grad": (case.x, case.up[0], case.weights, 2),
        "moe_expert_ffn_grad": (*case.ffn_args, slots),
        "moe_combine_grad": (slots, case.ids, case.weights, case.x),
        "moe_experts_grad": (*case, slots[:, 0]),
        "moe_experts_weight_grad": (*case, slots[:, 0]),
        "grouped_matmul_grad": (case.x, case.ids, case.up[:, :40], slots),
        **{
            f"{op}_grad": (x, y[0], y) for op in ("add", "subtract", "multiply", "divide", "swiglu")
        },
        "silu_grad": (x, y),
        "softmax_grad": (x, y, 1),
        "rms_norm_grad": (x, y[0, 0], y),
        "topk_grad": (x, y[..., :2], 2),
        "sum_grad": (x, y[:, 0], 1),
        "mean_grad": (x, y[:, 0], 1),
        "transpose_grad": (x, y.transpose(2, 0, 1), (2, 0, 1)),
        "reshape_grad": (x, y.reshape(15, 40), (15, 40)),
    }


OPS = list(calls(np.random.default_rng(0), "float32"))
LAYOUTS = {
    "dense": lambda room, shape: room[: np.prod(shape)].reshape(shape),
    "spaced": lambda room, shape: room[: 3 * np.prod(shape)].reshape(*shape[:-1], -1)[
        ..., 1 : shape[-1] + 1
    ],
    "column-major": lambda room, shape: room[: np.prod(shape)].reshape(shape[::-1]).T,
    "reversed": lambda room, shape: room[: 2 * np.prod(shape) : 2].reshape(shape)[::-1],
}


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def test_every_op_is_tried_here():
    functions = {name: value for name, value in vars(mm).items() if not isinstance(value, type)}
    with_out = {name for name, value in functions.items() if "\n    out: " in str(value.__doc__)}
    assert with_out == set(OPS)


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype, offset", [("float32", 0), ("float32", 1), ("bfloat16", 0)])
def test_out_gets_the_same_bits_and_nothing_around_it_changes(rng, op, layout, dtype, offset):
    arguments = calls(rng, dtype)[op]
    expected = as_tuple(getattr(mm, op)(*arguments))
    rooms = [np.full(3 * each.nbytes + offset, 7, np.uint8)[offset:] for each in expected]
    outs = [
        LAYOUTS[layout](room.view(each.dtype), each.shape)
        for room, each in zip(rooms, expected, strict=True)
    ]
    results = getattr(mm, op)(*arguments, out=tuple(outs) if len(outs) > 1 else outs[0])
    for result, out, room, each in zip(as_tuple(results), outs, rooms, expected, strict=True):
        assert result is out
        assert_same_bits(out, each)
        out[...] = np.full(each.itemsize, 7, np.uint8).view(each.dtype)[0]
        assert (room == 7).all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_out_that_overlaps_an_input_is_still_right(rng, dtype):
    case = make_case(rng, (300, 64, 64, 4, 2), dtype, dtype)
    expected = mm.moe_experts(*case)
    room = np.concatenate([case.x, case.x[:1]])
    assert_same_bits(mm.moe_experts(room[:-1], *case[1:], out=room[1:]), expected)

    few = case.tokens(slice(64))
    expected = mm.moe_experts(*few)
    listed = few._replace(down=list(few.down))
    assert_same_bits(mm.moe_experts(*listed, out=listed.down[2]), expected)

    square = normal(rng, 200, 200, dtype=dtype)
    for op, arguments in [(mm.matmul, (square,)), (mm.add, (square.T,)), (mm.transpose, ((1, 0),))]:
        expected = op(square, *arguments)
        assert_same_bits(op(square, *arguments, out=square), expected)


def test_one_of_several_results_may_be_left_out(rng):
    x = normal(rng, 4, 6)
    places = np.empty((4, 2), np.int64)
    values, indices = mm.topk(x, 2, out=(None, places))
    assert indices is places
    assert_same_bits(values, np.take_along_axis(x, places, 1))


def test_a_submitted_call_and_a_device_take_out(rng):
    case = make_case(rng, x_dtype="float16", weight_dtype="float16")
    out = np.zeros_like(case.x)
    assert mm.submit_moe_experts(*case, out=out).result() is out
    assert_same_bits(out, mm.moe_experts(*case))

    on_card = case.with_matrices(lambda w: mm.asarray(w, "ascend-sim"))
    expected = mm.moe_experts(*on_card)
    assert_same_bits(mm.moe_experts(*on_card, out=np.zeros_like(out, order="F")), expected)
    x, y = (mm.asarray(array, "ascend-sim") for array in (case.x, out))
    for target in (y, x):
        assert mm.moe_experts(x, *on_card[1:], out=target) is target
        assert_same_bits(target.numpy(), expected)
    assert_same_bits(mm.add(y, y, out=x).numpy(), 2 * expected)
    with pytest.raises(ValueError, match=r"on ascend-sim; got float16 .* on cpu"):
        mm.add(y, y, out=out)


def read_only(array):
    array.flags.writeable = False
    return array


ONES = np.ones((4, 6), np.float32)


class Copying:
    def __dlpack__(self, **options):
        return mm.asarray(ONES).__dlpack__(**options | {"copy": True})


@pytest.mark.parametrize(
    "out, complaint",
    [
        (np.ones((6, 4), np.float32), r"must be float32 \[4, 6\] on cpu; got float32 \[6, 4\]"),
        (np.ones((4, 6), np.float16), "got float16"),
        (mm.pack(ONES), "got packed float32"),
        (read_only(ONES.copy()), "must be writable"),
        (np.lib.stride_tricks.as_strided(ONES, (4, 6), (12, 4)), "must not overlap itself"),
        (list(ONES), "must be one array"),
        ((ONES, ONES), "must be one array"),
        (1.0, "must be one array"),
        (Copying(), "gave a copy"),
    ],
)
def test_a_wrong_out_is_refused(out, complaint):
    with pytest.raises(ValueError, match=f"^silu: out .*{complaint}"):
        mm.silu(ONES, out=out)
    assert (ONES == 1).all()


def test_other_refusals(rng):
    case = make_case(rng)
    room = np.zeros((8, 2), np.int32)
    with pytest.raises(ValueError, match="out weights must not overlap out ids"):
        mm.moe_routing_topk(case.x, case.up[0], 2, out=(room, room.view(np.float32)))
    with pytest.raises(TypeError, match="out must be a tuple of 2 arrays"):
        mm.moe_routing_topk(case.x, case.up[0], 2, out=room)
    spread = mm.shard_tensor(ONES, mm.ProcessMesh([1]), [mm.Replicate()])
    with pytest.raises(ValueError, match="out cannot be given with a DistTensor"):
        mm.silu(spread, out=ONES)
    with pytest.raises(ValueError, match="out must be one array; got a DistTensor"):
        mm.silu(ONES, out=spread)


def test_a_bad_id_in_a_late_round_writes_nothing():
    tokens, w = 3000, np.zeros((1, 16384, 1), np.float32)
    ids, out = np.zeros((tokens, 1), np.int32), np.full((tokens, 1), 7, np.float32)
    ids[-1] = 1
    with pytest.raises(ValueError, match=r"ids\[2999, 0\]"):
        mm.moe_experts(out + 1, ids, out + 1, w, w, w.swapaxes(1, 2), out=out)
    assert (out == 7).all()


def test_torch_knows_that_its_tensor_has_changed():
    torch = require("torch")
    leaf, saved = torch.ones(3, requires_grad=True), torch.ones(3)
    product = (leaf * saved).sum()
    assert mm.add(saved, 1, out=saved) is saved
    assert saved.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with pytest.raises(ValueError, match="must not require a gradient"):
        mm.silu(saved, out=leaf)
    with torch.inference_mode():
        assert mm.add(saved, 1, out=torch.empty(3)).tolist() == [3, 3, 3]
