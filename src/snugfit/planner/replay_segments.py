"""Finds the runs of steps in a GPU's plan that graph replay can capture. Linear in the plan.

A replayed graph repeats kernels on fixed addresses, and runs no Python. So a run ends at a step
that reads the batch, uses the CPU or a disk, copies on the side stream, or has an effect. A failed
capture cannot be undone, so a run holds only kernels that are known never to wait for the GPU.
"""

from itertools import groupby

from snugfit.graph.values import Role, Tier
from snugfit.planner.inner_regions import inner_regions
from snugfit.planner.plan import Instruction, Plan

# Launching a graph costs about as much as launching this many kernels.
_FEWEST_KERNELS = 4


def graph_segments(plan: Plan) -> tuple[range, ...]:
    """Each run that is worth capturing, as a range of positions in the plan's steps."""
    if plan.graph.tier is not Tier.DEVICE or not plan.pooled:
        return ()
    if inner_regions(plan):
        # Which of its steps run is known only as it goes.
        return ()
    # A capture hides the generator's state.
    redrawn = plan.redrawn()
    allowed = [step.index not in redrawn and _is_capturable(plan, step) for step in plan.steps]
    runs = (list(run) for can, run in groupby(range(len(allowed)), allowed.__getitem__) if can)
    return tuple(
        range(run[0], run[-1] + 1)
        for run in runs
        if sum(_launches(plan.steps[position]) for position in run) >= _FEWEST_KERNELS
    )


def _is_capturable(plan: Plan, step: Instruction) -> bool:
    operation = step.operation
    if operation.effect or step.aside or plan.uses_disk(step):
        return False
    values = [plan.graph.values[number] for number in (*operation.reads, *operation.writes)]
    if any(value.role is Role.INPUT or value.tier is Tier.HOST for value in values):
        return False
    replayable = operation.facts.replayable
    return operation.pointwise if replayable is None else replayable


def _launches(step: Instruction) -> bool:
    return not step.operation.facts.free and all(view.numel for view in step.operation.views())
