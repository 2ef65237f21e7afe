"""Lowers a schedule's peak by dropping, at the peak, whatever is cheapest to bring back.

A cut minimises the bytes kept for the backward pass, which is not the peak, and it recomputes
nothing twice. This pass has neither limit. It is Dynamic Tensor Rematerialization (Kirisame et
al., 2021) with the future known. Each round takes a few percent off, in time linear in the
schedule for each peak that it visits.
"""

import heapq
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from snugfit.planner.lifetimes import Timeline, lay_out
from snugfit.planner.search.problem import Problem

_ROUND_SHARE = 0.04
_LONGEST_CHAIN = 96
_PEAKS_IN_A_ROUND = 96
_PATIENCE_ROUNDS = 4
# An input of a recomputation is kept for it if it is at most this share of what is dropped.
_KEPT_SHARE, _KEPT_SHARES = 1 / 8, (0, 1 / 2, 1, math.inf)
_LONGEST_EXPLORED = 64
_EXPLORING_WORK = 120_000
_NORM = 8


def descend(
    problem: Problem, order: list[int], workspaces: Mapping[int, int]
) -> Iterator[tuple[list[int], Timeline]]:
    """Yield the given order, then orders with ever lower peaks, until the peak stops falling."""
    lowest, idle_rounds = math.inf, 0
    while idle_rounds < _PATIENCE_ROUNDS:
        timeline = lay_out(problem, order)
        lowering = _Round(problem, timeline, workspaces)
        idle_rounds += 1
        if lowering.peak_bytes < lowest:
            lowest, idle_rounds = lowering.peak_bytes, 0
            yield order, timeline
        if not lowering.choose():
            return
        order = lowering.order()


def explore(
    problem: Problem, start: list[int], workspaces: Mapping[int, int]
) -> Iterator[tuple[list[int], Timeline]]:
    """Yield ever smaller orders, by Pareto local search over single drops and their undoing.

    A descent is greedy. Among thousands of values its mistakes are small, but among a few dozen one
    can cost a tenth of the step. This search does a fixed amount of work, so it takes only short
    orders.
    """
    if len(start) > _LONGEST_EXPLORED:
        return
    queue, seen, work = [(0, start)], {tuple(start)}, 0
    front: list[tuple[int, int, float, list[int]]] = []
    while queue and work < _EXPLORING_WORK:
        nanoseconds, order = heapq.heappop(queue)
        timeline = lay_out(problem, order)
        live, work = timeline.live_bytes_with(workspaces), work + len(order)
        # A drop that only lowers one of several peaks is progress too, and this norm shows it.
        peak_bytes, height = int(live.max()), float(np.linalg.norm(live.astype(float), _NORM))
        if any(n <= nanoseconds and p <= peak_bytes and h <= height for n, p, h, _ in front):
            continue
        front.append((nanoseconds, peak_bytes, height, order))
        for other in _Round(problem, timeline, workspaces).neighbours():
            work += len(order)
            if tuple(other) not in seen:
                seen.add(tuple(other))
                heapq.heappush(queue, (problem.time_of(other), other))
    lowest = math.inf
    for _, peak_bytes, _, order in sorted(front):
        if peak_bytes < lowest:
            lowest = peak_bytes
            yield order, lay_out(problem, order)


@dataclass
class _Drop:
    """Let `life` die at `since`, and run `chain` just before its next use, at `until`."""

    life: int
    since: int
    until: int
    gain_bytes: int
    nanoseconds: int = 0
    chain: set[int] = field(default_factory=set)
    needs: set[int] = field(default_factory=set)
    hoisted: list[int] = field(default_factory=list)

    @property
    def price(self) -> float:
        return (self.nanoseconds + 1) / (self.gain_bytes * math.sqrt(self.until - self.since))


class _Round:
    def __init__(self, problem: Problem, timeline: Timeline, workspaces: Mapping[int, int]) -> None:
        self._problem, self._timeline = problem, timeline
        self._live = timeline.live_bytes_with(workspaces)
        self.peak_bytes = int(self._live.max())
        self._target = self.peak_bytes * (1 - _ROUND_SHARE)
        self._start, self._end = np.array(timeline.start), np.array(timeline.end)
        self._touches = timeline.touches()
        self._runs: dict[int, list[int]] = {}
        for position, operation in enumerate(timeline.steps):
            self._runs.setdefault(operation, []).append(position)
        self._drops: dict[int, _Drop] = {}
        self._needed: set[int] = set()

    def choose(self) -> bool:
        """Pick this round's drops. False if there are none."""
        for _ in range(_PEAKS_IN_A_ROUND):
            peak = int(self._live.argmax())
            if self._live[peak] <= self._target:
                break
            for drop in sorted(self._options(peak, _KEPT_SHARE), key=lambda option: option.price):
                # Drops that depend on each other wait for the next round, to be priced anew.
                if drop.life not in self._needed and drop.needs.isdisjoint(self._drops):
                    self._take(drop)
                    if self._live[peak] <= self._target:
                        break
            self._target = max(self._target, self._live[peak])
        return bool(self._drops)

    def neighbours(self) -> Iterator[list[int]]:
        """The orders that make one drop at the peak, or leave out one recomputation."""
        for runs in self._runs.values():
            yield from (self._order_with([], position) for position in runs[1:])
        peak = int(self._live.argmax())
        drops = (drop for share in _KEPT_SHARES for drop in self._options(peak, share))
        for drop in {(d.life, frozenset(d.chain)): d for d in drops}.values():
            yield self._order_with([drop])

    def order(self) -> list[int]:
        return self._order_with(list(self._drops.values()))

    def _options(self, peak: int, kept_share: float) -> Iterator[_Drop]:
        lives = np.flatnonzero((self._start < peak) & (self._end > peak)).tolist()
        return filter(None, (self._consider(life, peak, kept_share) for life in lives))

    def _order_with(self, drops: list[_Drop], left_out: int = -1) -> list[int]:
        problem = self._problem
        inserted: dict[int, set[int]] = {}
        for drop in drops:
            inserted.setdefault(drop.until, set()).update(drop.chain)
        hoisted = {position for drop in drops for position in drop.hoisted} | {left_out}
        # The loop runs backwards, to leave out the recomputations that nothing reads any more.
        wanted = {value for consumer in problem.consumers for value in problem.reads[consumer]}
        order = []
        for position in reversed(range(len(self._timeline.steps))):
            step = self._timeline.steps[position]
            runs = [(op, False) for op in sorted(inserted.get(position, ()), reverse=True)]
            if step not in problem.consumers and position not in hoisted:
                runs.insert(0, (step, self._runs[step][0] == position))
            for operation, is_first in runs:
                if is_first or not wanted.isdisjoint(problem.makes[operation]):
                    wanted.difference_update(problem.makes[operation])
                    wanted.update(problem.reads[operation])
                    order.append(operation)
        return order[::-1]

    def _consider(self, life: int, peak: int, kept_share: float) -> _Drop | None:
        problem, timeline = self._problem, self._timeline
        value, touches = timeline.value[life], self._touches[life]
        producer, size = problem.producer[value], problem.size[value]
        after = bisect_left(touches, peak)
        since, until = touches[after - 1], touches[after]
        if (
            not (size and problem.repeatable[producer])
            or until == peak
            or life in self._drops
            or timeline.steps[until] in problem.consumers
        ):
            return None
        drop = _Drop(life, since, until, size, problem.nanoseconds[producer], {producer})
        stack, largest_bytes = [producer], 0
        while stack:
            for needed in problem.reads[stack.pop()]:
                source = problem.producer[needed]
                if source not in drop.chain and self._obtain(drop, needed, peak, size * kept_share):
                    drop.chain.add(source)
                    stack.append(source)
                    largest_bytes = max(largest_bytes, problem.size[needed])
            if len(drop.chain) > _LONGEST_CHAIN:
                return None
        makes_new_peak = self._live[until - 1] + largest_bytes > self.peak_bytes + size
        return None if drop.gain_bytes <= 0 or makes_new_peak else drop

    def _obtain(self, drop: _Drop, value: int, peak: int, kept_bytes: float) -> bool:
        """Find an input for a recomputation. True if it must itself be recomputed."""
        problem, timeline = self._problem, self._timeline
        producer, size = problem.producer[value], problem.size[value]
        runs = self._runs[producer]
        upcoming = bisect_right(runs, drop.until - 1)
        life = timeline.makes[runs[upcoming - 1]][problem.makes[producer].index(value)]
        end = timeline.end[life]
        if end >= drop.until or size <= kept_bytes or not problem.repeatable[producer]:
            if end < peak and life not in drop.needs:
                drop.gain_bytes -= size
            drop.needs.add(life)
            return False
        later = runs[upcoming] if upcoming < len(runs) else None
        if later is not None and self._fits(drop.until, later, size):
            drop.hoisted.append(later)
        else:
            drop.nanoseconds += problem.nanoseconds[producer]
        return True

    def _fits(self, start: int, stop: int, nbytes: int) -> bool:
        return bool(self._live[start : stop + 1].max() + nbytes <= self._target)

    def _take(self, drop: _Drop) -> None:
        problem, timeline = self._problem, self._timeline
        self._drops[drop.life] = drop
        self._needed |= drop.needs
        self._live[drop.since + 1 : drop.until] -= problem.size[timeline.value[drop.life]]
        for life in drop.needs:
            self._live[timeline.end[life] + 1 : drop.until] += problem.size[timeline.value[life]]
        for position in drop.hoisted:
            made = problem.makes[timeline.steps[position]]
            self._live[drop.until : position] += sum(problem.size[value] for value in made)
