"""What comes in from Python and what goes back."""

import array
import copy
import ctypes
import gc
import weakref

import numpy as np
import pytest

import moemesh as mm
import reference
from cases import FLOATS, assert_close, assert_same_bits, make_case, normal, require, run_python


@pytest.fixture
def torch():
    return require("torch")


class OnlyDlpack:
    def __init__(self, array, **forced):
        self.array, self.forced = array, forced

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options | self.forced)


class OldDlpack(OnlyDlpack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", [*FLOATS.values(), np.float64, np.int32, np.int64, np.uint8])
def test_numpy_arrays_go_in_and_out_without_a_copy(dtype):
    source = np.arange(24).reshape(4, 6).astype(dtype)[1:, ::2]
    tensor = mm.asarray(source)
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 3), source.dtype.name, "cpu")
    for back in (tensor.numpy(), np.asarray(tensor)):
        assert np.shares_memory(back, source)
        assert_same_bits(back, source)
    assert not np.shares_memory(np.array(tensor), source)


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack, memoryview])
def test_other_exporters_are_viewed(rng, wrap):
    source = normal(rng, 4, 6)[:, 1::2]
    assert np.shares_memory(mm.asarray(wrap(source)).numpy(), source)
    assert_same_bits(mm.add(wrap(source), source), source * 2)


def test_standard_library_buffers():
    assert mm.sum(array.array("f", [1, 2])) == 3
    assert mm.sum(((ctypes.c_float * 2) * 2)((1, 2), (3, 4)), 0).tolist() == [4, 6]
    assert mm.asarray(b"ab").numpy().tolist() == [97, 98]


def test_a_read_only_array_stays_read_only(rng):
    source = normal(rng, 4, 6)
    source.flags.writeable = False
    for view in (mm.asarray(source)[1:], mm.asarray(OnlyDlpack(source))):
        assert not view.numpy().flags.writeable
    assert mm.silu(source).flags.writeable


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDlpack, lambda array: [array]])
def test_a_tensor_keeps_its_source_alive_and_no_longer(rng, wrap):
    source = normal(rng, 4, 6)
    alive = weakref.ref(source)
    view = mm.asarray(wrap(source))[0].numpy()
    with pytest.raises(ValueError):
        mm.softmax(wrap(source), 5)
    del source
    gc.collect()
    assert alive() is not None
    del view
    assert alive() is None


@pytest.mark.parametrize("dtype", FLOATS)
def test_torch_tensors(torch, rng, dtype):
    case = make_case(rng, x_dtype=dtype, weight_dtype=dtype)

    def convert(source):
        return torch.from_numpy(source.astype(np.float32)).to(getattr(torch, dtype))

    given = case.with_matrices(lambda w: torch.nn.Parameter(convert(w).mT.contiguous().mT))
    given = given._replace(x=convert(case.x), ids=torch.from_numpy(case.ids).long())
    y = mm.moe_experts(*given._replace(down=list(given.down)))
    assert (type(y), y.dtype) == (torch.Tensor, given.x.dtype)
    assert_close(mm.asarray(y).numpy(), reference.experts(*case), dtype)
    assert torch.from_dlpack(mm.asarray(given.up[1:])).data_ptr() == given.up[1:].data_ptr()


def test_results_are_of_the_first_inputs_kind(torch, rng):
    x, router = normal(rng, 3, 8), normal(rng, 4, 8)
    kinds = {np.ndarray: np.asarray, torch.Tensor: torch.from_numpy, mm.Tensor: mm.asarray}
    for kind, first in kinds.items():
        for second in kinds.values():
            results = mm.moe_routing_topk(first(x), second(router), 2)
            assert [type(result) for result in results] == [kind, kind]


def test_unusual_torch_tensors(torch):
    assert mm.silu(torch.empty(0, 3)).shape == (0, 3)
    assert mm.sum(torch.tensor([1 + 2j]).conj().imag) == -2
    codes = torch.tensor([1.0, -2.0]).to(torch.float8_e4m3fn)
    assert mm.asarray(codes).numpy().tolist() == [0x38, 0xC0]
    with pytest.raises(ValueError, match="bytes of float8_e4m3fn"):
        mm.asarray(codes).astype("float32")
    with pytest.raises(ValueError, match="are float8_e8m0fnu; got float8_e4m3fn"):
        mm.from_blocks(codes[None], "fp8_e4m3", (1, 2), scales=codes[None])
    for unreadable in (torch.ones(2, device="meta"), torch.ones(2).to_sparse(), torch.ones(2) > 0):
        with pytest.raises(ValueError, match="silu: x"):
            mm.silu(unreadable)
    assert torch.from_dlpack(mm.asarray(np.arange(3)[::-1])).tolist() == [2, 1, 0]


def test_tensor_indexing_and_conversion(rng):
    source = normal(rng, 4, 5, 6)
    tensor = mm.asarray(source)
    for key in (1, -1, slice(1, 3), slice(3, 1), (slice(None), 2), (0, slice(1, None, 2), -2)):
        assert_same_bits(tensor[key].numpy(), source[key])
    assert [row.shape for row in tensor] == [(5, 6)] * len(tensor)
    assert_same_bits(tensor.astype("bf16").numpy(), source.astype(FLOATS["bfloat16"]))
    assert_same_bits(tensor.raw(), source.view(np.uint8))
    assert repr(tensor) == "Tensor(shape=(4, 5, 6), dtype='float32', device='cpu')"
    with pytest.raises(ValueError, match="dequantize"):
        mm.pack(tensor).numpy()
    with pytest.raises(ValueError, match="asarray: device: unknown device 'gpu'"):
        mm.asarray(source, device="gpu")


def test_copies_that_are_asked_for_share_nothing(rng):
    source = normal(rng, 4, 32)
    tensor = mm.asarray(source)
    exported = np.from_dlpack(OnlyDlpack(tensor, copy=True))
    for values in (copy.deepcopy(tensor).numpy(), exported):
        assert not np.shares_memory(values, source)
        assert_same_bits(values, source)
    assert_same_bits(mm.dequantize(copy.deepcopy(mm.pack(source))), source)


def test_bfloat16_reaches_numpy_without_torch():
    run_python("""
        import sys
        import numpy as np
        import moemesh as mm
        values = mm.asarray(np.array([1.00390625, 3], np.float32)).astype("bfloat16").numpy()
        assert values.dtype.name == "bfloat16" and values.tolist() == [1, 3]
        assert "torch" not in sys.modules
    """)


def test_trace_lists_dense_calls(rng):
    x = normal(rng, 2, 3)
    mm.add(x, x)
    with mm.trace() as outer:
        mm.silu(x)
        with mm.trace() as inner:
            mm.sum(x)
    mm.add(x, x)
    assert [event["op"] for event in outer.events] == ["silu", "sum"]
    (event,) = inner.events
    assert (event["backend"], event["fallback"], event["reshards"]) == ("cpu", False, [])
    assert outer.bytes_sent == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda a: mm.asarray(a[::-1]),
        lambda a: mm.asarray([a]),
        lambda a: mm.asarray(a, "ascend-sim"),
    ],
)
def test_copy_false_shares_memory_or_raises(make):
    array = np.arange(8, dtype=np.float32)
    tensor = make(array)
    with pytest.raises(BufferError, match="copy is False"):
        tensor.__dlpack__(copy=False)
    with pytest.raises(ValueError, match="copy is False"):
        tensor.__array__(copy=False)
    assert not np.shares_memory(np.from_dlpack(tensor), array)
    assert np.shares_memory(np.from_dlpack(OnlyDlpack(mm.asarray(array), copy=False)), array)
    assert np.shares_memory(mm.asarray(array).__array__(copy=False), array)
    with pytest.raises(ValueError, match="copy is False"):
        mm.asarray(array).__array__(np.float64, copy=False)


def test_what_dlpack_cannot_say_is_refused():
    frozen = mm.asarray(np.frombuffer(bytes(128), np.float32))
    with pytest.raises(BufferError, match="read-only"):
        frozen.__dlpack__()
    assert not np.from_dlpack(frozen).flags.writeable
    assert '"dltensor"' in repr(frozen.__dlpack__(copy=True))
    with pytest.raises(BufferError, match="dl_device"):
        frozen.__dlpack__(dl_device=(2, 0), copy=True)
    with pytest.raises(ValueError, match="stream must be None"):
        frozen.__dlpack__(stream=1, copy=True)
    with pytest.raises(BufferError, match="use dequantize"):
        mm.quantize(frozen, "q8_0").__dlpack__()
