"""MoeLayer on quantised checkpoints, its calls, and the memory that loading takes."""

import json
import sys
import types

import numpy as np
import pytest

import moemesh as mm
from cases import run_python
from model_files import (
    gguf_values,
    ml_dtypes,
    random_blocks,
    random_scaled,
    relative_error,
    safetensors,
    write_folder,
    write_gguf,
)
from tiny_layers import CONFIG, MLP, SHAPES, WIDTH, E, H, K, assert_runs_as, per_expert_model


def int4_model(rng):
    def store(shape):
        codes, scales, values = random_scaled(rng, "int4_ct", shape)
        sizes = np.array(shape)
        return {"weight_packed": codes, "weight_scale": scales, "weight_shape": sizes}, values

    return per_expert_model(rng, store)


@pytest.mark.parametrize("scheme", ["tiles", "exponents", "rows", "tensor"])
def test_fp8_checkpoint(scheme, rng, tmp_path):
    def store(shape):
        codes, scales, values = random_scaled(rng, "fp8_e4m3", shape)
        if scheme == "tiles":
            return {"weight": codes, "weight_scale_inv": scales}, values
        if scheme == "exponents":
            scales = np.full(scales.shape, 2.0**-11).astype(ml_dtypes.float8_e8m0fnu)
            return {"weight": codes, "weight_scale_inv": scales}, codes.astype("f4") * 2.0**-11
        scales = np.array(rng.uniform(2e-4, 8e-4, (shape[0], 1) if scheme == "rows" else ()), "f4")
        return {"weight": codes, "weight_scale": scales}, codes.astype("f4") * scales

    tensors, values = per_expert_model(rng, store)
    tile = [128, 128] if scheme in ("tiles", "exponents") else None
    config = {**CONFIG, "quantization_config": {"quant_method": "fp8", "weight_block_size": tile}}
    write_folder(tmp_path, config, tensors, shards=2)
    assert_runs_as(tmp_path, "fp8_e4m3", tensors[MLP + "gate.weight"], values)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("scheme", ["tiles", "outputs", "experts", "ModelOpt's tiles"])
def test_fused_fp8_experts(scheme, transposed, rng, tmp_path):
    """Gate ends in the middle of a tile."""
    tensors, values = {MLP + "gate.weight": rng.normal(0, 0.1, (E, H)).astype("f4")}, []
    for name, shape in {"gate_up_proj": (2 * WIDTH, H), "down_proj": (H, WIDTH)}.items():
        codes, scales, meant = random_scaled(rng, "fp8_e4m3", (E, *shape))
        if "tiles" not in scheme:
            scales = rng.uniform(2e-4, 8e-4, (E, shape[0] if scheme == "outputs" else 1, 1))
            meant = codes.astype("f4") * (scales := scales.astype("f4"))
        if transposed:
            codes, scales = codes.swapaxes(1, 2).copy(), scales.swapaxes(1, 2).copy()
        stem = f"{MLP}experts.{name}"
        tensors[stem] = codes
        tensors |= {
            "tiles": {f"{stem}_scale_inv": scales},
            "outputs": {f"{stem}_scale": scales},
            "experts": {f"{stem}_scale": scales.ravel(), f"{stem}_input_scale": np.ones(E, "f4")},
            "ModelOpt's tiles": {f"{stem}_weight_scale": scales[:, :, None, :, None]},
        }[scheme]
        values += np.split(meant, 2, 1) if name == "gate_up_proj" else [meant]
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    write_folder(tmp_path, CONFIG | {"quantization_config": quantization}, tensors)
    assert_runs_as(tmp_path, "fp8_e4m3", tensors[MLP + "gate.weight"], values)


def float_model(rng):
    def store(shape):
        values = rng.normal(0, 0.06, shape).astype("f4")
        return {"weight": values}, values

    return per_expert_model(rng, store)


def transform(location):
    apply = [{"targets": ["re:.*down_proj"], "location": location}]
    return {"transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": apply}}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (transform("weight_input") | {"kv_cache_scheme": {"num_bits": 8}, "unset": None}, None),
        (transform("input"), "'transform_config'"),
        ({"quant_method": "higgs"}, "'higgs'"),
        ({"config_groups": {"a": {"output_activations": {"num_bits": 4}}}}, "'output_activations'"),
        ({"config_groups": {"a": {"weights": {"codebook": 3}}}}, "'codebook'"),
        ({"moe_sparsity_config": {"method": "novice", "num_experts": [E]}}, "'novice'"),
    ],
)
def test_every_setting_of_the_quantisation_counts(settings, words, rng, tmp_path):
    tensors, values = float_model(rng)
    tensors[MLP + "experts.0.up_proj.bias"] = np.zeros(WIDTH, "f4")
    quantization = {"quant_method": "compressed-tensors"} | settings
    write_folder(tmp_path, CONFIG | {"quantization_config": quantization}, tensors)
    if words is None:
        assert_runs_as(tmp_path, "float32", tensors[MLP + "gate.weight"], values)
    else:
        with pytest.raises(ValueError, match=words):
            mm.MoeLayer.load(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"num_experts": 9, "quantization_config": {"moe_sparsity_config": {"num_experts": [E, 9]}}},
        {"num_experts": [E, 9], "num_experts_per_tok": [K, 1], "moe_intermediate_size": [WIDTH, 1]},
        {"num_experts_per_tok": 1, "per_layer_config": {"00": {"num_experts_per_tok": K}}},
    ],
)
def test_settings_that_differ_by_layer(config, rng, tmp_path):
    tensors, values = float_model(rng)
    write_folder(tmp_path, CONFIG | config, tensors)
    assert_runs_as(tmp_path, "float32", tensors[MLP + "gate.weight"], values)


def test_an_adapter_in_the_folder_is_not_dropped(rng, tmp_path):
    write_folder(tmp_path, CONFIG, float_model(rng)[0])
    (tmp_path / "adapter_config.json").write_text("{}")

    def adapt(module):
        name = f"base_model.model.model.layers.{module}.lora_A.weight"
        safetensors.save_file({name: np.ones((1, H), "f4")}, tmp_path / "adapter_model.safetensors")

    for elsewhere in ("0.self_attn.q_proj", "1.mlp.experts"):
        adapt(elsewhere)
        mm.MoeLayer.load(tmp_path)
    adapt("0.mlp.experts")
    with pytest.raises(ValueError, match=r"adapter.*0\.mlp\.experts"):
        mm.MoeLayer.load(tmp_path)
    mm.MoeLayer.load(tmp_path / "model.safetensors")


def test_int4_checkpoint(rng, tmp_path):
    tensors, values = int4_model(rng)
    write_folder(tmp_path, CONFIG, tensors)
    assert_runs_as(tmp_path, "int4_ct", tensors[MLP + "gate.weight"], values)

    checkpoint = mm.Checkpoint.open(tmp_path)
    assert len(checkpoint.weight_names()) == 3 * E + 1
    assert all(name.endswith(".weight") for name in checkpoint.weight_names())
    weight = checkpoint.weight(MLP + "experts.1.down_proj.weight")
    np.testing.assert_array_equal(mm.dequantize(weight), values[2][1])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight_zero_point": np.zeros((20, 8), "i4")}, "int4_zp.*unlike"),
        ({"weight_shape": np.array([WIDTH, H // 2])}, "4-bit"),
        ({"weight_scale": None}, "scales are missing"),
        ({"weight_scale": np.ones((7, 8), "f4")}, "need scales"),
        ({"weight_packed": None, "qweight": np.zeros((32, WIDTH), "i4")}, "qzeros are missing"),
        (
            {
                "weight_packed": np.zeros((WIDTH, H // 2), "u1"),
                "weight_scale": np.ones((WIDTH, H // 16), ml_dtypes.float8_e4m3fn),
            },
            "NVFP4",
        ),
    ],
)
def test_pieces_that_do_not_fit(changes, words, rng, tmp_path):
    tensors, _ = int4_model(rng)
    tensors |= {f"{MLP}experts.1.up_proj.{key}": value for key, value in changes.items()}
    write_folder(tmp_path, CONFIG, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(ValueError, match=rf"model\.safetensors.*experts\.1\.up_proj.*{words}"):
        mm.MoeLayer.load(tmp_path)


def test_gpt_oss_mxfp4_checkpoint(rng, tmp_path):
    tensors = {"router.weight": rng.normal(0, 0.1, (E, H)), "router.bias": rng.normal(size=E)}
    tensors = {name: value.astype("f4") for name, value in tensors.items()}
    values = {}
    for matrix, shape in {"gate_up": (E, 2 * WIDTH, H), "down": (E, H, WIDTH)}.items():
        name = f"experts.{matrix}_proj"
        blocks, scales, values[matrix] = random_scaled(rng, "mxfp4_hf", shape)
        bias = rng.standard_normal(shape[:2], "f4")
        tensors |= {name + "_blocks": blocks, name + "_scales": scales, name + "_bias": bias}
    config = {"model_type": "gpt_oss", "experts_per_token": K}
    write_folder(tmp_path, config, {MLP + name: value for name, value in tensors.items()})
    assert_runs_as(
        tmp_path,
        "mxfp4_hf",
        tensors["router.weight"],
        [values["gate_up"][:, ::2], values["gate_up"][:, 1::2], values["down"]],
        {"logit_bias": tensors["router.bias"]},
        alpha=1.702,
        clamp=7.0,
        up_offset=1.0,
        gate_bias=tensors["experts.gate_up_proj_bias"][:, ::2],
        up_bias=tensors["experts.gate_up_proj_bias"][:, 1::2],
        down_bias=tensors["experts.down_proj_bias"],
    )


@pytest.mark.parametrize("splitting", [{}, {"split_max_tensors": 2, "small_first_shard": True}])
def test_gguf_of_mixed_types(splitting, rng, tmp_path):
    """As in a Q4_K_M file whose expert width is no multiple of 256."""
    router = rng.normal(0, 0.1, (E, H)).astype("f4")
    tensors = {"blk.0.ffn_gate_inp.weight": router}
    values = []
    for (matrix, shape), format in zip(SHAPES.items(), ["q6_k", "q4_k", "q5_0"], strict=True):
        blocks = random_blocks(rng, format, (E, *shape))
        tensors[f"blk.0.ffn_{matrix}_exps.weight"] = (blocks, format)
        values.append(gguf_values(blocks, format))
    write_gguf(tmp_path / "m.gguf", "qwen3moe", {"expert_used_count": K}, tensors, **splitting)
    files = sorted(tmp_path.iterdir())
    assert len(files) == (3 if splitting else 1)
    for path in (tmp_path, files[-1]):
        assert_runs_as(path, "q4_k", router, values)
    assert mm.Checkpoint.open(files[-1]).metadata()["tokenizer.ggml.tokens"] == ["a", "é"]


@pytest.mark.parametrize(
    "formats",
    [
        ("iq2_xs", "iq3_s", "iq3_xxs"),
        ("nvfp4", "f8_e4m3", "q2_k"),
        ("iq1_m", "iq1_s", "q8_0"),
        ("iq2_s", "iq2_xxs"),
    ],
)
def test_gguf_with_a_scale_for_each_expert(formats, rng, tmp_path):
    router = rng.normal(0, 0.1, (E, H)).astype("f4")
    tensors = {"blk.0.ffn_gate_inp.weight": router}
    shapes = {"gate": (H, H), "up": (H, H)} if len(formats) == 3 else {"gate_up": (2 * H, H)}
    values = []
    for (matrix, shape), format in zip((shapes | {"down": (H, H)}).items(), formats, strict=True):
        blocks, scale = random_blocks(rng, format, (E, *shape)), rng.uniform(0.3, 2, E).astype("f4")
        tensors[f"blk.0.ffn_{matrix}_exps.weight"] = (blocks, format)
        tensors[f"blk.0.ffn_{matrix}_exps.scale"] = scale
        scaled = gguf_values(blocks, format) * scale[:, None, None]
        values += np.split(scaled, shape[0] // H, 1)
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", {"expert_used_count": K}, tensors)
    assert_runs_as(path, formats[-2], router, values)

    for name, scale, words in [
        ("down_exps", np.ones(E + 1, "f4"), r"is \[4\]; expected \[3\]"),
        ("down_exps", np.ones(E, "i4"), "must be floats"),
        ("gate_inp", np.ones(1, "f4"), "is not supported"),
    ]:
        damaged = tensors | {f"blk.0.ffn_{name}.scale": scale}
        write_gguf(path, "qwen3moe", {"expert_used_count": K}, damaged)
        with pytest.raises(ValueError, match=f"ffn_{name}.scale' {words}"):
            mm.MoeLayer.load(path)


def test_the_choice_of_layout(rng, tmp_path):
    tensors = {"blk.0.ffn_gate_inp.weight": np.ones((E, H), "f4")}
    for matrix in SHAPES:
        tensors[f"blk.0.ffn_{matrix}_exps.weight"] = (
            random_blocks(rng, "iq3_s", (E, H, H)),
            "iq3_s",
        )
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", {"expert_used_count": K}, tensors)
    layouts = {True: "compact", "compact": "compact", False: "strided", "off": "strided"}
    for pack, layout in (layouts | {"fast": "fast", "auto": "fast"}).items():
        assert mm.MoeLayer.load(path, pack=pack).spec.experts[1].layout == layout
    with pytest.raises(ValueError, match=r"pack.*auto.*quick"):
        mm.MoeLayer.load(path, pack="quick")


@pytest.fixture
def folder(rng, tmp_path):
    def store(shape):
        values = rng.normal(0, 0.1, shape).astype("f4")
        return {"weight": values}, values

    return write_folder(tmp_path / "model", CONFIG, per_expert_model(rng, store)[0])


def test_the_parts_of_a_call_add_up(folder, rng):
    layer = mm.MoeLayer.load(folder)
    x = rng.standard_normal((2, 3, H), "f4")
    y = layer(x)
    ids, weights = layer.route(x)
    assert ids.shape == weights.shape == (2, 3, K)
    np.testing.assert_array_equal(layer.experts(x, ids, weights), y)
    np.testing.assert_array_equal(layer.submit(x).result(), y)
    np.testing.assert_array_equal(layer.submit_experts(x, ids, weights).result(), y)
    assert relative_error(layer(x[1, 2]), y[1, 2]) < 2e-5
    assert relative_error(layer(x.swapaxes(0, 1)), y.swapaxes(0, 1)) < 2e-5
    assert layer(x[:0]).shape == (0, 3, H)

    spec = mm.Checkpoint.open(folder).describe_layer(0)
    routed = mm.moe_routing_topk(x[0], spec.router, spec.top_k, **spec.routing_options)
    by_hand = mm.moe_experts(x[0], *routed, *spec.experts, **spec.expert_options)
    assert relative_error(by_hand, y[0]) < 2e-5


def test_mistakes_are_named(folder):
    layer = mm.MoeLayer.load(folder)
    x = np.zeros((2, H), "f4")
    for call, words in [
        (lambda: layer(x[:, 1:]), r"x must be .* \[\.\.\., 256\]; got float32 \[2, 255\]"),
        (lambda: layer(x.astype("f8")), "got float64"),
        (lambda: layer(None), "x must be an array"),
        (lambda: layer.experts(x, np.zeros((3, 1), "i4"), x[:, :1]), "ids and weights"),
        (lambda: mm.MoeLayer.load(3), "path must be"),
        (lambda: mm.MoeLayer.load(folder, layer="0"), "layer must be an integer"),
        (lambda: mm.MoeLayer.load(folder, layer=2**32), "out of range"),
        (lambda: mm.MoeLayer.load(folder, device="gpu"), "device"),
        (lambda: mm.MoeLayer.load(folder, progress=3), "progress must be callable"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert not mm.Checkpoint.open(folder).tensor(MLP + "gate.weight").numpy().flags.writeable


def test_progress_reports_and_may_stop(folder):
    seen = []
    layer = mm.MoeLayer.load(folder, progress=lambda *report: seen.append(report))
    total = (3 * WIDTH + 1) * E * H * 4
    assert (seen[0], seen[-1]) == ((0, total), (total, total))
    assert layer.spec.router.packed

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mm.MoeLayer.load(folder, progress=interrupt)


def test_hub_ids(folder, monkeypatch, tmp_path):
    asked = []

    def snapshot_download(repo, allow_patterns):
        asked.append((repo, allow_patterns))
        if repo != "owner/model":
            raise RuntimeError("404")
        return folder

    hub = types.SimpleNamespace(snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.chdir(tmp_path)
    assert mm.MoeLayer.load("owner/model").spec.num_experts == E
    with pytest.raises(OSError, match=r"owner/typo.*404"):
        mm.MoeLayer.load("owner/typo/q4/m-00001-of-00002.gguf")
    assert asked[1] == ("owner/typo", ["q4/m-?????-of-00002.gguf"])
    for local in ("model/typo", "nowhere/x.gguf", "./owner/model", "typo"):
        with pytest.raises(OSError, match="no such file"):
            mm.MoeLayer.load(local)
    assert len(asked) == 2
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(OSError, match="pip install huggingface_hub"):
        mm.MoeLayer.load("owner/model")


MEASURE_LOADING = """
import json, numpy as np, moemesh as mm

def status(field):
    return next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(field)) * 1024

def use_every_expert(layer):
    ids = np.arange(8, dtype="i4")[:, None]
    layer.experts(np.ones((8, 2048), "f4"), ids, np.ones((8, 1), "f4"))

start, private = status("VmRSS"), status("RssAnon")
use_every_expert(layer := mm.MoeLayer.load({path!r}, pack={pack}))
print(json.dumps([status("VmHWM") - start, status("RssAnon") - private, layer.spec.nbytes]))
"""


@pytest.mark.parametrize("transposed", [False, True])
def test_loading_never_holds_the_weights_twice(transposed, tmp_path):
    shapes = {"experts.gate_up_proj": (8, 4096, 2048), "experts.down_proj": (8, 2048, 2048)}
    if transposed:
        shapes["experts.gate_up_proj"] = (8, 2048, 4096)
    shapes["gate.weight"] = (8, 2048)
    write_folder(tmp_path, CONFIG, {MLP + k: np.zeros(v, "f2") for k, v in shapes.items()})

    def measure(pack):
        return json.loads(run_python(MEASURE_LOADING.format(path=str(tmp_path), pack=pack)))

    peak, _, layer_bytes = measure(True)
    assert layer_bytes > 200e6
    assert layer_bytes * 0.95 < peak < 1.1 * layer_bytes + 64e6
    _, copied, _ = measure(False)
    assert copied < 0.1 * layer_bytes
    (tmp_path / "model.safetensors").unlink()
