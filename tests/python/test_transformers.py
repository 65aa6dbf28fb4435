"""experts_implementation="moemesh" and optimize(), against transformers' eager experts."""

import copy
import itertools
import types
import weakref

import pytest

import moemesh as mm
from model_files import gguf, gguf_type
from tiny_families import torch, transformers
from tuning import assert_close, gradients
from whole_models import (
    FAMILIES,
    IDS,
    error,
    family_model,
    inference,  # noqa: F401 (a fixture)
    moe_calls,
    mt,
    outputs,
    wide_model,
)

F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("error:.*moemesh")


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_gives_the_same_logits(name):
    model = family_model(name)
    expected = outputs(model)
    model.set_experts_implementation("moemesh")
    in_place, ops = moe_calls(model)
    assert "moe_experts" in ops
    assert error(in_place, expected) < 1e-5

    packed, ops = moe_calls(mt.optimize(model))
    assert {"moe_experts", "matmul"} == set(ops)
    assert error(packed, expected) < 1e-5


@pytest.mark.parametrize("name", ["gpt-oss", "llama4"])
def test_chosen_while_loading_and_switched_off_again(name, tmp_path):
    plain = family_model(name)
    plain.save_pretrained(tmp_path)
    model = type(plain).from_pretrained(tmp_path, experts_implementation="moemesh")
    logits, ops = moe_calls(model)
    assert ops.count("moe_experts") == 2
    assert error(logits, outputs(plain)) < 1e-5
    model.set_experts_implementation("eager")
    assert moe_calls(model)[1] == []


@pytest.mark.parametrize(("dtype", "bound"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_half_precision(dtype, bound):
    model = wide_model("llama", num_experts_per_tok=6).to(dtype)
    expected = outputs(copy.deepcopy(model).float())
    model.set_experts_implementation("moemesh")
    assert outputs(model).dtype == dtype
    assert error(outputs(model), expected) < bound


def test_weights_are_read_in_place():
    model, plain = family_model("qwen3"), family_model("qwen3")
    model.set_experts_implementation("moemesh")
    before = outputs(model)
    for changed in (model, plain):
        changed.model.layers[1].mlp.experts.down_proj.data.neg_()
    assert error(outputs(model), outputs(plain)) < 1e-5 < 0.1 < error(outputs(model), before)


def custom_experts(combine, **flags):
    """A module like those of transformers, whose activation is `combine(gate, up)`."""
    from transformers.integrations.moe import use_experts_implementation

    @use_experts_implementation(**flags)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            torch.manual_seed(0)
            self.num_experts = 4
            shapes = {"gate_up_proj": (4, 8, 8), "up_proj": (4, 4, 8), "down_proj": (4, 8, 4)}
            for name, shape in shapes.items():
                weight = torch.randn(shape)
                setattr(
                    self, name, weight.mT.contiguous() if flags.get("is_transposed") else weight
                )
                setattr(self, f"{name}_bias", torch.randn(shape[:2]))
            self.act_fn = lambda up: combine(up, 1)

        def _apply_gate(self, both):
            halves = both.chunk(2, -1) if self.is_concatenated else (both[:, ::2], both[:, 1::2])
            return combine(*halves)

        def _apply_post_expert_norm(self, rows, ids):
            return F.rms_norm(rows, (8,)) * (ids[:, None] + 1)

    return Experts(types.SimpleNamespace(_experts_implementation=None))


def run_both(experts, ids=None):
    x, weights = 3 * torch.randn(16, 8), torch.rand(16, 2)
    ids = torch.randint(4, (16, 2)) if ids is None else ids
    results = []
    with mm.trace() as trace:
        for experts.config._experts_implementation in ("moemesh", "batched_mm"):
            results.append(experts(x, ids, weights * (ids < 4)))
    return error(*results), "moe_experts" in [event["op"] for event in trace.events]


def swiglu(gate, up):
    return F.silu(gate) * up


def clamped(limit, alpha=1.0, offset=0.0):
    def combine(gate, up):
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + offset)

    return combine


@pytest.mark.parametrize(
    ("combine", "flags"),
    [
        (clamped(10.0), {}),
        (clamped(0.75, 0.9, -0.25), {"is_concatenated": False}),
        (clamped(7.0, 1.702, 1.0), {"is_transposed": True, "has_bias": True}),
        (lambda gate, up: F.gelu(gate, approximate="tanh") * up, {"has_bias": True}),
        (lambda gate, up: gate.relu() ** 2 * up, {"has_gate": False, "has_bias": True}),
        (swiglu, {"has_gate": False, "is_transposed": True}),
        (swiglu, {"has_post_expert_norm": True}),
        (lambda gate, up: F.silu(gate).clamp(max=7) * up.clamp(-7, 7), {}),
        (lambda gate, up: 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh(), {}),
    ],
)
def test_activations_and_layouts_of_any_module(combine, flags):
    difference, ran_here = run_both(custom_experts(combine, **flags))
    assert ran_here
    assert difference < 1e-5


def test_slots_of_another_rank_are_skipped():
    experts = custom_experts(swiglu)
    experts._is_expert_parallel = True
    assert run_both(experts, torch.arange(32).view(16, 2) % 5)[0] < 1e-5


@pytest.mark.parametrize(
    "combine",
    [
        lambda gate, up: F.gelu(gate) * up,
        lambda gate, up: F.silu(gate.clamp(max=100)) * up,
        lambda gate, up: F.silu(up) * gate,
        lambda gate, up: swiglu(gate, up) * torch.tensor([1, 1, 1, 1.01]),
    ],
    ids=["exact-gelu", "far-clamp", "swapped", "one-column"],
)
def test_another_activation_is_reported_and_still_right(combine):
    with pytest.warns(UserWarning, match="activation of Experts matches none"):
        difference, ran_here = run_both(custom_experts(combine))
    assert not ran_here
    assert difference < 1e-5


def test_llama4_with_another_activation():
    model = family_model("llama4")
    model.model.layers[1].feed_forward.experts.act_fn = torch.nn.Softsign()
    expected = outputs(model)
    model.set_experts_implementation("moemesh")
    with pytest.warns(UserWarning, match="matches none"):
        assert error(outputs(model), expected) < 1e-5


def test_an_activation_that_changes_is_noticed():
    model = family_model("qwen3")
    model.set_experts_implementation("moemesh")
    outputs(model)
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Tanh()
    with pytest.warns(UserWarning, match="matches none"):
        expected = outputs(model)
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts: the activation"):
        mt.optimize(model)
    model.set_experts_implementation("eager")
    assert error(outputs(model), expected) < 1e-5


HOOKS = {
    "changes": lambda act, seen: act.register_forward_hook(lambda _, __, y: y * 2),
    "before": lambda act, seen: act.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "watches": lambda act, seen: act.register_forward_hook(
        lambda *args: seen.append(args[2].sum())
    ),
    "backward": lambda act, seen: act.register_full_backward_hook(lambda _, dx, __: (-dx[0],)),
}


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("when", ["in place", "before optimize", "after optimize"])
def test_a_hook_on_the_activation_runs(hook, when):
    plain, model = family_model("qwen3"), family_model("qwen3")
    model.set_experts_implementation("moemesh")
    outputs(mt.optimize(model) if when == "after optimize" else model)
    seen = [], []
    handles = [
        HOOKS[hook](one.model.layers[1].mlp.experts.act_fn, values)
        for one, values in zip((plain, model), seen, strict=True)
    ]
    if when == "before optimize":
        mt.optimize(model)
    found, expected = gradients(model), gradients(plain)
    assert_close(found, {name: expected[name] for name in found})
    assert torch.allclose(*(torch.tensor(values).sum() for values in seen))
    handles[1].remove()
    assert moe_calls(model)[1].count("moe_experts") == 2


def test_an_activation_that_changes_after_optimize_takes_effect():
    plain, model = family_model("qwen3"), mt.optimize(family_model("qwen3"))
    for one in (plain, model):
        one.model.layers[0].mlp.experts.act_fn = torch.nn.GELU("tanh")
        one.model.layers[1].mlp.experts.act_fn = torch.nn.PReLU()
    with pytest.warns(UserWarning, match="matches none"):
        found, expected = gradients(model), gradients(plain)
    assert "model.layers.1.mlp.experts.act_fn.weight" in found
    assert_close(found, {name: expected[name] for name in found})


def test_a_model_that_would_never_call_is_reported():
    config = transformers.LlamaConfig(
        hidden_size=8, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=8
    )
    with pytest.warns(UserWarning, match="no effect on LlamaForCausalLM"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, experts_implementation="moemesh"
        )
    with pytest.warns(UserWarning, match="no effect"):
        model.set_experts_implementation("moemesh")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        mt.optimize(model)


def test_optimize_quantises_and_frees():
    model, rounded = wide_model("llama"), wide_model("llama")
    for name, weight in rounded.named_parameters():
        if "proj" in name or "lm_head" in name:
            kind = gguf_type("q4_0" if "experts" in name else "q8_0")
            values = weight.detach().numpy()
            values[...] = gguf.dequantize(gguf.quantize(values, kind), kind)
    model.load_state_dict(rounded.state_dict())
    originals = {name: weakref.ref(weight) for name, weight in model.named_parameters()}
    mt.optimize(model, format="q4_0", dense_format="q8_0")
    assert [name for name, ref in originals.items() if "proj" in name and ref() is not None] == []
    assert "q4_0" in repr(model.model.layers[0].mlp.experts)
    assert "q8_0" in repr(model.lm_head)
    mm.set_exact_activations(True)
    assert error(outputs(model), outputs(rounded)) < 1e-4
    assert torch.equal(model.lm_head.weight, rounded.lm_head.weight)


@pytest.mark.parametrize("packs", [0, 4, 8], ids=["at-once", "in-experts", "in-linears"])
def test_optimize_goes_on_after_ctrl_c(packs, tmp_path, monkeypatch):
    model = family_model("qwen3")
    expected = outputs(model)
    pack, calls = mm.pack, itertools.count()

    def interrupted_pack(weight):
        if next(calls) == packs:
            raise KeyboardInterrupt
        return pack(weight)

    monkeypatch.setattr(mm, "pack", interrupted_pack)
    with pytest.raises(KeyboardInterrupt):
        mt.optimize(model)
    assert error(outputs(model), expected) < 1e-5
    model.save_pretrained(tmp_path)
    assert error(outputs(type(model).from_pretrained(tmp_path)), expected) < 1e-5

    mt.optimize(model)
    assert repr(model) == repr(mt.optimize(family_model("qwen3")))
    assert error(outputs(model), expected) < 1e-5


def test_rows_that_do_not_fit_the_format():
    with pytest.warns(UserWarning, match="rows of 32 become q5_0"):
        model = mt.optimize(wide_model("llama", hidden_size=256), "q4_k")
    assert "q4_k/q5_0" in repr(model)

    model = family_model("qwen3")
    expected = outputs(model)
    for wrong, words in [
        ({"format": "q8_0"}, "multiple of 32"),
        ({"format": "q3"}, "format='q3'"),
        ({"dense_format": "int32"}, "dense_format='int32'"),
    ]:
        with pytest.raises(ValueError, match=words):
            mt.optimize(model, **wrong)
    assert torch.equal(outputs(model), expected)
    with pytest.raises(ValueError, match=r"experts; got torch\.float64"):
        mt.optimize(model.double())


def test_what_a_packed_model_refuses():
    model = mt.optimize(family_model("granite"))
    with pytest.raises(ValueError, match="only moemesh can read them"):
        model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="already packed"):
        mt.optimize(model)
    assert torch.equal(outputs(copy.deepcopy(model)), outputs(model))


@pytest.mark.parametrize("packed", [False, True], ids=["in-place", "packed"])
def test_compile_traces_both_passes(packed):
    model = wide_model("gpt-oss", num_hidden_layers=1)
    expected, expected_gradients = outputs(model), gradients(model)
    model.set_experts_implementation("moemesh")
    if packed:
        mt.optimize(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.enable_grad():
        logits, ops = moe_calls(compiled, IDS)
    assert "moe_experts" in ops
    assert error(logits, expected) < 1e-5
    found = {name.removeprefix("_orig_mod."): one for name, one in gradients(compiled).items()}
    trained = ["loss", *(name for name, one in model.named_parameters() if one.requires_grad)]
    assert_close(found, {name: expected_gradients[name] for name in trained})


def test_it_follows_torchs_threads():
    model = mt.optimize(family_model("mixtral"))
    before = torch.get_num_threads()
    results = []
    try:
        for count in (3, 1):
            torch.set_num_threads(count)
            results.append(outputs(model))
            assert mm.num_threads() == count
    finally:
        torch.set_num_threads(before)
    assert error(*results) < 1e-6
    assert mm.use_openmp_threads(True)
