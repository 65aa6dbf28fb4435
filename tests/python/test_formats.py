"""Quantised weights: decoding, encoding, and the layer on them, against `gguf` and NumPy."""

import numpy as np
import pytest

import moemesh as mm
import reference
from model_files import (
    CODEBOOK_FORMATS,
    ENCODED_FORMATS,
    GGUF_FORMATS,
    SCALED_FORMATS,
    gguf,
    gguf_type,
    gguf_values,
    layer_weight,
    ml_dtypes,
    random_blocks,
    random_scaled,
    relative_error,
)

FORMATS = GGUF_FORMATS + SCALED_FORMATS
LAYOUTS = ["compact", "fast"]
H, WIDTH, E = 512, 256, 3
every_format = pytest.mark.parametrize("format", FORMATS)


def random_weight(rng, format, shape, fill=None):
    """The weight, and its values by a decoder that is not ours."""
    if format in GGUF_FORMATS:
        blocks = random_blocks(rng, format, shape, fill)
        return mm.from_blocks(blocks, format, shape), gguf_values(blocks, format)
    codes, scales, values = random_scaled(rng, format, shape, fill)
    block = (128, 128) if format == "fp8_e4m3" else None
    return mm.from_blocks(codes.view(np.uint8), format, shape, scales=scales, block=block), values


def assert_same_floats(actual, expected):
    # Any NaN will do for a NaN.
    both_nan = np.isnan(actual) & np.isnan(expected)
    np.testing.assert_array_equal(actual.view("u4")[~both_nan], expected.view("u4")[~both_nan])


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_dequantize_equals_gguf_on_random_bytes(format, rng):
    """The scales are random too: subnormal, negative, infinite and NaN."""
    shape = (2, 37, 1280)
    raw = rng.integers(0, 256, gguf.quant_shape_to_byte_shape(shape, gguf_type(format)), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf_values(raw, format)
    weight = mm.from_blocks(raw, format, shape)
    assert_same_floats(mm.dequantize(weight), expected)
    for layout in LAYOUTS:
        packed = mm.pack(weight, layout)
        assert_same_floats(mm.dequantize(packed), expected)
        assert mm.unpack(packed).raw().tobytes() == raw.tobytes()


@pytest.mark.parametrize("format", CODEBOOK_FORMATS)
def test_every_entry_of_a_codebook(format, rng):
    """The largest has 2048. These blocks draw each 128 times on average, and miss none."""
    weight, expected = random_weight(rng, format, (32, 2**16))
    np.testing.assert_array_equal(mm.dequantize(weight), expected)


@pytest.mark.parametrize("format", [*CODEBOOK_FORMATS, "q2_k"])
def test_the_fast_layouts_memory(format, rng):
    weight, _ = random_weight(rng, format, (2, 128, 512))
    compact, fast = (mm.pack(weight, layout=layout) for layout in LAYOUTS)
    assert (weight.layout, compact.layout, mm.pack(fast).layout) == (
        "strided",
        "compact",
        "compact",
    )
    assert fast.layout == ("compact" if format == "q2_k" else "fast")
    assert compact.nbytes == weight.nbytes
    assert fast.nbytes <= (1.25 if format == "iq3_s" else 1.65) * weight.nbytes
    with pytest.raises(ValueError, match=r"pack: layout.*compact.*fast.*quick"):
        mm.pack(weight, layout="quick")


@pytest.mark.parametrize("format", SCALED_FORMATS)
def test_dequantize_with_scales_apart(format, rng):
    weight, expected = random_weight(rng, format, (2, 150, 288))
    np.testing.assert_array_equal(mm.dequantize(weight), expected)
    np.testing.assert_array_equal(mm.dequantize(mm.pack(weight)), expected)


@every_format
def test_pack_grows_by_at_most_a_tenth(format, rng):
    weight, _ = random_weight(rng, format, (2, 128, 512))
    assert mm.pack(weight).nbytes <= 1.1 * weight.nbytes


@pytest.mark.parametrize("format", GGUF_FORMATS)
def test_unpack_gives_back_the_bytes(format, rng):
    raw = random_blocks(rng, format, (E, 40, H))
    back = mm.unpack(mm.pack(mm.from_blocks(raw, format, (E, 40, H))))
    assert (back.packed, back.raw().tobytes()) == (False, raw.tobytes())


def weight_samples():
    rng = np.random.default_rng(7)
    shape = (64, 1024)
    outliers = rng.normal(0, 0.02, shape)
    outliers[:, ::97] *= 20
    samples = [rng.normal(0, 0.02, shape), rng.standard_t(4, shape), rng.random(shape), outliers]
    return [sample.astype("f4") for sample in samples]


# `gguf` cannot encode these. The figures are the relative L2 errors of ggml 0.21's
# ggml_quantize_chunk, without an importance matrix, on weight_samples().
GGML_ERRORS = {
    "q3_k": [0.1506, 0.1839, 0.1097, 0.1548],
    "q4_k": [0.07146, 0.08651, 0.0292, 0.09873],
    "q5_k": [0.03624, 0.04364, 0.01447, 0.04985],
    "q6_k": [0.01776, 0.02243, 0.01312, 0.03267],
    "iq4_nl": [0.07629, 0.09271, 0.06038, 0.1223],
    "iq4_xs": [0.07688, 0.09366, 0.06088, 0.1241],
}


@pytest.mark.parametrize("format", ENCODED_FORMATS)
def test_quantize_is_within_two_percent_of_ggml(format):
    kind = gguf_type(format)
    for number, values in enumerate(weight_samples()):
        if format in GGML_ERRORS:
            theirs = GGML_ERRORS[format][number]
        else:
            theirs = relative_error(gguf.dequantize(gguf.quantize(values, kind), kind), values)
        ours = relative_error(gguf.dequantize(mm.quantize(values, format).raw(), kind), values)
        assert ours <= 1.02 * theirs


def test_quantize_to_fp8_rounds_to_nearest(rng):
    values = (rng.normal(size=(130, 200)) * np.exp(rng.uniform(-12, 0, (130, 200)))).astype("f4")
    weight = mm.quantize(values, "fp8_e4m3")
    scales = weight.scales.numpy()
    assert scales[1, 1] == np.abs(values[128:, 128:]).max() / np.float32(448)
    scaled = values / scales.repeat(128, 0).repeat(128, 1)[:130, :200]
    np.testing.assert_array_equal(weight.raw(), scaled.astype(ml_dtypes.float8_e4m3fn).view("u1"))


@pytest.mark.parametrize("format", ["q4_k", "int4_ct", "fp8_e4m3", "bfloat16"])
def test_quantize_sees_only_values(format, rng):
    """Not strides, dtype, layout or the thread count."""
    values = rng.normal(size=(2, 300, 256)).astype("f2")
    expected = mm.dequantize(mm.quantize(values.astype("f4"), format))
    mm.set_num_threads(3)
    transposed = values.swapaxes(1, 2).copy().swapaxes(1, 2)
    for source in (values, values.astype("f8"), transposed, list(values), mm.pack(values)):
        np.testing.assert_array_equal(mm.dequantize(mm.quantize(source, format)), expected)


@pytest.mark.parametrize(
    ("array", "format", "words"),
    [
        (np.ones((2, 100), "f4"), "q4_k", r"multiple of 256 for q4_k; got float32 \[2, 100\]"),
        (np.ones((2, 32), "i4"), "q8_0", "must be floats"),
        (np.ones((2, 32), "f4"), "int32", "format"),
        (np.ones((2, 32), "f4"), "tq1_0", "expected one of.*q4_k"),
        (np.ones((2, 256), "f4"), "iq1_s", "expected one of.*q4_k"),
        (np.full((2, 32), np.inf, "f4"), "mxfp4", "must be finite"),
        (np.full((2, 32), 1e9, "f4"), "q4_0", "too large"),
    ],
)
def test_quantize_refuses(array, format, words):
    with pytest.raises(ValueError, match=f"quantize: .*{words}"):
        mm.quantize(array, format)


def layer_errors(rng, formats, make_x):
    """For few and for many tokens, in place and packed."""
    shapes = [(E, WIDTH, H), (E, WIDTH, H), (E, H, WIDTH)]
    weights = [
        layer_weight(rng, format, shape) for format, shape in zip(formats, shapes, strict=True)
    ]
    values = [mm.dequantize(weight) for weight in weights]
    errors = []
    for tokens in (3, 40):
        x = make_x(tokens).astype("f4")
        ids = np.argsort(rng.random((tokens, E)))[:, :2]
        shares = rng.random((tokens, 2), "f4")
        expected = reference.experts(x, ids, shares, *values)
        for held in (
            weights,
            *([mm.pack(weight, layout) for weight in weights] for layout in LAYOUTS),
        ):
            errors.append(relative_error(mm.moe_experts(x, ids, shares, *held), expected))
    return errors


@pytest.mark.parametrize(
    "formats",
    [(format,) * 3 for format in FORMATS]
    + [
        ("q4_k", "q5_0", "q6_k"),
        ("float16", "mxfp4", "q8_0"),
        ("iq2_xs", "iq3_s", "q2_k"),
        ("iq1_m", "nvfp4", "iq3_xxs"),
    ],
    ids=lambda formats: "+".join(dict.fromkeys(formats)),
)
@pytest.mark.parametrize(("exact", "bound"), [(False, 0.025), (True, 2e-5)])
def test_layer_on_gaussian_input(formats, exact, bound, rng):
    mm.set_exact_activations(exact)
    assert max(layer_errors(rng, formats, lambda tokens: rng.normal(size=(tokens, H)))) < bound


@pytest.mark.parametrize("format", ["q8_0", "q4_k", "q6_k", "mxfp4", "q2_k", "iq2_xs"])
@pytest.mark.parametrize("size", [1e-15, 1e-6, 1e6, 1e15])
def test_layer_on_very_large_and_very_small_activations(format, size, rng):
    errors = layer_errors(rng, [format] * 3, lambda tokens: size * rng.normal(size=(tokens, H)))
    assert max(errors) < 0.03


@every_format
@pytest.mark.parametrize("fill", [0x00, 0x77, 0x7F, 0x80, 0xFF])
def test_extreme_codes_do_not_saturate(format, fill, rng):
    """Equal activations round to int8 exactly, and all products have one sign."""
    weight, values = random_weight(rng, format, (32, 2048), fill)
    for tokens in (1, 4, 40):
        x = np.ones((tokens, 2048), "f4") * rng.choice([-3, 3], (tokens, 1)).astype("f4")
        expected = x.astype("f8") @ values.astype("f8").T
        for held in (weight, mm.pack(weight), mm.pack(weight, "fast")):
            np.testing.assert_allclose(mm.matmul(x, held, transpose_y=True), expected, rtol=1e-4)


@every_format
@pytest.mark.parametrize("pack", [None, *LAYOUTS])
def test_bits_depend_on_neither_threads_nor_the_batch(format, pack, rng):
    weights = [random_weight(rng, format, (E, 256, 256))[0] for _ in range(3)]
    weights = [mm.pack(weight, pack) if pack else weight for weight in weights]
    x = rng.standard_normal((50, 256), "f4")
    ids = rng.integers(0, E, (50, 2))

    def run(rows):
        return mm.moe_experts(x[rows], ids[rows], np.ones((50, 2), "f4")[rows], *weights)

    mm.set_num_threads(1)
    one_thread = run(slice(None))
    mm.set_num_threads(3)
    np.testing.assert_array_equal(run(slice(None)), one_thread)
    mm.set_batch_invariant(True)
    whole = run(slice(None))
    for rows in (slice(17, 18), slice(3, 9)):
        np.testing.assert_array_equal(run(rows), whole[rows])
