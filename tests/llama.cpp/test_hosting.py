"""The ways in which programs load and use a model."""

import re

import gguf
import numpy as np
import pytest

from gguf_files import LAYERS, rewrite, write_lora, write_model
from hosted import ALL_TAKEN, BIN, LAUNCH, TOLERANCE, error, taken_over, weights
from installed import run


@pytest.mark.parametrize("mode", ["mmap", "none", "dio"])
@pytest.mark.parametrize("pack", ["auto", "off", "compact", "fast"])
def test_load_modes(driver, model, expected, mode, pack):
    result = driver((*LAUNCH, "--pack", pack), model, mode=mode, threads=2)
    assert error(result.logits[0], expected) < TOLERANCE
    assert taken_over(result.stderr) == ALL_TAKEN
    assert list(weights(result.stderr)) == ["in place" if pack == "off" else "packed"]
    assert "CPU_REPACK model buffer" not in result.stderr


def test_split_files(driver, model, expected, tmp_path):
    run(BIN / "llama-gguf-split", "--split-max-tensors", 10, model, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*.gguf"))
    assert len(others) > 1
    result = driver(LAUNCH, first)
    assert error(result.logits[0], expected) < TOLERANCE
    assert taken_over(result.stderr) == ALL_TAKEN


def test_neither_threads_nor_other_contexts_change_a_bit(driver, model):
    alone = driver(LAUNCH, model).logits[0][0]
    for logits in driver(LAUNCH, model, contexts=4, threads=3).logits[0]:
        np.testing.assert_array_equal(logits, alone)


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_lora(driver, model, expected, tmp_path, mode):
    lora = write_lora(tmp_path / "lora.gguf")
    adapted = driver((), model, lora=lora).logits[0]
    assert error(adapted, expected) > 5 * TOLERANCE
    result = driver(LAUNCH, model, lora=lora, mode=mode)
    assert error(result.logits[0], adapted) < TOLERANCE
    counts = taken_over(result.stderr)
    assert counts["fused expert layer"] == 1 and counts["expert product"] >= 3


def test_a_callback_can_read_the_nodes_that_fusion_would_skip(driver, model, expected):
    runs = [driver(launcher, model, watch="ffn_moe_down") for launcher in ((), LAUNCH)]
    theirs, ours = (np.array(re.findall(r"watched (\S+)", r.stdout), float) for r in runs)
    assert len(theirs) == LAYERS * 13
    assert np.quantile(abs(ours / theirs - 1), 0.75) < 0.02
    assert error(runs[1].logits[0], expected) < TOLERANCE
    assert taken_over(runs[1].stderr)["expert product"] == 3 * LAYERS
    assert "a callback reads the nodes" in runs[1].stderr


def test_imatrix(model, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(np.random.default_rng(0).choice(list("abcdefghijklmnop"), 300)))
    sums = []
    for launcher in ((), LAUNCH):
        output = tmp_path / f"imatrix{len(sums)}.gguf"
        run(*launcher, BIN / "llama-imatrix", "-m", model, "-f", text, "-c", 128, "-o", output)
        tensors = gguf.GGUFReader(output).tensors
        sums.append({t.name: t.data.reshape(-1, t.shape[0]).sum(0) for t in tensors})
    theirs, ours = sums
    assert ours.keys() == theirs.keys()
    assert "blk.1.ffn_down_exps.weight.in_sum2" in ours
    for name in (name for name in theirs if name.endswith("in_sum2")):
        assert np.linalg.norm(ours[name] - theirs[name]) < 0.1 * np.linalg.norm(theirs[name]), name


def test_a_format_that_we_lack_stays_with_ggml(driver, tmp_path):
    model = write_model(tmp_path / "model.gguf", gguf.GGMLQuantizationType.TQ2_0)
    result = driver(LAUNCH, model)
    assert error(result.logits[0], driver((), model).logits[0]) < TOLERANCE
    assert list(taken_over(result.stderr)) == ["attention layer", "dense product"]
    assert "ggml keeps those in tq2_0" in result.stderr


@pytest.mark.parametrize("mode", ["mmap", "none"])
@pytest.mark.parametrize("format", ["IQ3_S", "IQ2_XS", "IQ1_M", "Q2_K"])
def test_low_bit_experts_in_every_layout(driver, tmp_path, format, mode):
    model = write_model(tmp_path / "model.gguf", gguf.GGMLQuantizationType[format])
    expected = driver((), model).logits[0]
    for pack in ("auto", "fast", "compact", "off"):
        result = driver((*LAUNCH, "--pack", pack), model, mode=mode)
        assert error(result.logits[0], expected) < TOLERANCE
        assert "fused expert layer" in taken_over(result.stderr)
        is_fast = pack in ("auto", "fast") and format != "Q2_K"
        assert ("more for the fast layout" in result.stderr) == is_fast


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_embeddings_that_are_the_output_matrix_too(driver, model, tmp_path, mode):
    """ggml looks rows up in them, and we multiply by them."""
    tied = rewrite(
        gguf.GGUFReader(model),
        tmp_path / "tied.gguf",
        lambda name, data: None if name == "output.weight" else data,
    )
    result = driver(LAUNCH, tied, mode=mode)
    assert error(result.logits[0], driver((), tied).logits[0]) < TOLERANCE
    assert list(weights(result.stderr)) == ["packed"]


def test_a_model_that_has_run_is_saved_as_it_was_loaded(driver, model, tmp_path):
    result = driver(LAUNCH, model, mode="none", save=tmp_path / "saved.gguf")
    assert list(weights(result.stderr)) == ["packed"]
    saved, original = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in (tmp_path / "saved.gguf", model)
    )
    assert saved == original
