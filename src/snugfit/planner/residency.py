"""Which of the lasting values that could be paged are best kept in memory."""

from collections.abc import Set
from dataclasses import dataclass
from itertools import accumulate

from snugfit.graph.transfers import traffic_by_slot
from snugfit.graph.values import Role
from snugfit.planner.problem import Problem


@dataclass(frozen=True)
class Resident:
    """Keeping the slot in memory takes `nbytes`, and saves a step `nanoseconds`."""

    slot: int
    nbytes: int
    nanoseconds: int


def ranked(problem: Problem, keepable: Set[int]) -> tuple[list[Resident], list[Resident]]:
    """Those that a step writes, and those that it only reads: each with the most useful first."""
    graph, seconds = problem.graph, dict.fromkeys(keepable, 0.0)
    for operation in graph.operations if keepable else ():
        for slot, traffic in traffic_by_slot(graph, operation).items():
            if slot in keepable:
                seconds[slot] += traffic.seconds(problem.rates)
    written, frozen = list[Resident](), list[Resident]()
    for slot, value in {v.slot: v for v in graph.values if v.slot in keepable}.items():
        resident = Resident(slot, value.nbytes, round(seconds[slot] * 1e9))
        (frozen if value.role is Role.FROZEN else written).append(resident)
    for residents in (written, frozen):
        residents.sort(key=lambda r: (-r.nanoseconds / r.nbytes, r.nbytes, r.slot))
    return written, frozen


def total_bytes(residents: list[Resident]) -> int:
    return sum(resident.nbytes for resident in residents)


def first_within(residents: list[Resident], room_bytes: float) -> list[Resident]:
    """As many from the front as fit. So with more room, nothing that was kept is left out."""
    totals = accumulate(resident.nbytes for resident in residents)
    return residents[: sum(total <= room_bytes for total in totals)]
