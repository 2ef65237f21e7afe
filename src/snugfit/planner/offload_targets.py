"""Divides what a GPU's plan pages between pinned CPU memory and the disk.

Pinned memory goes first to the values that cannot be on a disk, then to those that a step writes,
and then to those that it reads most often. Linear in the plan, apart from sorting its values.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

from snugfit.graph.io_traffic import traffic_by_slot
from snugfit.graph.values import Role, Tier
from snugfit.planner.plan import Plan


@dataclass(frozen=True)
class PinningLimits:
    """The CPU memory that a plan may pin, `nbytes`, and the slots whose place is already decided.

    Slots that are `pinned` already take none of that memory, and nor do spills of up to
    `spill_bytes`.
    """

    nbytes: float
    needing_memory: Set[int] = frozenset()
    pinned: Set[int] = frozenset()
    filed: Set[int] = frozenset()
    spill_bytes: int = 0


def with_pinning(plan: Plan, room: PinningLimits) -> tuple[Plan, int]:
    """The pinned plan, and the CPU memory that it adds. That exceeds the room only if it must."""
    graph, moved = plan.graph, Counter[int]()
    paged = {value.slot: value for value in graph.values if value.tier.is_paged}
    for step in plan.steps:
        for slot, traffic in traffic_by_slot(graph, step.operation).items():
            moved[slot] += traffic.read_bytes
    chosen = paged.keys() & (room.needing_memory | room.pinned)
    added_bytes = sum(paged[slot].nbytes for slot in chosen - room.pinned)
    spill_bytes = plan.spill_bytes if plan.spill_bytes > room.spill_bytes else 0
    pins_spills = not spill_bytes or added_bytes + spill_bytes <= room.nbytes
    added_bytes += spill_bytes if pins_spills else 0

    def rank(slot: int) -> tuple[bool, float, int]:
        return paged[slot].role is Role.FROZEN, -moved[slot] / paged[slot].nbytes, slot

    for slot in sorted(paged.keys() - chosen - room.filed, key=rank):
        if added_bytes + paged[slot].nbytes <= room.nbytes:
            chosen.add(slot)
            added_bytes += paged[slot].nbytes
    values = (replace(v, tier=Tier.PINNED) if v.slot in chosen else v for v in graph.values)
    graph = replace(graph, values=tuple(values))
    return replace(plan, graph=graph, pins_spills=pins_spills), added_bytes
