"""One program on rank 0, with its experts on all the ranks of mpirun."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

from chatting import ask, chat, first_word_odds, process_of_rank, server
from gguf_files import LAYERS, write_lora, write_model
from hosted import BIN, LAUNCH, TOLERANCE, descendants, error, on_ranks, taken_over, weights
from installed import COMMAND, require, require_program, run

# The ranks add in another order, and a later rounding to 8 bits may then go the other way.
SAME_KERNELS = 0.01


@pytest.fixture(scope="module")
def alone(driver, model):
    return driver(LAUNCH, model).logits[0]


@pytest.mark.parametrize(
    ("ranks", "plan", "chosen", "mode"),
    [
        (2, "ep", "ep", "mmap"),
        (2, "auto", "tp", "none"),
        (3, "ep", "ep", "dio"),
        (3, "tp", "tp", "mmap"),
        (4, "auto", "tp", "mmap"),
    ],
)
def test_logits(driver, model, expected, alone, ranks, plan, chosen, mode):
    result = driver(on_ranks(ranks, "--plan", plan), model, mode=mode, contexts=2)
    first, second = result.logits[0]
    np.testing.assert_array_equal(first, second)
    assert error(first[None], expected) < TOLERANCE
    assert error(first[None], alone) < SAME_KERNELS
    assert f"experts on {ranks} ranks as {chosen}," in result.stderr
    assert taken_over(result.stderr)["fused expert layer"] == LAYERS
    assert list(weights(result.stderr)) == ["on the ranks", "packed"]


@pytest.mark.parametrize(("ranks", "plan", "chosen"), [(3, "tp", "tp"), (4, "auto", "ep=2,tp=2")])
def test_tp_cuts_only_between_blocks(driver, tmp_path, ranks, plan, chosen):
    kinds = [gguf.GGMLQuantizationType[name] for name in ("Q4_K", "IQ2_XS")]
    models = [write_model(tmp_path / f"{kind.name}.gguf", kind) for kind in kinds]
    result = driver(on_ranks(ranks, "--plan", plan), *models)
    for ours, theirs in zip(result.logits, driver((), *models).logits, strict=True):
        assert error(ours, theirs) < TOLERANCE
    assert result.stderr.count(f"ranks as {chosen},") == 2
    assert ("tp=3 leaves 1 rank empty" in result.stderr) == (plan == "tp")


def test_an_adapter_and_a_callback_run_node_by_node(driver, model, tmp_path):
    lora = write_lora(tmp_path / "lora.gguf")
    result = driver(on_ranks(3, "--plan", "tp"), model, lora=lora, watch="ffn_moe_down")
    assert error(result.logits[0], driver((), model, lora=lora).logits[0]) < TOLERANCE
    assert "fused expert layer" not in taken_over(result.stderr)


def test_a_token_takes_one_order_for_each_layer(driver, model, tmp_path):
    driver(on_ranks(2, "--trace", tmp_path / "trace.json"), model, tokens=1)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    orders = [event for event in events if "collectives" in event["args"]]
    assert len(orders) == 2 * LAYERS  # The driver runs its token twice.
    counts = [event["args"]["expert_tokens"] for event in events if event["name"] == "moe_experts"]
    assert [sum(each) for each in counts] == [3] * len(orders)


def peaks_of_ranks(driver, model, folder, ranks, **options):
    each = ("sh", "-c", f'exec time -f %M -o {folder}/$OMPI_COMM_WORLD_RANK "$@"', "sh")
    driver(on_ranks(ranks, "--plan", "ep", each=each), model, **options)
    return 1024 * np.array([int((folder / str(rank)).read_text()) for rank in range(ranks)])


def test_each_rank_holds_its_share_and_frees_it(driver, model, large_model, alone, tmp_path):
    grown = peaks_of_ranks(driver, large_model, tmp_path, 3, loads=2, tokens=2)
    grown -= peaks_of_ranks(driver, model, tmp_path, 3, loads=2, tokens=2)
    share = (large_model.stat().st_size - model.stat().st_size) / 3
    assert (0.9 * share < grown).all() and (grown < share + 12e6).all()


def test_a_model_that_one_rank_cannot_hold_runs_on_three(driver, large_model, alone):
    cap = ("prlimit", f"--data={large_model.stat().st_size * 9 // 10}")
    failed = run(*cap, *LAUNCH, driver.program, "mode=none", "logits", large_model, status=1)
    assert "unable to allocate CPU buffer" in failed.stderr
    result = driver(on_ranks(3, each=cap), large_model, mode="none")
    assert error(result.logits[0], driver((), large_model).logits[0]) < TOLERANCE


def test_a_rank_without_room_is_named(driver, large_model, alone):
    cap = f"prlimit --data={large_model.stat().st_size * 4 // 10}"
    each = ("sh", "-c", f'[ $OMPI_COMM_WORLD_RANK = 0 ] || set -- {cap} "$@"; exec "$@"', "sh")
    failed = run(*on_ranks(2, each=each), driver.program, "logits", large_model, status=1)
    assert re.search("rank 1 failed: out of memory", failed.stderr)


def test_the_job_ends_with_the_programs_status(driver, model, tmp_path):
    assert "usage" in run(*on_ranks(3), BIN / "llama-bench", "--help").stdout
    run(*on_ranks(2), driver.program, "logits", tmp_path / "missing.gguf", status=1)
    # Of a script's programs, the first that loads a model gets the ranks.
    twice = f"for _ in 1 2; do {driver.program} tokens=1 {tmp_path.name} {model}; done; exit 7"
    result = run(*on_ranks(2), "bash", "-c", twice, status=7)
    assert result.stderr.count("experts on 2 ranks") == 1
    assert result.stderr.count("another process has the ranks") == 1


def test_without_repacking_the_experts_stay_on_rank_0(driver, model, alone):
    result = driver(on_ranks(2), model, repack=0)
    np.testing.assert_array_equal(result.logits[0], alone)
    assert "the other ranks get none while llama.cpp's repacking is off" in result.stderr


def cpu_seconds(process):
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_a_server_idles_loses_a_rank_and_stops(model, tmp_path, monkeypatch):
    timeout = 3
    monkeypatch.setenv("MOEMESH_TIMEOUT", str(timeout))
    log = tmp_path / "log"
    with server(on_ranks(3), model, log, threads=1) as (job, port):
        first, _, last = (process_of_rank(job, rank) for rank in range(3))
        odds = first_word_odds(port, "a b")
        os.kill(last, signal.SIGINT)
        time.sleep(0.5)
        busy = cpu_seconds(last)
        time.sleep(timeout)
        assert cpu_seconds(last) - busy < 0.2
        assert first_word_odds(port, "a b") == odds

        os.kill(last, signal.SIGSTOP)
        for _ in range(2):
            assert ask(port, "/v1/chat/completions", chat("c", max_tokens=4))[0] == 500
        assert log.read_text().count("rank 2 is lost") >= 2
        os.kill(last, signal.SIGCONT)
        assert ask(port, "/v1/chat/completions", chat("c", max_tokens=4))[0] == 500

        ranks = descendants(job.pid)
        os.kill(first, signal.SIGINT)
        assert job.wait(timeout=300) == 0
        assert not any(Path(f"/proc/{process}").exists() for process in ranks)


def test_two_hosts_and_a_cut_link(model, alone, tmp_path):
    require_program("ip")
    apart = ["unshare", "--map-root-user", "--mount", "--net", "--pid", "--fork", "--mount-proc"]
    require(subprocess.run([*apart, "true"]).returncode == 0, "namespaces")
    here = Path(__file__).parent
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    print(run(*apart, sys.executable, here / "two_hosts.py", model, tmp_path, env=env).stdout)


def test_plan_knows_from_the_header_what_the_ranks_hold(driver, large_model, tmp_path):
    with large_model.open("rb") as file:
        (tmp_path / "head.gguf").write_bytes(file.read(100_000))
    stderr = driver(on_ranks(3), large_model, tokens=1).stderr
    plan = json.loads(run(COMMAND, "plan", tmp_path / "head.gguf", "--ranks", 3, "--json").stdout)
    shares = np.array(plan["expert_bytes_per_rank"]) / 2**20
    assert f"as {plan['plan']}, each with {shares.min():.1f} to {shares.max():.1f} MiB" in stderr
    assert shares.sum() == pytest.approx(weights(stderr)["on the ranks"], abs=0.1)
