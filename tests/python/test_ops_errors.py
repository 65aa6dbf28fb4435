"""A caller's mistake is a ValueError that names the op, the argument and what came."""

import numpy as np
import pytest

import moemesh as mm


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


EXPERTS = {
    "x": ones(3, 8),
    "ids": ones(3, 2, dtype=np.int32),
    "gate": ones(4, 6, 8),
    "up": ones(4, 6, 8),
    "down": ones(4, 8, 6),
}
VALID_CALLS = {
    "moe_routing_topk": {"x": ones(3, 8), "router": ones(6, 8), "top_k": 3},
    "moe_expert_ffn": EXPERTS,
    "moe_experts": {**EXPERTS, "weights": ones(3, 2)},
    "moe_combine": {"expert_out": ones(3, 2, 8), "ids": EXPERTS["ids"], "weights": ones(3, 2)},
    "matmul": {"x": ones(2, 3, 4), "y": ones(4, 5)},
    "matmul_grad": {"x": ones(3, 4), "y": ones(4, 5), "out_grad": ones(3, 5)},
    "moe_experts_grad": {**EXPERTS, "weights": ones(3, 2), "out_grad": ones(3, 8)},
    "moe_experts_weight_grad": {**EXPERTS, "weights": ones(3, 2), "out_grad": ones(3, 8)},
    "grouped_matmul_grad": {
        "x": ones(3, 32),
        "ids": EXPERTS["ids"],
        "w": ones(4, 5, 32),
        "out_grad": ones(3, 2, 5),
    },
    "rms_norm": {"x": ones(2, 3)},
    "sum_grad": {"x": ones(2, 3), "out_grad": ones(3), "axis": 0},
    "add": {"x": ones(2, 3), "y": ones(3)},
    "swiglu": {"gate": ones(2, 3), "up": ones(3)},
    "silu": {"x": ones(3)},
    "softmax": {"x": ones(2, 3)},
    "topk": {"x": ones(2, 3), "k": 1},
    "sum": {"x": ones(2, 3)},
    "transpose": {"x": ones(2, 3), "perm": (1, 0)},
    "reshape": {"x": ones(2, 3), "shape": (6,)},
}

MISTAKES = [
    ("moe_routing_topk", {"x": ones(8)}, "x must have shape [T, H]; got float32 [8]"),
    ("moe_routing_topk", {"x": ones(3, 8, dtype=float)}, "x must be float32, float16 or bfloat16"),
    ("moe_routing_topk", {"router": ones(8, 6)}, "router must have shape [E, H] = [any, 8]; got"),
    ("moe_routing_topk", {"top_k": 0}, "top_k must be from 1 to E = 6; got 0"),
    ("moe_routing_topk", {"top_k": 7}, "top_k must be from 1 to E = 6; got 7"),
    ("moe_routing_topk", {"top_k": 2**64}, "top_k must fit 64 bits"),
    ("moe_routing_topk", {"top_k": 2.0}, "top_k must be an integer; got float"),
    ("moe_routing_topk", {"score": "tanh"}, "softmax, sigmoid, sqrt_softplus; got 'tanh'"),
    ("moe_routing_topk", {"score": None}, "score must be a string; got None"),
    ("moe_routing_topk", {"renormalize": "no"}, "renormalize must be a bool; got str"),
    ("moe_routing_topk", {"scale": np.inf}, "scale must be finite; got inf"),
    ("moe_routing_topk", {"scale": "2"}, "scale must be a number; got str"),
    ("moe_routing_topk", {"groups": 4}, "groups must divide E = 6; got 4"),
    ("moe_routing_topk", {"groups": 0}, "groups must divide E = 6; got 0"),
    ("moe_routing_topk", {"top_groups": 2}, "top_groups must be from 1 to groups = 1; got 2"),
    ("moe_routing_topk", {"groups": 3}, "top_k must be at most the 2 experts"),
    ("moe_routing_topk", {"logit_bias": ones(5)}, "logit_bias must have shape [E] = [6]"),
    ("moe_routing_topk", {"select_bias": ones(1, 6)}, "select_bias must have shape [E] = [6]"),
    ("moe_routing_topk", {"renormalize_epsilon": -1}, "renormalize_epsilon must not be negative"),
    ("moe_expert_ffn", {"ids": ones(3, 2)}, "ids must be int32 or int64; got float32 [3, 2]"),
    ("moe_expert_ffn", {"ids": ones(2, 2, dtype=int)}, "ids must have shape [T, K] = [3, any]"),
    ("moe_expert_ffn", {"ids": ones(3, 2, dtype=np.int16)}, "ids: expected float32"),
    ("moe_expert_ffn", {"gate": ones(4, 5, 8)}, "gate must have shape [E, I, H] = [4, 6, 8]"),
    ("moe_expert_ffn", {"down": ones(4, 6, 8)}, "down must have shape [E, H, I] = [4, 8, 6]"),
    ("moe_expert_ffn", {"up": ones(4, 6, 8, dtype=np.uint8)}, "up must be float32, float16,"),
    ("moe_expert_ffn", {"up": None}, "up must be an array"),
    ("moe_experts", {"up": []}, "up: a list of tensors needs at least one"),
    ("moe_experts", {"up": [ones(6, 8), ones(6, 7)]}, "item 1 is float32 [6, 7]"),
    ("moe_experts", {"up": [ones(6, 8), "w"]}, "or a list of them; got str"),
    ("moe_experts", {"x": ones(3, 8, dtype=">f4")}, "native byte order; got >f4"),
    ("moe_experts", {"x": mm.pack(ones(3, 8))}, "got packed float32 [3, 8]"),
    ("moe_experts", {"weights": ones(3, 1)}, "weights must have shape [T, K] = [3, 2]"),
    ("moe_experts", {"gate": None, "gate_bias": ones(4, 6)}, "gate_bias needs a gate"),
    ("moe_experts", {"up_bias": ones(6)}, "up_bias must have shape [E, I] = [4, 6]"),
    ("moe_experts", {"down_bias": ones(4, 6)}, "down_bias must have shape [E, H] = [4, 8]"),
    ("moe_experts", {"clamp": -1}, "clamp must be above 0"),
    ("moe_experts", {"clamp": np.nan}, "clamp must be above 0"),
    ("moe_experts", {"alpha": np.nan}, "alpha must be finite"),
    ("moe_experts", {"activation": "relu"}, "activation must be one of silu, gelu_tanh, relu2"),
    ("moe_experts", {"activation": "situ", "alpha": 0.0}, "alpha must be above 0 for situ"),
    ("moe_combine", {"expert_out": ones(3, 8)}, "expert_out must have shape [T, K, H]"),
    ("moe_combine", {"ids": ones(3, 1, dtype=int)}, "ids must have shape [T, K] = [3, 2]"),
    ("matmul", {"transpose_y": True}, "got 4 in x [2, 3, 4] and 5 in y [4, 5] (transposed)"),
    ("matmul", {"y": ones(3, 4, 5)}, "leading dims of x and y must broadcast together"),
    ("matmul", {"y": ones()}, "y must have at least one dim"),
    ("matmul", {"y": mm.pack(ones(4, 5))}, "only with transpose_y"),
    ("matmul_grad", {"out_grad": ones(5, 3)}, "out_grad must have the product's shape [3, 5]"),
    ("moe_experts_grad", {"out_grad": ones(3, 2, 8)}, "must have the result's shape [3, 8]"),
    ("moe_experts_grad", {"out_grad": ones(3, 8, dtype=int)}, "out_grad must be float32"),
    ("moe_experts_grad", {"ids": EXPERTS["ids"] + 9}, "ids[0, 0] must be -1 or in"),
    (
        "moe_experts_weight_grad",
        {"up": mm.quantize(EXPERTS["up"], "fp8_e4m3")},
        "up must be float32, float16 or bfloat16, since quantised weights have no gradient",
    ),
    (
        "grouped_matmul_grad",
        {"frozen": True, "out": (None, ones(4, 5, 32))},
        "out w_grad must be none, since this call has no such result",
    ),
    ("rms_norm", {"weight": ones(2)}, "weight must have shape [H] = [3]"),
    ("rms_norm", {"epsilon": -1}, "epsilon must be finite and not negative"),
    ("rms_norm", {"x": ones()}, "x must have at least one dim"),
    ("sum_grad", {"keepdim": True}, "out_grad must have the result's shape [1, 3]"),
    ("add", {"y": ones(2)}, "x and y must broadcast together; got [2, 3] and [2]"),
    ("swiglu", {"up": ones(3, dtype=int)}, "up must be float32"),
    ("silu", {"x": {}}, "x must be an array with DLPack or the buffer protocol"),
    ("softmax", {"axis": 2}, "axis must be from -2 to 1"),
    ("softmax", {"axis": 2**32}, "axis must be from -2 to 1"),
    ("topk", {"k": 4}, "k must be from 0 to the axis' size 3; got 4"),
    ("sum", {"axis": (1, -1)}, "axis must name each dim at most once"),
    ("transpose", {"perm": (0,)}, "perm must name all 2 dims"),
    ("transpose", {"perm": (0, 0)}, "perm must name each dim at most once"),
    ("reshape", {"shape": (-1, -1)}, "shape may hold one -1"),
    ("reshape", {"shape": (4, -1)}, "shape must hold the 6 values"),
    ("reshape", {"shape": (2**40, 2**40)}, "is too large"),
    ("reshape", {"x": ones(0, 3), "shape": (0, -1)}, "leaves -1 undetermined"),
]


@pytest.mark.parametrize("op, change, complaint", MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistake(op, change, complaint):
    function = getattr(mm, op)
    with pytest.raises(ValueError) as caught:
        function(**{**VALID_CALLS[op], **change})
    assert str(caught.value).startswith(f"{op}: ")
    assert complaint in str(caught.value)
    function(**VALID_CALLS[op])


def test_a_wrong_python_type_is_a_type_error_too():
    with pytest.raises(TypeError):
        mm.silu("x")


def test_a_result_too_large_for_memory_raises():
    column = np.broadcast_to(np.float32(1), (2**24, 1))
    with pytest.raises(MemoryError):
        mm.add(column, column.T)
    assert mm.add(column[0], column[0]) == 2
