"""Files as people hold them: ordinary variety is accepted, and damage is named."""

import json
import os
import shutil
import struct

import numpy as np
import pytest

import moemesh as mm
from cases import run_python
from model_files import write_folder, write_gguf

H, WIDTH, E = 32, 16, 4
BLOCK = "model.layers.1.mlp."
CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_size": H,
    "moe_intermediate_size": WIDTH,
    "num_experts": E,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
}
INDEX = "model.safetensors.index.json"
SHARD = "model-00002-of-00002.safetensors"
X = np.random.default_rng(0).standard_normal((3, H), "f4")


def make_tensors():
    """Layer 0 is dense, and layers 1, 2 and 4 are MoE."""
    rng = np.random.default_rng(0)
    shapes = {"model.layers.0.mlp.gate_proj.weight": (WIDTH, H)}
    for layer in (1, 2, 4):
        block = f"model.layers.{layer}.mlp."
        shapes[block + "gate.weight"] = (E, H)
        for expert in range(E):
            for matrix, shape in (("gate", (WIDTH, H)), ("up", (WIDTH, H)), ("down", (H, WIDTH))):
                shapes[f"{block}experts.{expert}.{matrix}_proj.weight"] = shape
    return {name: rng.standard_normal(shape, "f4") for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "mon modèle", CONFIG, make_tensors(), shards=2)


def run(path):
    return mm.MoeLayer.load(path, layer=1)(X)


TEXT = json.dumps(CONFIG, indent=2)


@pytest.mark.parametrize(
    "text",
    [
        ("\ufeff" + TEXT.replace("\n", "\r\n") + "\r\n").encode(),
        json.dumps({**CONFIG, "limits": [np.inf, -np.inf, np.nan], "note": 'NaN"'}).encode(),
        json.dumps({**CONFIG, "num_local_experts": None, "text_config": None}).encode(),
        json.dumps({**CONFIG, "num_experts_per_tok": 2.0, "norm_topk_prob": 1}).encode(),
        json.dumps({"model_type": "wrapper", "hidden_size": 9, "text_config": CONFIG}).encode(),
    ],
    ids=["bom-crlf", "non-finite", "nulls", "loose-types", "nested"],
)
def test_config_variety(text, folder):
    expected = run(folder)
    (folder / "config.json").write_bytes(text)
    np.testing.assert_array_equal(run(folder), expected)


def test_every_way_to_name_a_model(folder, tmp_path, monkeypatch):
    expected = run(folder)
    single = write_folder(tmp_path / "single", CONFIG, make_tensors())
    renamed = write_folder(tmp_path / "renamed", CONFIG, make_tensors())
    (renamed / "model.safetensors").rename(renamed / "weights.safetensors")
    unindexed = shutil.copytree(folder, tmp_path / "unindexed")
    (unindexed / INDEX).unlink()
    cache = tmp_path / "models--owner--name"
    snapshot = cache / "snapshots" / "abc"
    for made in (snapshot, cache / "snapshots" / "old", cache / "blobs", cache / "refs"):
        made.mkdir(parents=True)
    (cache / "refs" / "main").write_text("abc")
    for number, file in enumerate(folder.iterdir()):
        shutil.copy(file, cache / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")

    monkeypatch.chdir(single)
    paths = [f"{folder}/", os.fsencode(folder), folder / SHARD, "model.safetensors", "."]
    paths += [folder / INDEX, "config.json"]
    for path in [*paths, renamed, unindexed, cache, snapshot, snapshot / SHARD]:
        np.testing.assert_array_equal(run(path), expected)


@pytest.mark.parametrize(
    ("layer", "words"), [(0, "dense"), (3, "out of range"), (5, "out of range"), (-1, "out of")]
)
def test_a_wrong_layer_lists_the_right_ones(layer, words, folder):
    with pytest.raises(ValueError, match=f"layer {layer} is {words}.*MoE layers are 1-2, 4$"):
        mm.MoeLayer.load(folder, layer)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "dbrx"}, "config.json: model_type 'dbrx'.*mixtral.*nemotron_h"),
        ({"hidden_size": 64}, r"safetensors: tensor '.*gate.weight' is \[4, 32\].*\[4, 64\]"),
        ({"num_experts": 5}, r"gate.weight' is \[4, 32\]; expected \[5, 32\]"),
        ({"moe_intermediate_size": 8}, r"down_proj.weight' is \[32, 16\]; expected \[32, 8\]"),
        ({"num_experts_per_tok": 5}, "config.json: asks for 5 experts"),
        ({"num_experts_per_tok": None}, "config.json: lacks 'num_experts_per_tok'"),
        ({"num_experts_per_tok": np.nan}, "'num_experts_per_tok' must be a whole number"),
        ({"norm_topk_prob": "false"}, "'norm_topk_prob' must be true or false"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"n_shared_experts": 1}, "shared_experts.up_proj.weight'.* is missing"),
        ({"model_type": "minimax_m2"}, "e_score_correction_bias'.* is missing"),
        ({"model_type": "glm4_moe_lite"}, "lacks 'routed_scaling_factor'"),
        ({"model_type": "deepseek_v2", "topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ({"model_type": "ernie4_5_moe", "moe_norm_min": 0.5}, "'moe_norm_min' above"),
        ({"model_type": "deepseek_v3"}, "4 of 8 equal groups of 4 experts"),
    ],
)
def test_a_config_that_does_not_fit(changes, words, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(ValueError, match=words):
        run(folder)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("gate.weight", None, "is missing"),
        ("experts.0.down_proj.weight", None, "is missing"),
        ("experts.3.up_proj.weight", None, "is missing"),
        (
            "experts.2.gate_proj.weight",
            np.zeros((H, WIDTH), "f4"),
            r"is float32 \[32, 16\], unlike",
        ),
        ("experts.2.gate_proj.weight", np.zeros((WIDTH, H), "i2"), "unsupported type 'i16'"),
        ("experts.2.gate_proj.weight", np.zeros((WIDTH, H), "i1"), "no weight format"),
        ("experts.4.up_proj.weight", np.zeros((WIDTH, H), "f4"), "beyond the router's 4"),
        ("experts.0.up_proj.bias", np.ones(WIDTH, "f4"), "not supported"),
    ],
)
def test_tensors_that_do_not_fit(name, value, words, tmp_path):
    tensors = make_tensors() | {BLOCK + name: value}
    write_folder(tmp_path, CONFIG, {k: v for k, v in tensors.items() if v is not None})
    with pytest.raises(ValueError, match=f"model.safetensors: tensor '{BLOCK}{name}'.*{words}"):
        run(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        (SHARD, lambda data: data[:-1], "truncated.*incomplete download.*tensor 'model.layers"),
        (SHARD, lambda data: data[:100], "truncated.*header"),
        (SHARD, lambda data: data[:3], "truncated"),
        (SHARD, lambda data: b"", "empty.*incomplete download"),
        (SHARD, lambda data: bytes(len(data)), "zeros.*incomplete download"),
        (SHARD, lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SHARD, lambda data: b"<!DOCTYPE html><html>", "web page"),
        (SHARD, lambda data: b"PK\3\4" + data, "zip archive"),
        (SHARD, lambda data: data.replace(b"layers.2", b"layers.7"), f"missing, though {INDEX}"),
        (INDEX, lambda data: data[:50], "truncated JSON"),
        (INDEX, lambda data: b"{}", "weight_map"),
        ("config.json", lambda data: data[:-1], "truncated JSON"),
        ("config.json", lambda data: data.replace(b":", b"=", 1), "invalid JSON.*line 2"),
        ("config.json", lambda data: b"[]", "JSON object"),
        ("config.json", lambda data: data.decode().encode("utf-16"), "UTF-16"),
    ],
)
def test_damage_is_named(file, damage, words, folder):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file}: .*{words}"):
        run(folder)


def test_what_is_missing_is_an_oserror(folder):
    def refuses(path, words):
        with pytest.raises(OSError, match=words):
            run(path)

    refuses(folder / "typo", "typo: no such file")
    refuses(folder.parent, "holds no .safetensors or .gguf")
    (folder / "config.json").unlink()
    refuses(folder, "config.json is missing")
    (folder / SHARD).rename(folder / f"{SHARD}.incomplete")
    refuses(folder, f"{SHARD}: this shard .* is missing.*incomplete download")
    os.mkfifo(folder / SHARD)
    refuses(folder, "not a regular file")


@pytest.mark.parametrize("outside", ["../outside", "sub/../../outside", "{}/outside", "a\0b", ""])
def test_the_index_cannot_leave_the_folder(outside, folder):
    (folder / "sub").mkdir()
    shutil.copy(folder / SHARD, folder.parent / "outside")
    name = json.dumps(outside.format(folder.parent))
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(f'"{SHARD}"', name))
    with pytest.raises(ValueError, match="outside the model's folder"):
        run(folder)


def test_names_reach_messages_without_control_codes(folder):
    (folder / "config.json").write_text(json.dumps({"model_type": "\x1b]0;x\x07\x9b2J"}))
    with pytest.raises(ValueError, match=r"\\x1b\]0;x\\x07\\xc2\\x9b2J") as refusal:
        run(folder)
    assert str(refusal.value).isprintable()


def test_gguf_damage_is_named(tmp_path):
    tensors = {
        "blk.1.ffn_gate_inp.weight": np.ones((E, 256), "f4"),
        "blk.1.ffn_up_exps.weight": (np.zeros((E, 2, 66), "u1"), "tq2_0"),
        "blk.1.ffn_down_exps.weight": np.ones((E, 256, 2), "f4"),
    }
    keys = {"expert_used_count": 2}
    first = write_gguf(tmp_path / "m.gguf", "qwen3moe", keys, tensors, split_max_tensors=2)
    second = tmp_path / "m-00002-of-00002.gguf"
    with pytest.raises(ValueError, match=r"ffn_up_exps.weight'.*'tq2_0'.*q8_0.*mxfp4"):
        run(first)
    second.write_bytes(second.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"{second.name}: is truncated.*ffn_down_exps"):
        run(first)
    second.unlink()
    with pytest.raises(OSError, match=f"{second.name}: this shard .* is missing"):
        run(first)
    with pytest.raises(ValueError, match="is split 1 of 2"):
        run(first.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(ValueError, match=r"architecture 'zaya1'.*qwen3moe"):
        run(write_gguf(tmp_path / "phi.gguf", "zaya1", keys, tensors))
    with pytest.raises(ValueError, match=r"several models.*phi\.gguf"):
        run(tmp_path)


REFUSE = """
import pathlib, moemesh as mm
for folder in sorted(pathlib.Path({root!r}).iterdir()):
    try:
        mm.Checkpoint.open(folder)
    except ValueError as error:
        print("limit" in str(error))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def test_past_the_limits_refusal_takes_little_memory(tmp_path):
    def header(text):
        return struct.pack("<Q", len(text)) + text

    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    cases = [
        ("model.safetensors", header(b"{" + b",".join(entry % n for n in range(250_001)) + b"}")),
        ("model.safetensors", header(b'{"a":{"shape":[' + b"1," * 10_000_000 + b"1]}}")),
        ("model.safetensors", header(b'{"a":' + b"[" * 10_000_000)),
        ("model.safetensors", struct.pack("<Q", 100_000_001) + b"{"),
        ("config.json", b'{"a":[' + b"{}," * 3_000_000 + b"0]}"),
        ("config.json", b'{"a":' * 1_000_000),
    ]
    for number, (name, data) in enumerate(cases):
        (write_folder(tmp_path / str(number), CONFIG, {}) / name).write_bytes(data)
    *named_a_limit, peak_kb = run_python(REFUSE.format(root=str(tmp_path))).split()
    assert named_a_limit == ["True"] * len(cases)
    assert int(peak_kb) < 200_000


def test_an_index_of_too_many_files_is_refused_before_it_is_parsed(tmp_path):
    entries = "".join(f'"t{number}": "s{number}",' for number in range(10_001))
    (tmp_path / "model.safetensors.index.json").write_text(
        '{"weight_map": {' + entries + "not JSON"
    )
    with pytest.raises(ValueError, match="limit of 10000 files"):
        mm.Checkpoint.open(tmp_path)
