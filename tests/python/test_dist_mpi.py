"""Real ranks under mpirun. Each runs one function of dist_ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import moemesh as mm
from installed import (
    COMMAND,
    MPIRUN,
    OPEN_MPI_SETTINGS,
    assert_matches_transformers,
    require,
    require_program,
    write_example,
)


def mpirun(ranks, *command, succeeds=True):
    require_program(MPIRUN[0])
    result = subprocess.run(
        [*MPIRUN, "-n", str(ranks), *map(str, command)],
        env={**os.environ, **OPEN_MPI_SETTINGS},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


def on_ranks(ranks, scenario, *arguments, **options):
    script = Path(__file__).with_name("dist_ranks.py")
    result = mpirun(ranks, sys.executable, script, scenario, *arguments, **options)
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return write_example(tmp_path_factory.mktemp("example"))


@pytest.mark.parametrize("ranks", [2, 4])
def test_layouts(ranks, example):
    assert on_ranks(ranks, "layouts", example / "MODEL").count("finished") == ranks


def test_a_gguf_file_of_mixed_formats_is_cut_on_one_granule(tmp_path, rng):
    import gguf

    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen3moe")
    writer.add_block_count(1)
    writer.add_embedding_length(256)
    writer.add_expert_count(3)
    writer.add_expert_used_count(2)
    writer.add_expert_feed_forward_length(768)
    writer.add_tensor("blk.0.ffn_gate_inp.weight", rng.standard_normal((3, 256), np.float32))
    for name, format, shape in [
        ("gate", "q4_k", (3, 768, 256)),
        ("up", "q8_0", (3, 768, 256)),
        ("down", "q6_k", (3, 256, 768)),
    ]:
        blocks = mm.quantize(rng.standard_normal(shape, np.float32) / 16, format).raw()
        kind = gguf.GGMLQuantizationType[format.upper()]
        writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert on_ranks(2, "quantised", tmp_path / "model.gguf").count("finished") == 2


@pytest.mark.parametrize("first", ["mpi4py", "moemesh"])
def test_lives_beside_mpi4py(first):
    assert on_ranks(2, "beside_mpi4py", first).count("finished") == 2


def test_a_host_program_may_give_only_some_of_its_ranks():
    assert on_ranks(4, "some_of_a_hosts_ranks").count("finished") == 4


def test_a_wait_hears_signals_and_a_forked_child_stays_out():
    assert on_ranks(2, "signals_and_forks").count("finished") == 2


def test_a_message_may_pass_2_gib():
    assert on_ranks(2, "large_message").count("finished") == 2


def test_a_rank_that_exits_is_named():
    assert "softmax: rank 1 has exited" in on_ranks(2, "lose_a_rank", "exit", succeeds=False)


def test_a_rank_that_stalls_ends_the_job():
    output = on_ranks(2, "lose_a_rank", "stall", succeeds=False)
    assert "softmax: rank 0 timed out after 0.3 s of waiting for rank 1" in output


def test_run_and_bench_take_a_mesh(example, tmp_path):
    require(COMMAND.exists(), f"{COMMAND}, or MOEMESH_COMMAND")
    files = "--input", example / "x.npy", "--output", tmp_path / "y.npy"
    call = COMMAND, "run", example / "MODEL", *files, "--check", "--json", "--mesh", "ep=2,tp=2"
    report = json.loads(mpirun(4, *call).stdout)
    assert report["mesh"]["plan"] == ["ep", "tp"]
    assert report["bytes_sent"] == 2 * 8 * 64 * 4 * 3 // 4
    assert_matches_transformers(np.load(tmp_path / "y.npy"), np.load(example / "x.npy"), 0)

    call = COMMAND, "bench", "--shape", "small", "--tokens", "8", "--seconds", "0", "--json"
    (result,) = json.loads(mpirun(2, *call, "--mesh", "2", "--plan", "tp").stdout)["results"]
    assert result["rows"][0]["bytes_sent"] == 8 * 64 * 4
