"""Thread counts, concurrent callers, fork, and calls in the background."""

import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moemesh as mm
from cases import FLOATS, assert_same_bits, make_case, normal, require, run_python

BUSY = (200, 256, 512, 4, 2)


@pytest.mark.parametrize("arrange", [np.asarray, np.asfortranarray, mm.pack])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_thread_count_changes_no_bit(rng, arrange, dtype, tokens):
    case = make_case(rng, (tokens, 300, 270, 3, 2), dtype, dtype)
    router = arrange(case.gate[0])
    case = case.with_matrices(arrange)

    def results(threads):
        mm.set_num_threads(threads)
        expert_out = mm.moe_expert_ffn(*case.ffn_args)
        return [
            *mm.moe_routing_topk(case.x, router, 4),
            expert_out,
            mm.moe_combine(expert_out, case.ids, case.weights),
            mm.moe_experts(*case),
            mm.matmul(case.x, router, transpose_y=True),
            mm.sum(expert_out, 0),
            mm.softmax(expert_out),
        ]

    expected = results(1)
    for threads in (2, 3, 7):
        for actual, single in zip(results(threads), expected, strict=True):
            assert_same_bits(actual, single)


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("hidden", [1536, 1555])
def test_threads_that_share_a_token_by_column_change_no_bit(rng, tokens, hidden):
    case = make_case(rng, (tokens, hidden, 32, 6, 5))
    case.ids[0, 1] = -1

    def results(threads):
        mm.set_num_threads(threads)
        routed = mm.moe_routing_topk(case.x, case.gate[0], 4)
        return [*routed, mm.moe_expert_ffn(*case.ffn_args), mm.moe_experts(*case)]

    for actual, single in zip(results(7), results(1), strict=True):
        assert_same_bits(actual, single)


def test_thread_settings():
    assert 1 <= mm.num_threads() <= len(os.sched_getaffinity(0))
    mm.set_num_threads(3)
    assert mm.num_threads() == 3
    for wrong in (-1, 2**32 + 1, 1.5, None):
        with pytest.raises(ValueError, match="set_num_threads"):
            mm.set_num_threads(wrong)
    mm.set_batch_invariant(np.True_)
    assert mm.batch_invariant()


def test_concurrent_callers_get_their_own_results_and_traces(rng):
    cases = [make_case(rng, (tokens, 64, 96, 4, 2)) for tokens in (1, 7, 40, 130)]
    expected = [mm.moe_experts(*case) for case in cases]

    def call_repeatedly(case, alone):
        with mm.trace() as trace:
            for _ in range(25):
                assert_same_bits(mm.moe_experts(*case), alone)
                with pytest.raises(ValueError):
                    mm.moe_experts(*case._replace(ids=case.ids + 4))
        return len(trace.events)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call_repeatedly, cases, expected)) == [25] * 4


def test_other_python_threads_run_during_a_call(rng):
    case = make_case(rng, BUSY)
    wanted, ran = threading.Event(), threading.Event()
    other = threading.Thread(target=lambda: wanted.wait() and ran.set())
    interval = sys.getswitchinterval()
    # With no forced switches, the other thread can run only where the GIL is given up.
    sys.setswitchinterval(1000)
    try:
        other.start()
        wanted.set()
        assert any(mm.moe_experts(*case) is not None and ran.is_set() for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_forked_child_can_call():
    run_python("""
        import os, signal, threading
        import numpy as np
        import moemesh as mm
        from cases import make_case

        mm.set_num_threads(3)
        case = make_case(np.random.default_rng(0), (60, 128, 256, 4, 2))
        expected = mm.submit_moe_experts(*case).result()

        def keep_calling():
            while not stop.is_set():
                mm.moe_experts(*case)

        stop = threading.Event()
        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(10):
            child = os.fork()
            if child == 0:
                signal.alarm(60)
                results = mm.moe_experts(*case), mm.submit_moe_experts(*case).result()
                os._exit(0 if all((y == expected).all() for y in results) else 1)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


def test_threads_follow_affinity_and_sleep_when_idle():
    run_python("""
        import os, time
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import numpy as np
        import moemesh as mm
        from cases import make_case

        case = make_case(np.random.default_rng(0), (60, 128, 256, 4, 2))
        threads_before = len(os.listdir("/proc/self/task"))
        mm.moe_experts(*case)
        assert mm.num_threads() == 1 and len(os.listdir("/proc/self/task")) == threads_before

        mm.set_num_threads(3)
        mm.moe_experts(*case)
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.03
    """)


def test_torch_may_be_imported_later():
    require("torch")
    run_python("""
        import numpy as np
        import moemesh as mm

        x = np.ones((256, 256), np.float32)
        product = mm.matmul(x, x)
        import torch
        x = torch.from_numpy(x)
        assert torch.equal(mm.matmul(x, x), x @ x) and (product == 256).all()
    """)


def test_submitted_calls_give_the_bits_of_direct_ones(rng):
    cases = [make_case(rng, (tokens, 64, 96, 4, 2)) for tokens in (130, 1, 7)]
    bias = normal(rng, 4, 64)
    with mm.trace() as trace:
        calls = [mm.submit_moe_experts(*case, down_bias=bias) for case in cases]
        calls[-1].result()
    assert all(call.done() for call in calls)
    assert [event["op"] for event in trace.events] == ["moe_experts"] * 3
    for call, case in zip(calls, cases, strict=True):
        assert_same_bits(call.result(), mm.moe_experts(*case, down_bias=bias))


def test_a_submitted_calls_error_comes_with_its_result(rng):
    case = make_case(rng)
    failed = mm.submit_moe_experts(*case._replace(ids=case.ids + 4))
    fine = mm.submit_moe_experts(*case._replace(x=mm.asarray(case.x)))
    for _ in range(2):
        with pytest.raises(ValueError, match="moe_experts"):
            failed.result()
    assert isinstance(fine.result(timeout=60), mm.Tensor)


def test_a_result_can_be_collected_after_a_timeout(rng):
    case = make_case(rng, BUSY)
    with pytest.raises(TimeoutError):
        for _ in range(1000):
            call = mm.submit_moe_experts(*case)
            call.result(timeout=0)
    assert_same_bits(call.result(), mm.moe_experts(*case))


def test_a_submitted_call_holds_its_inputs_until_it_is_dropped(rng):
    case = make_case(rng, BUSY)
    alive = weakref.ref(case.up)
    call = mm.submit_moe_experts(*case)
    del case
    assert alive() is not None
    del call
    assert alive() is None


def test_the_interpreter_exits_cleanly_with_calls_in_flight():
    run_python("""
        import threading
        import numpy as np
        import moemesh as mm
        from cases import make_case

        def keep_calling():
            while True:
                mm.moe_experts(*case.tokens(slice(1)))

        case = make_case(np.random.default_rng(0), (200, 256, 512, 4, 2))
        threading.Thread(target=keep_calling, daemon=True).start()
        calls = [mm.submit_moe_experts(*case) for _ in range(20)]
    """)
