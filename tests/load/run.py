"""Runs that are too long for CI: many mixed calls, failed allocations, and large T and E."""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import moemesh as mm

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))
import reference
from cases import assert_close, assert_same_bits, make_case, normal

THREADS = 4


def memory_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def refused(case):
    try:
        mm.moe_experts(*case._replace(ids=case.ids + 100))
    except ValueError:
        return np.zeros(0)
    raise AssertionError("a bad id went through")


def calls_of(rng, tokens, dtype):
    """Calls of many kinds, each with its result, which is first checked against the reference."""
    case = make_case(rng, (tokens, 64, 96, 4, 2), dtype, dtype)
    packed, listed = case.with_matrices(mm.pack), case.with_matrices(list)
    router = case.gate[0, :8]
    y = reference.experts(*case)
    logits = reference.f64(case.x) @ reference.f64(router).T
    calls = [
        (lambda: mm.moe_experts(*case), y),
        (lambda: mm.moe_experts(*packed), y),
        (lambda: mm.moe_experts(*listed), y),
        (lambda: mm.moe_experts(*case._replace(down=mm.pack(case.down))), y),
        (lambda: mm.submit_moe_experts(*packed).result(), y),
        (lambda: mm.moe_combine(mm.moe_expert_ffn(*packed.ffn_args), *case[1:3]), y),
        (lambda: mm.matmul(case.x, router, transpose_y=True), logits),
        (lambda: mm.softmax(case.x), reference.softmax(reference.f64(case.x))),
    ]
    for call, expected in calls:
        assert_close(call(), expected, dtype)
    ids = reference.routing(case.x, router, 2)[0].astype(np.int32)
    return [
        *((call, call()) for call, _ in calls),
        (lambda: mm.moe_routing_topk(case.x, router, 2)[0], ids),
        (partial(refused, case), np.zeros(0)),
    ]


def mixed_calls(rng, count):
    kinds = [(1, "float32"), (3, "bfloat16"), (8, "float16"), (40, "float32")]
    calls = [call for kind in kinds for call in calls_of(rng, *kind)]

    def work(choices):
        for choice in choices:
            call, expected = calls[choice]
            assert_same_bits(call(), expected)

    resident, start = [], time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(10):
            list(pool.map(work, rng.integers(len(calls), size=(THREADS, count // 10 // THREADS))))
            resident.append(memory_mb("VmRSS"))
    print(
        f"{count} calls from {THREADS} threads, all right, in {time.perf_counter() - start:.0f} s"
    )
    print("  resident MB after each tenth:", " ".join(f"{size:.1f}" for size in resident))
    assert resident[-1] - resident[1] < 8


def failed_allocations(rng):
    """Raises an address-space limit step by step, so that one allocation after another fails."""
    case = make_case(rng, (4096, 1024, 64, 4, 2), weight_dtype="float16")
    large = normal(rng, 4, 2048, 1024)
    calls = {
        "moe_experts": lambda: mm.moe_experts(*case),
        "moe_expert_ffn": lambda: mm.moe_expert_ffn(*case.ffn_args),
        "submit_moe_experts": lambda: mm.submit_moe_experts(*case).result(),
        "pack": lambda: mm.dequantize(mm.pack(large)),
    }
    usual = resource.getrlimit(resource.RLIMIT_AS)
    for name, call in calls.items():
        expected, result, failures = call(), None, 0
        while result is None:
            limit = int(memory_mb("VmSize") + failures) << 20
            resource.setrlimit(resource.RLIMIT_AS, (limit, usual[1]))
            try:
                result = call()
            except MemoryError:
                failures += 1
            finally:
                resource.setrlimit(resource.RLIMIT_AS, usual)
        assert failures > 0
        assert_same_bits(result, expected)
        print(f"{name}: MemoryError under {failures} limits, then the right result")


def cost_of_layer(rng, tokens, experts, sizes=(1024, 256, 4), repeats=3):
    """CPU seconds, and the peak memory of a call beyond its result."""
    hidden, width, top_k = sizes
    case = make_case(rng, (tokens, hidden, width, 1, 1), weight_dtype="bfloat16")
    case = case.with_matrices(lambda w: mm.pack(np.broadcast_to(w, (experts, *w.shape[1:]))))
    router = normal(rng, experts, hidden, deviation=hidden**-0.5)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, times = memory_mb("VmRSS"), []
    for _ in range(repeats):
        start = time.process_time()
        mm.moe_experts(case.x, *mm.moe_routing_topk(case.x, router, top_k), *case[3:])
        times.append(time.process_time() - start)
    return min(times), memory_mb("VmHWM") - before - case.x.nbytes / 2**20


def cost(rng, tokens, experts, *more):
    # In a new process, as the library keeps its scratch memory between calls.
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds, scratch = pool.apply(cost_of_layer, (rng, tokens, experts, *more))
    print(f"T={tokens} E={experts}: {seconds:.3f} CPU s, {scratch:.0f} MB of scratch")
    assert scratch < 256
    return seconds


def long_input_on_base(rng):
    short, long = (cost(rng, tokens, 16, (2048, 8192, 2), 1) for tokens in (4096, 32768))
    assert long < 1.5 * 8 * short


def ten_times(rng):
    usual = cost(rng, 2048, 32)
    for tokens, experts in [(20480, 32), (2048, 320), (20480, 320)]:
        seconds = cost(rng, tokens, experts)
        assert seconds < 1.5 * usual * (tokens / 2048 + experts / 32 - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=500_000)
    count = parser.parse_args().calls
    generator = np.random.default_rng(0)
    mixed_calls(generator, count)
    ten_times(generator)
    long_input_on_base(generator)
    failed_allocations(generator)
