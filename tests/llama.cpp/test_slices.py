"""A whole model on several slices: the ranks of mpirun, made-up NUMA nodes, or both."""

import json

import gguf
import numpy as np
import pytest

from chatting import ask, server
from gguf_files import LAYERS, rewrite, write_lora, write_model
from hosted import (
    BIN,
    LAUNCH,
    TOLERANCE,
    error,
    left_to_ggml,
    numa_nodes,
    on_nodes,
    on_ranks,
    slices,
    taken_over,
    weights,
)

# The slices add in another order, and a later rounding to 8 bits may then go the other way.
SAME_KERNELS = 0.02


@pytest.fixture(scope="module")
def alone(driver, model):
    return driver(LAUNCH, model).logits[0]


@pytest.mark.parametrize(
    ("ranks", "nodes", "plan", "options"),
    [
        (2, 1, "ep", {}),
        (2, 1, "auto", {"mode": "none"}),
        (3, 1, "ep", {"mode": "dio"}),
        (3, 1, "tp", {"repack": 0}),
        (5, 1, "auto", {}),
        (1, 2, "auto", {"threads": 2, "mode": "none"}),
        (1, 3, "ep", {"threads": 4, "mode": "mlock"}),
        (1, 4, "auto", {"threads": 1}),
        (2, 2, "auto", {"threads": 2}),
    ],
    ids=str,
)
def test_logits(driver, model, expected, alone, ranks, nodes, plan, options):
    launcher = (
        on_ranks(ranks, "--plan", plan, each=numa_nodes(nodes))
        if ranks > 1
        else on_nodes(nodes, "--plan", plan)
    )
    result = driver(launcher, model, contexts=2, **options)
    first, second = result.logits[0]
    np.testing.assert_array_equal(first, second)
    assert error(first[None], expected) < TOLERANCE
    assert error(first[None], alone) < SAME_KERNELS
    assert taken_over(result.stderr)["fused expert layer"] == LAYERS
    assert list(weights(result.stderr)) == ["in slices"]
    shared = slices(result.stderr)
    assert shared.pop("busiest") < 1.4 / (ranks * nodes)
    # The one gather is of the logits.
    assert shared == {"slices": ranks * nodes, "run": 1, "reduction": 2 * LAYERS, "gather": 1}


@pytest.mark.parametrize(
    ("machine", "count"),
    [
        ("pack:2 [numa] core:2 pu:2", 2),
        ("pack:2 [numa] [numa] core:1 pu:1", 2),  # Two of the nodes have only memory.
        ("[numa] pack:2 core:1 pu:1", 1),  # Neither socket has memory of its own.
    ],
)
@pytest.mark.parametrize("is_bound", [0, 1])
def test_machines(driver, model, alone, machine, count, is_bound):
    """With HWLOC_THISSYSTEM, the system refuses cores and nodes that it lacks."""
    env = {"HWLOC_SYNTHETIC": machine} | ({"HWLOC_THISSYSTEM": "1"} if is_bound else {})
    result = driver(LAUNCH, model, threads=2, env=env)
    assert error(result.logits[0], alone) < SAME_KERNELS
    assert is_bound or result.stderr.count("moemesh: slices: 2 on 1 rank") == count - 1


@pytest.mark.parametrize(
    "limit",
    [
        ("taskset", "-c", "0", "env", "HWLOC_THISSYSTEM=1"),
        ("env", "MOEMESH_NUMA=off"),
        ("env", "MOEMESH_PACK=off"),
    ],
)
def test_what_leaves_one_slice(driver, model, limit):
    assert "moemesh: slices" not in driver((*limit, *on_nodes(2)), model).stderr


def test_more_slices_than_heads_of_keys(driver, tmp_path):
    models = [write_model(tmp_path / f"{heads}.gguf", key_heads=heads) for heads in (1, 2)]
    options = {"slots": 1, "tokens": 37}
    expected = driver(LAUNCH, *models, **options).logits
    for launcher in (on_ranks(4), on_nodes(3)):
        result = driver(launcher, *models, **options)
        for index, logits in enumerate(result.logits):
            assert error(logits, expected[index]) < SAME_KERNELS
            assert "unshared op" not in slices(result.stderr_until(index))


def test_blocks_that_do_not_divide_are_shared_evenly(driver, tmp_path):
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q4_K", "IQ2_XS")]
    models = [write_model(tmp_path / f"{kind.name}.gguf", kind) for kind in kinds]
    expected = driver((), *models).logits
    for launcher in (on_ranks(3), on_nodes(3)):
        result = driver(launcher, *models)
        for ours, theirs in zip(result.logits, expected, strict=True):
            assert error(ours, theirs) < TOLERANCE
        # Of two blocks, each slice would otherwise have one or none.
        assert slices(result.stderr)["busiest"] < 0.42


def test_routing_by_groups_stays_on_the_slices(driver, models, tmp_path):
    def with_a_say(name, data):
        if "exp_probs_b" in name:
            return np.random.default_rng(0).random(data.shape, np.float32)
        return 1 + data if name.endswith(("norm.weight", ".scale")) else data

    reader = gguf.GGUFReader(models["deepseek2"])
    keys = {"deepseek2.expert_group_count": 16, "deepseek2.expert_group_used_count": 1}
    files = [
        rewrite(reader, tmp_path / name, with_a_say, own) for name, own in (("a", keys), ("b", {}))
    ]
    grouped, plain = driver((), *files).logits
    result = driver(on_ranks(2), files[0])
    assert error(result.logits[0], grouped) < error(plain, grouped) / 20
    assert left_to_ggml(result.stderr) == {}


def test_an_adapter_and_a_callback(driver, model, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf")
    expected = driver((), model, lora=lora).logits[0]
    assert error(driver(on_nodes(2), model, lora=lora).logits[0], expected) < TOLERANCE
    result = driver(on_ranks(3, "--plan", "tp"), model, lora=lora, watch="ffn_moe_down")
    assert error(result.logits[0], expected) < TOLERANCE
    assert "fused expert layer" not in taken_over(result.stderr)


def test_a_model_is_saved_from_its_slices(driver, model, tmp_path):
    driver(on_ranks(2), model, mode="none", save=tmp_path / "saved.gguf")
    saved = {
        tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "saved.gguf").tensors
    }
    for tensor in gguf.GGUFReader(model).tensors:
        np.testing.assert_array_equal(saved[tensor.name], tensor.data)


def test_a_token_sends_only_its_inputs_and_the_reductions(driver, model, tmp_path):
    driver(on_ranks(2, "--trace", tmp_path / "trace.json"), model, tokens=3)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    *_, last = (event["args"] for event in events if event["name"] == "program")
    sent = sum(each["bytes_sent"] for each in last["collectives"])
    sums, mask = 2 * LAYERS * 4 * 256, 2 * 256
    assert sums < sent < sums + mask + 2 * 4 * 256


def test_a_saved_session_opens_on_any_slices(model, tmp_path):
    def answer(port):
        body = {"prompt": "a b c d e f g h", "n_predict": 8, "id_slot": 1, "temperature": 0}
        reply = ask(port, "/completion", body)[1]
        return reply["content"], reply["timings"]["prompt_n"]

    def serving(launcher):
        return server(launcher, model, tmp_path / "log", 1, BIN, "--slot-save-path", tmp_path)

    with serving(on_ranks(2)) as (_, port):
        text, evaluated = answer(port)
        assert ask(port, "/slots/1?action=save", {"filename": "session"})[0] == 200
    for launcher in ((), on_nodes(3)):
        with serving(launcher) as (_, port):
            assert ask(port, "/slots/1?action=restore", {"filename": "session"})[0] == 200
            assert answer(port) == (text, 1) and evaluated > 1
