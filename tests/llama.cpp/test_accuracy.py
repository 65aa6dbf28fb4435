"""What rounding the activations costs, beside ggml's own products of the same blocks."""

import ctypes
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

import moemesh as mm
import reference
from hosted import BIN
from model_files import GGUF_FORMATS, gguf_type, gguf_values, layer_weight, relative_error

TOKENS, SIZE = 256, 512


class ContextOptions(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, and then the arguments'.
SIGNATURES = {
    "ggml_init": (c_void_p, ContextOptions),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
}


@pytest.fixture(scope="module")
def ggml():
    (variant,) = BIN.glob("libggml-cpu*.so")
    library = ctypes.CDLL(variant)
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def ggml_product(ggml, x, blocks, format):
    """`x` times the transpose of the matrix that `blocks` hold."""
    context = ggml.ggml_init(ContextOptions(1 << 24))

    def tensor(array, format):
        made = ggml.ggml_new_tensor_2d(context, gguf_type(format), x.shape[1], len(array))
        ctypes.memmove(ggml.ggml_get_data(made), array.tobytes(), array.nbytes)
        return made

    product = ggml.ggml_mul_mat(context, tensor(blocks, format), tensor(x.astype("f4"), "f32"))
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, product)
    assert ggml.ggml_graph_compute_with_ctx(context, graph, 1) == 0
    result = ctypes.string_at(ggml.ggml_get_data(product), 4 * len(x) * len(blocks))
    ggml.ggml_free(context)
    return np.frombuffer(result, "f4").reshape(len(x), -1)


# Neither library rounds the activations of f8_e4m3 to integers.
@pytest.mark.parametrize("format", [format for format in GGUF_FORMATS if format != "f8_e4m3"])
@pytest.mark.parametrize("outliers", [0, 8])
def test_layer_error_is_at_most_a_tenth_above_ggmls(ggml, format, outliers):
    rng = np.random.default_rng(0)
    weights = [layer_weight(rng, format, (1, SIZE, SIZE)) for _ in range(3)]
    blocks = [weight.raw() for weight in weights]
    x = rng.standard_normal((TOKENS, SIZE), "f4")
    x[:, rng.choice(SIZE, outliers, replace=False)] *= 20
    routing = np.zeros((TOKENS, 1), "i4"), np.ones((TOKENS, 1), "f4")
    expected = reference.experts(x, *routing, *(gguf_values(each, format) for each in blocks))

    gate, up = (ggml_product(ggml, x, each[0], format) for each in blocks[:2])
    result = ggml_product(ggml, gate * reference.sigmoid(gate) * up, blocks[2][0], format)
    theirs = relative_error(result, expected)
    assert theirs < 0.05, "ggml computed something else, so it bounds nothing"
    assert relative_error(mm.moe_experts(x, *routing, *weights), expected) <= 1.1 * theirs
