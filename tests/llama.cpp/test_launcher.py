"""`moemesh llama` itself: what it passes on, its cache, and the hosts that it refuses."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hosted import BIN, BUILD, LAUNCH, SOURCE, error
from installed import COMMAND, require, run

BENCH = BIN / "llama-bench"
ANY_PROGRAM = (*LAUNCH, "--source", SOURCE)


def refusal(*words, status=1, **options):
    result = run(*LAUNCH, *words, status=status, **options)
    assert result.stdout == ""
    return result.stderr


def devices(*launcher, program=BIN / "test-backend-ops", **options):
    """Those that ggml has in that program, which names them if asked for another."""
    stderr = run(*launcher, program, "-b", "none", status=1, **options).stderr
    return stderr.rpartition("(devices: ")[2].rstrip(")\n").split(", ")


@pytest.fixture
def source(tmp_path):
    """A copy of ggml's headers, outside git."""
    copy = tmp_path / "llama.cpp" / "ggml"
    shutil.copytree(SOURCE / "ggml/include", copy / "include")
    (copy / "src").mkdir()
    for name in ("CMakeLists.txt", "src/ggml-backend-impl.h", "src/ggml-impl.h"):
        shutil.copy2(SOURCE / "ggml" / name, copy / name)
    return copy.parent


@pytest.fixture
def installed(tmp_path):
    """An environment in which programs find their ggml outside any build folder."""
    folder = tmp_path / "prefix" / "lib"
    folder.mkdir(parents=True)
    for library in BIN.glob("libggml-base.so*"):
        shutil.copy2(library, folder)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_arguments_streams_and_status_pass_through():
    words = ["", "a b", "--pack", "--help", "--", "run", "-x=1"]
    script = 'cat; printf "[%s]" "$@"; echo oops >&2; exit 7'
    result = run(*ANY_PROGRAM, "--", "sh", "-c", script, "sh", *words, input="in", status=7)
    assert result.stdout == "in" + "".join(f"[{word}]" for word in words)
    assert result.stderr.endswith("oops\n")
    assert "sh is not linked to llama.cpp" in result.stderr


def test_signals_reach_the_program():
    command = [*ANY_PROGRAM, "sh", "-c", "echo ready; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == -signal.SIGTERM


def test_the_program_keeps_all_its_cores_under_pinned_openmp(tmp_path):
    code = "int ggml_version(), omp_get_num_procs();"
    code += "int main() { return ggml_version(), omp_get_num_procs(); }"
    flags = [f"-L{BIN}", f"-Wl,-rpath,{BIN}", "-lggml-base", "-fopenmp"]
    program = compile_c(tmp_path, "cores", code, *flags)
    env = os.environ | {"OMP_PROC_BIND": "true"}
    run(*LAUNCH, program, env=env, status=len(os.sched_getaffinity(0)) % 256)


def test_a_link_on_the_path(tmp_path):
    (tmp_path / "ops").symlink_to(BIN / "test-backend-ops")
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert devices(*LAUNCH, program="ops", env=env) == ["CPU", "moemesh"]


def test_an_interpreter_that_opens_llama_later():
    script = f"""
import ctypes
llama = ctypes.CDLL("{BIN}/libllama.so", ctypes.RTLD_LOCAL)
llama.llama_supports_gpu_offload()
llama.ggml_backend_dev_by_name.restype = ctypes.c_void_p
assert llama.ggml_backend_dev_by_name(b"moemesh")
"""
    run(*ANY_PROGRAM, sys.executable, "-c", script)


def test_concurrent_first_starts_compile_once_and_a_damaged_cache_heals(tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "a 'cache'")}

    def compiles(_=None):
        return "compiling the back end" in run(*LAUNCH, BENCH, "--help", env=env).stderr

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(compiles, range(4))) == 1
    (library,) = tmp_path.rglob("libggml-moemesh.so")
    library.write_bytes(library.read_bytes()[:5000])
    assert compiles()
    assert "moemesh" in devices(*LAUNCH, env=env)


def copy_library(folder):
    """Returns an environment in which the command uses that copy of libmoemesh."""
    library = re.search(r"libmoemesh\S* => (.*) \(0x", run("ldd", COMMAND).stdout)[1]
    shutil.copytree(f"{os.path.dirname(library)}/moemesh-llama.cpp", folder / "moemesh-llama.cpp")
    shutil.copy(library, folder)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def test_an_installation_whose_path_has_a_space(tmp_path):
    assert "moemesh" in devices(*LAUNCH, env=copy_library(tmp_path / "my lib"))


def test_a_packaged_back_end_needs_neither_source_nor_compiler(installed, tmp_path):
    packaged = os.environ.get("MOEMESH_TEST_PACKAGED_BACKEND")
    require(packaged, "the back end that MOEMESH_LLAMA_SOURCE builds")
    assert "moemesh" in devices(env=os.environ | {"GGML_BACKEND_PATH": packaged})
    copy_library(tmp_path / "prefix/lib")
    shutil.copy(packaged, tmp_path / "prefix/lib")
    assert "moemesh" in devices(*LAUNCH, env=installed | {"CXX": "false"})


def test_wrong_calls(tmp_path):
    assert "PROGRAM is required" in refusal(status=2)
    assert "--pack" in refusal("--pack", "yes", BENCH, status=2)
    assert "empty" in refusal("--source", "", BENCH, status=2)
    assert "--typo" in refusal("--typo", BENCH, status=2)
    assert "no llama-missing on PATH" in refusal("llama-missing")
    assert "no program that can be run" in refusal(tmp_path)
    assert "no llama.cpp source tree" in refusal("--source", tmp_path, BENCH)
    assert "not linked to llama.cpp. Give --source" in refusal("true")


def test_a_missing_compiler_and_a_cache_that_cannot_be_written(tmp_path):
    env = os.environ | {"CXX": "no-such-compiler"}
    assert "needs a C++20 compiler" in refusal(BENCH, env=env)
    (tmp_path / "file").touch()
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "file")}
    assert "set XDG_CACHE_HOME" in refusal(BENCH, env=env)


def compile_c(tmp_path, output, code, *flags):
    run("cc", "-x", "c", "-", "-x", "none", "-o", tmp_path / output, *flags, input=code)
    return tmp_path / output


def test_a_static_build(tmp_path):
    objects = sorted((BUILD / "ggml/src/CMakeFiles/ggml-base.dir").glob("*.o"))
    flags = [*objects, "-lstdc++", "-lm", "-fopenmp"]
    program = compile_c(tmp_path, "static", "int main() {}", *flags)
    assert "-DBUILD_SHARED_LIBS=ON" in refusal("--source", SOURCE, program)


@pytest.mark.parametrize("function", ["ggml_version", "ggml_older_still"])
def test_an_old_library(tmp_path, function):
    code = f'const char* {function}() {{ return "0.9.11"; }}'
    compile_c(tmp_path, "libggml-base.so", code, "-shared", "-fPIC")
    code = f"const char* {function}(); int main() {{ {function}(); }}"
    program = compile_c(tmp_path, "old", code, f"-L{tmp_path}", "-lggml-base")
    assert "Add that library's folder to LD_LIBRARY_PATH" in refusal(program)
    assert "too old" in refusal(program, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})


def test_an_old_source(source, installed):
    header = source / "ggml/src/ggml-backend-impl.h"
    header.write_text(header.read_text().replace("add_alloc_dep", "other"))
    assert "too old" in refusal("--source", source, BENCH, env=installed)


def test_an_installed_build_needs_its_source(source, installed):
    assert "outside its build folder. Give --source" in refusal(BENCH, env=installed)
    assert "moemesh" in devices(*LAUNCH, "--source", source, env=installed)


def test_a_source_that_changed_after_its_build(source, installed, tmp_path):
    (tmp_path / "prefix/CMakeCache.txt").write_text(f"\nggml_SOURCE_DIR:STATIC={source}/ggml\n")
    (source / "ggml/include/ggml.h").touch()
    assert "Rebuild llama.cpp" in refusal(BENCH, env=installed)


def test_another_source_than_the_builds(source, installed, driver, model, expected):
    edit(source / "ggml/include/ggml.h", "GGML_OP_MUL_MAT,", "GGML_OP_NEW, GGML_OP_MUL_MAT,")
    assert "Leave --source out" in refusal("--source", source, BENCH)
    assert "number their ops differently" in refusal("--source", source, BENCH, env=installed)
    # Behind another program, it is too late to refuse.
    result = driver((*LAUNCH, "--source", source, "env"), model)
    assert "llama.cpp runs without moemesh" in result.stderr
    assert error(result.logits[0], expected) == 0


def test_another_commit(source, installed):
    run("git", "init", source)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    run("git", *author, "commit", "--allow-empty", "-m", "Move on", cwd=source)
    commit = run("git", "rev-parse", "HEAD", cwd=source).stdout[:12]
    assert f"the source is 1.0.0 ({commit})" in refusal("--source", source, BENCH, env=installed)
