"""Overlaps a GPU's copies to and from the CPU with computation, on a side stream.

A read or a reload starts early, and a spill ends late. Each copy gets an `AWAIT` where the
computation needs it to be finished, and holds its buffer until then. At most `lead_bytes` are in
flight at once, so the peak grows by no more than that. Linear in the schedule.
"""

from collections import deque
from collections.abc import Sequence, Set
from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.io_traffic import NO_TRAFFIC
from snugfit.graph.operations import Operation
from snugfit.graph.values import View
from snugfit.planner.plan import Plan
from snugfit.planner.search.problem import Problem


def with_overlap(
    problem: Problem, steps: Sequence[int], lead_bytes: int
) -> tuple[Problem, list[int], set[int]]:
    """The problem with its awaits, the steps to run, and the positions of those that run aside."""
    operations = problem.graph.operations
    sizes = {
        position: problem.size[_carried(operations[index]).value]
        for position, index in enumerate(steps)
        if operations[index].name in ops.COPIES and problem.traffic[index].calls
    }
    spills = {p: n for p, n in sizes.items() if operations[steps[p]].name == ops.SPILL}
    share_bytes = lead_bytes // 2 if spills else lead_bytes
    ends = _ends(problem, steps, spills, share_bytes)
    incoming = {p: n for p, n in sizes.items() if p not in spills}
    starts = _starts(problem, steps, incoming, ends, share_bytes)

    awaits = {p: len(operations) + n for n, p in enumerate((*ends, *starts))}
    before: dict[int, list[tuple[int, bool]]] = {}
    for position, end in ends.items():
        before.setdefault(end, []).append((awaits[position], False))
    for position, start in starts.items():
        before.setdefault(start, []).append((steps[position], True))
    sequence: list[tuple[int, bool]] = []
    for position, index in enumerate(steps):
        sequence += before.get(position, ())
        sequence.append((awaits[position] if position in starts else index, position in ends))
    copies = (operations[steps[position]] for position in awaits)
    added = [(copy.beside(ops.AWAIT, (_carried(copy),)), NO_TRAFFIC) for copy in copies]
    aside = {position for position, (_, is_aside) in enumerate(sequence) if is_aside}
    return problem.extended(added), [index for index, _ in sequence], aside


def marked(plan: Plan, aside: Set[int]) -> Plan:
    """The plan with the side stream's steps marked, and the time that both streams take."""
    steps = tuple(replace(s, aside=True) if p in aside else s for p, s in enumerate(plan.steps))
    now = side = 0.0
    arrivals: dict[int, float] = {}
    for step in steps:
        if step.aside:
            side = arrivals[_carried(step.operation).value] = max(side, now) + step.cost.seconds
        elif step.operation.name == ops.AWAIT:
            now = max(now, arrivals.pop(step.operation.reads[0]))
        else:
            now += step.cost.seconds
    return replace(plan, steps=steps, step_seconds=now)


def _carried(copy: Operation) -> View:
    view: View = copy.args[1] if copy.name == ops.SPILL else copy.output
    return view


def _ends(
    problem: Problem, steps: Sequence[int], spills: dict[int, int], lead_bytes: int
) -> dict[int, int]:
    """For each spill on the side stream, the position before which it is awaited.

    A spill is awaited once the computation has taken as long as the copy, or when its memory is
    needed.
    """
    ends: dict[int, int] = {}
    flying: deque[tuple[int, float]] = deque()
    now = side = 0.0
    for position, index in enumerate(steps):
        coming_bytes = spills.get(position, 0)
        while flying and (
            flying[0][1] <= now
            or sum(spills[p] for p, _ in flying) + coming_bytes > lead_bytes
            or any(problem.reads[steps[p]] == problem.makes[index] for p, _ in flying)
        ):
            ends[flying.popleft()[0]] = position
        if 0 < coming_bytes <= lead_bytes:
            flying.append((position, side := max(side, now) + problem.costs[index].seconds))
        else:
            now += problem.costs[index].seconds
    return ends


def _starts(
    problem: Problem,
    steps: Sequence[int],
    incoming: dict[int, int],
    ends: dict[int, int],
    lead_bytes: int,
) -> dict[int, int]:
    """For each read or reload on the side stream, the position before which it starts."""
    starts: dict[int, int] = {}
    free_from: dict[int, int] = {}
    ready_from: dict[int, int] = {}
    flying: deque[int] = deque()
    earliest = flying_bytes = 0
    for position, index in enumerate(steps):
        operation = problem.graph.operations[index]
        if 0 < incoming.get(position, 0) <= lead_bytes:
            flying.append(position)
            flying_bytes += incoming[position]
            while flying_bytes > lead_bytes:
                earliest = max(earliest, flying[0] + 1)
                flying_bytes -= incoming[flying.popleft()]
            sources = (ready_from.get(value, 0) for value in operation.reads)
            earliest = max(earliest, free_from.get(operation.output.value, 0), *sources)
            if earliest < position:
                starts[position] = earliest
        for value in (*problem.reads[index], *problem.makes[index]):
            free_from[value] = ends.get(position, position + 1)
        ready_from.update(dict.fromkeys(operation.writes, position + 1))
    return starts
