"""Turns a budget for the whole process into a limit for the arena, and a plan into a promise."""

import functools
import gc
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from snugfit import system
from snugfit.compiler.disk_cache import DiskCache
from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device
from snugfit.errors import BudgetError
from snugfit.graph.costs import Costs
from snugfit.graph.io_traffic import READ_RATE, WEAR_RATE
from snugfit.planner.passes.paging import paged_slots
from snugfit.planner.pipeline import Planner, require_within
from snugfit.planner.plan import Plan
from snugfit.planner.search.problem import is_on_heap
from snugfit.runtime.arena import Arena
from snugfit.sizes import HUGE_PAGE_BYTES, KIB, MIB, Limit, format_breakdown, format_size, round_up

if TYPE_CHECKING:
    from snugfit.compiler.resident_tensors import ResidentTensors

MARGIN_BYTES = 8 * MIB
"""The allowance for what is too small to guard: Python's objects, stacks and rounding."""

COMFORT_BYTES = 32 * MIB
"""Left free where the budget allows it, so that the allocator can keep the kernels' scratch from
one to the next, and the process can grow a little without a new plan."""

LEFT_FREE_BYTES = COMFORT_BYTES + 20 * MIB
"""`COMFORT_BYTES`, and what the search for a plan itself adds to the process."""

PLANNING_BYTES = 160 * MIB
"""Kernels' code and scratch, and the planner's own objects."""

NEXT_RUN_BYTES = 16 * MIB
"""The same job holds a little more or less in another process, and a minimum must work there."""

_PROGRAM_BYTES_PER_STEP = KIB // 2
# A process with no cached timings also tries the kernels that lose, and keeps their code.
_OTHER_KERNELS_BYTES = 16 * MIB
_SCRATCH_SPREAD = 0.25
# What running every kernel for the first time adds: their code, and their libraries' buffers.
_KERNEL_CODE_BYTES = 48 * MIB
_SHARE_OF_AVAILABLE = 0.9


@dataclass(frozen=True)
class ResidentBytes:
    """What a step holds outside its arena. `coming_bytes` is what getting there adds, or frees.

    `closing_bytes` are held only once the arena is free. The `written_bytes` are copied if a
    forked worker shares them.
    """

    weight_bytes: int
    state_bytes: int
    gradient_bytes: int
    coming_bytes: int
    closing_bytes: int
    written_bytes: int
    exchange_bytes: int = 0


@dataclass(frozen=True)
class Footprint:
    """The process without its arena, once a step has made all that lasts."""

    needs: ResidentBytes
    held_bytes: int
    reserve_bytes: int
    is_whole_process: bool

    @property
    def total_bytes(self) -> int:
        return self.held_bytes + self.needs.coming_bytes + self.reserve_bytes

    def around(self, plan: Plan, spare_bytes: int) -> Plan:
        """The plan with the rest of the process around it."""
        needs = self.needs
        named = [
            ("weights", needs.weight_bytes),
            ("optimizer state", needs.state_bytes),
            ("accumulated gradients", needs.gradient_bytes),
            ("buffers for the workers", needs.exchange_bytes),
        ]
        rest = self.held_bytes + needs.coming_bytes - sum(nbytes for _, nbytes in named)
        spare_bytes += max(needs.closing_bytes - plan.arena_bytes, 0)
        reserve = ("reserve for kernels", self.reserve_bytes + spare_bytes)
        is_whole = self.is_whole_process
        label = "Python and its libraries" if is_whole else "other tensors and workspaces"
        return replace(plan, outside=((label, rest), *named, reserve), is_whole_process=is_whole)


class Shortfall(BudgetError):
    """The smallest plan needs `arena_bytes`, and the rest of the process leaves `room_bytes`."""

    arena_bytes = room_bytes = 0


@functools.cache
def drop_unused_code() -> tuple[int, int]:
    """Once in a process. Returns the memory that it held until then, and how much was given back.

    Importing PyTorch reads about 90 MiB of its libraries, and a job uses under half of that again.
    """
    before_bytes = system.resident_bytes()
    system.drop_library_pages()
    return before_bytes, before_bytes - system.resident_bytes()


def room_within(free_bytes: int) -> int:
    """What a plan may take of the memory that is free."""
    return max(free_bytes - min(LEFT_FREE_BYTES, free_bytes // 4), 0)


def held_bytes(arena: Arena, written_bytes: int = 0) -> int:
    """All that the process tree holds but for the arena, once it has written to so much of it."""
    device = arena.device
    own_bytes = device.held_bytes() - device.cached_bytes() - arena.resident_bytes
    return own_bytes + device.children_bytes(written_bytes)


def available_budget(device: Device = CPU, sharers: int = 1) -> int:
    return device.held_bytes() + int(device.available_bytes() * _SHARE_OF_AVAILABLE / sharers)


@dataclass(frozen=True)
class Fitter:
    """Fits a graph's plans to budgets. Their reserve has `extra_bytes` more than usual.

    The minimum that a refusal names has `later_bytes` for what later batches add to the process.
    """

    planner: Planner
    costs: Costs
    arena: Arena
    resident: "ResidentTensors"
    extra_bytes: int
    cache: DiskCache
    later_bytes: int = 0

    def fit(self, budget: Limit, own_limit: Limit | None, named: bool) -> Plan:
        """The fastest plan within the budget, and within the config's `own_limit` on the arena.

        The budget is `named` if the user gave it, and is otherwise what the machine has.
        """
        rates = (self.costs[r].seconds if r in self.costs else 0 for r in (READ_RATE, WEAR_RATE))
        request = (budget if named else None, own_limit, [math.frexp(rate)[1] for rate in rates])
        if budget == "min":
            plan = self._closest(request, "min", 0)
            require_within(plan, own_limit)
            footprint = self.footprint(plan, named)
            return footprint.around(plan, self._excess_at_the_start(plan, footprint))
        room_bytes = room_within(budget - self.footprint(None, named).total_bytes)
        while True:
            plan = self._closest(request, own_limit, room_bytes)
            require_within(plan, own_limit)
            # Planning itself leaves the process a little larger.
            footprint = self.footprint(plan, named, is_again=True)
            spare_bytes = budget - footprint.around(plan, 0).peak_bytes
            if spare_bytes >= 0:
                slack_bytes = MARGIN_BYTES + 2 * self._heap_scratch_bytes(plan)
                plan = footprint.around(plan, min(spare_bytes, slack_bytes))
                return replace(plan, budget_bytes=budget if named else None)
            used_bytes = plan.arena_bytes + plan.kept_bytes
            if not room_bytes or (used_bytes > room_bytes and not plan.cached):
                raise self._refusal(budget, plan, footprint, named)
            room_bytes = room_within(min(used_bytes, room_bytes) + spare_bytes)

    def reserve_bytes(self, plan: Plan | None) -> int:
        device = self.arena.device
        cached_bytes = self._heap_scratch_bytes(plan) * device.scratch_copies
        margin_bytes = MARGIN_BYTES + 2 * device.granule_bytes
        return cached_bytes + self.resident.passing_bytes + margin_bytes + self.extra_bytes

    def _heap_scratch_bytes(self, plan: Plan | None) -> int:
        """Before there is a plan, any of the kernels might be used."""
        costs = [step.cost for step in plan.all_steps()] if plan else self.costs.values()
        scratch = (cost.scratch_bytes for cost in costs)
        return max((n for n in scratch if is_on_heap(n, self.arena.device.tier)), default=0)

    def footprint(
        self, plan: Plan | None, precise: bool = True, is_again: bool = False
    ) -> Footprint:
        """Before there is a plan, all that can be paged is. A second look collects new garbage."""
        steps = len(plan.steps if plan else self.planner.graph.operations)
        if precise:
            gc.collect(1 if is_again else 2)
        self.arena.device.trim()
        needs = self.resident.needs(paged_slots(plan.graph if plan else self.planner.graph))
        is_whole = self.arena.device.shares_host_memory
        program_bytes = steps * _PROGRAM_BYTES_PER_STEP if is_whole else 0
        held = held_bytes(self.arena, needs.written_bytes) + program_bytes + HUGE_PAGE_BYTES
        return Footprint(needs, held, self.reserve_bytes(plan), is_whole)

    def _closest(self, request: object, limit: Limit | None, room_bytes: int) -> Plan:
        plan = self.cache.plan(request, room_bytes, self.costs)
        if plan is None or (isinstance(limit, int) and plan.arena_bytes > limit):
            plan = self.planner.closest_plan(limit, self.costs, room_bytes)
            self.cache.add_plan(request, room_bytes, plan)
        return plan

    def in_the_next_run(self, plan: Plan) -> Plan:
        """A process that finds this one's timings in the cache holds less than this one does."""
        if self.cache.was_filled or self.cache.trouble or not self.arena.device.is_host:
            return plan
        (label, nbytes), *rest = plan.outside
        return replace(plan, outside=((label, nbytes - _OTHER_KERNELS_BYTES), *rest))

    def minimum_bytes(self, smallest: Plan, footprint: Footprint) -> int:
        """A budget that is sure to be met, in another process too."""
        return round_up(self._with_allowance(smallest, footprint).peak_bytes, MIB)

    def _with_allowance(self, plan: Plan, footprint: Footprint) -> Plan:
        start_bytes = self._excess_at_the_start(plan, footprint) + NEXT_RUN_BYTES
        return footprint.around(plan, max(self._allowance_bytes(plan), start_bytes))

    def _excess_at_the_start(self, plan: Plan, footprint: Footprint) -> int:
        """A very small job has its peak before its unused code is dropped."""
        if not footprint.is_whole_process:
            return 0
        before_bytes, dropped_bytes = drop_unused_code()
        start_bytes = min(before_bytes, footprint.total_bytes + dropped_bytes) + MARGIN_BYTES
        return max(start_bytes - footprint.around(plan, 0).peak_bytes, 0)

    def _refusal(self, budget: int, plan: Plan, footprint: Footprint, named: bool) -> BudgetError:
        minimum = self.minimum_bytes(plan, footprint)
        size, is_whole = format_size(budget), footprint.is_whole_process
        amount = f"{size} of {'memory' if is_whole else 'GPU memory'}"
        opening = f"A budget of {size if is_whole else amount} is too small"
        if not named:
            opening = f"Only {amount} is available"
        parts = format_breakdown(self._with_allowance(plan, footprint).parts())
        error = Shortfall(
            f"{opening}: this job needs at least {format_size(minimum)}.\n{parts}",
            minimum,
            f'Try budget="{minimum // MIB}MiB", or a smaller batch.',
        )
        error.arena_bytes, error.room_bytes = plan.arena_bytes, budget - footprint.total_bytes
        return error

    def _allowance_bytes(self, plan: Plan) -> int:
        costs = [step.cost for step in plan.all_steps()]
        guessed = sum(c.seconds for c in costs if c.guessed) / sum(c.seconds for c in costs)
        scratch_bytes = max(cost.scratch_bytes for cost in costs)
        unknown_bytes = int(_KERNEL_CODE_BYTES * guessed + scratch_bytes * _SCRATCH_SPREAD)
        other_bytes = _OTHER_KERNELS_BYTES if self.cache.was_filled else 0
        return NEXT_RUN_BYTES + other_bytes + unknown_bytes + self.later_bytes
