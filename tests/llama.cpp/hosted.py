"""Runs llama.cpp's programs with and without moemesh, and reads what they say."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gguf_files import LAYERS
from installed import COMMAND, MPIRUN, require_program, run

BUILD = Path(os.environ.get("MOEMESH_TEST_LLAMA_BUILD", "missing"))
BIN = BUILD / "bin"
SOURCE = BUILD / "source"
LAUNCH = (COMMAND, "llama")
# Both sides round activations to 8 bits, each in its own way, at every product.
TOLERANCE = 0.05
# Of the model that write_model makes.
ALL_TAKEN = {
    "fused expert layer": LAYERS,
    "attention layer": LAYERS,
    "dense product": 4 * LAYERS + 1,
}


def on_ranks(count, *options, each=()):
    """The launcher under mpirun. `each` is a command that starts every rank."""
    require_program(MPIRUN[0])
    return (*MPIRUN, "-n", count, *each, *LAUNCH, *options)


def numa_nodes(count):
    """A command that starts another on a made-up machine."""
    return ("env", f"HWLOC_SYNTHETIC=pack:{count} node:1 core:1 pu:1")


def on_nodes(count, *options):
    return (*numa_nodes(count), *LAUNCH, *options)


def compile_program(name, folder, source=SOURCE, libraries=BIN):
    """Also makes NAME.so, whose main() an interpreter can call."""
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", "-fPIC", "-c", "-o", folder / f"{name}.o"]
    flags += [f'-DBACKENDS="{libraries}"']
    flags += [f"-isystem{source / part}" for part in ("include", "ggml/include", "ggml/src")]
    run("c++", *flags, Path(__file__).parent / f"{name}.cpp")
    found = [libraries / f"lib{each}.so" for each in ("llama", "ggml", "ggml-base", "ggml-rpc")]
    link = ["c++", folder / f"{name}.o", *filter(Path.exists, found), f"-Wl,-rpath,{libraries}"]
    run(*link, "-pthread", "-rdynamic", "-o", folder / name)
    run(*link, "-pthread", "-shared", "-o", folder / f"{name}.so")
    return folder / name


def taken_over(stderr):
    """The last report's counts, such as {"fused expert layer": 2, "dense product": 9}."""
    line = re.findall(r"^moemesh: took over (.*)$", stderr, re.M)[-1]
    counts = re.findall(r"(\d+) ([a-z ]+?)s?(?:,|;|$)", line)
    return {noun: int(count) for count, noun in counts}


def left_to_ggml(stderr):
    """The last report's nodes, such as {"GET_ROWS": 1}."""
    line = re.findall(r"^moemesh: left to ggml: (.*)$", stderr, re.M)[-1]
    return {op: int(count) for count, op in re.findall(r"(\d+) (\w+)", line)}


def slices(stderr):
    """The last report's counts, such as {"slices": 2, "reduction": 4, "busiest": 0.5}."""
    line = re.findall(r"^moemesh: slices: (.*)$", stderr, re.M)[-1]
    counts = {
        noun: int(count)
        for count, noun in re.findall(r"(\d+) ([a-z ]+?)s?[,;]", line.partition(" takes ")[2])
    }
    return counts | {
        "slices": int(line.split()[0]),
        "busiest": float(re.findall(r"reads (\S+)", line)[0]),
    }


def weights(stderr):
    """The last report's MiB, such as {"packed": 7.3}."""
    line = re.findall(r"^moemesh: weights: (.*)$", stderr, re.M)[-1]
    return {
        state: float(size)
        for size, state in re.findall(r"(\S+) MiB (packed|in place|in slices)", line)
    }


def token_errors(logits, expected):
    """The relative L2 error of each token."""
    assert logits.shape == expected.shape and np.isfinite(logits).all()
    return np.linalg.norm(logits - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def error(logits, expected):
    return token_errors(logits, expected).max()


@dataclass
class Run:
    logits: list[np.ndarray]
    stdout: str
    stderr: str

    def stderr_until(self, model):
        """All that was said up to the end of that model, since a report is not repeated."""
        return "".join(self.stderr.split("driver: a model is done\n")[: model + 1])


@dataclass
class Driver:
    program: Path

    def __call__(self, launcher, *models, env=None, tokens=12, contexts=1, **options):
        options |= {"tokens": tokens, "contexts": contexts}
        words = [f"{name}={value}" for name, value in options.items()]
        environment = os.environ | (env or {})
        result = run(*launcher, self.program, *words, "logits", *models, env=environment)
        logits = []
        for path in (Path(f"{model}.logits") for model in models):
            logits.append(np.fromfile(path, np.float32).reshape(contexts, 2, tokens, -1))
            path.unlink()
        return Run(logits, result.stdout, result.stderr)


@dataclass
class Graphs:
    program: Path

    def __call__(self, launcher, *forms, **options):
        """The results for each form, and what was said."""
        result = run(*launcher, self.program, *forms, **options)
        return [np.array(line.split(), float) for line in result.stdout.splitlines()], result.stderr

    def errors(self, launcher, *forms, **options):
        """The same, as errors beside ggml alone."""
        theirs, (ours, stderr) = self((), *forms, **options)[0], self(launcher, *forms, **options)
        assert len(ours) == len(forms)
        return [error(*pair) for pair in zip(ours, theirs, strict=True)], stderr


@contextlib.contextmanager
def serving(*command, log, env=None):
    """Starts a server on a free loopback port, and yields its process and that port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        log.open("w") as output,
        subprocess.Popen(words, stdout=output, stderr=output, env=env) as server,
    ):

        def listens():
            assert server.poll() is None, log.read_text()
            with socket.socket() as client:
                return client.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens)
            yield server, port
        finally:
            for process in [*descendants(server.pid), server.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)


def descendants(process):
    lists = Path(f"/proc/{process}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return children + [later for child in children for later in descendants(child)]


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
