"""The `moemesh` command, as a user calls it."""

import json
import os
import platform
import pty
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from installed import (
    COMMAND,
    assert_matches_transformers,
    require,
    require_program,
    require_wheel,
    run,
    write_example,
)
from model_files import CODEBOOK_FORMATS, GGUF_FORMATS, MAKERS_FORMATS, SCALED_FORMATS
from tiny_families import VARIANTS, tiny_model

FLOATS = ["float32", "float16", "bfloat16"]
QUANTISED = GGUF_FORMATS + SCALED_FORMATS + MAKERS_FORMATS
# The narrowest layer that every format's blocks fit, with experts of few and of many tokens.
BLOCKS = ["--shape", "21,256,256,3,2"]


@pytest.fixture(autouse=True)
def _command_exists():
    require(COMMAND.exists(), f"{COMMAND}, or MOEMESH_COMMAND")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return write_example(tmp_path_factory.mktemp("a model's földer"))


def cli(*arguments, **options):
    return run(COMMAND, *arguments, **options)


def report(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def test_the_console_script_reaches_the_command():
    require_wheel()
    script = shutil.which("moemesh", path=os.path.dirname(sys.executable))
    assert run(script, "--version").stdout.strip() == report("info")["version"]


@pytest.mark.parametrize("command", ["run", "bench", "inspect", "explain", "info"])
def test_help(command):
    assert command in cli("--help").stdout
    assert "--json" in cli(command, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Subcommands"),
        ("walk", "walk"),
        ("run", "MODEL"),
        ("inspect", "MODEL"),
        ("run MODEL --shape small", "excludes"),
        ("run MODEL --format q4_0", "excludes"),
        ("run --shape huge", "qwen3-30b"),
        ("run --shape 1,2,3", "T,H,I,E,K"),
        ("run --shape 1,8,,8,2,2", "T,H,I,E,K"),
        ("run --shape 1,8,8,2,3", "K from 1 to E"),
        ("run --shape small --layer 1", "MODEL"),
        ("run --shape small --format q3_z", "q4_k"),
        ("run --shape small --format int32", "no weight format"),
        ("run --shape small --format q4_k", "256"),
        ("run --shape small --device gpu", "ascend"),
        ("run --shape small --threads -1", "--threads"),
        ("run --shape small --tokens -1", "--tokens"),
        ("run --shape small --tolerance 1", "--check"),
        ("run --shape small --check --tolerance nan", "--tolerance: expected a number from 0"),
        ("run --shape small --seed -1", "--seed: expected a whole number from 0"),
        ("bench --shape small --tokens 1,0", "--tokens"),
        ("bench --shape small --seconds nan", "--seconds"),
        ("bench --shape small --format f16,q9", "q9"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, cause):
    result = cli(*arguments.split(), status=2)
    assert cause in result.stderr and not result.stdout


@pytest.mark.parametrize("option", ["--input", "--output", "--layer", "--mesh"])
def test_an_empty_value_does_not_mean_the_default(option):
    assert option in cli("run", "MODEL", option, "", status=2).stderr


def test_leading_zeros_do_not_make_a_number_octal(example):
    result = report("run", "--shape", "small", "--tokens", "010", "--threads", "08")
    assert (result["shape"], result["threads"]) == ([10, 64], 8)
    assert "layer 10" in cli("inspect", example / "MODEL", "--layer", "010", status=1).stderr


@pytest.mark.parametrize("choice", ["auto", "fast", "compact", "off"])
def test_the_fast_layout_says_what_it_costs(choice):
    result = run(COMMAND, "run", *BLOCKS, "--format", "iq3_s", "--check", "--pack", choice)
    assert ("the fast layout takes" in result.stderr) == (choice in ("auto", "fast"))


@pytest.mark.parametrize("packing", [[], ["--pack", "off"]], ids=["packed", "in place"])
@pytest.mark.parametrize("weights", FLOATS + QUANTISED)
def test_every_format_passes_the_check(weights, packing, tmp_path):
    arguments = ["run", *BLOCKS, "--format", weights, "--check", *packing]
    result = report(*arguments, "--output", tmp_path / "y.npy")
    assert result["layer"]["formats"] == {"gate": weights, "up": weights, "down": weights}
    assert 0.1 < np.load(tmp_path / "y.npy").std() < 3
    check = result["check"]
    assert (
        0
        < check["relative_error"]
        < (2e-5 if weights in [*FLOATS, "fp8_e4m3", "f8_e4m3"] else 2.5e-2)
    )
    assert check["mean_error"] < 0.01 and check["cosine"] > 0.999
    assert 0 < report(*arguments, "--exact")["check"]["relative_error"] < 2e-5


@pytest.mark.parametrize(("dtype", "most"), [("f16", 1e-3), ("bf16", 8e-3)])
def test_the_tolerance_follows_the_dtype(dtype, most):
    check = report("run", "--shape", "small", "--check", "--dtype", dtype, "--format", dtype)[
        "check"
    ]
    assert most / 20 < check["relative_error"] < check["tolerance"] == most


def test_the_check_prints_its_figures_and_can_fail():
    text = cli("run", "--shape", "small", "--check").stdout
    for word in ("max", "mean", "cosine", "time", "reference", "passed"):
        assert word in text
    assert (
        "FAILED" in cli("run", "--shape", "small", "--check", "--tolerance", "0", status=1).stdout
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_the_reference_knows_every_family(name, tmp_path):
    tiny_model(name)[0].save_pretrained(tmp_path)
    assert 0 < report("run", tmp_path, "--tokens", 32, "--check")["check"]["relative_error"] < 2e-5


def test_output_past_a_size_limit_and_through_a_dangling_link(tmp_path):
    command = [COMMAND, "run", "--shape", "small", "--output"]
    assert (
        "too large"
        in run("prlimit", "--fsize=1000", *command, "y.npy", cwd=tmp_path, status=1).stderr
    )
    assert list(tmp_path.iterdir()) == []
    (tmp_path / "link.npy").symlink_to("target.npy")
    run(*command, tmp_path / "link.npy")
    assert np.load(tmp_path / "target.npy").shape == (8, 64)


def test_a_nan_fails_the_check(example, tmp_path):
    x = np.load(example / "x.npy")
    x[3, 5] = np.nan
    np.save(tmp_path / "x.npy", x)
    result = report("run", example / "MODEL", "--input", tmp_path / "x.npy", "--check", status=1)
    assert result["check"]["passed"] is False


def test_no_tokens():
    assert report("run", "--shape", "small", "--tokens", 0, "--check")["shape"] == [0, 64]


def test_the_seed_alone_decides_the_result(tmp_path):
    def result(*arguments):
        cli("run", "--shape", "small", "--output", tmp_path / "y.npy", *arguments)
        return (tmp_path / "y.npy").read_bytes()

    assert result("--threads", 1) == result("--threads", 3) != result("--seed", 1)


@pytest.mark.parametrize(
    "vary",
    [lambda x: x, lambda x: np.asfortranarray(x, np.float64), lambda x: x.reshape(2, 4, 64)],
    ids=["plain", "float64 in Fortran order", "batch dim"],
)
def test_run_equals_transformers(example, tmp_path, vary):
    x = vary(np.load(example / "x.npy"))
    np.save(tmp_path / "x.npy", x)
    files = ["--input", "x.npy", "--output", "y.npy"]
    assert report("run", example / "MODEL", "--layer", 3, *files, "--check", cwd=tmp_path)["check"]
    assert_matches_transformers(np.load(tmp_path / "y.npy"), x, layer=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["x.npy", "y.npy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent"], "absent"),
        (["MODEL", "--layer", "9"], "9"),
        (["MODEL", "--input", "absent.npy"], "absent.npy"),
        (["MODEL", "--input", "MODEL/config.json"], "config.json"),
        (["MODEL", "--input", "narrow.npy"], "narrow.npy: expected floats [..., 64]"),
        (["MODEL", "--input", "integers.npy"], "int32"),
    ],
)
def test_a_failed_run_exits_with_1_and_keeps_the_old_output(example, tmp_path, arguments, cause):
    np.save(example / "narrow.npy", np.zeros((2, 63), np.float32))
    np.save(example / "integers.npy", np.zeros((2, 64), np.int32))
    output = tmp_path / "y.npy"
    output.write_text("old")
    assert cause in cli("run", *arguments, "--output", output, cwd=example, status=1).stderr
    assert output.read_text() == "old"


def test_an_unwritable_output_is_a_failure(tmp_path):
    assert (
        "absent"
        in cli("run", "--shape", "small", "--output", tmp_path / "absent/y", status=1).stderr
    )


def test_a_run_can_be_stopped_while_its_output_pipe_is_full(tmp_path):
    pipe = tmp_path / "y.npy"
    os.mkfifo(pipe)
    command = [COMMAND, "run", "--shape", "100000,8,8,1,1", "--output", pipe]
    with subprocess.Popen(command) as process, pipe.open("rb"):
        process.terminate()
        assert process.wait(timeout=30) == -signal.SIGTERM


def test_a_layer_beyond_memory_is_a_failure():
    assert "memory" in cli("run", "--shape", "1,1000000,1000000,1000,1", status=1).stderr


def test_inspect(example):
    result = report("inspect", example / "MODEL", "--layer", 2, "--tensors")
    assert (result["model_type"], result["moe_layers"]) == ("qwen3_moe", [0, 1, 2, 3])
    sizes = {"layer": 2, "hidden_size": 64, "expert_width": 32, "num_experts": 8, "top_k": 2}
    assert sizes.items() <= result["layer"].items()
    assert result["layer"]["bytes"] == 4 * (3 * 8 * 32 * 64 + 8 * 64)
    assert result["bytes"] == sum(4 * np.prod(tensor["shape"]) for tensor in result["tensors"])
    assert "MoE layers  0-3" in cli("inspect", example / "MODEL").stdout


def test_inspect_lists_a_file_that_cannot_run_without_its_control_codes(tmp_path):
    from safetensors.numpy import save_file

    path = tmp_path / "model.safetensors"
    save_file({"red\x1b[31m\x9b": np.zeros(3, np.float32)}, path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bell\a"}))
    for style in ([], ["--json"]):
        result = cli("inspect", path, "--tensors", *style, status=1)
        assert "red" in result.stdout and "bell" in result.stderr
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()


def test_info_follows_the_cap():
    result = report("info", env=os.environ | {"MOEMESH_ISA": "generic"})
    assert result["kernels"] == dict.fromkeys(FLOATS + QUANTISED, "generic")
    assert "cpu" in result["devices"] and "mixtral" in result["families"]


def test_info_says_why_a_device_is_unusable():
    result = report("info", env=os.environ | {"MOEMESH_ASCEND_SOC": "310P"})
    assert "ascend-sim" not in result["devices"]
    assert "310P" in result["unusable_devices"]["ascend-sim"]


def test_bench_figures_follow_from_the_time():
    arguments = ["--shape", "1,256,512,2,2", "--format", "q8_0", "--tokens", "1,16"]
    (result,) = report("bench", *arguments, "--seconds", 0)["results"]
    assert [row["tokens"] for row in result["rows"]] == [1, 16]
    values = 3 * 256 * 512 * 2
    for row in result["rows"]:
        assert row["gb_per_second"] * row["ms"] * 1e6 == pytest.approx(values * 34 / 32)
        assert row["gflop_per_second"] * row["ms"] * 1e6 == pytest.approx(
            2 * values * row["tokens"]
        )
        shares = [row[rate] / limit for rate, limit in result["limits"].items()]
        assert row["roofline_share"] == pytest.approx(max(shares))
        assert row["mismeasured"] == (row["roofline_share"] > 1)


def test_a_benchmark_shows_progress_and_stops_at_ctrl_c(example):
    terminal, its_end = pty.openpty()
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    command = ["env", "--default-signal=INT", COMMAND, "bench", example / "MODEL"]
    command += ["--seconds", "100", "--tokens", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=its_end, text=True) as process:
        os.close(its_end)
        shown = b""
        while b"timing T = 1: " not in shown:
            shown += os.read(terminal, 1024)
        process.send_signal(signal.SIGINT)
        assert "GFLOP/s" in process.communicate(timeout=30)[0]
    os.close(terminal)
    assert process.returncode == -signal.SIGINT


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the command is not built for x86-64")
@pytest.mark.parametrize(("cpu", "isa"), [("Nehalem", "generic"), ("Haswell", "avx2")])
def test_every_format_runs_on_an_older_cpu(cpu, isa):
    require_program("qemu-x86_64")
    emulated = ["qemu-x86_64", "-cpu", cpu, COMMAND]
    assert json.loads(run(*emulated, "info", "--json").stdout)["isa"] == isa
    for weights in FLOATS + QUANTISED:
        fast = [["--pack", "fast"]] if weights in CODEBOOK_FORMATS else []
        # Only floats have kernels of their own for weights in place.
        in_place = [["--pack", "off"]] if weights in FLOATS else []
        for packing in ([], *in_place, *fast):
            run(*emulated, "run", *BLOCKS, "--format", weights, "--check", *packing)
