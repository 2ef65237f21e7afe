"""Lowers a schedule's peak by keeping idle values in a scratch file.

A value is idle between one use and the next. At the peak, the pass takes those that stay idle the
longest for what they cost to move, which is Belady's rule (1966) with a price. It can go on until
the peak is one operation and its operands. Linear in the schedule for each peak that it visits.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from snugfit.graph import operations as ops
from snugfit.graph.io_traffic import Traffic
from snugfit.graph.operations import Operation
from snugfit.graph.values import View
from snugfit.planner.lifetimes import Timeline
from snugfit.planner.search.problem import Problem

_ROUND_SHARE = 0.03
# Long lifetimes leave holes in the arena that nothing fits. The last rounds only shorten those.
_LONGEST_GAPS = (64, 8, 1)


@dataclass(frozen=True)
class Spills:
    """A set of spills. Each of the `gaps` is a life, and the steps between which it is in the file.

    `level` falls with each further set, and equals the peak for as long as the peak falls too.
    """

    gaps: tuple[tuple[int, int, int], ...]
    peak_bytes: int
    level: int
    nanoseconds: int


def descend(
    problem: Problem, timeline: Timeline, workspaces: Mapping[int, int]
) -> Iterator[Spills]:
    """Yield no spills, then ever more, until the peak stops falling and then a little further."""
    table = np.array(list(_gaps(problem, timeline)), dtype=np.int64).reshape(-1, 4)
    lives, since, until, sizes = table.T
    prices = {size: _prices(problem, size) for size in set(sizes.tolist())}
    writing, reading = np.array([prices[size] for size in sizes.tolist()]).reshape(-1, 2).T
    live = timeline.live_bytes_with(workspaces)
    unused, written = np.ones(len(table), dtype=bool), np.zeros(len(timeline.value), dtype=bool)
    gaps: list[tuple[int, int, int]] = []
    nanoseconds, lowest = 0, None

    def take(gap: int) -> None:
        nonlocal nanoseconds
        nanoseconds += round(reading[gap] + writing[gap] * (not written[lives[gap]]))
        live[since[gap] + 1 : until[gap]] -= sizes[gap]
        unused[gap], written[lives[gap]] = False, True
        gaps.append((int(lives[gap]), int(since[gap]), int(until[gap])))

    while lowest is None or live.max() < lowest:
        lowest = int(live.max())
        yield Spills(tuple(gaps), lowest, lowest, nanoseconds)
        target = int(lowest * (1 - _ROUND_SHARE))
        while live[peak := int(live.argmax())] > target:
            idle = np.flatnonzero(unused & (since < peak) & (until > peak))
            costs = reading[idle] + writing[idle] * ~written[lives[idle]]
            ranking = np.argsort(costs / (sizes[idle] * (until - since)[idle]), kind="stable")
            for gap in idle[ranking].tolist():
                take(gap)
                if live[peak] <= target:
                    break
            target = max(target, int(live[peak]))
    for further, steps in enumerate(_LONGEST_GAPS, start=1):
        for gap in np.flatnonzero(unused & (until - since > steps)).tolist():
            take(gap)
        yield Spills(tuple(gaps), lowest, lowest - further, nanoseconds)


def _gaps(problem: Problem, timeline: Timeline) -> Iterator[tuple[int, int, int, int]]:
    for life, touches in enumerate(timeline.touches()):
        value = timeline.value[life]
        if (size := problem.size[value]) and problem.graph.values[value].tier is problem.graph.tier:
            yield from ((life, a, b, size) for a, b in pairwise(touches) if b - a > 1)


def _prices(problem: Problem, nbytes: int) -> tuple[float, float]:
    writing, reading = Traffic(0, nbytes, 1), Traffic(nbytes, 0, 1)
    return writing.seconds(problem.rates) * 1e9, reading.seconds(problem.rates) * 1e9


def with_spills(problem: Problem, timeline: Timeline, spills: Spills) -> tuple[Problem, list[int]]:
    """The problem with operations that write and read the scratch file, and the steps to run."""
    operations, added = problem.graph.operations, list[tuple[Operation, Traffic]]()
    before: dict[int, list[int]] = {}
    after: dict[int, list[int]] = {}
    offsets: dict[int, int] = {}
    end_bytes = 0

    def add(table: dict[int, list[int]], position: int, op: Operation, traffic: Traffic) -> None:
        table.setdefault(position, []).append(len(operations) + len(added))
        added.append((op, traffic))

    for life, since, until in sorted(spills.gaps, key=lambda gap: gap[1]):
        value, origin = timeline.value[life], operations[timeline.steps[timeline.start[life]]]
        whole = View.contiguous(value, "uint8", (problem.graph.values[value].nbytes,))
        if life not in offsets:
            offsets[life], end_bytes = end_bytes, end_bytes + problem.size[value]
            spill = origin.beside(ops.SPILL, (offsets[life], whole))
            add(after, since, spill, Traffic(0, int(whole.nbytes), 1))
        reload = origin.beside(ops.RELOAD, (offsets[life],), whole)
        add(before, until, reload, Traffic(int(whole.nbytes), 0, 1))

    steps = [
        index
        for position, step in enumerate(timeline.steps)
        for index in (*before.get(position, ()), step, *after.get(position, ()))
    ]
    return problem.extended(added), steps
