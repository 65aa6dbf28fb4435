"""Builds the contenders, and runs each as a process that is frozen outside its turn."""

import ctypes
import hashlib
import os
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import IO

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


def link_peer(peer: str, prefix: Path, folder: Path, *, is_whole_model: bool = False) -> Path:
    """Compiles our side of a peer against the library that is installed under `prefix`."""
    names = ["llama", "ggml*"] if is_whole_model else ["ggml*"]
    found = [sorted(prefix.resolve().glob(f"lib*/lib{name}.so")) for name in names]
    if not all(found):
        name = names[0].rstrip("*")
        raise BenchError(f"--{peer} {prefix}: expected include/{name}.h and lib/lib{name}.so there")
    libraries = [library for own in found for library in own]
    program = folder / f"{peer}-{hashlib.sha256(bytes(libraries[0])).hexdigest()[:8]}"
    newest = max(path.stat().st_mtime for path in [*libraries, *SOURCES.glob("*.[ch]*")])
    if not program.exists() or program.stat().st_mtime < newest:
        folder.mkdir(parents=True, exist_ok=True)
        sources = ["whole_model"] if is_whole_model else [peer, "serve"]
        command: list[str | Path] = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1"]
        command += [f"-I{prefix}/include", f"-D{peer.upper()}"]
        command += [SOURCES / f"{source}.cpp" for source in sources]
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


class Frozen:
    """A process that answers commands, and is stopped between them."""

    def __init__(
        self, name: str, command: list[str], environment: dict[str, str], log: IO[str] | None = None
    ) -> None:
        self.name = name
        self._process = subprocess.Popen(
            command,
            env=environment,
            stderr=log,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
            preexec_fn=_die_with_parent,
        )

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def ask(self, *words: object) -> list[str]:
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
        return dict(word.split("=", 1) for word in self.ask(command))


class Contender(Frozen):
    """One layer."""

    def __init__(self, name: str, folder: Path, settings: Settings) -> None:
        self.program = CONTENDERS[name].program
        self._folder = folder
        command = [*settings.commands[self.program], str(folder), str(settings.threads)]
        environment = _environment(self.program, settings)
        super().__init__(name, [*command, *CONTENDERS[name].options], environment)

    def time(self, tokens: int, firsts: list[int]) -> list[float]:
        return [float(seconds) for seconds in self.ask("run", tokens, *firsts)]

    def output(self, tokens: int, first: int) -> NDArray[np.float32]:
        self.time(tokens, [first])
        self.ask("save")
        return np.fromfile(self._folder / "output", np.float32).reshape(tokens, -1)
