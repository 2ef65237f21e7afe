"""How a plan uses its memory, and what more could be saved."""

from dataclasses import dataclass, replace

from snugfit.graph.step_graph import Graph
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan
from snugfit.sizes import format_size

_SAVING_LEVERS = ("reorder", "in_place", "reuse", "recompute", "tile", "page", "early_update")


@dataclass(frozen=True)
class Opportunity:
    """Changing the config's field `lever` would save `saving_bytes`, and add `extra_seconds`."""

    lever: str
    saving_bytes: int
    extra_seconds: float

    def __str__(self) -> str:
        setting = '"min"' if self.lever == "max_memory_usage" else "True"
        return (
            f"{self.lever}={setting} saves {format_size(self.saving_bytes)} "
            f"({self.extra_seconds:+.3g} s a step)"
        )


@dataclass(frozen=True)
class MemoryAnalysis:
    """The memory that a plan gives to the graph's temporary values.

    `total_bytes` is the sum of all `allocations`, and `peak_bytes` the arena that holds them.
    `fragmentation` is the share of the arena that is unused even when the most is alive.
    """

    total_bytes: int
    peak_bytes: int
    allocations: int
    average_bytes: float
    largest_bytes: int
    fragmentation: float
    opportunities: tuple[Opportunity, ...]


def analyse(graph: Graph, config: MemoryOptimizationConfig, plan: Plan) -> MemoryAnalysis:
    """Find each opportunity by planning again, which takes a few times as long as one plan."""

    def smallest(**changes: bool) -> Plan:
        return Planner(graph, replace(config, **changes)).plan("min", {})

    floor = plan if config.limit == "min" else smallest()
    comparisons = [("max_memory_usage", plan, floor)]
    comparisons += [
        (lever, floor, smallest(**{lever: True}))
        for lever in _SAVING_LEVERS
        if not getattr(config, lever)
    ]
    opportunities = [
        Opportunity(lever, old.arena_bytes - new.arena_bytes, new.step_seconds - old.step_seconds)
        for lever, old, new in comparisons
        if new.arena_bytes < old.arena_bytes
    ]
    sizes = plan.buffer_bytes
    return MemoryAnalysis(
        total_bytes=sum(sizes),
        peak_bytes=plan.arena_bytes,
        allocations=len(sizes),
        average_bytes=sum(sizes) / len(sizes),
        largest_bytes=max(sizes),
        fragmentation=1 - plan.live_bytes / plan.arena_bytes,
        opportunities=tuple(sorted(opportunities, key=lambda found: -found.saving_bytes)),
    )
