"""Turns a budget for the whole process into a limit for the arena, and a plan into a promise."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from snugfit.errors import BudgetError
from snugfit.graph.costs import Cost, Costs
from snugfit.planner.pipeline import Planner, require_within
from snugfit.planner.plan import ARENA_LABEL, Plan
from snugfit.planner.problem import HUGE_PAGE_BYTES, LARGEST_HEAP_SCRATCH_BYTES
from snugfit.runtime import system
from snugfit.runtime.arena import Arena
from snugfit.sizes import KIB, MIB, Limit, format_breakdown, format_size, round_up

MARGIN_BYTES = 8 * MIB
"""For what is too small to guard: Python's objects, stacks, and the rounding of the arena."""

COMFORT_BYTES = 32 * MIB
"""Left free where the budget allows it, so that the allocator can keep the kernels' scratch from
one to the next, and the process can grow a little without a new plan."""

_PROGRAM_BYTES_PER_STEP = 3 * KIB // 2
# The same job holds a little more or less in another process, and a minimum must work there.
_NEXT_RUN_BYTES = 16 * MIB
_SCRATCH_SPREAD = 0.25
# What running every kernel for the first time adds: their code, and their libraries' buffers.
_KERNEL_CODE_BYTES = 48 * MIB
_SHARE_OF_AVAILABLE = 0.9


@dataclass(frozen=True)
class Needs:
    """What a step holds outside its arena. The `coming_bytes` of it are not in memory yet.

    `passing_bytes` are held only during a step, and `closing_bytes` only once the arena is free.
    The `written_bytes` are copied if a forked worker shares them.
    """

    weight_bytes: int
    state_bytes: int
    gradient_bytes: int
    coming_bytes: int
    passing_bytes: int
    closing_bytes: int
    written_bytes: int


@dataclass(frozen=True)
class Footprint:
    """The process without its arena, once a step has made all that lasts."""

    needs: Needs
    held_bytes: int
    reserve_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.held_bytes + self.needs.coming_bytes + self.reserve_bytes

    def parts(self, spare_bytes: int = 0) -> list[tuple[str, int]]:
        needs = self.needs
        named = [
            ("weights", needs.weight_bytes),
            ("optimizer state", needs.state_bytes),
            ("accumulated gradients", needs.gradient_bytes),
        ]
        rest = self.held_bytes + needs.coming_bytes - sum(nbytes for _, nbytes in named)
        reserve = ("reserve for kernels", self.reserve_bytes + spare_bytes)
        return [("Python and its libraries", rest), *named, reserve]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Planning makes a million small objects, and scanning them again and again frees nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def held_bytes(arena: Arena, written_bytes: int = 0) -> int:
    """All that the process tree holds but for the arena, once it has written to so much of it."""
    return system.resident_bytes() - arena.resident_bytes + system.children_bytes(written_bytes)


def available_budget() -> int:
    return system.resident_bytes() + int(system.available_bytes() * _SHARE_OF_AVAILABLE)


def reserve_bytes(costs: Iterable[Cost], needs: Needs) -> int:
    scratch = (cost.scratch_bytes for cost in costs)
    on_heap = max((n for n in scratch if n <= LARGEST_HEAP_SCRATCH_BYTES), default=0)
    return on_heap + needs.passing_bytes + MARGIN_BYTES


@dataclass(frozen=True)
class Fitter:
    """`extra_bytes` is added to the reserve."""

    planner: Planner
    costs: Costs
    arena: Arena
    needs: Callable[[], Needs]
    extra_bytes: int

    def fit(self, budget: Limit, own_limit: Limit | None, named: bool) -> Plan:
        """The fastest plan within the budget, and within the config's `own_limit` on the arena.

        The budget is `named` if the user gave it, and is otherwise what the machine has.
        """
        if budget == "min":
            plan = self.planner.plan("min", self.costs)
            require_within(plan, own_limit)
            return _placed(plan, self._footprint(plan, named), 0)
        footprint = self._footprint(None, named)
        while True:
            room_bytes = max(budget - footprint.total_bytes - COMFORT_BYTES, 0)
            limit: Limit = "min" if own_limit == "min" else min(room_bytes, own_limit or room_bytes)
            plan = self.planner.closest_plan(limit, self.costs)
            require_within(plan, own_limit)
            # Planning itself leaves the process a little larger.
            footprint = self._footprint(plan, named)
            spare_bytes = budget - _placed(plan, footprint, 0).peak_bytes
            if spare_bytes >= 0:
                plan = _placed(plan, footprint, min(spare_bytes, COMFORT_BYTES))
                return replace(plan, budget_bytes=budget if named else None)
            if max(plan.arena_bytes, footprint.needs.closing_bytes) > room_bytes:
                raise self._refusal(budget, plan, footprint, named)

    def _footprint(self, plan: Plan | None, precise: bool) -> Footprint:
        """Before there is a plan, any of the kernels might be used."""
        steps = len(plan.steps if plan else self.planner.graph.operations)
        costs = [step.cost for step in plan.all_steps()] if plan else self.costs.values()
        if precise:
            gc.collect()
        system.trim_heap()
        needs = self.needs()
        held = (
            held_bytes(self.arena, needs.written_bytes)
            + steps * _PROGRAM_BYTES_PER_STEP
            + HUGE_PAGE_BYTES
        )
        return Footprint(needs, held, reserve_bytes(costs, needs) + self.extra_bytes)

    def _refusal(self, budget: int, plan: Plan, footprint: Footprint, named: bool) -> BudgetError:
        costs = [step.cost for step in plan.all_steps()]
        guessed = sum(c.seconds for c in costs if c.guessed) / sum(c.seconds for c in costs)
        spare_bytes = _NEXT_RUN_BYTES + int(_KERNEL_CODE_BYTES * guessed)
        spare_bytes += int(max(cost.scratch_bytes for cost in costs) * _SCRATCH_SPREAD)
        plan = _placed(plan, footprint, spare_bytes)
        minimum = round_up(plan.peak_bytes, MIB)
        parts = [*plan.outside, (ARENA_LABEL, plan.arena_bytes)]
        opening = f"A budget of {format_size(budget)} is too small"
        if not named:
            opening = f"Only {format_size(budget)} of memory is available"
        return BudgetError(
            f"{opening}: this job needs at least {format_size(minimum)}.\n"
            f"{format_breakdown(parts)}\n"
            f'Try budget="{minimum // MIB}MiB", or a smaller batch.',
            minimum,
        )


def _placed(plan: Plan, footprint: Footprint, spare_bytes: int) -> Plan:
    """The plan with the rest of the process around it."""
    spare_bytes += max(footprint.needs.closing_bytes - plan.arena_bytes, 0)
    return replace(plan, outside=tuple(footprint.parts(spare_bytes)))
