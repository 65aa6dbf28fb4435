"""Every MoE architecture that llama.cpp can make a tiny model of, against its own logits."""

import shutil

import gguf
import numpy as np
import pytest

from gguf_files import rewrite
from hosted import (
    BIN,
    LAUNCH,
    error,
    left_to_ggml,
    on_nodes,
    on_ranks,
    slices,
    taken_over,
    token_errors,
    weights,
)
from installed import run

FUSED, PARTLY_FUSED, PRODUCTS = "fused expert layer", "partly fused expert layer", "expert product"
ALL_FUSED = """
afmoe arctic bailingmoe bailingmoe2 beam clover_moe cohere2moe dbrx deepseek deepseek2 deepseek32
deepseek4 deepseek41 dots1 dots3note ernie4_5-moe exaone-moe flint glm-dsa glm4moe glm5-next
gpt-oss granite granitemoe grok grovemoe hunyuan-moe hy_v3 hy_v4 kimi-linear kolibri1 laguna
lfm2moe llada-moe llama llama4 maion-coder maple mellum metis16 mimo2 minicpm minimax-01 minimax-m2
minimax-m3 mistral-large4 mistral3 mistral4 olmoe phimoe qwen2moe qwen35moe qwen3moe qwen3next
qwen3vlmoe qwen4exp rnd1 xing4_0 zonos3 bailingmoe3 kimi-k3 kimi-k31
"""
KINDS = {name: {FUSED} for name in ALL_FUSED.split()} | {
    "k2-horizon": {FUSED, PRODUCTS},  # Its attention has experts too.
    # Other nodes stand between the experts and their sum.
    "muse-spark": {PARTLY_FUSED},
    "zaya1": {FUSED, PARTLY_FUSED},
    "inkling2": {PRODUCTS},  # Its tiny gate and up share a tensor, and part inside a panel.
    "smallthinker": {PRODUCTS},  # The library lacks its activation.
    # Their graphs use no experts.
    **{name: set() for name in ("ernie4_5", "paddleocr", "refact")},
}
MIXES = ["Q4_K_M", "Q8_0", "Q5_K_M", "Q4_0", "Q6_K", "MXFP4_MOE"]
# These random models amplify the two sides' different rounding of activations: up to 0.08 for the
# median token, and 0.125 for the worst.
MEDIAN_TOLERANCE, WORST_TOLERANCE = 0.11, 0.17


def test_all_are_listed(models):
    assert models.keys() == KINDS.keys()


def with_scales(name, data):
    """Scales and norms are drawn around 0, which would leave the experts no say in the logits. The
    router's bias favours its last choice, which in zaya1 is to skip them."""
    if "exp_probs_b" in name:
        return data[::-1]
    is_factor = name.endswith("scale") or (name.endswith("norm.weight") and data.ndim == 1)
    return 1 + 2 * data if is_factor and data.dtype == np.float32 else data


def without_scales(name, data):
    return None if "_exps." in name and name.endswith("scale") else with_scales(name, data)


def with_swapped_experts(name, data):
    return np.roll(data, 1, axis=0) if "down_exps.weight" in name else with_scales(name, data)


@pytest.fixture
def variants(tmp_path):
    def write(model, *changes):
        reader = gguf.GGUFReader(model)
        return [rewrite(reader, tmp_path / f"{model.stem}.{c.__name__}", c) for c in changes]

    yield write
    shutil.rmtree(tmp_path)


def assert_took_over(name, stderr):
    assert taken_over(stderr).keys() & {FUSED, PARTLY_FUSED, PRODUCTS} == KINDS[name], name
    assert "ggml keeps" not in stderr.replace("ggml keeps those in", ""), name


# A process takes several models, to spare most of the starts.
GROUPS = {mix: sorted(KINDS)[first :: len(MIXES)] for first, mix in enumerate(MIXES)}


def on_ranks_for(group):
    return on_ranks(2 + group % 3, "--plan", ("tp", "ep")[group % 2])


def quantise(model, mix, folder):
    is_large = model.stat().st_size > 12e6  # The k-quants are slow to make.
    options = ("--tensor-type", "ple_norm=f32", model, folder / model.name)
    run(BIN / "llama-quantize", *options, "Q8_0" if is_large else mix, 1)
    return folder / model.name


@pytest.mark.parametrize("mix", MIXES)
def test_quantised(driver, models, variants, mix, tmp_path):
    names, files = [], []
    for name in GROUPS[mix]:
        names += [name] * 2
        files += variants(quantise(models[name], mix, tmp_path), with_scales, without_scales)
    # ggml's own repacking changes kimi-k3's logits altogether.
    expected = driver((), *files, repack=0).logits

    for launcher, mode, state in (
        ((*LAUNCH, "--pack", "compact"), "mmap", "packed"),
        ((*LAUNCH, "--pack", "compact"), "none", "packed"),
        ((*LAUNCH, "--pack", "off"), "mmap", "in place"),
        (on_ranks_for(MIXES.index(mix) + 3), "mmap", "in slices"),
    ):
        result = driver(launcher, *files, mode=mode)
        for index, name in enumerate(names):
            case = (name, launcher, mode)
            errors = token_errors(result.logits[index], expected[index])
            assert np.median(errors, axis=-1).max() < MEDIAN_TOLERANCE, case
            assert errors.max() < WORST_TOLERANCE, case
            stderr = result.stderr_until(index)
            assert_took_over(name, stderr)
            assert state in weights(stderr) or not KINDS[name], case
            # Scales change nothing in what is taken over.
            assert taken_over(stderr) == taken_over(result.stderr_until(index | 1)), case


@pytest.mark.parametrize("group", range(len(GROUPS)))
def test_float32(driver, models, variants, group):
    """Rounded activations can hide a small mistake. Here the experts' share must stand out."""
    names = [name for name in GROUPS[MIXES[group]] if KINDS[name]]
    pairs = [variants(models[name], with_scales, with_swapped_experts) for name in names]
    files, swapped_files = zip(*pairs, strict=True)
    expected = driver((), *files, tokens=4).logits
    swapped = driver((), *swapped_files, tokens=4).logits
    plan = ("--plan", ("tp", "ep")[group % 2])
    for launcher in (LAUNCH, on_ranks(2), on_ranks(3, *plan), on_nodes(2, *plan), on_nodes(3)):
        result = driver(launcher, *files, tokens=4, threads=2 if launcher[0] == "env" else 1)
        for index, name in enumerate(names):
            limit = min(2e-3, error(swapped[index], expected[index]) / 20)
            assert error(result.logits[index], expected[index]) < limit, (name, launcher)
            assert_took_over(name, result.stderr_until(index))
            assert launcher == LAUNCH or slices(result.stderr_until(index))["busiest"] < 1, name


# Those of the benchmark.
WHOLE = ["qwen3moe", "qwen35moe", "deepseek2", "gpt-oss", "granitemoe"]
SLOTS = {"slots": 1, "tokens": 37, "threads": 2}


@pytest.mark.parametrize("options", [{}, {"unified": 1}, {"snapshots": 3}, {"flash": 0}], ids=str)
def test_slots_sessions_drafts_and_shifts(driver, models, variants, options):
    files = [variants(models[name], with_scales)[0] for name in WHOLE]
    theirs = driver((), *files, **SLOTS, **options)
    for launcher in (LAUNCH, on_nodes(2), on_ranks(3)):
        threads = {"threads": 1} if "-n" in launcher else {}
        ours = driver(launcher, *files, **SLOTS | threads, **options)
        assert ours.stdout == theirs.stdout and "went back 1, shifted 1" in ours.stdout
        for index, name in enumerate(WHOLE):
            assert error(ours.logits[index], theirs.logits[index]) < 3e-3, (name, launcher)
            if options.keys() <= {"unified"}:
                assert left_to_ggml(ours.stderr_until(index)) == {}, name


@pytest.mark.parametrize(("cache", "left"), [("Q8_0", set()), ("Q4_0", {"SET_ROWS"})])
def test_a_quantised_cache_costs_no_more_than_in_llama_cpp(driver, models, variants, cache, left):
    files = [variants(models[name], with_scales)[0] for name in WHOLE]
    expected = driver((), *files, **SLOTS).logits
    options = SLOTS | {"unified": 1, "cache": int(gguf.GGMLQuantizationType[cache])}
    theirs = driver((), *files, **options)
    for ours in (driver(launcher, *files, **options) for launcher in (LAUNCH, on_nodes(2))):
        for index, name in enumerate(WHOLE):
            costs = [
                token_errors(run.logits[index], expected[index]).mean() for run in (ours, theirs)
            ]
            assert costs[0] < 1.05 * costs[1], name
            assert left_to_ggml(ours.stderr_until(index)).keys() == left, name
