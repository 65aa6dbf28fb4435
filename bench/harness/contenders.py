"""Builds the contenders, and runs each as a process that is frozen outside its turn."""

import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from moemesh._timing.frozen import PEER_ENVIRONMENT, BenchError, Frozen
from moemesh._timing.machine import cpu_flags

from .names import CONTENDERS

ROOT = Path(__file__).resolve().parents[2]
SOURCES = ROOT / "bench" / "contenders"
TIMER = ROOT / "packages" / "llama-cpp" / "timer.cpp"

# What a peer must be built with at each instruction set, where /proc/cpuinfo has the flag.
AVX2 = {"AVX2": "avx2", "FMA": "fma", "F16C": "f16c"}
AVX512 = {"AVX512": "avx512f", "AVX512_VNNI": "avx512_vnni", "AVX512_BF16": "avx512_bf16"}
REQUIRED_FEATURES = {
    "avx2": AVX2,
    "avx512": AVX2 | AVX512,
    "neon": {"NEON": "asimd", "MATMUL_INT8": "i8mm"},
}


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
    newest = max(path.stat().st_mtime for path in [*libraries, TIMER, *SOURCES.glob("*.[ch]*")])
    if not program.exists() or program.stat().st_mtime < newest:
        folder.mkdir(parents=True, exist_ok=True)
        sources = [TIMER] if is_whole_model else [SOURCES / f"{peer}.cpp", SOURCES / "serve.cpp"]
        command: list[str | Path] = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1"]
        command += [f"-I{prefix}/include", f"-D{peer.upper()}"]
        command += sources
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
