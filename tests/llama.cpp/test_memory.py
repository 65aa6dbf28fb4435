"""Packed weights replace the originals, and take only memory that llama.cpp can spare."""

import os
import re
import resource

import gguf
import numpy as np
import pytest

from gguf_files import Q8_0, TOP_K, write_model
from hosted import LAUNCH, TOLERANCE, error, weights
from installed import require

MIB = 1 << 20


def figures(stdout):
    """After each context's work, the bytes of the heap, and those resident, locked and mapped."""
    return np.array(re.findall(r"^memory (\d+) (\d+) (\d+) (\d+)$", stdout, re.M), int)


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_reloading_leaks_nothing(driver, model, mode):
    # Memory in a thread's cache would count as in use.
    env = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    result = driver(LAUNCH, model, mode=mode, loads=8, tokens=2, env=env)
    memory = figures(result.stdout)
    heap, resident, *_ = memory[-1] - memory[2]
    assert heap < 2048
    assert resident < model.stat().st_size / 2


def evict(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def test_in_place_asks_the_disk_for_just_the_chosen_experts(driver, model):
    stacks = [t for t in gguf.GGUFReader(model).tensors if "_exps" in t.name]
    # The driver runs its token twice. Each request may begin up to a page early.
    chosen = 2 * TOP_K * sum(t.data[0].nbytes for t in stacks)
    slack = 2 * TOP_K * len(stacks) * resource.getpagesize()
    evict(model)
    said = driver((*LAUNCH, "--pack", "off"), model, tokens=1, advice=1).stdout
    assert chosen <= sum(map(int, re.findall(r"^advice \S+ (\d+)$", said, re.M))) <= chosen + slack


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_packed_weights_replace_the_originals(driver, large_model, tmp_path, mode):
    def peak_bytes(*launcher):
        report = tmp_path / "peak"
        driver(("time", "-f", "%M", "-o", report, *launcher), large_model, mode=mode)
        return 1024 * int(report.read_text())

    # One stack, a sixth of this model, is there twice while it is packed.
    packed, in_place = peak_bytes(*LAUNCH), peak_bytes(*LAUNCH, "--pack", "off")
    assert packed < in_place + large_model.stat().st_size / 4
    assert packed < 1.1 * peak_bytes()


@pytest.mark.parametrize("version", [1, 2])
def test_auto_packs_what_a_cgroup_has_room_for(driver, large_model, tmp_path, version):
    """The limit is a file of the test's own, mounted where only the driver sees it."""
    can_mount = os.system("unshare --map-root-user --mount true") == 0
    require(can_mount, "a mount namespace")
    memberships = open("/proc/self/cgroup").read()  # noqa: SIM115
    if (":memory:" if version == 1 else "0::") not in memberships:
        pytest.skip(f"this machine has no cgroup v{version}")
    limit = tmp_path / ("memory/memory.limit_in_bytes" if version == 1 else "memory.max")
    limit.parent.mkdir(exist_ok=True)
    limit.write_text(f"{20 << 20}\n")
    script = f'mount --bind {tmp_path} /sys/fs/cgroup && exec "$@"'
    limited = ("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *LAUNCH)

    result = driver(limited, large_model)
    assert "for lack of memory" in result.stderr
    assert weights(result.stderr)["packed"] < 20 < weights(result.stderr)["in place"]
    assert error(result.logits[0], driver((), large_model).logits[0]) < TOLERANCE
    forced = driver((*limited, "--pack", "compact"), large_model, tokens=1)
    assert list(weights(forced.stderr)) == ["packed"]


@pytest.mark.parametrize("mode", ["mmap", "none"])
@pytest.mark.parametrize("limit", ["--as", "--data"])
def test_what_runs_without_us_runs_under_the_same_ulimit(driver, large_model, limit, mode):
    options = {"mode": mode, "repack": 0, "env": {"MALLOC_ARENA_MAX": "1"}}
    theirs = driver((), large_model, **options)
    size = large_model.stat().st_size
    needed = (
        figures(theirs.stdout)[-1, 3] if limit == "--as" else size * (mode == "none") + 40 * MIB
    )
    result = driver(("prlimit", f"{limit}={needed + size // 2}", *LAUNCH), large_model, **options)
    assert error(result.logits[0], theirs.logits[0]) < TOLERANCE
    assert list(weights(result.stderr)) == ["packed", "in place"]
    assert "for lack of memory" in result.stderr


def test_a_later_context_gets_the_memory_back(driver, large_model):
    size = large_model.stat().st_size
    # A token's cache takes 2 KiB.
    options = {"repack": 0, "second_context": size * 3 // 2 // 2048}
    limited = ("prlimit", f"--data={2 * size + 40 * MIB}")
    theirs, ours = (
        driver((*limited, *launcher), large_model, **options) for launcher in ((), LAUNCH)
    )
    assert error(ours.logits[0], theirs.logits[0]) < TOLERANCE
    assert "in place" not in re.search("moemesh: weights: .*", ours.stderr)[0]
    assert "in place" in weights(ours.stderr)


@pytest.mark.parametrize("mode", ["mlock", "mmap+mlock"])
def test_locking_locks_what_we_read_and_holds_it_once(driver, tmp_path, mode):
    # It fits the usual limit of 8 MiB.
    model = write_model(tmp_path / "model.gguf", Q8_0, experts=6)
    size = model.stat().st_size
    in_place, packed = (
        driver((*LAUNCH, "--pack", pack), model, mode=mode) for pack in ("off", "auto")
    )
    assert list(weights(packed.stderr)) == ["packed"]
    (_, resident, locked, _), (_, resident_in_place, *_) = (
        figures(packed.stdout)[-1],
        figures(in_place.stdout)[-1],
    )
    assert 0.95 * size < locked < 1.1 * size
    assert resident < resident_in_place + size / 4
