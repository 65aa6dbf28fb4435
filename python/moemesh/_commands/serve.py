"""`moemesh serve`: llama-server on moemesh, from a model's name."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise

from .._children import describe_end, die_with_parent
from .._native import _announced_rank, _available_memory, num_threads
from .._timing.machine import layout
from .models import Model, find_model
from .programs import (
    MODEL_HELP,
    CommandError,
    Parser,
    become_moemesh,
    bundled,
    moemesh_program,
    say,
)

_LISTENING = re.compile(rb"listening on (?P<address>(https?|unix)://[^\s\x1b]+)")
_STOPS = (signal.SIGINT, signal.SIGTERM)


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, str, list[str]]:
    parser = Parser(
        "serve",
        "MODEL [OPTIONS] [llama-server's options]",
        f"Serve a model with llama-server's OpenAI API, on 127.0.0.1:8080.\n\nMODEL: {MODEL_HELP}",
        "Other options go to llama-server, such as --port 9000, -c 32768 or --api-key KEY.\n\n"
        "Examples:\n  moemesh serve model.gguf\n"
        "  moemesh serve owner/name:Q4_K_M --port 9000\n"
        "  mpirun -n 4 --bind-to none moemesh serve model.gguf",
    )
    add = parser.add_argument
    add("--llama", metavar="PATH", help="Your own llama-server, or its folder, instead of ours")
    packs = ("auto", "off", "compact", "fast")
    add(
        "--pack",
        type=str.lower,
        choices=packs,
        help="The weights' layout; off reads them from the file",
    )
    add(
        "--plan",
        type=str.lower,
        choices=("auto", "ep", "tp"),
        help="How sockets and ranks share the experts",
    )
    options, others = parser.parse_known_args(["--help"] if "-h" in words else words)
    if not others or not others[0] or others[0].startswith("-"):
        parser.error("name the MODEL first, and then llama-server's options")
    if {"-m", "--model", "-hf", "--hf-repo"} & set(others):
        parser.error("MODEL names the model, so leave -m and -hf out")
    return options, others[0], others[1:]


def _find_server(own: str | None) -> str:
    if own is None:
        return str(bundled("llama-server"))
    found = shutil.which(os.path.join(own, "llama-server") if os.path.isdir(own) else own)
    if found is None:
        raise CommandError(f"--llama {own} is no llama-server, and no folder that holds one")
    return found


def _memory_settings(model: Model) -> dict[tuple[str, ...], object]:
    """llama.cpp would take all of the machine for its own, whatever others or a cgroup leave."""
    spare = max(_available_memory() - model.bytes, 0) >> 20
    total = layout()["memory_bytes"] >> 20
    return {
        ("FIT_TARGET", "-fitt", "--fit-target"): max(total - (model.bytes >> 20) - spare // 2, 0),
        ("CACHE_RAM", "-cram", "--cache-ram"): min(spare // 4, 8192),
    }


def _own_cores() -> int:
    """Ranks that a launcher has not bound would each take all the cores of their host."""
    names = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    neighbours = next((int(os.environ[name]) for name in names if name in os.environ), 1)
    cpus, on_host = len(os.sched_getaffinity(0)), os.cpu_count() or 1
    if (
        num_threads() == 1
        and "OMPI_MCA_orte_bound_at_launch" in os.environ
        and cpus * neighbours < on_host
    ):
        say("mpirun has bound each rank to one core. To use them all, give it --bind-to none")
    return max(min(num_threads(), num_threads() * on_host // (cpus * neighbours)), 1)


def _environment(model: Model, others: Sequence[str], is_alone_on_cpu: bool) -> dict[str, str]:
    """Our defaults. As variables, they do no harm to a llama.cpp that does not know them."""
    settings: dict[tuple[str, ...], object] = {
        ("HOST", "--host"): "127.0.0.1",
        ("PORT", "--port"): 8080,
        ("THREADS", "-t", "--threads"): _own_cores(),
        ("ALIAS", "-a", "--alias"): model.title,
        # Otherwise any web page that the user opens could use the server.
        ("CORS_ORIGINS", "--cors-origins"): "localhost",
    }
    if is_alone_on_cpu:
        settings |= _memory_settings(model)
    defaults = {
        f"LLAMA_ARG_{name}": str(value)
        for (name, *flags), value in settings.items()
        if not set(flags) & set(others)
    }
    return defaults | os.environ


def _request_to_try(address: str, others: Sequence[str]) -> str:
    given = dict(pairwise(others))
    prefix = given.get("--api-prefix", os.environ.get("LLAMA_ARG_API_PREFIX", ""))
    curl = ["curl"]
    if address.startswith("unix://"):
        curl += ["--unix-socket", address.removeprefix("unix://")]
        address = "http://localhost"
    api = f"{address.replace('//0.0.0.0:', '//127.0.0.1:')}{prefix}/v1"
    curl += [f"{api}/chat/completions", "-H", "Content-Type: application/json"]
    if {"--api-key", "--api-key-file"} & given.keys() or "LLAMA_API_KEY" in os.environ:
        curl += ["-H", "Authorization: Bearer YOUR_KEY"]
    body = json.dumps({"messages": [{"role": "user", "content": "Why is the sky blue?"}]})
    return f"the OpenAI API is at {api}. Try:\n\n  {shlex.join([*curl, '-d', body])}\n"


def _supervise(command: Sequence[str], environment: dict[str, str], others: Sequence[str]) -> int:
    is_stopped = is_announced = False
    # MPICH's launcher is reached through an inherited descriptor.
    with subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        close_fds=False,
        preexec_fn=die_with_parent,
    ) as server:

        def stop(number: int, _frame: object) -> None:
            nonlocal is_stopped
            is_stopped = True
            server.send_signal(number)

        for number in _STOPS:
            signal.signal(number, stop)
        assert server.stderr
        for line in server.stderr:
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
            if not is_announced and (listening := _LISTENING.search(line)):
                is_announced = True
                say(_request_to_try(os.fsdecode(listening["address"]), others))
    if is_stopped or server.returncode == 0:
        return 0
    advice = ". A smaller context, such as -c 8192, needs less" * (
        server.returncode == -signal.SIGKILL
    )
    raise CommandError(f"llama-server {describe_end(server.returncode)}{advice}")


def serve(words: Sequence[str]) -> int:
    options, name, others = _parse(words)
    launcher = ["llama"]
    for option in ("pack", "plan"):
        launcher += [f"--{option}={value}" for value in [getattr(options, option)] if value]
    rank = _announced_rank()
    if rank:
        become_moemesh([*launcher, "llama-server"])
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    server = _find_server(options.llama)
    model = find_model(name)
    # Ranks and GPUs bring memory that only the load finds out about.
    is_alone_on_cpu = rank is None and options.llama is None
    is_streamed = (options.pack or os.environ.get("MOEMESH_PACK")) == "off"
    if is_alone_on_cpu and not is_streamed and (shortage := model.shortage()):
        raise CommandError(
            f"{shortage}Or share it among hosts with mpirun, or read it slowly from the disk with "
            "--pack off"
        )
    if options.llama is None and not bundled("has-chat-page").exists():
        say("there is no chat page, since npm could not make it when this llama.cpp was built")
    command = [moemesh_program(), *launcher, server, "-m", str(model.fetch()), *others]
    return _supervise(command, _environment(model, others, is_alone_on_cpu), others)
