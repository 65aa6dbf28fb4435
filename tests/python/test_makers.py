"""Safetensors files from the quantisers' own packages, in a layer and in a whole model."""

import json

import numpy as np
import pytest

import moemesh as mm
from makers import SCHEMES
from model_files import ml_dtypes, safetensors, write_folder
from tiny_layers import CONFIG, MLP, WIDTH, E, H, assert_runs_as, per_expert_model
from whole_models import error, inference, mt, outputs, wide_model  # noqa: F401 (a fixture)

DAMAGED = MLP + "experts.1.up_proj."
every_scheme = pytest.mark.parametrize("name", SCHEMES)


def quantised_layer(rng, name):
    scheme = SCHEMES[name]
    tensors, values = per_expert_model(
        rng, lambda shape: scheme.store(rng.standard_normal(shape, "f4") / 16)
    )
    return CONFIG | {"quantization_config": scheme.config}, tensors, values


def exact(name, meant, folder, weight_name):
    """Our values, once they are the maker's. compressed-tensors decodes FP4 to bfloat16. With
    float32 scales, a code and a zero point of up to 15 are each rounded, and may differ by 1."""
    ours = mm.dequantize(mm.Checkpoint.open(folder).weight(weight_name))
    np.testing.assert_allclose(ours, meant, rtol=2**-7 if name == "nvfp4" else 30 * 2**-24)
    return ours


@every_scheme
def test_a_layer(name, rng, tmp_path):
    config, tensors, values = quantised_layer(rng, name)
    write_folder(tmp_path, config, tensors, shards=2)
    for matrix, stack in zip(("gate", "up", "down"), values, strict=True):
        for expert in range(E):
            weight = f"{MLP}experts.{expert}.{matrix}_proj.weight"
            stack[expert] = exact(name, stack[expert], tmp_path, weight)
    assert_runs_as(tmp_path, SCHEMES[name].format, tensors[MLP + "gate.weight"], values)
    names = [
        name for name in mm.Checkpoint.open(tmp_path).weight_names() if "input_scale" not in name
    ]
    assert len(names) == 3 * E + 1
    assert mm.MoeLayer.load(tmp_path).spec.nbytes < 1.2 * sum(
        tensor.nbytes for tensor in tensors.values()
    )


@every_scheme
def test_a_weight_comes_back_from_its_parts(name, rng, tmp_path):
    write_folder(tmp_path, *quantised_layer(rng, name)[:2])
    weight = mm.Checkpoint.open(tmp_path).weight(DAMAGED + "weight")
    back = mm.unpack(mm.pack(weight))
    sides = {
        side: getattr(back, side) for side in ("scales", "zero_points", "global_scale", "groups")
    }
    again = mm.from_blocks(back.raw(), back.dtype, back.shape, **sides)
    np.testing.assert_array_equal(again.raw(), weight.raw())
    np.testing.assert_array_equal(mm.dequantize(again), mm.dequantize(weight))


@every_scheme
def test_a_whole_model(name, tmp_path):
    plain = wide_model("qwen3moe", moe_intermediate_size=64)
    plain.save_pretrained(tmp_path / "plain")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    floats = safetensors.load_file(tmp_path / "plain" / "model.safetensors")
    stored, meant = {}, {}
    for key, values in floats.items():
        if not key.endswith("_proj.weight"):
            stored[key] = values
            continue
        pieces, meant[key] = SCHEMES[name].store(values)
        stored |= {key.removesuffix("weight") + leaf: piece for leaf, piece in pieces.items()}
    folder = write_folder(
        tmp_path / "small", config | {"quantization_config": SCHEMES[name].config}, stored
    )
    floats |= {key: exact(name, values, folder, key) for key, values in meant.items()}
    plain = type(plain).from_pretrained(write_folder(tmp_path / "plain", config, floats))

    mm.set_exact_activations(True)
    for pack in (True, False):
        model = mt.from_pretrained(folder, pack=pack)
        layer = model.model.layers[0]
        assert SCHEMES[name].format in repr(layer.mlp.experts)
        assert SCHEMES[name].format in repr(layer.self_attn.q_proj)
        assert error(outputs(model), outputs(plain)) < 1e-5


def assert_refused(folder, config, tensors, words=""):
    write_folder(
        folder, config, {name: value for name, value in tensors.items() if value is not None}
    )
    with pytest.raises(ValueError, match=rf"model\.safetensors.*experts\.\d\.\w+_proj.*{words}"):
        mm.MoeLayer.load(folder)


@every_scheme
def test_any_piece_that_is_lost_cut_or_of_another_type_is_named(name, rng, tmp_path):
    config, tensors, _ = quantised_layer(rng, name)
    for key, piece in tensors.items():
        if not key.startswith(DAMAGED) or key.endswith(("input_scale", "_shape", "g_idx")):
            continue
        cut = [piece[..., :-3].copy(), piece[:-3].copy()] if piece.ndim == 2 else []
        for damaged in (None, piece.astype("f4").astype("i8"), *cut):
            assert_refused(tmp_path, config, tensors | {key: damaged})


@pytest.mark.parametrize(
    ("name", "leaf", "value", "words"),
    [
        ("modelopt nvfp4", "weight_scale_2", np.array(np.nan, "f4"), "cannot be nan"),
        ("modelopt nvfp4", "pre_quant_scale", np.ones(H, "f4"), "not supported"),
        ("nvfp4", "weight_global_scale", np.zeros(1, "f4"), "cannot be 0"),
        ("nvfp4", "weight_global_scale", np.ones(7, "f4"), ""),
        ("int8", "weight_zero_point", np.ones((WIDTH, 1), "i1"), "only int4 may be asymmetric"),
        ("int8", "weight_scale", np.ones((WIDTH, 1), ml_dtypes.float8_e4m3fn), ""),
        ("reordered gptq", "g_idx", None, "g_idx is missing"),
        ("reordered gptq", "g_idx", np.full(H, 8, "i4"), "groups must be from 0 to 7"),
        ("reordered gptq", "g_idx", np.zeros(H - 1, "i4"), r"g_idx' to be int32 \[256\]"),
        ("gptq", "qzeros", np.zeros((8, WIDTH // 4), "i4"), "no 4-bit GPTQ or AWQ"),
    ],
)
def test_damage_is_named(name, leaf, value, words, rng, tmp_path):
    config, tensors, _ = quantised_layer(rng, name)
    assert_refused(tmp_path, config, tensors | {DAMAGED + leaf: value}, words)


@pytest.mark.parametrize(
    ("name", "scheme", "words"),
    [
        ("gptq", None, "no quantization_config"),
        ("gptq", {"checkpoint_format": "marlin"}, "says 'marlin'"),
        ("awq", {"quant_method": "awq", "version": "gemv"}, "says 'gemv'"),
        ("int4", {"config_groups": {"a": {"weights": {"num_bits": 8}}}}, "4-bit"),
        (
            "int4",
            {"config_groups": {"a": {"weights": {"symmetric": False}}}},
            "zero_point is missing",
        ),
    ],
)
def test_a_config_that_cannot_be_followed(name, scheme, words, rng, tmp_path):
    assert_refused(
        tmp_path, CONFIG | {"quantization_config": scheme}, quantised_layer(rng, name)[1], words
    )


@pytest.mark.parametrize("packs_zero_points", [False, True])
def test_older_compressed_tensors_reorder_columns(packs_zero_points, rng, tmp_path):
    """The package no longer writes weight_g_idx, or zero points as bytes."""
    config, tensors, _ = quantised_layer(rng, "asymmetric int4")
    words = tensors[DAMAGED + "weight_zero_point"]
    zeros = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(WIDTH, -1)
    groups = rng.permutation(H).astype("i4") // 32
    tensors[DAMAGED + "weight_g_idx"] = groups
    if not packs_zero_points:
        tensors[DAMAGED + "weight_zero_point"] = (zeros - 8).astype("i1")
    codes = tensors[DAMAGED + "weight_packed"][..., None] >> np.arange(0, 32, 4) & 15
    expected = (codes.reshape(WIDTH, H) - zeros[:, groups]) * tensors[DAMAGED + "weight_scale"][
        :, groups
    ]
    weight = mm.Checkpoint.open(write_folder(tmp_path, config, tensors)).weight(DAMAGED + "weight")
    np.testing.assert_allclose(mm.dequantize(weight), expected, rtol=1e-6)
