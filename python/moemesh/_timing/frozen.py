"""A contender's process, which runs only in its own turn."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

from .._children import describe_end, die_with_parent

# Pinned threads and huge pages, without which a peer is not at its best.
PEER_ENVIRONMENT = {
    "OMP_PROC_BIND": "true",
    "OMP_PLACES": "cores",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


class BenchError(Exception):
    """The comparison would be unfair or wrong."""


class Frozen:
    """A process that answers commands, and is stopped between them."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        environment: Mapping[str, str],
        log: IO[str] | None = None,
    ) -> None:
        self.name = name
        self._process = subprocess.Popen(
            command,
            env=environment,
            stderr=log,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            preexec_fn=die_with_parent,
        )

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def ask(self, *words: object) -> list[str]:
        process = self._process
        assert process.stdin and process.stdout
        process.send_signal(signal.SIGCONT)
        if process.poll() is None:
            process.stdin.write(os.fsencode(" ".join(map(str, words))) + b"\n")
        for line in process.stdout:
            if line.startswith(b"="):
                # Thread pools spin for a while after their work, which would slow the next turn.
                process.send_signal(signal.SIGSTOP)
                os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
                return line.decode().split()[1:]
        raise BenchError(f"{self.name} {describe_end(process.wait())}")

    def facts(self, command: str) -> dict[str, str]:
        return dict(word.split("=", 1) for word in self.ask(command))
