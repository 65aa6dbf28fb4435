"""What the library makes of machines that hwloc invents."""

import json
import os
import subprocess

import pytest

from installed import COMMAND


@pytest.mark.parametrize(
    "machine, expected",
    [
        (
            "pack:2 [numa] l3:2(size=33554432) l2:8(size=1048576) core:1 pu:2",
            (32, 64, 2, 2**20, 2**27),
        ),
        ("pack:1 group:4 [numa] core:3 pu:1", (12, 12, 4, 0, 0)),
        ("pu:5", (5, 5, 1, 0, 0)),
    ],
)
def test_threads_default_to_cores(machine, expected):
    def info(machine):
        environment = {**os.environ, "HWLOC_SYNTHETIC": machine}
        return json.loads(subprocess.check_output([COMMAND, "info", "--json"], env=environment))

    facts = info(machine)
    names = ("cores", "hardware_threads", "numa_nodes", "l2_bytes", "l3_bytes")
    assert tuple(facts[name] for name in names) == expected
    # A quota of this machine's may allow fewer.
    assert facts["threads"] == min(facts["cores"], info("core:512 pu:1")["threads"])
