"""How a step's time depends on its budget, worked out without moving or changing anything."""

from dataclasses import dataclass
from typing import Any

from snugfit.compiler import pipeline
from snugfit.compiler.budget import LEFT_FREE_BYTES, Fitter, room_within
from snugfit.compiler.capture import can_update
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.errors import BudgetError
from snugfit.garbage_collection import collector_paused
from snugfit.planner.plan import Plan
from snugfit.sizes import MIB, round_up

_POINTS = 8
_POINT_MULTIPLE_BYTES = 16 * MIB


@dataclass(frozen=True)
class BudgetCurve:
    """The costs of an unsplit batch. `plan` is the one for the budget, or else for the minimum.

    Of the minimum, `held_bytes` do not depend on the batch.
    `curve` pairs budgets with seconds, from the minimum to where more memory gains nothing.
    """

    plan: Plan
    fits: bool
    minimum_bytes: int
    held_bytes: int
    least_arena_bytes: int
    curve: list[tuple[int, float]]


@collector_paused()
def budget_curve(compiler: StepCompiler, batch: Any, update: bool) -> BudgetCurve:
    context = compiler.context

    def timed(_failed: object) -> tuple[pipeline.LoweredGraph, Fitter]:
        trace = compiler.trace_of(batch, context.options.dynamic)
        request = pipeline.CompileRequest(trace, update and can_update(trace, context.updater), {})
        lowered = pipeline.run_passes(request, context)
        return lowered, pipeline.time_kernels(lowered)

    lowered, fitter = compiler.retrying(timed)
    planner = lowered.planner
    try:
        plan, fits = pipeline.fit(lowered, fitter, lowered.budget), True
    except BudgetError:
        plan, fits = None, False
    smallest = planner.closest_plan("min", fitter.costs, 0)
    footprint = fitter.footprint(smallest, precise=False)
    minimum_bytes = fitter.minimum_bytes(smallest, footprint)
    while plan is None:
        try:
            plan = pipeline.fit(lowered, fitter, minimum_bytes)
        except BudgetError as error:
            minimum_bytes = error.minimum_bytes
    plan = fitter.in_the_next_run(plan)
    search, curve = planner.search(fitter.costs), dict[int, float]()
    most_bytes = max(footprint.total_bytes + search.ample_bytes() + LEFT_FREE_BYTES, minimum_bytes)
    for point in range(_POINTS):
        # Time changes fastest near the minimum, so the points are closest there.
        budget = int(minimum_bytes * (most_bytes / minimum_bytes) ** (point / (_POINTS - 1)) ** 2)
        budget = round_up(budget, _POINT_MULTIPLE_BYTES) if point else minimum_bytes
        seconds = search.seconds_within(room_within(budget - footprint.total_bytes))
        curve[budget] = min([seconds or smallest.step_seconds, *curve.values()])
    held_bytes = footprint.total_bytes - footprint.reserve_bytes
    return BudgetCurve(
        plan, fits, minimum_bytes, held_bytes, smallest.arena_bytes, list(curve.items())
    )
