"""The sizes of `moemesh plan`, beside those that llama.cpp's own programs give."""

import json
import re

import pytest

from gguf_files import write_model
from hosted import BIN
from installed import COMMAND, run

# llama.cpp keeps no cache for diffusion models, and three of its tiny models have no experts.
LEFT_OUT = {"llada-moe", "rnd1", "ernie4_5", "paddleocr", "refact"}


def plan(model, *options):
    machine = ("--flops", "1T", "--bandwidth", "100G", "--memory", "1000T")
    return json.loads(run(COMMAND, "plan", model, *machine, *options, "--json").stdout)


def cache_mib(model, context, slots=1, cache="f16"):
    """The plan's, and llama.cpp's."""
    planned = plan(model, "--context", context, "--slots", slots, "--cache-type", cache)
    options = ("-c", context, "-np", slots, "-ctk", cache, "-ctv", cache, "-fa", "on")
    said = run(BIN / "llama-fit-params", "-m", model, *options, "--fit-print", "on").stdout
    return planned["cache_bytes"] / 2**20, int(said.split()[2])


def test_the_cache_of_every_architecture(models):
    sizes = {
        name: cache_mib(path, 1 << 18) for name, path in models.items() if name not in LEFT_OUT
    }
    wrong = {
        name: pair for name, pair in sizes.items() if pair[0] != pytest.approx(pair[1], 0.05, 1.5)
    }
    assert len(sizes) > 60 and not wrong


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "qwen35moe", "deepseek2"])
def test_slots_and_a_quantised_cache(models, name):
    planned, allocated = cache_mib(models[name], 1 << 16, slots=64, cache="q8_0")
    assert planned == pytest.approx(allocated, rel=0.03, abs=1)


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    path = tmp_path_factory.mktemp("deep") / "model.gguf"
    yield write_model(path, layers=16)
    path.unlink()


MIXES = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ2_M IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ4_NL IQ4_XS MXFP4_MOE"
MIXES += " Q2_K_S Q2_K Q3_K_S Q3_K_M Q3_K_L Q4_0 Q4_K_S Q4_K_M Q5_K_S Q5_K_M Q6_K Q8_0 BF16"


def test_the_names_that_people_download(deep_model, tmp_path):
    importance = tmp_path / "imatrix.gguf"
    text = ("-p", "some words " * 8, "-c", 32, "--chunks", 1, "--no-ppl")
    run(BIN / "llama-imatrix", "-m", deep_model, *text, "-o", importance)
    for mix in MIXES.split():
        options = ["--imatrix", importance] if mix.startswith(("IQ", "Q2")) else []
        said = run(
            BIN / "llama-quantize", "--dry-run", "--allow-requantize", *options, deep_model, mix
        )
        mib = float(re.search(r"quant size += +([\d.]+) MiB", said.stderr)[1])
        result = plan(deep_model, "--format", mix, "--pack", "compact")
        planned = result["expert_bytes_per_rank"][0] + result["other_weight_bytes"]
        assert planned / 2**20 == pytest.approx(mib, rel=0.02), mix
