"""`moemesh llama` itself and the library that it preloads: what they pass on, need and refuse."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from hosted import BIN, BUILD, LAUNCH, TOLERANCE, error, taken_over
from installed import COMMAND, ROOT, require_wheel, run

BENCH = BIN / "llama-bench"


@pytest.fixture(scope="module")
def library():
    return json.loads(run(COMMAND, "info", "--json").stdout)["llama_library"]


def refusal(*words, status=1, **options):
    result = run(*LAUNCH, *words, status=status, **options)
    assert result.stdout == ""
    return result.stderr


def assert_takes_over(model, *launcher, program=BENCH, **options):
    words = ["-m", model, "-p", 0, "-n", 1, "-r", 1, "-t", 1]
    assert "fused expert layer" in taken_over(run(*launcher, program, *words, **options).stderr)


def compile_c(tmp_path, output, code, *flags):
    run("cc", "-x", "c", "-", "-x", "none", "-o", tmp_path / output, *flags, input=code)
    return tmp_path / output


def test_arguments_streams_and_status_pass_through():
    words = ["", "a b", "--pack", "--help", "--", "run", "-x=1"]
    script = 'cat; printf "[%s]" "$@"; echo oops >&2; exit 7'
    result = run(*LAUNCH, "--", "sh", "-c", script, "sh", *words, input="in", status=7)
    assert result.stdout == "in" + "".join(f"[{word}]" for word in words)
    assert result.stderr.endswith("oops\n")
    assert "sh is not linked to llama.cpp" in result.stderr


def test_signals_reach_the_program():
    command = [*LAUNCH, "sh", "-c", "echo ready; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_a_profile_accounts_for_a_token(model):
    options = (
        "--llama",
        BIN,
        "--moemesh",
        COMMAND,
        "--workers",
        1,
        "--hand-over",
        0,
        "--atomic",
        0,
    )
    tables = run(sys.executable, ROOT / "bench" / "token_profile.py", model, *options).stdout
    assert re.search(r"^\| moe_experts \| ", tables, re.M) and tables.endswith("| 100% |\n")


def test_a_link_on_the_path(model, tmp_path):
    (tmp_path / "bench").symlink_to(BENCH)
    assert_takes_over(model, *LAUNCH, program="bench", env={"PATH": str(tmp_path)})


def test_a_start_needs_no_environment_and_no_build_folder(model, tmp_path):
    for file in [BENCH, *BIN.glob("lib*.so*")]:
        shutil.copy(file, tmp_path, follow_symlinks=False)
    env = {"PATH": "", "LD_LIBRARY_PATH": str(tmp_path)}
    assert_takes_over(model, *LAUNCH, program=tmp_path / BENCH.name, env=env)


def test_a_copy_of_the_library_alone_can_be_preloaded(library, model, tmp_path):
    assert_takes_over(model, env={"LD_PRELOAD": shutil.copy(library, tmp_path)})


def test_the_library_needs_only_libc_and_exports_only_its_hooks(library):
    require_wheel()
    needed = re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "-d", library).stdout)
    assert [name for name in needed if not re.match(r"ld-linux|lib(c|m|dl|pthread)\.", name)] == []
    assert run("nm", "-D", "--defined-only", "-j", library).stdout.split() == [
        "ggml_backend_alloc_ctx_tensors_from_buft_size",
        "ggml_backend_dev_count",
        "ggml_backend_sched_alloc_graph",
        "ggml_backend_sched_set_eval_callback",
    ]


def test_an_interpreter_that_opens_llama_later(driver, model, expected):
    script = "import ctypes, sys; words = [word.encode() for word in sys.argv[1:]];"
    script += "array = (ctypes.c_char_p * len(words))(*words);"
    script += "sys.exit(ctypes.CDLL(words[0] + b'.so', ctypes.RTLD_LOCAL).main(len(words), array))"
    result = driver((*LAUNCH, sys.executable, "-c", script), model)
    assert error(result.logits[0], expected) < TOLERANCE
    assert "fused expert layer" in taken_over(result.stderr)


def test_an_installation_whose_path_has_a_space(library, model, tmp_path):
    folder = tmp_path / "my lib"
    folder.mkdir()
    shutil.copy(re.search(r"libmoemesh\S* => (.*) \(0x", run("ldd", COMMAND).stdout)[1], folder)
    env = {"LD_LIBRARY_PATH": str(folder)}
    assert "libmoemesh-llama.so is missing" in refusal(BENCH, env=env)
    shutil.copy(library, folder)
    assert_takes_over(model, *LAUNCH, env=env)


def test_wrong_calls(tmp_path):
    assert "PROGRAM is required" in refusal(status=2)
    assert "--pack" in refusal("--pack", "yes", BENCH, status=2)
    assert "--typo" in refusal("--typo", BENCH, status=2)
    assert "no llama-missing on PATH" in refusal("llama-missing")
    assert "no program that can be run" in refusal(tmp_path)
    for path in (tmp_path, tmp_path / "missing" / "trace.json"):
        assert "cannot write" in refusal("--trace", path, "echo", "started")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["PACK", "PLAN", "ISA", "TIMEOUT"])
def test_a_bad_setting_is_refused_before_the_start(name):
    env = os.environ | {f"MOEMESH_{name}": "typo"}
    assert f"MOEMESH_{name}" in refusal("echo", "started", env=env)


@pytest.mark.parametrize("name", ["PACK", "ISA"])
def test_a_bad_setting_without_the_launcher_leaves_plain_llama_cpp(
    library, driver, model, expected, name
):
    result = driver((), model, env={"LD_PRELOAD": library, f"MOEMESH_{name}": "typo"})
    (line,) = re.findall("^moemesh: .*", result.stderr, re.M)
    assert "llama.cpp runs without moemesh" in line and f"MOEMESH_{name}" in line
    assert error(result.logits[0], expected) == 0


def test_a_static_build(tmp_path):
    objects = sorted((BUILD / "llama.cpp/ggml/src/CMakeFiles/ggml-base.dir").glob("*.o"))
    program = compile_c(
        tmp_path, "static", "int main() {}", *objects, "-lstdc++", "-lm", "-fopenmp"
    )
    assert "-DBUILD_SHARED_LIBS=ON" in refusal(program)


def test_a_ggml_that_lacks_a_function(tmp_path):
    compile_c(
        tmp_path, "libggml.so", "long ggml_backend_dev_count() { return 3; }", "-shared", "-fPIC"
    )
    code = "long ggml_backend_dev_count(); int main() { return ggml_backend_dev_count(); }"
    program = compile_c(tmp_path, "old", code, f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path}", "-lggml")
    assert "without moemesh: its ggml has no ggml_init" in run(*LAUNCH, program, status=3).stderr
