"""Ranks the persistent values that could be paged, by the gain from keeping each in memory."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import accumulate

from snugfit.graph.io_traffic import traffic_by_slot
from snugfit.graph.values import Role, Tier
from snugfit.planner.search.problem import Problem

_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass(frozen=True)
class Resident:
    """Keeping the slot in memory takes `nbytes`, and saves a step `nanoseconds`."""

    slot: int
    nbytes: int
    nanoseconds: int


def ranked(problem: Problem, keepable: Set[int]) -> tuple[list[Resident], list[Resident]]:
    """The values that are expensive to page, and the rest. Each list has the most useful first.

    A value is expensive if a step writes it, or if a loop on a GPU reads it for each tile while
    nothing else is computed. Values of equal use are ordered so that any first few are spread over
    the whole step, and reading the others can keep pace with the step.
    """
    graph, seconds, looped = problem.graph, dict.fromkeys(keepable, 0.0), set[int]()
    for operation in graph.operations if keepable else ():
        for slot, traffic in traffic_by_slot(graph, operation).items():
            if slot in keepable:
                if (loop := operation.body) and graph.tier is Tier.DEVICE:
                    looped.add(slot)
                    traffic *= -(-int(loop.rows) // max(loop.tile_choices))
                seconds[slot] += traffic.seconds(problem.rates)
    written, frozen = list[Resident](), list[Resident]()
    for slot, value in {v.slot: v for v in graph.values if v.slot in keepable}.items():
        resident = Resident(slot, value.nbytes, round(seconds[slot] * 1e9))
        (frozen if value.role is Role.FROZEN and slot not in looped else written).append(resident)
    for residents in (written, frozen):
        residents.sort(key=lambda r: (r.nbytes, r.slot))
        spread = {r.slot: number * _GOLDEN_RATIO % 1 for number, r in enumerate(residents)}
        residents.sort(key=lambda r: (-r.nanoseconds / r.nbytes, r.nbytes, spread[r.slot]))
    return written, frozen


def total_bytes(residents: list[Resident]) -> int:
    return sum(resident.nbytes for resident in residents)


def first_within(residents: list[Resident], room_bytes: float) -> list[Resident]:
    """The longest prefix that fits, so that more room never drops a value that was kept."""
    totals = accumulate(resident.nbytes for resident in residents)
    return residents[: sum(total <= room_bytes for total in totals)]
