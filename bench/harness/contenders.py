"""Builds the contenders, and runs each as a process that is frozen outside its turn."""

import ctypes
import hashlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .machine import cpu_flags
from .names import CONTENDERS

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "bench" / "contenders"

# What a peer must be built with at each instruction set, where /proc/cpuinfo has the flag.
AVX2 = {"AVX2": "avx2", "FMA": "fma", "F16C": "f16c"}
AVX512 = {"AVX512": "avx512f", "AVX512_VNNI": "avx512_vnni", "AVX512_BF16": "avx512_bf16"}
REQUIRED_FEATURES = {
    "avx2": AVX2,
    "avx512": AVX2 | AVX512,
    "neon": {"NEON": "asimd", "MATMUL_INT8": "i8mm"},
}
# Pinned threads and huge pages, without which a peer is not at its best.
PEER_ENVIRONMENT = {
    "OMP_PROC_BIND": "true",
    "OMP_PLACES": "cores",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class BenchError(Exception):
    """The comparison would be unfair or wrong."""


def check_features(name: str, features: str, isa: str) -> None:
    """Refuses a ggml that was built for less, or for more, than the instruction set compared."""
    built, flags = set(features.split(",")), cpu_flags()
    missing = {f for f, flag in REQUIRED_FEATURES[isa].items() if flag in flags} - built
    if missing:
        raise BenchError(f"{name} is built without {', '.join(sorted(missing))}; it has {features}")
    if isa == "avx2" and "AVX512" in built:
        raise BenchError(f"{name} is built with AVX512, but the comparison is held to avx2")


def build_moemesh(folder: Path) -> Path:
    cache = folder / "CMakeCache.txt"
    if not cache.exists() or "MOEMESH_BUILD_BENCH:BOOL=ON" not in cache.read_text():
        configure = ["cmake", "-S", str(ROOT), "-B", str(folder), "-DMOEMESH_BUILD_BENCH=ON"]
        subprocess.run(configure, check=True, stdout=sys.stderr)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(len(os.sched_getaffinity(0))))
    build = ["cmake", "--build", str(folder), "--target", "moemesh_contender", "-j", jobs]
    subprocess.run(build, check=True, stdout=sys.stderr)
    return folder / "bench" / "moemesh_contender"


def link_peer(peer: str, prefix: Path, folder: Path) -> Path:
    """Compiles our side of a peer against the library that is installed under `prefix`."""
    libraries = sorted(prefix.resolve().glob("lib*/libggml*.so"))
    if not libraries:
        raise BenchError(f"--{peer} {prefix}: expected include/ggml.h and lib/libggml.so there")
    program = folder / f"{peer}-{hashlib.sha256(bytes(libraries[0])).hexdigest()[:8]}"
    newest = max(path.stat().st_mtime for path in [*libraries, *SOURCES.glob("*.[ch]*")])
    if not program.exists() or program.stat().st_mtime < newest:
        folder.mkdir(parents=True, exist_ok=True)
        command: list[str | Path] = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1"]
        command += [f"-I{prefix}/include", SOURCES / f"{peer}.cpp", SOURCES / "serve.cpp"]
        command += [*libraries, f"-Wl,--disable-new-dtags,-rpath,{libraries[0].parent}"]
        # Built without flash attention, ik_llama.cpp refers to functions that it never calls here.
        command += ["-Wl,--allow-shlib-undefined"]
        subprocess.run([*command, "-o", program], check=True)
    return program


@dataclass(frozen=True)
class Settings:
    commands: dict[str, list[str]]  # by program
    isa: str
    threads: int


def _environment(program: str, settings: Settings) -> dict[str, str]:
    environment = os.environ | {"MOEMESH_ISA": settings.isa}
    if program != "moemesh":  # which runs as its users get it
        environment |= PEER_ENVIRONMENT
        environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(settings.threads))
    if settings.isa == "avx2":
        environment |= {
            "ATEN_CPU_CAPABILITY": "avx2",
            "ONEDNN_MAX_CPU_ISA": "AVX2",
            "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        }
    return environment


def _die_with_parent() -> None:
    """A frozen process would never notice that its input has closed."""
    pr_set_pdeathsig = 1
    ctypes.CDLL(None).prctl(pr_set_pdeathsig, signal.SIGKILL)


class Contender:
    def __init__(self, name: str, folder: Path, settings: Settings) -> None:
        self.name = name
        self.program = CONTENDERS[name].program
        self._folder = folder
        arguments = [str(folder), str(settings.threads), *CONTENDERS[name].options]
        self._process = subprocess.Popen(
            settings.commands[self.program] + arguments,
            env=_environment(self.program, settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            preexec_fn=_die_with_parent,
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _ask(self, *words: object) -> list[str]:
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        print(*words, file=process.stdin)
        for line in process.stdout:
            if line.startswith("="):
                # Thread pools spin for a while after their work, which would slow the next turn.
                process.send_signal(signal.SIGSTOP)
                os.waitpid(process.pid, os.WUNTRACED)
                return line.split()[1:]
        raise BenchError(f"{self.name} ended with status {process.wait()}")

    def facts(self, command: str) -> dict[str, str]:
        return dict(word.split("=", 1) for word in self._ask(command))

    def time(self, tokens: int, firsts: list[int]) -> list[float]:
        return [float(seconds) for seconds in self._ask("run", tokens, *firsts)]

    def output(self, tokens: int, first: int) -> NDArray[np.float32]:
        self.time(tokens, [first])
        self._ask("save")
        return np.fromfile(self._folder / "output", np.float32).reshape(tokens, -1)
