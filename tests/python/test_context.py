"""Contexts, signals, the interpreter's exit and running out of memory."""

import os
import signal
import threading
import time

import numpy as np
import pytest

import moemesh as mm
from cases import assert_same_bits, make_case, run_python
from model_files import write_folder


def settings():
    return mm.num_threads(), mm.exact_activations(), mm.batch_invariant()


def test_a_context_holds_for_its_block_and_its_thread():
    mm.set_num_threads(5)
    seen = []
    with mm.Context(threads=3, exact_activations=True) as outer:
        with mm.Context(batch_invariant=True), outer:
            assert settings() == (3, True, True)
        other = threading.Thread(target=lambda: seen.append(settings()))
        other.start()
        other.join()
        with pytest.raises(KeyError), mm.Context(exact_activations=False):
            assert settings() == (3, False, False)
            raise KeyError
        assert settings() == (3, True, False)
    assert seen == [settings()] == [(5, False, False)]


def test_generators_may_leave_their_contexts_in_any_order():
    def inside(**options):
        with mm.Context(**options):
            yield

    mm.set_num_threads(5)
    first, second = inside(threads=3), inside(batch_invariant=True)
    next(first), next(second), first.close()
    assert settings() == (5, False, True)
    second.close()
    with pytest.raises(RuntimeError, match="has not entered"):
        mm.Context().__exit__()


@pytest.mark.parametrize("wrong", [{"threads": -1}, {"threads": 2**40}, {"batch_invariant": "no"}])
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(ValueError, match=r"^Context: "):
        mm.Context(**wrong)


def test_direct_and_submitted_calls_follow_their_context(rng):
    case = make_case(rng).with_matrices(lambda w: mm.quantize(w, "q4_0"))
    rounded = mm.moe_experts(*case)
    with mm.Context(threads=3, exact_activations=True):
        exact = mm.moe_experts(*case)
        queue = [mm.submit_moe_experts(*case) for _ in range(20)]
    assert not np.array_equal(exact, rounded)
    assert_same_bits(queue[-1].result(), exact)
    mm.set_exact_activations(True)
    assert_same_bits(mm.moe_experts(*case), exact)


def test_a_forked_child_can_use_and_drop_a_context():
    run_python("""
        import os, numpy as np, moemesh as mm
        x, context = np.ones((300, 300), np.float32), mm.Context(threads=3)
        with context:
            mm.matmul(x, x)
            child = os.fork()
            assert (mm.matmul(x, x) == 300).all()
        del context
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)


def repeated(*shape, dtype=np.float32):
    return np.broadcast_to(np.ones((), dtype), shape)


def endless_experts():
    """Hours of work on next to no memory."""
    tokens, w = 1 << 22, repeated(1, 1 << 16, 1)
    ids = np.broadcast_to(np.int32(0), (tokens, 64))
    return repeated(tokens, 1), ids, repeated(tokens, 64), w, w, w.swapaxes(1, 2)


class Alarm(Exception):
    pass


@pytest.fixture
def alarm():
    """A handler that calls the library, and raises the third time."""
    heard = []

    def handler(*_):
        heard.append(mm.sum(np.ones(1 << 16, np.float32).reshape(4, -1), 1).sum())
        if len(heard) == 3:
            raise Alarm

    before = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    assert heard[:3] == [1 << 16] * 3


def drop_a_pending():
    mm.submit_moe_experts(*endless_experts())
    time.sleep(0)


def on_the_emulator():
    w = mm.asarray(np.ones((1, 3 * 2048, 2048), np.float16), "ascend-sim")
    x, ids = repeated(8192, 2048, dtype=np.float16), np.zeros((8192, 2), np.int32)
    mm.moe_experts(x, ids, repeated(8192, 2), *mm.split_expert_weights(w))


LONG_CALLS = {
    "experts": lambda: mm.moe_experts(*endless_experts()),
    "matmul": lambda: mm.matmul(repeated(4096, 1 << 20), repeated(1 << 20, 4096)),
    "routing": lambda: mm.moe_routing_topk(repeated(1 << 24, 4096), repeated(4096, 4096), 1),
    "sum": lambda: mm.sum(repeated(1 << 24, 1 << 20), 1),
    "dropped": drop_a_pending,
    "emulator": on_the_emulator,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", LONG_CALLS)
def test_a_signal_stops_a_long_call(rng, alarm, call, threads):
    with pytest.raises(Alarm), mm.Context(threads=threads):
        LONG_CALLS[call]()
    case = make_case(rng)
    assert_same_bits(mm.submit_moe_experts(*case).result(), mm.moe_experts(*case))


def test_other_threads_run_while_a_pending_is_dropped():
    def interrupt(*_):
        raise Alarm

    before = signal.signal(signal.SIGUSR1, interrupt)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(Alarm):
        drop_a_pending()
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize(
    "work",
    [
        "mm.pack(np.broadcast_to(np.ones((1024, 1024), np.float32), (64, 1024, 1024)))",
        "mm.MoeLayer.load(os.environ['MODEL'], progress=lambda *_: time.sleep(0.001))",
        "mm.silu(Slow())",
        "mm.topk(w, Slow())",
        "mm.submit_moe_experts(w[0], w[0].astype('i4') - 1, w[0], w, w, w)",
        "mm.Context(threads=3).__enter__(); mm.matmul(w, w)",
    ],
)
def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_inside(tmp_path, work):
    shapes = {"gate.weight": (2, 32), "experts.gate_up_proj": (2, 64, 32)}
    shapes["experts.down_proj"] = (2, 32, 32)
    tensors = {f"model.layers.0.mlp.{name}": np.ones(size, "f4") for name, size in shapes.items()}
    write_folder(tmp_path, {"model_type": "qwen3_moe", "num_experts_per_tok": 1}, tensors)
    code = f"""
        import os, sys, threading, time, numpy as np, moemesh as mm
        w = np.ones((1, 128, 128), np.float32)

        class Slow:
            def __dlpack__(self, **options):
                return time.sleep(0.001) or w.__dlpack__(**options)

            def __index__(self):
                return time.sleep(0.001) or 1

        class SlowTeardown:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def loop():
            while True:
                {work}
                worked.set()

        sys.slow_teardown, worked = SlowTeardown(), threading.Event()
        threading.Thread(target=loop, daemon=True).start()
        assert worked.wait(60)
    """
    run_python(code, MODEL=str(tmp_path))


@pytest.mark.parametrize("call", ["mm.moe_experts(*case)", "mm.submit_moe_experts(*case).result()"])
def test_a_thread_that_starts_without_memory_ends_nothing(call):
    run_python(f"""
        import os, resource, warnings, numpy as np, moemesh as mm
        from cases import make_case
        warnings.simplefilter("ignore")
        case = make_case(np.random.default_rng(0), (64, 256, 256, 2, 1))
        mm.set_num_threads(1)
        expected = mm.moe_experts(*case)
        stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
        stack = 2 << 20 if stack == resource.RLIM_INFINITY else stack
        for spare in [base + more for base in (0, 4 << 20) for more in range(0, 160 << 10, 8192)]:
            if (child := os.fork()) == 0:
                mm.set_num_threads(2)
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + stack + spare, -1))
                try:
                    os._exit(int({call}.tobytes() != expected.tobytes()))
                except MemoryError:
                    os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, spare
    """)


def test_a_failed_allocation_says_what_and_how_much():
    with pytest.raises(MemoryError, match=r"^silu: .*\(4.0 PiB\) for float32 \[33554432, 33554432"):
        mm.silu(repeated(1 << 25, 1 << 25))
    with pytest.raises(MemoryError, match=r"^topk: .*\(4.0 PiB\) for scratch memory"):
        mm.topk(repeated(1 << 50), 1)
