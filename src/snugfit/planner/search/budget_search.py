"""Finds the fastest plan that fits.

The search goes down one ladder, whatever the limit, and stops at the first rung that fits. Each
lever comes in where it becomes the cheapest way to save a byte:

1. recomputing and tiles that cost less than reading a byte twice;
2. paging frozen weights;
3. recomputing and tiles that cost less than writing a byte and reading it back;
4. paging the optimizer state, accumulated gradients and trainable weights;
5. spilling activations and gradients.

So a larger limit never gives a slower plan, and the smallest limit reported is sure to be met.
"""

import heapq
import math
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import cached_property, partial

from snugfit.graph.costs import Costs
from snugfit.graph.io_traffic import Traffic
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Tier
from snugfit.planner import copy_overlap
from snugfit.planner.buffer_assignment import place_steps
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.lifetimes import lay_out
from snugfit.planner.passes import paging
from snugfit.planner.plan import Plan, Recipe
from snugfit.planner.search import residency, spilling
from snugfit.planner.search.candidates import Candidate, Candidates
from snugfit.planner.search.problem import formulate
from snugfit.planner.search.residency import Resident
from snugfit.planner.search.stream_balance import Balance
from snugfit.sizes import HUGE_PAGE_BYTES

_READING_TWICE = Traffic(read_bytes=2)
_MOST_PLACEMENTS = 4


@dataclass(frozen=True)
class _Rung:
    """The `required` values stay in memory, with as many of the `optional` as there is room for."""

    candidate: Candidate
    required: list[Resident]
    optional: list[Resident]


class Search:
    """The search over one graph, whose paged `keepable` slots stay in memory if there is room.

    The limit `arena_bytes` bounds the arena, and `room_bytes` bounds the arena plus the values
    kept.
    """

    def __init__(
        self,
        graph: Graph,
        costs: Costs,
        config: MemoryOptimizationConfig,
        keepable: Set[int] = frozenset(),
        timed: bool = True,
        tiles: int | None = None,
    ) -> None:
        self._costs, self._config, self._timed = costs, config, timed
        self._candidates = Candidates(graph, costs, config, timed, tiles)
        self._written, self._frozen = residency.ranked(self._candidates.problem, keepable)
        self._residents = self._written + self._frozen
        self._balance = Balance(self._candidates, self._residents)
        self._latest: Plan | None = None
        self._arenas: dict[Candidate, int] = {}

    def fastest(self, arena_bytes: float = math.inf, room_bytes: float = math.inf) -> Plan | None:
        for rung, kept in self._fitting(arena_bytes, room_bytes):
            if not kept and self._arenas.get(rung.candidate, 0) > min(arena_bytes, room_bytes):
                continue
            plan = self._place(rung.candidate, kept)
            if plan.arena_bytes + plan.kept_bytes > room_bytes and len(kept) > len(rung.required):
                # The values did not pack as tightly as they might have.
                kept = residency.first_within(kept, room_bytes - plan.arena_bytes)
                plan = self._place(rung.candidate, max(kept, rung.required, key=len))
            if plan.arena_bytes <= min(arena_bytes, room_bytes - plan.kept_bytes):
                return plan
        return None

    def overlapped(self, arena_bytes: float, room_bytes: float) -> Plan | None:
        """A GPU's fastest plan with copies on a side stream, unless the ladder has one as fast."""
        gap_bytes = 0.0
        for _ in range(_MOST_PLACEMENTS):
            if (found := self._balanced(arena_bytes - gap_bytes, room_bytes - gap_bytes)) is None:
                break
            plan = self.follow(found[1])
            over_bytes = plan.arena_bytes - min(arena_bytes, room_bytes - plan.kept_bytes)
            if over_bytes <= 0:
                return plan
            # The values did not pack as tightly as they might have.
            gap_bytes = 2 * gap_bytes + over_bytes
        return None

    def seconds_within(self, room_bytes: int) -> float | None:
        """An estimate of the fastest plan's time, found without placing its values."""
        found = self._balanced(math.inf, room_bytes)
        return found[0] if found else self._ladder_seconds(math.inf, room_bytes)

    def _balanced(self, arena_bytes: float, room_bytes: float) -> tuple[float, Recipe] | None:
        has_streams = self._candidates.problem.graph.tier is Tier.DEVICE and self._config.pool
        if not has_streams or self._has_room_for_all(arena_bytes, room_bytes):
            return None
        found = self._balance.fastest(arena_bytes, room_bytes)
        on_ladder = self._ladder_seconds(arena_bytes, room_bytes)
        return found if found and (on_ladder is None or found[0] < on_ladder) else None

    def _has_room_for_all(self, arena_bytes: float, room_bytes: float) -> bool:
        """Whether the fastest schedule fits with nothing paged."""
        paged = paging.paged_slots(self._candidates.problem.graph)
        spare_bytes = min(arena_bytes, room_bytes - residency.total_bytes(self._residents))
        live_bytes = self._candidates.live_bytes(next(self._candidates.unspilled()))
        return live_bytes <= spare_bytes and len(paged) == len(self._residents)

    def _ladder_seconds(self, arena_bytes: float, room_bytes: float) -> float | None:
        for rung, kept in self._fitting(arena_bytes, room_bytes):
            return (rung.candidate.nanoseconds - sum(r.nanoseconds for r in kept)) / 1e9
        return None

    def ample_bytes(self) -> int:
        """An estimate of the memory beyond which more makes the step no faster."""
        fastest = next(self._candidates.unspilled())
        return self._candidates.live_bytes(fastest) + residency.total_bytes(self._residents)

    def minimum_bytes(self) -> int:
        """The smallest arena that is possible, if nothing is kept."""
        return self._arenas[self._smallest]

    def smallest(self) -> Plan:
        return self._place(self._smallest, [])

    @cached_property
    def _smallest(self) -> Candidate:
        candidates = self._candidates
        everything = (*candidates.unspilled(), *candidates.spilling())
        queue = [(c.least_bytes, False, i, c) for i, c in enumerate(everything)]
        heapq.heapify(queue)
        best, best_bytes = None, 0
        while queue and (best is None or queue[0][0] < best_bytes - _slack_bytes(best_bytes)):
            _, is_exact, rank, candidate = heapq.heappop(queue)
            if not is_exact:
                heapq.heappush(queue, (candidates.live_bytes(candidate), True, rank, candidate))
            elif (nbytes := self._place(candidate, []).arena_bytes) < best_bytes or best is None:
                best, best_bytes = candidate, nbytes
        assert best is not None
        return best

    def follow(self, recipe: Recipe) -> Plan:
        problem, order = self._candidates.problem, list(recipe.order)
        tilings = self._candidates.tilings[recipe.tiles]
        if recipe.kept:
            graph, numbers = paging.keep(problem.graph, set(recipe.kept))
            problem = formulate(graph, self._costs, self._config, self._timed)
            order = [numbers[index] for index in order if index in numbers]
            tilings = {numbers[index]: tiling for index, tiling in tilings.items()}
        steps = problem.with_consumers(order)
        if recipe.spill_level is not None:
            timeline = lay_out(problem, order)
            workspaces = {index: tiling.body.arena_bytes for index, tiling in tilings.items()}
            for spills in spilling.descend(problem, timeline, workspaces):
                if spills.level <= recipe.spill_level:
                    break
            problem, steps = spilling.with_spills(problem, timeline, spills)
        aside: Set[int] = set()
        if recipe.lead_bytes:
            problem, steps, aside = copy_overlap.with_overlap(problem, steps, recipe.lead_bytes)
        plan = place_steps(problem, steps, tilings, self._config)
        plan = copy_overlap.marked(plan, aside) if aside else plan
        sizes = {resident.slot: resident.nbytes for resident in self._residents}
        return replace(plan, recipe=recipe, kept_bytes=sum(sizes[slot] for slot in recipe.kept))

    def _place(self, candidate: Candidate, kept: list[Resident]) -> Plan:
        recipe = Recipe(
            order=tuple(candidate.schedule.order),
            tiles=candidate.tiles,
            kept=tuple(resident.slot for resident in kept),
            spill_level=candidate.spills[0] if candidate.spills else None,
            floor_bytes=self._candidates.floor_bytes,
        )
        # The search for the minimum places what `fastest` then asks for again.
        if self._latest is None or self._latest.recipe != recipe:
            self._latest = None
            self._latest = self.follow(recipe)
        if not kept:
            self._arenas[candidate] = self._latest.arena_bytes
        return self._latest

    def _fitting(
        self, arena_bytes: float, room_bytes: float
    ) -> Iterator[tuple[_Rung, list[Resident]]]:
        everything = self._residents
        for rung in self._ladder():
            limit_bytes = min(arena_bytes, room_bytes - residency.total_bytes(rung.required))
            if rung.candidate.least_bytes > limit_bytes:
                continue
            if (live_bytes := self._candidates.live_bytes(rung.candidate)) <= limit_bytes:
                # A limit on the arena alone says nothing against keeping the rest.
                wanted = everything if arena_bytes < room_bytes else rung.required + rung.optional
                yield rung, residency.first_within(wanted, room_bytes - live_bytes)

    def _ladder(self) -> Iterator[_Rung]:
        candidates, written, frozen = self._candidates, self._written, self._frozen
        if frozen:
            cheap = partial(candidates.cheaper_than, _READING_TWICE)
            yield from (_Rung(candidate, self._residents, []) for candidate in cheap())
            yield _Rung(candidates.smallest(cheap()), written, frozen)
        yield from (_Rung(candidate, written, []) for candidate in candidates.unspilled())
        if written:
            yield _Rung(candidates.smallest(candidates.unspilled()), [], written)
        yield from (_Rung(candidate, [], []) for candidate in candidates.spilling())


def _slack_bytes(arena_bytes: int) -> int:
    """A large arena is made of huge pages, so less than one is not worth a longer search."""
    return HUGE_PAGE_BYTES if arena_bytes > 8 * HUGE_PAGE_BYTES else 0
