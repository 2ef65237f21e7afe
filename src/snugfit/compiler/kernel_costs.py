"""The costs that a graph is planned with: of its kernels, eager code, the update and the disk."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from snugfit import system
from snugfit.compiler import autotuning
from snugfit.compiler import budget as budgets
from snugfit.compiler.context import StepContext
from snugfit.compiler.disk_cache import DiskCache
from snugfit.compiler.resident_tensors import ResidentTensors
from snugfit.eager import runner
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, Costs, estimate
from snugfit.graph.io_traffic import READ_RATE, READ_SECONDS
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, Tier
from snugfit.planner.passes.paging import paged_slots
from snugfit.planner.pipeline import Planner
from snugfit.planner.search.candidates import WEAR_SECONDS_PER_BYTE
from snugfit.planner.search.problem import LARGEST_HEAP_SCRATCH_BYTES
from snugfit.runtime.persistent_tensors import Places
from snugfit.sizes import Limit
from snugfit.tracing.tracer import Trace

DISK_BYTES_PER_SECOND = 1e9
"""A modest solid-state disk."""

# Linux writes a changed page to the disk after this long, or once such pages fill this share.
_WRITEBACK_SECONDS, _DIRTY_SHARE = 30, 0.1
_LEAST_WEAR_SHARE = 1 / 8

_trial_budget = ContextVar[Limit | None]("trial_budget", default=None)


@contextmanager
def trials_within(budget: Limit | None) -> Iterator[None]:
    """Inside, kernels are timed within this budget, whichever one a step is planned for."""
    token = _trial_budget.set(budget)
    try:
        yield
    finally:
        _trial_budget.reset(token)


def measure(
    trace: Trace,
    planner: Planner,
    resident: ResidentTensors,
    cache: DiskCache,
    budget: Limit,
    context: StepContext,
) -> dict[Hashable, Cost]:
    ceiling_bytes = _trial_ceiling_bytes(planner, resident, _trial_budget.get() or budget, context)
    ceiling_bytes -= context.device.children_bytes()
    costs, settled = autotuning.measure(planner, trace.slots, context, cache, ceiling_bytes)
    cache.add_costs(costs, settled)
    costs = planner.smoothed_costs(costs)
    for operation in planner.graph.operations:
        if operation.name in ops.OPAQUE:
            costs[operation.signature()] = runner.cost_of(trace, resident.usages, operation)
        if operation.name == ops.UPDATE and context.updater:
            parameter, tier = resident.parameters[operation.args[0]], planner.graph.tier
            nbytes = context.updater.scratch_bytes(parameter)
            known = costs.get(operation.signature(), Cost(0)).scratch_bytes
            seconds = estimate(operation, tier, context.updater.flops(parameter)).seconds
            costs[operation.signature()] = Cost(seconds, max(nbytes, known))
    return costs | _paging_rates(planner.graph, context)


def cached_wear(graph: Graph, costs: Costs) -> Cost:
    """The wear of a byte that is spilled to the page cache, which few steps' writes get through."""
    known = (costs.get(operation.signature()) for operation in graph.operations)
    share = sum(cost.seconds for cost in known if cost) / _WRITEBACK_SECONDS
    return Cost(WEAR_SECONDS_PER_BYTE * min(max(share, _LEAST_WEAR_SHARE), 1))


def stays_in_page_cache(nbytes: int) -> bool:
    return nbytes < _DIRTY_SHARE * system.available_bytes()


def exceeds_page_cache(graph: Graph) -> bool:
    return _paged_bytes(graph) > system.available_bytes()


def _paged_bytes(graph: Graph) -> int:
    return sum(graph.bytes_of(role, Tier.FILE) for role in Role)


def _paging_rates(graph: Graph, context: StepContext) -> dict[Hashable, Cost]:
    is_uncached = exceeds_page_cache(graph)
    seconds = 1 / DISK_BYTES_PER_SECOND if is_uncached else READ_SECONDS
    if context.host:
        return context.host.rates(_paged_bytes(graph), seconds)
    return {READ_RATE: Cost(seconds)} if is_uncached else {}


def _trial_ceiling_bytes(
    planner: Planner, resident: ResidentTensors, budget: Limit, context: StepContext
) -> int:
    """How large the process may grow while kernels are timed. Weights in the way are paged."""
    paged, held_bytes = paged_slots(planner.graph), budgets.held_bytes(context.arena)
    if context.options.forecast_bytes:
        return context.options.forecast_bytes
    coming_bytes = resident.needs(paged).coming_bytes
    # A budget that is already broken cannot be kept, and its refusal takes as little as it can.
    if budget == "min" or budget <= held_bytes:
        least_bytes = planner.closest_plan("min", {}, 0).arena_bytes
        margin_bytes = budgets.MARGIN_BYTES + 2 * context.device.granule_bytes
        return held_bytes + least_bytes + max(coming_bytes, 0) + margin_bytes
    largest_bytes = autotuning.largest_trial_bytes(planner)
    wanted_bytes = held_bytes + largest_bytes + LARGEST_HEAP_SCRATCH_BYTES
    is_short = wanted_bytes + budgets.PLANNING_BYTES // 2 > budget
    if is_short and -coming_bytes > budgets.COMFORT_BYTES:
        # Those that the plan has room for will come back.
        weights = {
            slot: item
            for slot, item in resident.persistent.items()
            if slot in planner.keepable and item.role in (Role.FROZEN, Role.TRAINABLE)
        }
        pinned = {slot for slot, item in weights.items() if item.needs_memory and context.host}
        if context.host:
            context.host.require(sum(weights[slot].nbytes for slot in pinned))
        context.pager.settle(weights, Places(paged, pinned))
    return budget - 2 * budgets.MARGIN_BYTES
