"""mm.compile. The C++ tests hold random programs to the bits of their eager calls."""

import gc
import os
import signal
import threading
import weakref
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moemesh as mm
from cases import require
from installed import write_example

Pair = namedtuple("Pair", "first second")


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def counting(block):
    """The compiled block, and a list that grows whenever the block itself runs."""
    runs = []

    def counted(*args, **kwargs):
        runs.append(1)
        return block(*args, **kwargs)

    return mm.compile(counted), runs


@pytest.mark.parametrize("kind", ["numpy", "tensor", "torch"])
def test_a_layer_gives_the_bits_and_kinds_of_its_eager_calls(rng, kind):
    convert = {"numpy": np.asarray, "tensor": mm.asarray}.get(kind) or require("torch").from_numpy
    router, w = floats(rng, 4, 64), mm.pack(mm.quantize(floats(rng, 4, 64, 64), "q4_0"))

    def block(w, x):
        normed = mm.rms_norm(x[:, ::2])
        ids, weights = mm.moe_routing_topk(normed, router, 2)
        return mm.add(x[:, 1::2], mm.moe_experts(normed, ids, weights, w, w, w)), ids

    step, runs = counting(block)
    inputs = [convert(floats(rng, tokens, 128)) for tokens in (5, 5, 0, 5)]
    for x, results in zip(inputs, [step(w, x) for x in inputs], strict=True):
        for got, expected in zip(results, block(w, x), strict=True):
            assert type(got) is type(expected)
            assert_array_equal(np.asarray(got), np.asarray(expected), strict=True)
    assert len(runs) == 2


def test_a_loaded_layer_and_another_compiled_block_join_the_program(tmp_path):
    example = write_example(tmp_path)
    layer, x = mm.MoeLayer.load(example / "MODEL", layer=0), np.load(example / "x.npy")
    inner = mm.compile(mm.silu)
    step = mm.compile(lambda x: layer(inner(x)))
    with mm.trace() as trace:
        results = [step(x), step(-x)]
    assert [event["op"] for event in trace.events] == ["program"] * 2
    assert_array_equal(results, [layer(mm.silu(x)), layer(mm.silu(-x))])


def test_arguments_and_results_may_be_nested(rng):
    @mm.compile
    def block(pair, *, extra):
        """Its own words."""
        total = mm.add(pair.first, extra["parts"])
        return {"sum": Pair(total, [pair.second, None]), "rows": total.shape[0], "zero": -0.0}

    x, y, z = floats(rng, 3, 2, 4)
    for _ in range(2):
        result = block(Pair(x, y), extra={"parts": list(z)})
        assert_array_equal(result["sum"].first, x + z)
        assert result["sum"].second[0] is y and result["sum"].second[1] is None
        assert (result["rows"], str(result["zero"])) == (2, "-0.0")
        x, y, z = y, z, x
    assert block.__doc__ == "Its own words."


def test_any_other_argument_is_part_of_the_program(rng):
    step, runs = counting(mm.multiply)
    x = floats(rng, 4)
    for factor in (2.0, 3.0, 2.0, 0.0, -0.0, float("nan"), float("nan")):
        assert step(x, factor).tobytes() == mm.multiply(x, factor).tobytes()
    assert len(runs) == 5
    with pytest.raises(mm.ArgumentTypeError, match="hashable"):
        step(x, {2.0})


def test_operators_mean_what_they_do_for_the_arrays(rng):
    def block(x, cache):
        cache += x.T
        cache *= 0.5
        return (1 - x) / 3 * -cache.mT + np.ones(2, np.float32)

    x, cache = floats(rng, 4, 2), floats(rng, 2, 4)
    eager_cache, step = cache.copy(), mm.compile(block)
    for _ in range(2):
        assert_array_equal(step(x, cache), block(x, eager_cache))
        assert_array_equal(cache, eager_cache)
    with pytest.raises(ValueError, match="one dtype"):
        step(x.astype(np.float16), cache)
    cache.flags.writeable = False
    with pytest.raises(ValueError, match="must be writable"):
        step(x, cache)


@pytest.mark.parametrize(
    "block",
    [
        lambda x: np.asarray(x),
        lambda x: x if mm.sum(x) else None,
        lambda x: x == 0,
        lambda x: mm.quantize(x, "q8_0"),
        lambda x: mm.silu(x, out=np.empty((2, 32), np.float32)),
        lambda x: mm.submit_moe_experts(x, np.zeros((2, 1), np.int32), x[:, :1], None, [x], [x.T]),
    ],
)
def test_what_would_happen_only_once_is_refused(rng, block):
    with pytest.raises(ValueError, match="record"):
        mm.compile(block)(floats(rng, 2, 32))
    assert mm.add(1, 2) == 3


def test_a_bad_block_gets_the_eager_error(rng):
    def block(x):
        return mm.matmul(mm.silu(x), x)

    errors = []
    for call in (block, mm.compile(block)):
        with pytest.raises(ValueError) as caught:
            call(floats(rng, 2, 3))
        errors.append(str(caught.value))
    assert errors[0] == errors[1]
    with pytest.raises(ZeroDivisionError):
        mm.compile(lambda x: 1 / 0)(floats(rng, 2))


def test_only_constants_are_kept_alive_and_only_with_the_block(rng):
    x, constant = floats(rng, 8), floats(rng, 8)
    step = mm.compile(lambda x, constant=constant: mm.add(x, constant))
    step(x)
    constant[:] = 1
    assert_array_equal(step(x), x + 1)
    x, constant = weakref.ref(x), weakref.ref(constant)
    assert x() is None and constant() is not None
    del step
    gc.collect()
    assert constant() is None


@pytest.mark.parametrize("trained", ["argument", "constant"])
def test_torch_gets_its_gradients(rng, trained):
    torch = require("torch")
    x, w = torch.from_numpy(floats(rng, 2, 3, 3))
    leaf = (x if trained == "argument" else w).requires_grad_()
    step = mm.compile(lambda x: mm.silu(mm.matmul(x, w)))
    with torch.no_grad():
        assert not step(x).requires_grad
    (expected,) = torch.autograd.grad(torch.nn.functional.silu(x @ w).sum(), leaf)
    torch.testing.assert_close(torch.autograd.grad(step(x).sum(), leaf)[0], expected)


def test_ctrl_c_ends_a_run(rng, request):
    # A shell starts its background jobs with the signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))

    def block(x, counter, steps):
        for _ in range(steps):
            x = mm.rms_norm(mm.matmul(x, x))
            mm.add(counter, mm.multiply(x[0, 0], 0) + 1, out=counter)

    step, x, counter = mm.compile(block), floats(rng, 1024, 1024), np.zeros((), np.float32)
    has_ended = threading.Event()

    def interrupt_once_it_runs():
        while counter == 0 and not has_ended.wait(0.001):
            pass
        os.kill(os.getpid(), signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt_once_it_runs).start()
        step(x, counter, 1000)
    has_ended.set()
    assert 0 < counter < 1000
    counter[...] = 0
    step(x, counter, 2)
    assert counter == 2
