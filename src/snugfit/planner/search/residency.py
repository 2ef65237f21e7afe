"""Which of the lasting values that could be paged are best kept in memory."""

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
    """Those that are dear to page, and the rest: each with the most useful first.

    Dear are those that a step writes, and on a GPU those that a loop reads for each of its tiles,
    while nothing else is computed. Any first few of equal ones are spread over the whole step, so
    that reading the others can keep pace with it.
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
    """As many from the front as fit. So with more room, nothing that was kept is left out."""
    totals = accumulate(resident.nbytes for resident in residents)
    return residents[: sum(total <= room_bytes for total in totals)]
