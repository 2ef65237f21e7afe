"""Divides what a GPU's plan pages between pinned host memory and the disk.

Host memory goes first to what cannot be on a disk, then to what a step writes, and then to what it
reads the most of. Linear in the plan, but for sorting its values.
"""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

from snugfit.graph.io_traffic import traffic_by_slot
from snugfit.graph.values import Role, Tier
from snugfit.planner.plan import Plan


@dataclass(frozen=True)
class HostRoom:
    """There is room for `nbytes` more. The rest are slots, and where they can be.

    Those that are `pinned` already take none of it, and nor do spills of up to `spill_bytes`.
    """

    nbytes: float
    needing_memory: Set[int] = frozenset()
    pinned: Set[int] = frozenset()
    filed: Set[int] = frozenset()
    spill_bytes: int = 0


def with_pinning(plan: Plan, room: HostRoom) -> tuple[Plan, int]:
    """Also returns the host memory that it adds. That is over the room only if it has to be."""
    graph, moved = plan.graph, Counter[int]()
    paged = {value.slot: value for value in graph.values if value.tier.is_paged}
    for step in plan.steps:
        for slot, traffic in traffic_by_slot(graph, step.operation).items():
            moved[slot] += traffic.read_bytes
    chosen = paged.keys() & (room.needing_memory | room.pinned)
    added_bytes = sum(paged[slot].nbytes for slot in chosen - room.pinned)
    spill_bytes = plan.spill_bytes if plan.spill_bytes > room.spill_bytes else 0
    pins_spills = not spill_bytes or added_bytes + spill_bytes <= room.nbytes
    added_bytes += spill_bytes * pins_spills

    def rank(slot: int) -> tuple[bool, float, int]:
        return paged[slot].role is Role.FROZEN, -moved[slot] / paged[slot].nbytes, slot

    for slot in sorted(paged.keys() - chosen - room.filed, key=rank):
        if added_bytes + paged[slot].nbytes <= room.nbytes:
            chosen.add(slot)
            added_bytes += paged[slot].nbytes
    values = (replace(v, tier=Tier.PINNED) if v.slot in chosen else v for v in graph.values)
    graph = replace(graph, values=tuple(values))
    return replace(plan, graph=graph, pins_spills=pins_spills), added_bytes
