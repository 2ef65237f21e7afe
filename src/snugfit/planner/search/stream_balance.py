"""Chooses how much a GPU's plan recomputes, pages and spills, when copies use a side stream.

A copy that overlaps computation is nearly free, and any other costs in full. No single price of a
byte captures that, so each mix gets an estimate: the longer of the two streams, in each of the
forward and backward passes. Linear in the plan for each of a few dozen schedules.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from snugfit.graph import operations as ops
from snugfit.graph.io_traffic import Traffic, traffic_by_slot
from snugfit.graph.values import Role
from snugfit.planner.lifetimes import Timeline, lay_out
from snugfit.planner.plan import Recipe
from snugfit.planner.search import spilling
from snugfit.planner.search.candidates import Candidates, Schedule
from snugfit.planner.search.residency import Resident

# Schedules that differ by less than this share of their memory are not worth telling apart.
_SCHEDULE_SPACING = 0.08
# One copy is being used, one is arriving, and the rest even out the differences between layers.
_COPIES_AHEAD = 4
_MOST_LEAD_SHARE = 0.2
# Early and late copies leave gaps between buffers.
_ROOM_PER_LEAD_BYTE = 1.25
# Two streams that are about as busy each wait for the other at times, which this norm models.
_NORM = 6
# Even a hidden copy takes some of the memory's bandwidth, and the CPU's time.
_HIDDEN_SHARE = 0.03
# The CPU's time to stage one paged tensor for its update.
_STAGING_SECONDS = 1e-4


@dataclass(frozen=True)
class _Mix:
    """A choice of schedule, tiles and spills. `seconds[n]` is its time with `n` residents kept."""

    schedule: Schedule
    tiles: int
    spill_level: int | None
    live_bytes: int
    lead_bytes: int
    seconds: NDArray[np.float64]


class Balance:
    """Estimates each mix. The `residents` are listed in the order in which they are kept."""

    def __init__(self, candidates: Candidates, residents: Sequence[Resident]) -> None:
        self._candidates, self._residents, self._problem = candidates, residents, candidates.problem
        self._kept_bytes = [*accumulate((r.nbytes for r in residents), initial=0)]

    def fastest(self, arena_bytes: float, room_bytes: float) -> tuple[float, Recipe] | None:
        """The estimated seconds and the recipe of the fastest mix that is likely to fit."""
        most_bytes, fitting = min(arena_bytes, room_bytes), []
        for mix in self._mixes:
            lead_bytes = int(min(mix.lead_bytes, most_bytes * _MOST_LEAD_SHARE))
            needed_bytes = mix.live_bytes + lead_bytes * _ROOM_PER_LEAD_BYTE
            if needed_bytes <= most_bytes:
                count = bisect_right(self._kept_bytes, room_bytes - needed_bytes) - 1
                fitting.append((float(mix.seconds[count]), mix, count, lead_bytes))
        if not fitting:
            return None
        seconds, mix, count, lead_bytes = min(fitting, key=lambda found: found[0])
        return seconds, Recipe(
            order=tuple(mix.schedule.order),
            tiles=mix.tiles,
            kept=tuple(resident.slot for resident in self._residents[:count]),
            spill_level=mix.spill_level,
            floor_bytes=self._candidates.floor_bytes,
            lead_bytes=lead_bytes,
        )

    @cached_property
    def _mixes(self) -> list[_Mix]:
        return [mix for schedule in self._schedules() for mix in self._mixes_of(schedule)]

    def _schedules(self) -> Iterator[Schedule]:
        """The fastest schedule, each that is much smaller than the last, and the smallest."""
        candidates, last_bytes = self._candidates, np.inf
        for schedule in dict.fromkeys(c.schedule for c in candidates.unspilled()):
            wanted_bytes = last_bytes * (1 - _SCHEDULE_SPACING)
            if schedule.least_bytes <= wanted_bytes and schedule.live_bytes({}) <= wanted_bytes:
                last_bytes = schedule.live_bytes({})
                yield schedule
        smallest = candidates.smallest(candidates.unspilled()).schedule
        if smallest.live_bytes({}) < last_bytes:
            yield smallest

    def _mixes_of(self, schedule: Schedule) -> Iterator[_Mix]:
        problem, candidates = self._problem, self._candidates
        timeline = lay_out(problem, schedule.order)
        reads = (problem.traffic[i] for i in timeline.steps if self._is_read(i))
        read_bytes = max((traffic.read_bytes for traffic in reads), default=0)
        own, aside = self._streams(timeline)
        for tiles in candidates.sizes[::2]:
            main = own + self._loop_seconds(tiles)
            for spills in spilling.descend(problem, timeline, candidates.workspaces(tiles)):
                if spills.gaps and not candidates.may_spill:
                    break
                spilled = (problem.size[timeline.value[life]] for life, _, _ in spills.gaps)
                lead_bytes = max(read_bytes, max(spilled, default=0)) * _COPIES_AHEAD
                # Spills are written in the forward pass, and read in the backward.
                side = aside + spills.nanoseconds / 2e9
                seconds = (main**_NORM + side**_NORM) ** (1 / _NORM) + side * _HIDDEN_SHARE
                level = spills.level if spills.gaps else None
                lead_bytes *= 2 if spills.gaps else 1
                yield _Mix(schedule, tiles, level, spills.peak_bytes, lead_bytes, seconds.sum(0))

    def _is_read(self, index: int) -> bool:
        return self._problem.graph.operations[index].name == ops.READ

    def _streams(self, timeline: Timeline) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Each stream's seconds without loops, by pass and by the number of residents kept."""
        problem, seconds = self._problem, np.zeros((2, 2, len(self._kept_bytes)))
        is_backward = 0
        for index in timeline.steps:
            if (operation := problem.graph.operations[index]).body is None:
                moving = problem.traffic[index].seconds(problem.rates)
                seconds[0, is_backward, -1] += problem.costs[index].seconds - moving
                self._add_traffic(seconds[int(self._is_read(index)), is_backward], index, 1)
            is_backward |= operation.name == ops.CHECK
        seconds[0, 1, :-1] += self._updating_seconds
        main, side = _from_the_end(seconds)
        return main, side

    def _loop_seconds(self, tiles: int) -> NDArray[np.float64]:
        """The loops' seconds. Loops hide almost no copies, but count with the forward pass."""
        seconds = np.zeros((2, len(self._kept_bytes)))
        for index, tiling in self._candidates.tilings[tiles].items():
            rows = int(self._problem.graph.operations[index].body.rows)
            seconds[0, -1] += tiling.seconds(rows)
            self._add_traffic(seconds[0], index, -(-rows // tiling.rows))
        return _from_the_end(seconds)

    def _add_traffic(self, seconds: NDArray[np.float64], index: int, times: int) -> None:
        """Add each resident's traffic at its rank. The last place is for what is never kept."""
        graph = self._problem.graph
        for slot, traffic in traffic_by_slot(graph, graph.operations[index]).items():
            seconds[self._ranks.get(slot, -1)] += traffic.seconds(self._problem.rates) * times

    @cached_property
    def _updating_seconds(self) -> list[float]:
        """What paging each resident adds to its update, beyond any traffic that the graph shows."""
        roles = {value.slot: value.role for value in self._problem.graph.values}

        def seconds(resident: Resident) -> float:
            if roles[resident.slot] is Role.OPTIMIZER_STATE and not resident.nanoseconds:
                traffic = Traffic(resident.nbytes, resident.nbytes)
                return _STAGING_SECONDS + traffic.seconds(self._problem.rates)
            return 0.0 if roles[resident.slot] is Role.FROZEN else _STAGING_SECONDS

        return list(map(seconds, self._residents))

    @cached_property
    def _ranks(self) -> dict[int, int]:
        return {resident.slot: rank for rank, resident in enumerate(self._residents)}


def _from_the_end(seconds: NDArray[np.float64]) -> NDArray[np.float64]:
    """Suffix sums along the last axis."""
    return np.flip(np.flip(seconds, -1).cumsum(-1), -1)
