"""Serves a model from two hosts, and cuts their link. Its own network namespace is the first host,
and it makes the second. test_ranks.py runs it as: two_hosts.py MODEL FOLDER"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from chatting import first_word_odds, server
from hosted import LAUNCH, wait_until
from installed import MPIRUN, run

FIRST, SECOND = "10.99.0.1", "10.99.0.2"
ON_SECOND = ("ip", "netns", "exec", SECOND)


def connect_hosts():
    run("mount", "-t", "tmpfs", "none", "/run")
    run("ip", "netns", "add", SECOND)
    run("ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", SECOND)
    for host, address in (((), FIRST), (ON_SECOND, SECOND)):
        run(*host, "ip", "address", "add", f"{address}/24", "dev", "wire")
        for device in ("lo", "wire"):
            run(*host, "ip", "link", "set", device, "up")
        for shaping in ("netem delay 200us rate 1gbit", "tbf rate 1gbit burst 64k latency 50ms"):
            command = [*host, "tc", "qdisc", "add", "dev", "wire", "root", *shaping.split()]
            if subprocess.run(command, capture_output=True).returncode == 0:
                print(address, "has", shaping)
                break


def write_remote_shell(path, hidden):
    """The second host has a name of its own, and cannot see the model."""
    setup = f"hostname second; mount -t tmpfs none {hidden}"
    path.write_text(
        f'#!/bin/sh\nshift\nexec {" ".join(ON_SECOND)} unshare -u sh -c "{setup}; $*"\n'
    )
    path.chmod(0o755)
    return path


def main(original, folder):
    connect_hosts()
    (folder / "models").mkdir()
    model = shutil.copy(original, folder / "models")
    with server(LAUNCH, model, folder / "alone.log", threads=1) as (_, port):
        expected = first_word_odds(port, "a b c")

    os.environ["MOEMESH_TIMEOUT"] = "0.6"
    shell = write_remote_shell(folder / "rsh", folder / "models")
    log = folder / "log"
    hosts = ("--host", f"{FIRST},{SECOND}", "--mca", "plm_rsh_agent", shell, "--bind-to", "none")
    launcher = (*MPIRUN, *hosts, *LAUNCH)
    with server(launcher, model, log, threads=1) as (job, port):
        odds = first_word_odds(port, "a b c")
        assert max(abs(a - b) for a, b in zip(odds, expected, strict=True)) < 0.05
        assert "experts on 2 ranks" in log.read_text()

        run(*ON_SECOND, "ip", "link", "set", "wire", "down")
        wait_until(lambda: "rank 1 is lost" in log.read_text())
        run(*ON_SECOND, "ip", "link", "set", "wire", "up")
        assert job.wait(timeout=300) != 0


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
