"""Lists the ways to run a graph, from the fastest to the smallest.

The candidates depend on no limit, and each is made only when it is reached. First come the minimum
cuts and two descents by eviction, each with each tile size. If paging is on, those stop where
recomputing a byte costs more than writing it out, and spills take over.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter

from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, Costs
from snugfit.graph.io_traffic import NO_DISK, WEAR_RATE, Traffic
from snugfit.graph.step_graph import Graph
from snugfit.planner.buffer_assignment import loop_seconds, place_steps
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.lifetimes import Timeline, lay_out
from snugfit.planner.plan import Tiling
from snugfit.planner.search import eviction, spilling
from snugfit.planner.search.min_cut import Cut, MinCutSolver
from snugfit.planner.search.problem import Problem, formulate

WEAR_SECONDS_PER_BYTE = 1.5e-9
"""Writing wears a disk, so a byte is written only if that saves this much more than it takes."""

# The first descent starts from the last cut that adds no more than this share of time.
_CHEAP_SHARE = 0.03
_NEARLY_SMALLEST, _MOST_STARTS = 2, 32
_TIME = attrgetter("nanoseconds")


class Schedule:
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

    def measure(self, timeline: Timeline) -> "Schedule":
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
class Candidate:
    """A schedule with tile size number `tiles`. `spills`, if any, is a level and its peak."""

    nanoseconds: int
    schedule: Schedule
    tiles: int
    spills: tuple[int, int] | None = None

    @property
    def least_bytes(self) -> int:
        return self.schedule.least_bytes if self.spills is None else self.spills[1]


class Candidates:
    """The candidates for one graph. `tilings` says, for each tile size, how each loop runs.

    `sizes` numbers the tile sizes that may be used: all of them, or only `tiles` if that is given.
    """

    def __init__(
        self,
        graph: Graph,
        costs: Costs,
        config: MemoryOptimizationConfig,
        timed: bool,
        tiles: int | None,
    ) -> None:
        self._config = config
        self.problem = problem = formulate(graph, costs, config, timed)
        loops = {i: op.body for i, op in enumerate(graph.operations) if op.name == ops.LOOP}
        for index in loops:
            problem.nanoseconds[index] = 0
        depth = max((len(loop.tile_choices) for loop in loops.values()), default=1)
        self.sizes = list(range(depth)) if tiles is None else [min(tiles, depth - 1)]
        self.tilings = [
            {
                index: self._tiling(loop.tile(rows), rows, costs)
                for index, loop in loops.items()
                for rows in [loop.tile_choices[min(rung, len(loop.tile_choices) - 1)]]
            }
            for rung in range(depth)
        ]
        self._loop_nanoseconds = [
            sum(round(loop_seconds(problem, i, tiling) * 1e9) for i, tiling in tilings.items())
            for tilings in self.tilings
        ]
        self._plain = lay_out(problem, problem.base_order)
        base = Schedule(problem, problem.time_of(problem.base_order), 0, problem.base_order.copy)
        self._base = base.measure(self._plain)
        self.floor_bytes = base.live_bytes(self.tilings[self.sizes[-1]])
        # Where no memory is used twice, recomputing and spilling can only add to it.
        self._recomputes = config.recompute and config.reuse
        self.may_spill = config.page and config.reuse
        # Callers get copies from `tee`, so each candidate is made once, when it is first reached.
        self._in_memory, self._spilled = self._with_tiles(), self._with_spills()

    def spilling(self) -> Iterator[Candidate]:
        self._spilled, copy = itertools.tee(self._spilled)
        return copy

    def live_bytes(self, candidate: Candidate) -> int:
        if candidate.spills is not None:
            return candidate.spills[1]
        return candidate.schedule.live_bytes(self.tilings[candidate.tiles])

    def cheaper_than(self, lever: Traffic | None) -> Iterator[Candidate]:
        """The candidates that spill nothing, up to where `lever` saves a byte more cheaply."""
        self._in_memory, copy = itertools.tee(self._in_memory)
        for number, candidate in enumerate(copy):
            if number == 1:
                most_nanoseconds = self._worthwhile_nanoseconds(lever) if lever else math.inf
            if number and candidate.nanoseconds > most_nanoseconds:
                return
            yield candidate

    def unspilled(self) -> Iterator[Candidate]:
        has_disk = self.may_spill and self.problem.rates.get(WEAR_RATE) != NO_DISK
        return self.cheaper_than(Traffic(1, 1, 2) if has_disk else None)

    def smallest(self, candidates: Iterator[Candidate]) -> Candidate:
        best = None
        for candidate in sorted(candidates, key=lambda c: (c.least_bytes, c.nanoseconds)):
            if best and candidate.least_bytes > best[0]:
                break
            rank = (self.live_bytes(candidate), candidate.nanoseconds, candidate)
            best = rank if best is None or rank[:2] < best[:2] else best
        assert best is not None
        return best[2]

    def _worthwhile_nanoseconds(self, lever: Traffic) -> float:
        problem = self.problem
        sizes = [problem.size[value] for value in self._plain.value]
        typical_bytes = max(sum(sizes) // max(len(sizes), 1), 1)
        moved = replace(lever * typical_bytes, calls=lever.calls)
        seconds = moved.seconds(problem.rates) + moved.written_bytes * self._wear_seconds
        price = seconds * 1e9 / typical_bytes
        cuts = [(s.nanoseconds - self._base.nanoseconds, s.least_bytes) for s in self._by_tiles]
        if self._recomputes and not cuts:
            cuts = [(cut.nanoseconds, cut.kept_bytes) for cut in self._corners]
        tiles = [
            (self._loop_nanoseconds[size], sum(self.workspaces(size).values()))
            for size in self.sizes
        ]
        return self._base.nanoseconds + sum(
            min(choices, key=lambda pair: pair[0] + price * pair[1], default=(0, 0))[0]
            for choices in (cuts, tiles)
        )

    def _tiling(self, body: Graph, rows: int, costs: Costs) -> Tiling:
        problem = formulate(body, costs, self._config)
        return Tiling(rows, place_steps(problem, problem.base_order, {}, self._config))

    def _with_tiles(self) -> Iterator[Candidate]:
        def with_tiles(tiles: int, schedules: Iterator[Schedule]) -> Iterator[Candidate]:
            extra = self._loop_nanoseconds[tiles]
            return (Candidate(found.nanoseconds + extra, found, tiles) for found in schedules)

        copies = itertools.tee(self._schedules(), len(self.sizes))
        yield from heapq.merge(*map(with_tiles, self.sizes, copies), key=_TIME)

    def _with_spills(self) -> Iterator[Candidate]:
        if not self.may_spill:
            return
        start = self.smallest(self.unspilled())
        if self._wear_seconds > WEAR_SECONDS_PER_BYTE:
            start = self._writing_least(_NEARLY_SMALLEST * self.live_bytes(start))
        timeline = lay_out(self.problem, start.schedule.order)

        def descent(tiles: int) -> Iterator[Candidate]:
            fixed = start.schedule.nanoseconds + self._loop_nanoseconds[tiles]
            for spills in spilling.descend(self.problem, timeline, self.workspaces(tiles)):
                nanoseconds = fixed + spills.nanoseconds
                if nanoseconds >= start.nanoseconds:
                    yield Candidate(
                        nanoseconds, start.schedule, tiles, (spills.level, spills.peak_bytes)
                    )

        yield from heapq.merge(*map(descent, self.sizes), key=_TIME)

    def _writing_least(self, most_bytes: float) -> Candidate:
        """Of the candidates up to this size, the one to spill from where writing is dear.

        The very smallest recompute several layers at once, and would write those out as well.
        """

        def written_bytes(candidate: Candidate) -> int:
            timeline = lay_out(self.problem, candidate.schedule.order)
            levels = list(spilling.descend(self.problem, timeline, self.workspaces(tiles)))
            usual_bytes = _NEARLY_SMALLEST * levels[-1].peak_bytes
            gaps = next(spills for spills in levels if spills.peak_bytes <= usual_bytes).gaps
            return sum(self.problem.size[timeline.value[life]] for life in {g[0] for g in gaps})

        tiles = self.sizes[-1]
        small: dict[Schedule, Candidate] = {}
        for found in self.unspilled():
            if found.schedule.live_bytes(self.tilings[tiles]) <= most_bytes:
                small.setdefault(found.schedule, found)
        return min([*small.values()][:: -(-len(small) // _MOST_STARTS)], key=written_bytes)

    @property
    def _wear_seconds(self) -> float:
        return self.problem.rates.get(WEAR_RATE, Cost(WEAR_SECONDS_PER_BYTE)).seconds

    def workspaces(self, tiles: int) -> dict[int, int]:
        return {op: tiling.body.arena_bytes for op, tiling in self.tilings[tiles].items()}

    @cached_property
    def _cutter(self) -> MinCutSolver:
        return MinCutSolver(self.problem, self._plain)

    @cached_property
    def _corners(self) -> list[Cut]:
        return self._cutter.corners()

    def _schedules(self) -> Iterator[Schedule]:
        """The schedules, from the fastest to the slowest."""
        yield self._base
        if not self._recomputes:
            return
        problem, base = self.problem, self._base.nanoseconds
        cutter, corners = self._cutter, self._corners
        schedules = {
            cut: Schedule(
                problem, base + cut.nanoseconds, cut.kept_bytes, partial(cutter.order, cut)
            )
            for cut in (*corners, *cutter.blends(corners))
        }
        smallest_tiles = self.tilings[self.sizes[-1]]
        cheap = [cut for cut in corners if cut.nanoseconds <= base * _CHEAP_SHARE][-1]
        lowest = min(corners, key=lambda cut: schedules[cut].live_bytes(smallest_tiles))
        self.floor_bytes = schedules[lowest].live_bytes(smallest_tiles)
        workspaces = self.workspaces(self.sizes[-1])
        starts = (schedules[cut].order for cut in dict.fromkeys((cheap, lowest)))
        descents = [eviction.descend(problem, order, workspaces) for order in starts]
        descents.append(eviction.explore(problem, problem.base_order, workspaces))
        yield from heapq.merge(
            sorted([*schedules.values(), *self._by_tiles], key=_TIME),
            *map(self._ever_slower, descents),
            key=_TIME,
        )

    @cached_property
    def _by_tiles(self) -> list[Schedule]:
        """Where a sequence is tiled, each corner's schedule that keeps no other tile's values."""
        problem = self.problem
        corners = self._corners if self._recomputes and problem.graph.sequence_tiles() > 1 else ()
        makers = {cut: partial(self._cutter.order, cut, by_tiles=True) for cut in corners}
        return [
            Schedule(problem, problem.time_of(make()), cut.kept_bytes, make)
            for cut, make in makers.items()
        ]

    def _ever_slower(self, descent: Iterator[tuple[list[int], Timeline]]) -> Iterator[Schedule]:
        slowest = 0
        for order, timeline in descent:
            nanoseconds = self.problem.time_of(order)
            if nanoseconds >= slowest:
                slowest = nanoseconds
                yield Schedule(self.problem, nanoseconds, 0, order.copy).measure(timeline)
