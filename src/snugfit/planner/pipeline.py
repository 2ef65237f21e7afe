"""The planner from end to end: the passes in their order, then the search, then the verifier."""

from collections.abc import Iterator
from dataclasses import replace

from snugfit.errors import BudgetError
from snugfit.graph.costs import Costs
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.planner import rewrites
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.lifetimes import lay_out
from snugfit.planner.ordering import frugal_order, permuted
from snugfit.planner.plan import Plan
from snugfit.planner.problem import formulate
from snugfit.planner.search import Search
from snugfit.planner.tiling import tile_heads
from snugfit.planner.verifier import verify
from snugfit.sizes import Limit, format_size


class Planner:
    """The part of planning that needs no costs, done once, so that they can be measured next."""

    def __init__(self, graph: Graph, config: MemoryOptimizationConfig) -> None:
        self._config = config
        eager = replace(config, in_place=False, early_update=False)
        self._unplanned_bytes = _live_bytes(graph, eager)
        graph = rewrites.free_whole_copies(graph)
        graph = rewrites.skip_round_trips(graph)
        if config.recompute:
            graph = rewrites.narrow_masks(graph)
        graph = rewrites.drop_unused(graph)
        if config.tile:
            graph = tile_heads(graph)
        self._moved = 0
        if config.reorder:
            order, moved = frugal_order(graph, config.early_update)
            if _live_bytes(reordered := permuted(graph, order), config) <= _live_bytes(
                graph, config
            ):
                graph, self._moved = reordered, moved
        self.graph = graph

    def operations(self) -> Iterator[tuple[Graph, Operation, Operation | None]]:
        """All that a plan might run: each with its graph, and the loop that it is in, if any."""
        for operation in self.graph.operations:
            if operation.body is None:
                yield self.graph, operation, None
                continue
            for rows in operation.body.tile_choices:
                body = operation.body.template.bind(rows=rows)
                yield from ((body, inner, operation) for inner in body.operations)

    def plan(self, limit: Limit | None, costs: Costs) -> Plan:
        """The fastest plan within the limit. Raises `BudgetError` if there is none."""
        plan = self.closest_plan(limit, costs)
        require_within(plan, limit)
        return plan

    def closest_plan(self, limit: Limit | None, costs: Costs) -> Plan:
        """The fastest plan within the limit, or else the smallest."""
        timed = Search(self.graph, costs, self._config)
        plan = None if limit in ("min", 0) else timed.fastest(limit)
        if plan is None:
            # Timings differ from run to run. A minimum must hold in the next, so it ignores them.
            steady = Search(self.graph, costs, self._config, timed=False) if costs else timed
            minimum = steady.minimum_bytes()
            plan = steady.fastest(max(limit, minimum) if isinstance(limit, int) else minimum)
            assert plan is not None
        verify(plan)
        counts = {**plan.counts, "reorder": self._moved}
        return replace(plan, counts=counts, unplanned_bytes=self._unplanned_bytes)


def require_within(plan: Plan, limit: Limit | None) -> None:
    if isinstance(limit, int) and plan.arena_bytes > limit:
        raise BudgetError(
            f"A max_memory_usage of {format_size(limit)} is too small: this graph's values need at "
            f"least {format_size(plan.arena_bytes)}. Try max_memory_usage={plan.arena_bytes}.",
            plan.arena_bytes,
        )


def _live_bytes(graph: Graph, config: MemoryOptimizationConfig) -> int:
    problem = formulate(graph, {}, config)
    return int(lay_out(problem, problem.base_order).live_bytes.max())
