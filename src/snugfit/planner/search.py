"""Finds the fastest plan that fits.

The candidates do not depend on the limit: they are the cuts, two descents by eviction, and each
of those with each size of tile. They are tried in order of time, and made only when reached. So a
larger limit never gives a slower plan, and the smallest limit reported is sure to be met.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from snugfit.graph import operations as ops
from snugfit.graph.costs import Costs
from snugfit.graph.step_graph import Graph
from snugfit.planner import eviction
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.lifetimes import Timeline, lay_out
from snugfit.planner.min_cut import Cutter
from snugfit.planner.placement import place_order
from snugfit.planner.plan import Plan, Tiling
from snugfit.planner.problem import Problem, formulate

# The first descent starts from the last cut that adds no more than this share of time.
_CHEAP_SHARE = 0.03


class _Schedule:
    """An order that is worked out only if `least_bytes`, a lower bound, does not rule it out."""

    def __init__(
        self, problem: Problem, nanoseconds: int, least_bytes: int, make: Callable[[], list[int]]
    ) -> None:
        self._problem, self._make = problem, make
        self.nanoseconds, self.least_bytes = nanoseconds, least_bytes
        self._peaks: tuple[int, dict[int, int]] | None = None

    @cached_property
    def order(self) -> list[int]:
        return self._make()

    def measure(self, timeline: Timeline) -> "_Schedule":
        operations = self._problem.graph.operations
        loops = {op: t for t, op in enumerate(timeline.steps) if operations[op].body is not None}
        live = timeline.live_bytes
        self._peaks = int(live.max()), {op: int(live[t]) for op, t in loops.items()}
        return self

    def live_bytes(self, tilings: Mapping[int, Tiling]) -> int:
        if self._peaks is None:
            self.measure(lay_out(self._problem, self.order))
        assert self._peaks is not None
        peak, at_loops = self._peaks
        return max([peak, *(at_loops[op] + t.body.arena_bytes for op, t in tilings.items())])


@dataclass(frozen=True)
class _Candidate:
    nanoseconds: int
    schedule: _Schedule
    tilings: Mapping[int, Tiling]


class Search:
    def __init__(
        self, graph: Graph, costs: Costs, config: MemoryOptimizationConfig, timed: bool = True
    ) -> None:
        self._config = config
        self._problem = problem = formulate(graph, costs, config, timed)
        loops = {i: op.body for i, op in enumerate(graph.operations) if op.name == ops.LOOP}
        for index in loops:
            problem.nanoseconds[index] = 0
        depth = max((len(loop.tile_choices) for loop in loops.values()), default=1)
        self._tilings = [
            {
                index: self._tiling(loop.template.bind(rows=rows), rows, costs)
                for index, loop in loops.items()
                for rows in [loop.tile_choices[min(rung, len(loop.tile_choices) - 1)]]
            }
            for rung in range(depth)
        ]
        self._plain = lay_out(problem, problem.base_order)
        base = _Schedule(problem, problem.time_of(problem.base_order), 0, problem.base_order.copy)
        self._base = base.measure(self._plain)
        self._floor_bytes = base.live_bytes(self._tilings[-1])
        self._found: list[_Schedule] = []
        self._more = self._schedules()

    def fastest(self, limit_bytes: int | None) -> Plan | None:
        """The fastest plan whose arena is within the limit, if there is one."""
        for candidate in self._candidates():
            if limit_bytes is not None and (
                candidate.schedule.least_bytes > limit_bytes
                or candidate.schedule.live_bytes(candidate.tilings) > limit_bytes
            ):
                continue
            plan = self._place(candidate)
            if limit_bytes is None or plan.arena_bytes <= limit_bytes:
                return replace(plan, known_floor_bytes=min(self._floor_bytes, plan.arena_bytes))
        return None

    def minimum_bytes(self) -> int:
        """The smallest limit that `fastest` can meet."""
        queue = [(c.schedule.least_bytes, False, i, c) for i, c in enumerate(self._candidates())]
        heapq.heapify(queue)
        best = None
        while queue and (best is None or queue[0][0] < best):
            _, is_exact, rank, candidate = heapq.heappop(queue)
            if is_exact:
                arena_bytes = self._place(candidate).arena_bytes
                best = arena_bytes if best is None else min(best, arena_bytes)
            else:
                live_bytes = candidate.schedule.live_bytes(candidate.tilings)
                heapq.heappush(queue, (live_bytes, True, rank, candidate))
        assert best is not None
        return best

    def _tiling(self, body: Graph, rows: int, costs: Costs) -> Tiling:
        config = replace(self._config, pool=True)
        problem = formulate(body, costs, config)
        return Tiling(rows, place_order(problem, problem.base_order, {}, config))

    def _place(self, candidate: _Candidate) -> Plan:
        return place_order(self._problem, candidate.schedule.order, candidate.tilings, self._config)

    def _candidates(self) -> Iterator[_Candidate]:
        operations = self._problem.graph.operations

        def with_tiles(tilings: Mapping[int, Tiling]) -> Iterator[_Candidate]:
            extra = sum(round(t.seconds(operations[i].body.rows) * 1e9) for i, t in tilings.items())
            for position in itertools.count():
                self._found += itertools.islice(self._more, int(position == len(self._found)))
                if position == len(self._found):
                    return
                schedule = self._found[position]
                yield _Candidate(schedule.nanoseconds + extra, schedule, tilings)

        return heapq.merge(*map(with_tiles, self._tilings), key=lambda c: c.nanoseconds)

    def _schedules(self) -> Iterator[_Schedule]:
        """In order of time."""
        yield self._base
        # Where no memory is used twice, recomputing can only add to it.
        if not (self._config.recompute and self._config.reuse):
            return
        problem, base = self._problem, self._base.nanoseconds
        cutter = Cutter(problem, self._plain)
        corners = cutter.corners()
        schedules = {
            cut: _Schedule(
                problem, base + cut.nanoseconds, cut.kept_bytes, partial(cutter.order, cut)
            )
            for cut in (*corners, *cutter.blends(corners))
        }
        smallest_tiles = self._tilings[-1]
        cheap = [cut for cut in corners if cut.nanoseconds <= base * _CHEAP_SHARE][-1]
        lowest = min(corners, key=lambda cut: schedules[cut].live_bytes(smallest_tiles))
        self._floor_bytes = schedules[lowest].live_bytes(smallest_tiles)
        yield from heapq.merge(
            sorted(schedules.values(), key=lambda schedule: schedule.nanoseconds),
            *(self._descent(schedules[cut].order) for cut in dict.fromkeys((cheap, lowest))),
            key=lambda schedule: schedule.nanoseconds,
        )

    def _descent(self, start: list[int]) -> Iterator[_Schedule]:
        workspaces = {op: tiling.body.arena_bytes for op, tiling in self._tilings[-1].items()}
        slowest = 0
        for order, timeline in eviction.descend(self._problem, start, workspaces):
            nanoseconds = self._problem.time_of(order)
            if nanoseconds >= slowest:
                slowest = nanoseconds
                yield _Schedule(self._problem, nanoseconds, 0, order.copy).measure(timeline)
