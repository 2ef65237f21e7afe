"""Finds the steps of a plan that serve only one of the calls inside an opaque module.

If eager code leaves such a call out, as LayerDrop does, those steps are left out too. They are the
call's draws and effects, which keep their places in any plan, and all that follows from those or
from its arguments. Linear in the plan.
"""

from snugfit.graph import operations as ops
from snugfit.planner.plan import Plan

Region = tuple[int, int]
"""An opaque module's slot, and the number of a call inside it."""

# These find out for themselves that a gradient is absent.
_ALWAYS_RUN = frozenset({*ops.OPAQUE, *ops.CONSUMERS, ops.CLIP_FACTOR, ops.AWAIT})


def inner_regions(plan: Plan) -> dict[int, Region]:
    """The region of each position that has one."""
    found: dict[int, Region] = {}
    owners: dict[int, Region] = {}
    present: Region | None = None
    for position, step in enumerate(plan.steps):
        operation, region = step.operation, None
        if operation.name in (ops.INNER_ARGUMENTS, ops.INNER_GRADIENTS):
            region = present = (operation.args[0].slot, operation.args[1])
        elif operation.name in ops.TURNS:
            present = None
        elif operation.name not in _ALWAYS_RUN:
            values = (*operation.reads, *operation.writes)
            region = next((owners[value] for value in values if value in owners), None)
            if (operation.random or operation.effect) and not step.repeat:
                region = present or region
            if region:
                found[position] = region
        if region:
            owners |= {v: region for v in operation.writes if plan.graph.values[v].temporary}
    return found
