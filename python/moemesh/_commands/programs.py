"""Where the installed programs are, and what the subcommands have in common."""

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

INSTALL_THE_EXTRA = "Install moemesh with its extra, as in: pip install '.[serve]'"
MODEL_HELP = "A GGUF file, or a Hugging Face repository, as in owner/name or owner/name:Q4_K_M"


class CommandError(Exception):
    """Its text says what to do."""


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, usage: str, description: str, epilog: str) -> None:
        super().__init__(
            prog=f"moemesh {command}",
            usage=f"%(prog)s {usage}",
            description=description,
            epilog=epilog,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            # Its -h would swallow llama-server's -hf.
            add_help=False,
        )
        self.add_argument("--help", action="help", help="Print this help")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"moemesh: {message}\nRun with --help for the options.\n")


def say(text: str) -> None:
    print(f"moemesh: {text}", file=sys.stderr, flush=True)


def size_text(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def moemesh_program() -> str:
    program = Path(__file__).parents[1] / "bin" / "moemesh"
    if not program.exists():
        raise CommandError("this package was built without the command (MOEMESH_BUILD_CLI=OFF)")
    return str(program)


def become_moemesh(words: Sequence[str]) -> NoReturn:
    # Python ignores these signals, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(moemesh_program(), ["moemesh", *words])


def bundled(name: str) -> Path:
    """A file among the programs of the llama.cpp that the extra brings."""
    package = importlib.util.find_spec("moemesh_llama_cpp")
    if package is None or package.origin is None:
        raise CommandError(f"this needs moemesh's own llama.cpp. {INSTALL_THE_EXTRA}")
    return Path(package.origin).parent / "bin" / name
