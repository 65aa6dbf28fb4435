"""The ways in which programs load and use a model."""

import os
import re
import resource

import gguf
import numpy as np
import pytest

from gguf_files import LAYERS, TOP_K, write_lora, write_model
from hosted import BIN, LAUNCH, TOLERANCE, error, taken_over, weights
from installed import require, run

ALL_FUSED = {"fused expert layer": LAYERS, "dense product": 4 * LAYERS + 1}


@pytest.mark.parametrize("mode", ["mmap", "none", "dio"])
@pytest.mark.parametrize("pack", ["auto", "off", "compact", "fast"])
def test_load_modes(driver, model, expected, mode, pack):
    result = driver((*LAUNCH, "--pack", pack), model, mode=mode, threads=2)
    assert error(result.logits[0], expected) < TOLERANCE
    assert taken_over(result.stderr) == ALL_FUSED
    assert list(weights(result.stderr)) == ["in place" if pack == "off" else "packed"]
    assert "CPU_REPACK model buffer" not in result.stderr
    assert ("moemesh_mapped model buffer" in result.stderr) == (mode == "mmap")


def test_split_files(driver, model, expected, tmp_path):
    run(BIN / "llama-gguf-split", "--split-max-tensors", 10, model, tmp_path / "part")
    first, *others = sorted(tmp_path.glob("part-*.gguf"))
    assert len(others) > 1
    result = driver(LAUNCH, first)
    assert error(result.logits[0], expected) < TOLERANCE
    assert taken_over(result.stderr) == ALL_FUSED


def test_neither_threads_nor_other_contexts_change_a_bit(driver, model):
    alone = driver(LAUNCH, model).logits[0][0]
    for logits in driver(LAUNCH, model, contexts=4, threads=3).logits[0]:
        np.testing.assert_array_equal(logits, alone)


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_reloading_leaks_nothing(driver, model, mode):
    # Memory in a thread's cache would count as in use.
    env = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    result = driver(LAUNCH, model, mode=mode, loads=8, tokens=2, env=env)
    memory = np.array(re.findall(r"^memory (\d+) (\d+)$", result.stdout, re.M), int)
    heap, resident = memory[-1] - memory[2]
    assert heap < 2048
    assert resident < model.stat().st_size / 2


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_lora(driver, model, expected, tmp_path, mode):
    lora = write_lora(tmp_path / "lora.gguf")
    adapted = driver((), model, lora=lora).logits[0]
    assert error(adapted, expected) > 5 * TOLERANCE
    result = driver(LAUNCH, model, lora=lora, mode=mode)
    assert error(result.logits[0], adapted) < TOLERANCE
    counts = taken_over(result.stderr)
    assert counts["fused expert layer"] == 1 and counts["expert product"] >= 3


def test_a_callback_can_read_the_nodes_that_fusion_would_skip(driver, model, expected):
    runs = [driver(launcher, model, watch="ffn_moe_down") for launcher in ((), LAUNCH)]
    theirs, ours = (np.array(re.findall(r"watched (\S+)", r.stdout), float) for r in runs)
    assert len(theirs) == LAYERS * 13
    assert np.quantile(abs(ours / theirs - 1), 0.75) < 0.02
    assert error(runs[1].logits[0], expected) < TOLERANCE
    assert taken_over(runs[1].stderr)["expert product"] == 3 * LAYERS
    assert "a callback reads the nodes" in runs[1].stderr


def test_imatrix(model, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(np.random.default_rng(0).choice(list("abcdefghijklmnop"), 300)))
    sums = []
    for launcher in ((), LAUNCH):
        output = tmp_path / f"imatrix{len(sums)}.gguf"
        run(*launcher, BIN / "llama-imatrix", "-m", model, "-f", text, "-c", 128, "-o", output)
        tensors = gguf.GGUFReader(output).tensors
        sums.append({t.name: t.data.reshape(-1, t.shape[0]).sum(0) for t in tensors})
    theirs, ours = sums
    assert ours.keys() == theirs.keys()
    assert "blk.1.ffn_down_exps.weight.in_sum2" in ours
    for name in (name for name in theirs if name.endswith("in_sum2")):
        assert np.linalg.norm(ours[name] - theirs[name]) < 0.1 * np.linalg.norm(theirs[name]), name


def test_a_format_that_we_lack_stays_with_ggml(driver, tmp_path):
    model = write_model(tmp_path / "model.gguf", gguf.GGMLQuantizationType.TQ2_0)
    result = driver(LAUNCH, model)
    assert error(result.logits[0], driver((), model).logits[0]) < TOLERANCE
    assert list(taken_over(result.stderr)) == ["dense product"]
    assert "ggml keeps those in tq2_0" in result.stderr


@pytest.mark.parametrize("mode", ["mmap", "none"])
@pytest.mark.parametrize("format", ["IQ3_S", "IQ2_XS", "IQ1_M", "Q2_K"])
def test_low_bit_experts_in_every_layout(driver, tmp_path, format, mode):
    model = write_model(tmp_path / "model.gguf", gguf.GGMLQuantizationType[format])
    expected = driver((), model).logits[0]
    for pack in ("auto", "fast", "compact", "off"):
        result = driver((*LAUNCH, "--pack", pack), model, mode=mode)
        assert error(result.logits[0], expected) < TOLERANCE
        assert "fused expert layer" in taken_over(result.stderr)
        is_fast = pack in ("auto", "fast") and format != "Q2_K"
        assert ("more for the fast layout" in result.stderr) == is_fast


def evict(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def test_in_place_asks_the_disk_for_just_the_chosen_experts(driver, model):
    def requested(pack):
        result = driver((*LAUNCH, "--pack", pack), model, tokens=1, advice=1)
        return sum(map(int, re.findall(r"^advice \S+ (\d+)$", result.stdout, re.M)))

    stacks = [t for t in gguf.GGUFReader(model).tensors if "_exps" in t.name]
    # The driver runs its token twice. Each request may begin up to a page early.
    chosen = 2 * TOP_K * sum(t.data[0].nbytes for t in stacks)
    slack = 2 * TOP_K * len(stacks) * resource.getpagesize()
    evict(model)
    assert chosen <= requested("off") - requested("compact") <= chosen + slack


@pytest.mark.parametrize("mode", ["mmap", "none"])
def test_packed_weights_replace_the_originals(driver, large_model, tmp_path, mode):
    def peak_bytes(*launcher):
        report = tmp_path / "peak"
        driver(("time", "-f", "%M", "-o", report, *launcher), large_model, mode=mode)
        return 1024 * int(report.read_text())

    driver(LAUNCH, large_model, tokens=1)  # The compiler would count.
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
