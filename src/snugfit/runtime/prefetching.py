"""When to tell the system what a step will read, so that the disk works beside the CPU.

The bytes go to the page cache, which is the system's own memory and not the budget's.
"""

from collections.abc import Iterable

from snugfit.graph import operations as ops
from snugfit.planner.plan import Plan
from snugfit.weights.storage import PREFETCH_BYTES, FileBytes


def announcements(plan: Plan) -> dict[int, list[int]]:
    """For a position, the steps whose reads are to start just before it."""
    steps = plan.steps
    reading = [
        (position, min(step.traffic.read_bytes, PREFETCH_BYTES))
        for position, step in enumerate(steps)
        if step.traffic.read_bytes and step.operation.name != ops.READ_ROWS and plan.uses_disk(step)
    ]
    spilled_at = {
        s.operation.args[0]: p for p, s in enumerate(steps) if s.operation.name == ops.SPILL
    }
    found: dict[int, list[int]] = {}
    first = ahead_bytes = start = 0
    for position, nbytes in reading:
        while ahead_bytes + nbytes > PREFETCH_BYTES and reading[first][0] < position:
            start, ahead_bytes = reading[first][0] + 1, ahead_bytes - reading[first][1]
            first += 1
        ahead_bytes += nbytes
        operation = steps[position].operation
        # What is spilled later than this will still be in the cache.
        if operation.name != ops.RELOAD or spilled_at[operation.args[0]] < start:
            found.setdefault(start, []).append(position)
    return found


def announce(stretches: Iterable[FileBytes]) -> None:
    for stretch in stretches:
        stretch.file.prefetch(stretch.offset_bytes, min(stretch.nbytes, PREFETCH_BYTES))
