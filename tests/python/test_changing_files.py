"""A loaded model while its file is overwritten or cut."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import moemesh as mm
from cases import run_python
from model_files import write_folder, write_gguf
from tiny_layers import CONFIG, MLP, E, H, K, per_expert_model
from whole_models import mt, outputs, save_gguf, torch, wide_model

X = np.random.default_rng(0).standard_normal((4, H), "f4")


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(bytes(os.path.getsize(path)))


CHANGES = {
    "overwritten": overwrite,
    "cut": lambda path: os.truncate(path, 0),
    "by another process": lambda path: subprocess.run(["cp", __file__, path], check=True),
}


@pytest.fixture(params=["safetensors", "gguf"])
def file(request, rng, tmp_path):
    def store(shape):
        values = rng.standard_normal(shape, "f4") / 16
        return {"weight": values}, values

    tensors, stacks = per_expert_model(rng, store)
    if request.param == "safetensors":
        return write_folder(tmp_path, CONFIG, tensors) / "model.safetensors"
    names = (f"blk.0.ffn_{role}_exps.weight" for role in ("gate", "up", "down"))
    stored = dict(zip(names, stacks, strict=True))
    stored["blk.0.ffn_gate_inp.weight"] = tensors[MLP + "gate.weight"]
    keys = {"embedding_length": H, "expert_count": E, "expert_used_count": K}
    return write_gguf(tmp_path / "m.gguf", "qwen3moe", keys, stored)


@pytest.fixture
def leases(tmp_path):
    (tmp_path / "probe").touch()
    with open(tmp_path / "probe") as probe:
        try:
            fcntl.fcntl(probe, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            pytest.skip("the temporary folder's file system grants no leases")


def without_a_lease(path):
    """The system grants none on a file that is open for writing."""
    return open(path, "ab")


@pytest.mark.usefixtures("leases")
@pytest.mark.parametrize("change", CHANGES)
def test_mapped_weights_keep_their_values(file, change):
    checkpoint = mm.Checkpoint.open(file)
    layers = [mm.MoeLayer.load(source, pack=False) for source in (file, checkpoint)]
    router = checkpoint.describe_layer(0).router.numpy()
    expected, values, metadata = layers[0](X), router.copy(), checkpoint.metadata()
    others = set(file.parent.iterdir())
    CHANGES[change](file)
    mm.drop_pages(layers[0].spec.experts[1])
    for layer in (*layers, mm.MoeLayer.load(checkpoint, pack=False)):
        np.testing.assert_array_equal(layer(X), expected)
    np.testing.assert_array_equal(router, values)
    assert checkpoint.metadata() == metadata
    assert set(file.parent.iterdir()) == others
    with pytest.raises(ValueError, match=file.name):
        mm.MoeLayer.load(file)


@pytest.mark.parametrize("leased", [True, False])
def test_a_cut_in_the_middle_of_calls(file, leased, request):
    if leased:
        request.getfixturevalue("leases")
    with contextlib.nullcontext() if leased else without_a_lease(file):
        layer = mm.MoeLayer.load(file, pack=False)
    expected, cutter = layer(X), threading.Thread(target=os.truncate, args=(file, 0))
    cutter.start()
    with contextlib.nullcontext() if leased else pytest.raises(OSError, match="overwritten or cut"):
        while cutter.is_alive():
            np.testing.assert_array_equal(layer(X), expected)
        np.testing.assert_array_equal(layer(X), expected)
    cutter.join()


@pytest.mark.parametrize("change", CHANGES)
def test_without_a_lease_every_reader_raises(file, change):
    with without_a_lease(file):
        checkpoint = mm.Checkpoint.open(file)
    in_place, packed = (mm.MoeLayer.load(checkpoint, pack=pack) for pack in (False, True))
    router = in_place.spec.router
    expected, array, values = packed(X), router.numpy(), mm.dequantize(router)
    CHANGES[change](file)
    for read in (
        lambda: in_place(X),
        lambda: in_place.submit(X).result(),
        lambda: mm.MoeLayer.load(checkpoint),
        lambda: mm.matmul(X, router, transpose_y=True),
        lambda: mm.pack(router),
        lambda: mm.dequantize(router),
        lambda: mm.quantize(router, "q8_0"),
        lambda: router.astype("float16"),
        router.numpy,
        router.raw,
    ):
        with pytest.raises(OSError, match=f"{file.name}: was overwritten or cut after it was"):
            read()
    np.testing.assert_array_equal(packed(X), expected)
    np.testing.assert_array_equal(array, values)


def test_a_replaced_file_is_no_change(file):
    with without_a_lease(file):
        layer = mm.MoeLayer.load(file, pack=False)
    expected = layer(X)
    os.replace(shutil.copy(__file__, file.with_name("new")), file)
    np.testing.assert_array_equal(layer(X), expected)


@pytest.mark.usefixtures("leases")
def test_a_forked_child_raises_and_its_parent_goes_on(file):
    run_python(f"""
        import os
        import numpy as np
        import moemesh as mm
        layer, x = mm.MoeLayer.load({str(file)!r}, pack=False), np.ones({H}, "f4")
        expected = layer(x)
        if os.fork() == 0:
            assert np.array_equal(layer(x), expected)
            os.truncate({str(file)!r}, 0)
            try:
                layer(x)
            except OSError:
                os._exit(0)
            os._exit(1)
        assert os.wait()[1] == 0
        assert np.array_equal(layer(x), expected)
    """)


def test_the_hosts_own_bus_errors_stay_its_own(file):
    code = f"""
import mmap, os, resource
import moemesh as mm
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with open({str(file)!r}, "r+b") as file:
    checkpoint, own = mm.Checkpoint.open(file.name), mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == -signal.SIGBUS


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("container", ["gguf", "safetensors"])
def test_a_whole_model(container, pack, tmp_path, request):
    """With pack=True it holds nothing of the file, and so needs no lease."""
    plain = wide_model("granitemoe", num_hidden_layers=1)
    if container == "gguf":
        file = save_gguf(plain, "granitemoe", tmp_path / "m.gguf")
    else:
        plain.save_pretrained(tmp_path)
        file = tmp_path / "model.safetensors"
    if not pack:
        request.getfixturevalue("leases")
    with without_a_lease(file) if pack else contextlib.nullcontext():
        model = mt.from_pretrained(file, pack=pack)
    expected = outputs(model)
    for change in CHANGES.values():
        change(file)
        assert torch.equal(outputs(model), expected)
