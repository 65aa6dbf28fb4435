"""The ranks of mpirun, which rank 0 leads: their memory, their faults and their end."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import pytest

from chatting import ask, first_word_odds, process_of_rank, server
from gguf_files import LAYERS
from hosted import BIN, LAUNCH, TOLERANCE, descendants, error, on_ranks, serving, wait_until
from installed import COMMAND, MPICH_RUN, require, require_program, run


def peaks_of_ranks(driver, model, folder, ranks, **options):
    each = ("sh", "-c", f'exec time -f %M -o {folder}/$OMPI_COMM_WORLD_RANK "$@"', "sh")
    driver(on_ranks(ranks, "--plan", "ep", each=each), model, **options)
    return 1024 * np.array([int((folder / str(rank)).read_text()) for rank in range(ranks)])


def test_each_rank_holds_its_share_and_frees_it(driver, model, large_model, tmp_path):
    grown = peaks_of_ranks(driver, large_model, tmp_path, 3, loads=2, tokens=2)
    grown -= peaks_of_ranks(driver, model, tmp_path, 3, loads=2, tokens=2)
    share = (large_model.stat().st_size - model.stat().st_size) / 3
    assert (0.9 * share < grown).all() and (grown < share + 12e6).all()


def test_each_rank_holds_its_share_of_the_cache(driver, model, tmp_path):
    tokens = 1 << 17
    grown = peaks_of_ranks(driver, model, tmp_path, 2, second_context=tokens, tokens=2)
    grown -= peaks_of_ranks(driver, model, tmp_path, 2, second_context=256, tokens=2)
    share = tokens * LAYERS * 2 * 256 * 2 / 2
    assert (0.9 * share < grown).all() and (grown < 1.3 * share).all()


def test_fit_counts_the_share_of_a_rank(large_model):
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    room = (large_model.stat().st_size >> 20) + 200

    def context(launcher):
        fit = ("--fit-target", total - room, "--override-kv", "qwen3moe.context_length=int:1000000")
        words = run(*launcher, BIN / "llama-fit-params", "-m", large_model, *fit).stdout.split()
        return int(words[words.index("-c") + 1])

    assert 2 * context(LAUNCH) < context(on_ranks(2)) < 1000000


def test_a_model_that_one_rank_cannot_hold_runs_on_three(driver, large_model):
    cap = ("prlimit", f"--data={large_model.stat().st_size * 9 // 10}")
    failed = run(*cap, *LAUNCH, driver.program, "mode=none", "logits", large_model, status=1)
    assert "unable to allocate CPU buffer" in failed.stderr
    result = driver(on_ranks(3, each=cap), large_model, mode="none")
    assert error(result.logits[0], driver((), large_model).logits[0]) < TOLERANCE


def test_a_rank_without_room_is_named(driver, large_model):
    cap = f"prlimit --data={large_model.stat().st_size * 4 // 10}"
    each = ("sh", "-c", f'[ $OMPI_COMM_WORLD_RANK = 0 ] || set -- {cap} "$@"; exec "$@"', "sh")
    failed = run(*on_ranks(2, each=each), driver.program, "logits", large_model, status=1)
    assert re.search("out of memory.*rank 1", failed.stderr)


def test_the_job_ends_with_the_programs_status(driver, model, tmp_path):
    assert "usage" in run(*on_ranks(3), BIN / "llama-bench", "--help").stdout
    run(*on_ranks(2), driver.program, "logits", tmp_path / "missing.gguf", status=1)
    # Of a script's programs, the first that loads a model gets the ranks.
    twice = f"for _ in 1 2; do {driver.program} tokens=1 {tmp_path.name} {model}; done; exit 7"
    result = run(*on_ranks(2), "bash", "-c", twice, status=7)
    assert result.stderr.count("experts on 2 ranks") == 1
    assert result.stderr.count("another process has the ranks") == 1


def test_tasks_of_srun_that_have_no_mpi_are_refused():
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}
    assert "--mpi=pmix" in run(*LAUNCH, BIN / "llama-bench", "--help", env=env, status=1).stderr


def cpu_seconds(process):
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def test_a_server_idles_waits_for_a_rank_and_stops(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEMESH_TIMEOUT", "2")
    log = tmp_path / "log"
    with server(on_ranks(3), model, log, threads=1) as (job, port), ThreadPoolExecutor() as client:
        first, _, last = (process_of_rank(job, rank) for rank in range(3))
        odds = first_word_odds(port, "a b")
        os.kill(last, signal.SIGINT)
        time.sleep(0.5)
        busy = cpu_seconds(last)
        time.sleep(2)
        assert cpu_seconds(last) - busy < 0.2

        os.kill(last, signal.SIGSTOP)
        later = client.submit(first_word_odds, port, "a b")
        wait_until(lambda: "has not answered for 2 s" in log.read_text())
        os.kill(last, signal.SIGCONT)
        assert later.result() == odds

        ranks = descendants(job.pid)
        os.kill(first, signal.SIGINT)
        assert job.wait(timeout=300) == 0
        assert not any(Path(f"/proc/{process}").exists() for process in ranks)


@pytest.mark.parametrize("stopped", [0, 1])
def test_a_lost_rank_ends_even_an_idle_job(model, tmp_path, monkeypatch, stopped):
    monkeypatch.setenv("MOEMESH_TIMEOUT", "0.3")
    with server(on_ranks(2), model, tmp_path / "log", threads=1) as (job, _):
        time.sleep(0.5)
        os.kill(process_of_rank(job, stopped), signal.SIGSTOP)
        assert job.wait(timeout=300) != 0
    assert f"rank {stopped} is lost" in (tmp_path / "log").read_text()


def resident_bytes(process):
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_each_model_of_a_router_gets_the_ranks_and_frees_them(model, large_model, tmp_path):
    (tmp_path / "small.gguf").symlink_to(model)
    (tmp_path / "large.gguf").symlink_to(large_model)
    log, share = tmp_path / "log", large_model.stat().st_size / 2
    options = ("--models-dir", tmp_path, "-c", 256, "-t", 1)
    with serving(*on_ranks(2), BIN / "llama-server", *options, log=log) as (job, port):

        def complete(name):
            status, reply = ask(
                port,
                "/completion",
                {"model": name, "prompt": "a b", "n_predict": 4, "temperature": 0},
            )
            assert status == 200, log.read_text()
            return reply["content"]

        first = {name: complete(name) for name in ("large", "small")}
        follower = process_of_rank(job, 1)
        assert resident_bytes(follower) > share
        ask(port, "/models/unload", {"model": "large"})
        wait_until(lambda: resident_bytes(follower) < share / 2)
        wait_until(
            lambda: any(
                each["status"]["value"] == "unloaded" for each in ask(port, "/models")[1]["data"]
            )
        )
        with ThreadPoolExecutor() as clients:
            assert list(clients.map(complete, first)) == list(first.values())
        assert log.read_text().count("slices: 2 on 2 ranks") == 3
        os.kill(process_of_rank(job, 0), signal.SIGINT)
        assert job.wait(timeout=300) == 0


@pytest.mark.parametrize(
    "launcher", [on_ranks(2), (*MPICH_RUN, "-n", 2, *LAUNCH)], ids=["openmpi", "mpich"]
)
def test_ranks_on_one_host_listen_only_on_loopback(model, tmp_path, monkeypatch, launcher):
    monkeypatch.delenv("OMPI_MCA_btl")
    with server(launcher, model, tmp_path / "log", threads=1) as (job, port):
        ranks = [f"pid={process_of_rank(job, rank)}," for rank in range(2)]
        # MPICH's launcher lets the ranks inherit its own port.
        lines = [line for line in run("ss", "-Hltnp").stdout.splitlines() if "mpirun" not in line]
        assert [line.split()[3] for line in lines if any(rank in line for rank in ranks)] == [
            f"127.0.0.1:{port}"
        ]


def test_two_hosts_and_a_cut_link(model, tmp_path):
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
    stacks = (tensor for tensor in gguf.GGUFReader(large_model).tensors if "_exps" in tensor.name)
    assert sum(plan["expert_bytes_per_rank"]) == sum(tensor.n_bytes for tensor in stacks)
