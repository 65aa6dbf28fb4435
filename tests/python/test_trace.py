"""What a trace records of each call, and its file."""

import json
import threading
import time

import numpy as np
import pytest

import moemesh as mm
from cases import make_case
from installed import COMMAND, run


def test_events_lie_in_order_within_the_time_of_their_calls(rng):
    case = make_case(rng, (9, 64, 96, 4, 2))
    before = time.time()
    with mm.trace() as trace:
        mm.silu(mm.moe_experts(*case))
    after = time.time()
    edges = [edge for e in trace.events for edge in (e["start"], e["start"] + e["seconds"])]
    microseconds = np.round(1e6 * (np.array([before, *edges, after]) - before))
    assert len(edges) == 4 and (np.diff(microseconds) >= -1).all()
    assert all(event["seconds"] > 0 for event in trace.events)


def test_each_experts_tokens_are_counted_and_saved(rng, tmp_path):
    case = make_case(rng, (9, 64, 96, 5, 2))
    ids = case.ids.copy()
    ids[ids == 4] = -1
    with mm.trace() as trace:
        mm.silu(mm.moe_experts(*case._replace(ids=ids)))
    counts = np.bincount(ids[ids >= 0], minlength=5).tolist()
    assert [event["expert_tokens"] for event in trace.events] == [counts, []]

    trace.save(tmp_path / "trace.json")
    experts, silu = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert (experts["name"], experts["ph"], silu["name"]) == ("moe_experts", "X", "silu")
    assert experts["args"]["expert_tokens"] == counts
    assert experts["tid"] == threading.get_native_id()
    assert experts["dur"] == pytest.approx(1e6 * trace.events[0]["seconds"])
    with pytest.raises(OSError, match="missing"):
        trace.save(tmp_path / "missing" / "trace.json")


def test_the_command_saves_a_trace(tmp_path):
    run(COMMAND, "run", "--shape", "small", "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (experts,) = (event for event in events if event["name"] == "moe_experts")
    assert sum(experts["args"]["expert_tokens"]) == 8 * 2
