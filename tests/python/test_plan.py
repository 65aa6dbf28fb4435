"""moemesh plan, against parameters that transformers counts and files that others write."""

import json

import pytest

import moemesh as mm
from cases import require
from installed import COMMAND, run, write_example
from tiny_families import INDEXER, VARIANTS

torch = require("torch")
transformers = require("transformers")

MACHINE = ("--flops", "1T", "--bandwidth", "200G", "--memory", "128G")
QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "torch_dtype": "bfloat16",
}


def plan(path, *options):
    return json.loads(run(COMMAND, "plan", path, *options, "--json").stdout)


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_30B))
    return tmp_path / "config.json"


# Their default configs are those of whole published models, but for these.
SETTINGS = {
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, "num_hidden_layers": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    # Their default widths are no multiples of 32, and packing would pad them.
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8}
    | {"moe_intermediate_size": 704},
    "qwen4_exp_text": {key: value for key, value in INDEXER.items() if "indexer" in key}
    | {"indexer_head_dim": 256},
    "nemotron_h": {"moe_intermediate_size": 7680},
}
# Only these families may call their other weights rough, and be off by up to this factor.
ROUGH = {
    "deepseek_v4": 2,
    "gemma4_text": 3.5,
    "glm5_next_text": 2.2,
    "kimi_linear": 1.25,
    "mimo_v2_flash": 1.15,
    "qwen4_exp_text": 1.25,
    "qwen4_moe_text": 1.25,
    "step3p5": 1.005,
}


@pytest.mark.parametrize("model_type", sorted({each.model_type for each in VARIANTS.values()}))
def test_a_config_gives_the_parameters_of_transformers(model_type, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {}))
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = getattr(transformers, type(config).__name__.replace("Config", "Model"))(config)
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    is_expert = {name: size for name, size in sizes.items() if ".experts." in name}
    experts = sum(size for name, size in is_expert.items() if "bias" not in name)
    others = sum(sizes.values()) - sum(is_expert.values()) + config.vocab_size * config.hidden_size

    result = plan(tmp_path, "--format", "f32", *MACHINE)
    assert result["expert_bytes_per_rank"] == [4 * experts]
    assert any("rough" in warning for warning in result["warnings"]) == (model_type in ROUGH)
    factor = ROUGH.get(model_type, 1.005)
    assert 1 / factor <= result["other_weight_bytes"] / (4 * others) <= factor


def test_a_folder_gives_the_bytes_of_its_files(tmp_path):
    model = write_example(tmp_path) / "MODEL"
    result = plan(model, "--ranks", 3, "--plan", "ep", *MACHINE)
    one_expert = 4 * 3 * 32 * 64 * 4
    assert sorted(result["expert_bytes_per_rank"]) == [count * one_expert for count in (2, 3, 3)]
    assert result["other_weight_bytes"] + 8 * one_expert == pytest.approx(
        (model / "model.safetensors").stat().st_size, rel=0.02
    )


def test_shares_and_ranks_left_empty(qwen):
    experts = 48 * 128 * 3 * 768 * 2048 * 144 // 256
    # I = 768 has only three blocks.
    result = plan(qwen, "--format", "q4_k", "--ranks", 4, *MACHINE)
    assert (result["plan"], result["expert_bytes_per_rank"]) == ("tp", [experts // 4] * 4)
    result = plan(qwen, "--format", "q4_k", "--ranks", 130, "--plan", "ep", *MACHINE)
    assert "ep leaves 2 ranks without experts" in result["warnings"][0]


def test_it_fits_if_the_fullest_rank_does(qwen):
    options = ("--format", "q4_k", "--ranks", 6, "--flops", "1T", "--bandwidth", "200G")
    fullest = max(plan(qwen, *options, "--memory", "1T")["bytes_per_rank"])
    assert [plan(qwen, *options, "--memory", fullest - less)["fits"] for less in (0, 1)] == [
        True,
        False,
    ]


@pytest.mark.parametrize(("ranks", "heads"), [(2, 2), (3, 2), (4, 1), (8, 1)])
def test_a_rank_holds_whole_heads_of_the_cache(qwen, ranks, heads):
    short, long = (
        plan(qwen, "--ranks", ranks, "--context", n, *MACHINE)["bytes_per_rank"] for n in (0, 1024)
    )
    cache_and_mask = 1024 * (48 * 2 * heads * 128 + 512) * 2
    assert long == [each + cache_and_mask for each in short]


@pytest.mark.parametrize(
    ("option", "typed", "known"),
    [
        ("--format", "FP16", "f16"),
        ("--format", "Q4_K_M", "q4_k_m"),
        ("--cache-type", "Q8_0", "q8_0"),
        ("--plan", "EP", "ep"),
        ("--memory", "64 gb", "64000000000"),
        ("--memory", "1GiB", str(2**30)),
        ("--bandwidth", "100GB/s", "100G"),
        ("--flops", "2 TFLOPS", "2T"),
        ("--link", "10Gbps", "1.25G"),
        ("--link", "10GBps", "10G"),
        ("--latency", "50\u03bcs", "50us"),
    ],
)
def test_spellings(qwen, option, typed, known):
    def given(value):
        options = dict(zip(MACHINE[::2], MACHINE[1::2], strict=True)) | {option: value}
        return plan(qwen, "--ranks", 2, *(word for pair in options.items() for word in pair))

    assert given(typed) == given(known)


def test_a_publishers_own_mix_is_called_an_estimate(qwen):
    own, usual = (plan(qwen, "--format", name, *MACHINE) for name in ("UD-Q4_K_XL", "Q4_K_M"))
    assert own["bytes_per_rank"] == usual["bytes_per_rank"] and "own mix" in own["warnings"][-1]
    # The published file has 18.56 GB.
    assert usual["expert_bytes_per_rank"][0] + usual["other_weight_bytes"] == pytest.approx(
        18.56e9, 0.01
    )


def test_generation_must_read_the_whole_cache(qwen):
    result = plan(qwen, "--format", "q4_k", "--context", 1 << 17, *MACHINE)
    assert result["cache_bytes"] == (1 << 17) * 48 * 2 * 4 * 128 * 2
    assert (
        result["tokens_per_second"]
        < 200e9 / result["cache_bytes"]
        < result["empty_tokens_per_second"]
    )


def test_the_ranks_that_would_fit(qwen):
    def on(ranks):
        return plan(qwen, *MACHINE[:4], "--memory", "16GB", "--ranks", ranks)

    least = on(1)["least_ranks"]
    assert least >= 4 and on(least)["fits"] and not on(least - 1)["fits"]
    assert plan(qwen, *MACHINE[:4], "--memory", "10MB")["least_ranks"] is None


def test_what_bounds_the_speed(qwen):
    def on(ranks, *link):
        return plan(qwen, "--format", "q8_0", "--ranks", ranks, *MACHINE, *link)

    one, near, far = on(1), on(2), on(2, "--latency", "1ms", "--link", "125M")
    assert near["tokens_per_second"] > one["tokens_per_second"] > far["tokens_per_second"]
    assert (one["bound"], one["prompt_bound"], far["bound"]) == ("memory", "compute", "latency")
    assert far["seconds_per_token"]["latency"] == pytest.approx((2 * 48 + 2) * 1e-3, rel=0.01)
    assert not near["warnings"] and "more ranks are slower" in far["warnings"][0]
    largest = on(1024, "--link", "1.25G")
    assert largest["bound"] == "link" and len(largest["bytes_per_rank"]) == 1024
    assert "estimates" in run(COMMAND, "plan", qwen, "--ranks", 1024).stdout


def test_explain_takes_the_same_machine():
    def on(*machine):
        options = ("--shape", "qwen3-30b", "--mesh", 4, "--plan", "ep", *machine, "--json")
        return json.loads(run(COMMAND, "explain", *options).stdout)

    slow = on("--link", "1M", "--flops", "1000T", "--bandwidth", "1000T")
    assert slow["estimated_seconds"] == pytest.approx(slow["bytes_sent_per_rank"] / 1e6, rel=1e-3)
    assert (slow["bound"], on("--latency", "1s")["bound"]) == ("link", "latency")


def test_a_layer_refuses_an_impossible_machine(tmp_path):
    model = write_example(tmp_path) / "MODEL"
    mesh = mm.ProcessMesh((1,))
    assert mm.MoeLayer.load(model, mesh=mesh, machine=mm.Machine(link=1e9)).plan
    with pytest.raises(ValueError, match="link must be above 0"):
        mm.MoeLayer.load(model, mesh=mesh, machine=mm.Machine(link=0))


@pytest.mark.parametrize(
    ("options", "change", "status", "message"),
    [
        (("--link", "10Gb"), {}, 2, "such as 1.25G"),
        (("--latency", "50"), {}, 2, "with a unit"),
        (("--memory", "128"), {}, 2, "with a unit"),
        (("--bandwidth", "200"), {}, 2, "with a unit"),
        (("--cache-type", "q4_k"), {}, 2, "q8_0"),
        (("--latency", "-1us"), {}, 2, "such as 50us"),
        (("--memory", "nan"), {}, 2, "such as 128G"),
        (("--ranks", 0), {}, 2, "whole number"),
        (("--format", "int32"), {}, 2, "no weight format"),
        ((), {"vocab_size": None}, 1, "lacks 'vocab_size'"),
        ((), {"model_type": "gpt2"}, 1, "no known MoE family"),
        ((), {"layer_types": ["kda"]}, 1, "unknown kind 'kda'"),
        ((), {"quantization_config": {"quant_method": "awq"}}, 1, "give a format"),
    ],
)
def test_refusals(qwen, options, change, status, message):
    qwen.write_text(json.dumps(QWEN3_30B | change))
    assert message in run(COMMAND, "plan", qwen, *options, status=status).stderr
