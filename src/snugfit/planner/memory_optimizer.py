"""`MemoryOptimizer`, the planner's public interface."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

from snugfit.errors import OptimizationError, UsageError
from snugfit.graph.step_graph import Graph
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.memory_analysis import MemoryAnalysis, analyse
from snugfit.planner.pipeline import Planner
from snugfit.planner.plan import Plan
from snugfit.sizes import format_size


@dataclass(frozen=True)
class MemoryOptimizationReport:
    """A plan, and the peak of the graph's temporary values in eager PyTorch and under that plan."""

    plan: Plan
    peak_bytes_before: int
    peak_bytes_after: int
    counts: Mapping[str, int]

    def __str__(self) -> str:
        used = ", ".join(f"{lever} {count}" for lever, count in self.counts.items() if count)
        before, after = format_size(self.peak_bytes_before), format_size(self.peak_bytes_after)
        return f"Peak {before} before, {after} after ({used or 'no lever used'})"


class MemoryOptimizer:
    """Plans a whole step: the fastest mix of keeping, recomputing and tiling that fits.

    On its own it estimates costs from shapes. `TrainStep` gives the same planner measured ones.

    Example:
        graph = snugfit.capture(model, batch, optimizer=optimizer)
        config = snugfit.MemoryOptimizationConfig(max_memory_usage="256MiB")
        print(snugfit.MemoryOptimizer(config).optimize(graph).plan)
    """

    def __init__(self, config: MemoryOptimizationConfig | None = None) -> None:
        self.config = checked_config(config)
        self._analyse: Callable[[], MemoryAnalysis] | None = None

    @classmethod
    def with_config(cls, config: MemoryOptimizationConfig) -> Self:
        return cls(config)

    def optimize(self, graph: Graph) -> MemoryOptimizationReport:
        """Plan `graph`, which stays as it is. Raises `BudgetError` if nothing fits."""
        self._analyse = None
        if not isinstance(graph, Graph) or not graph.operations:
            found = "an empty graph" if isinstance(graph, Graph) else f"a {type(graph).__name__}"
            raise OptimizationError(f"Cannot plan {found}. Pass what snugfit.capture returns.")
        plan = Planner(graph, self.config).plan(self.config.limit, {})
        self._analyse = cache(partial(analyse, graph, self.config, plan))
        return MemoryOptimizationReport(plan, plan.unplanned_bytes, plan.arena_bytes, plan.counts)

    def get_analysis(self) -> MemoryAnalysis | None:
        """The analysis of the last plan, or None if there is none."""
        return self._analyse() if self._analyse else None


def checked_config(config: object) -> MemoryOptimizationConfig:
    if config is None:
        return MemoryOptimizationConfig()
    if not isinstance(config, MemoryOptimizationConfig):
        raise UsageError(f"config must be a MemoryOptimizationConfig, not {type(config).__name__}.")
    return config
