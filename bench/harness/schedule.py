"""The stages that MOEMESH_PROFILE records, and how workers would run them."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median


@dataclass
class Stage:
    op: str
    kind: str  # "brief", "shared", or "fetched" if waiting workers prefetch its weights
    needed_by: list[int]
    tasks: list[float]  # microseconds

    @property
    def is_brief(self) -> bool:
        return self.kind == "brief" or (self.kind == "shared" and len(self.tasks) < 2)


@dataclass(frozen=True)
class Machine:
    """Times are in microseconds."""

    workers: int
    saturating: float  # so many cores together read all that the memory gives
    hand_over: float  # from one core to the others
    atomic: float  # one contended addition
    cache_time: float  # in which one core reads as much as it prefetches at most


@dataclass
class Run:
    host: float  # microseconds since the run before
    stages: list[Stage] = field(default_factory=list)


def parse(text: str) -> list[Run]:
    runs: list[Run] = []
    for line in text.splitlines():
        kind, *fields = line.split("\t")
        if kind == "run":
            runs.append(Run(int(fields[0]) / 1e3))
        else:
            op, sharing, later, times = fields
            tasks = [int(nanoseconds) / 1e3 for nanoseconds in times.split()]
            runs[-1].stages.append(Stage(op, sharing, [*map(int, later.split())], tasks))
    return runs


def typical(runs: Sequence[Run]) -> Run:
    """The median of each task, over runs of one schedule."""
    stages = []
    for same in zip(*(run.stages for run in runs), strict=True):
        alike = (stage.tasks for stage in same if len(stage.tasks) == len(same[0].tasks))
        stages.append(replace(same[0], tasks=[*map(median, zip(*alike, strict=True))]))
    return Run(median(run.host for run in runs), stages)


def typical_token(runs: Sequence[Run], tokens: int) -> list[Run]:
    """Of the last ones. No other run of a token has the ops of its last, which gives the logits."""
    ops = [[stage.op for stage in run.stages] for run in runs]
    size = ops[-2::-1].index(ops[-1]) + 1
    return [typical(runs[place - size * tokens :: size]) for place in range(size)]


def longest_chain(stages: Sequence[Stage]) -> int:
    """In stages that are shared out."""
    before = [0] * len(stages)
    for number, stage in enumerate(stages):
        before[number] += not stage.is_brief
        for later in stage.needed_by:
            before[later] = max(before[later], before[number])
    return max(before)


def play(stages: Sequence[Stage], machine: Machine) -> float:
    """When the last stage ends, under the rules of src/workers/region.cpp. A shared stage must be
    handed over to the workers, and so must its end. Its tasks are dealt out one by one, and it ends
    no sooner than the memory has served them all."""
    unmet = [0] * len(stages)
    for stage in stages:
        for later in stage.needed_by:
            unmet[later] += 1
    start = [0.0] * len(stages)
    ready = [(0.0, number) for number, needs in enumerate(unmet) if needs == 0]
    free = [0.0] * machine.workers
    last = memory_free = 0.0
    while ready:
        now, number = heapq.heappop(ready)
        stage = stages[number]
        delay, dealing = (0.0, 0.0) if stage.is_brief else (machine.hand_over, machine.atomic)
        end, dealt = now, now + delay
        early = min(len(stage.tasks), machine.workers) if stage.kind == "fetched" else 0
        for index, task in enumerate([sum(stage.tasks)] if stage.is_brief else stage.tasks):
            dealt = max(free[0], dealt) + (dealing if index >= early else 0)
            heapq.heapreplace(free, dealt + task)
            end = max(end, dealt + task + delay)
        if not stage.is_brief:
            ahead = sum(min(task, machine.cache_time) for task in stage.tasks[:early])
            begin = max(memory_free, now + delay - ahead / machine.saturating)
            memory_free = begin + sum(stage.tasks) / machine.saturating
            end = max(end, memory_free + delay)
        last = max(last, end)
        brief = [later for later in stage.needed_by if stages[later].is_brief]
        for later in stage.needed_by:
            start[later] = max(start[later], end + (machine.hand_over if later in brief[1:] else 0))
            unmet[later] -= 1
            if unmet[later] == 0:
                heapq.heappush(ready, (start[later], later))
    return last
