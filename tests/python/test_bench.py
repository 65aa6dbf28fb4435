"""The rounds, the data file and the report of bench/, on made-up times."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "bench"))
from harness import data, schedule, tables

from moemesh._timing.rounds import alternate


def row(times, **changes):
    case = {"cpu": "A, B", "isa": "avx2", "threads": 2, "mode": "speed", "shape": "tiny"}
    case |= {"format": "q4_k", "skew": 0.0, "input": "gaussian", "tokens": 1}
    results = {
        name: {"version": "", "setting": "", "ms": ms, "ms_q1": ms, "ms_q3": ms}
        for name, ms in times.items()
    }
    return case | changes | {"results": results}


def cells(title, *rows):
    lines = tables.report(list(rows), in_full=False).splitlines()
    (line,) = (line for line in lines if line.startswith(f"| {title} |"))
    return line.strip("| ").split(" | ")[1:]


def test_each_round_starts_with_the_next_contender():
    order = []
    turns = {name: lambda n, name=name: order.append(name) or n for name in "abc"}
    assert alternate(turns, rounds=3) == {name: [0, 1, 2] for name in "abc"}
    assert "".join(order) == "abc" + "bca" + "cab"


@pytest.mark.parametrize("other", [{"cpu": "C"}, {"isa": "avx512"}, {"skew": 1.0}, {"tokens": 8}])
def test_a_run_replaces_its_own_cases_whole(other, tmp_path):
    path = tmp_path / "rows.csv"
    kept, new = row({"packed": 1.0}, **other), row({"packed": 3.0}, roofline_ms=0.5)
    data.update(path, [row({"packed": 1.0, "ik": 2.0}), kept])
    data.update(path, [new])
    assert data.read(path) == [new, kept]


def test_a_peer_has_its_better_setting_in_each_row():
    rows = [
        row({"packed": 1, "in-place": 2, "ik": 2, "ik-in-place": 8}),
        row({"packed": 1, "in-place": 2, "ik": 32, "ik-in-place": 8}, tokens=8),
        row({"packed": 1, "ik": 1}, format="q8_0"),
        row({"packed": 1, "ik": 100}, skew=1.0),
    ]
    assert cells("moemesh over ik_llama.cpp", *rows) == ["2.00x (q8_0 1.00x)"]
    assert cells("the same, for tiny, skew 1 (q4_k)", *rows) == ["100.00x"]
    assert cells("moemesh in place over ik_llama.cpp", *rows) == ["2.00x"]
    assert cells("moemesh in place over ik_llama.cpp in place", *rows) == ["4.00x"]


def test_a_share_above_the_roofline_enters_no_mean():
    good = row({"packed": 2}, bandwidth_ms=0.5, roofline_ms=1)
    bad = row({"packed": 2}, bandwidth_ms=1.5, roofline_ms=2.1, tokens=8)
    assert cells("moemesh, share of the roofline", good, bad) == ["50%"]
    assert cells("moemesh, share of the bandwidth", good, bad) == ["25%"]
    assert "| mismeasured |" in tables.report([good, bad], in_full=True)


def test_the_worst_lost_row_is_named():
    rows = [row({"packed": 4, "ik": 9, "ggml": ms}, tokens=ms) for ms in (2, 3, 5)]
    assert cells("moemesh", *rows) == ["q4_k", "2 of 3", "tiny, T = 2", "0.50x", "ggml"]


def test_a_schedule_is_played_by_its_longest_chain_and_its_memory():
    lines = ["run\t0", "stage\tnorm\tbrief\t1 2\t1000 2000"]
    lines += ["stage\tq\tfetched\t3\t8000 8000 8000", "stage\tk\tshared\t3\t2000 2000"]
    lines += ["stage\tattention\tshared\t\t3000 2000"]
    stages = schedule.parse("\n".join(lines))[0].stages

    def play(workers, saturating=1e9, hand_over=0, atomic=0, cache_time=0):
        machine = schedule.Machine(workers, saturating, hand_over, atomic, cache_time)
        return schedule.play(stages, machine)

    assert schedule.longest_chain(stages) == 2
    assert [play(workers) for workers in (1, 2, 4)] == [36, 22, 14]
    assert play(4, hand_over=1, atomic=0.5) == 18.5
    assert [play(4, saturating=2, cache_time=time) for time in (0, 2)] == [20, 17]
