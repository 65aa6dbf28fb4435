"""Whole layers from files on ascend-sim, against transformers in float64."""

import copy
import json

import pytest

import moemesh as mm
from installed import COMMAND, run
from makers import SCHEMES
from model_files import ml_dtypes, relative_error, safetensors, write_folder
from tiny_families import LAYER, VARIANTS, block_output, tiny_model, torch

SIM = "ascend-sim"


def check_layer(folder, model, x, bound):
    layer = mm.MoeLayer.load(folder, layer=LAYER, device=SIM)
    with mm.trace() as trace:
        y = layer(mm.asarray(x.float().numpy(), SIM))
    elsewhere = {event["op"] for event in trace.events if event["backend"] != SIM}
    assert elsewhere == (set() if layer.spec.router_norm is None else {"rms_norm"})
    assert relative_error(y.numpy(), block_output(model.double(), x.double()).numpy()) < bound
    return layer, trace.events


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", VARIANTS)
def test_every_family_runs_without_fallback(name, dtype, tmp_path):
    model, _, x, _ = tiny_model(name)
    model = copy.deepcopy(model)
    # The device holds float32 as float16, so the oracle gets the same values.
    held = torch.bfloat16 if dtype == "bfloat16" else torch.float16
    model.to(held).to(getattr(torch, dtype)).save_pretrained(tmp_path)
    x = torch.tensor(x).to(held)
    layer, events = check_layer(tmp_path, model, x, 8e-3 if dtype == "bfloat16" else 1e-3)
    assert layer.spec.router.device == SIM
    if dtype == "bfloat16" and name != "gemma4":
        ids_bytes = 4 * x[..., 0].numel() * (layer.spec.top_k + 1)  # with the shared expert's
        assert 0 < sum(event["host_copy_bytes"] for event in events) <= ids_bytes


def write_w8a8(tmp_path):
    """DeepSeek-V3 in the folder int8, and the values that it means in the folder plain."""
    model = tiny_model("deepseek-v3")[0]
    copy.deepcopy(model).bfloat16().float().save_pretrained(tmp_path / "plain")
    config = json.loads((tmp_path / "plain" / "config.json").read_text())
    meant = safetensors.load_file(tmp_path / "plain" / "model.safetensors")
    stored = {key: values.astype(ml_dtypes.bfloat16) for key, values in meant.items()}
    for key in (key for key in meant if "experts." in key):
        pieces, meant[key] = SCHEMES["int8"].store(meant[key])
        stored |= {key.removesuffix("weight") + leaf: piece for leaf, piece in pieces.items()}
    write_folder(
        tmp_path / "int8", config | {"quantization_config": SCHEMES["int8"].config}, stored
    )
    write_folder(tmp_path / "plain", config, meant)


def test_a_w8a8_checkpoint_stays_int8(tmp_path):
    write_w8a8(tmp_path)
    model, _, x, _ = tiny_model("deepseek-v3")
    oracle = type(model).from_pretrained(tmp_path / "plain", experts_implementation="eager")
    layer, _ = check_layer(tmp_path / "int8", oracle, torch.tensor(x).bfloat16(), 0.015)
    held = {(matrix.dtype, matrix.device) for matrix in (*layer.spec.experts, *layer.spec.shared)}
    assert held == {("int8", SIM)}
    run(COMMAND, "run", tmp_path / "int8", "--layer", LAYER, "--device", SIM, "--check")
