"""Computes what a plan holds in its arena, moment by moment through a step."""

from typing import Any

import numpy as np

from snugfit.graph import operations as ops
from snugfit.graph.operations import Phase
from snugfit.planner.plan import Instruction, Plan

KINDS = ("kept", "recomputed", "paged in", "gradients", "tiles and scratch")

_POINTS = 240
_FROM_FILES = frozenset({ops.READ, ops.READ_ROWS, ops.RELOAD})


def memory_record(plan: Plan) -> dict[str, Any]:
    """Return the memory chart's data. Each point is the peak of one interval of predicted time."""
    held = _held_bytes(plan)
    seconds = np.cumsum([_seconds(step) for step in plan.steps])
    intervals = np.minimum(seconds / max(seconds[-1], 1e-12) * _POINTS, _POINTS - 1).astype(int)
    totals = held.sum(0)
    members = (np.flatnonzero(intervals == interval) for interval in np.unique(intervals))
    points = [int(inside[totals[inside].argmax()]) for inside in members]
    backward = (i for i, step in enumerate(plan.steps) if _is_backward(step))
    return {
        "seconds": seconds[points].round(6).tolist(),
        "arena": dict(zip(KINDS, held[:, points].tolist(), strict=True)),
        "outside": dict(plan.outside),
        "backward_seconds": float(seconds[next(backward, -1)]),
        "plan": str(plan),
    }


def _seconds(step: Instruction) -> float:
    return step.tiling.seconds(step.operation.body.rows) if step.tiling else step.cost.seconds


def _is_backward(step: Instruction) -> bool:
    """Only a module's operations count: the loss's first gradient may be moved far ahead."""
    return step.operation.phase is Phase.BACKWARD and bool(step.operation.source)


def _held_bytes(plan: Plan) -> Any:
    """For each kind, the bytes that are alive as each operation ends."""
    lives: list[list[int]] = []
    latest: dict[int, list[int]] = {}
    for position, step in enumerate(plan.steps):
        for value in latest.keys() & step.operation.reads:
            latest[value][2] = position
        for value in step.offsets.keys() & step.operation.writes:
            latest[value] = [_kind(step), position, position + 1, plan.graph.values[value].nbytes]
            lives.append(latest[value])
    changes = np.zeros((len(KINDS), len(plan.steps) + 1), dtype=np.int64)
    for kind, start, end, nbytes in lives:
        changes[kind, start] += nbytes
        changes[kind, end] -= nbytes
    held = changes.cumsum(1)[:, :-1]
    held[-1] = [step.workspace[1] for step in plan.steps]
    return held


def _kind(step: Instruction) -> int:
    if step.operation.name in _FROM_FILES:
        return KINDS.index("paged in")
    if step.repeat:
        return KINDS.index("recomputed")
    return KINDS.index("kept" if step.operation.phase is Phase.FORWARD else "gradients")
