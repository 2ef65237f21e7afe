"""The planner from end to end: the passes, then the search, then the verifier."""

import math
from collections.abc import Hashable, Iterator, Set
from dataclasses import replace

from snugfit.errors import BudgetError
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, Costs
from snugfit.graph.io_traffic import NO_DISK, WEAR_RATE, block_product, block_read, decodes
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, Tier
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.passes.sequence import run_passes, unplanned_bytes
from snugfit.planner.plan import Plan, Recipe
from snugfit.planner.search.budget_search import Search
from snugfit.planner.verifier import verify
from snugfit.sizes import MIB, Limit, format_size

# A row's time in a tile is at most this share of its time in the next smaller tile.
_LARGER_TILE = 0.99
# With ample memory, this many bytes of weights are updated together.
_GATHERED_BYTES = 16 * MIB


class Planner:
    """Runs the passes, which need no costs, once. The costs can then be measured for the search.

    The graph's paged values stay in their files, except that `keepable` slots stay in memory if
    there is room. `tiles` fixes the tile size, as a `Recipe` numbers it. If memory is `ample`, the
    planner skips the changes that save little memory and cost more calls.
    """

    def __init__(
        self,
        graph: Graph,
        config: MemoryOptimizationConfig,
        keepable: Set[int] = frozenset(),
        tiles: int | None = None,
        ample: bool = False,
    ) -> None:
        if ample and graph.bytes_of(Role.TRAINABLE) <= _GATHERED_BYTES * graph.tier.grain:
            # Updates that come together are one call.
            config = replace(config, early_update=False)
        self.config, self.keepable, self.tiles = config, keepable, tiles
        self._unplanned_bytes = unplanned_bytes(graph)
        self._passed = run_passes(graph, config, ample)
        self.graph = self._passed.graph
        self._searches: dict[bool, tuple[Costs, Search]] = {}

    def operations(self) -> Iterator[tuple[Graph, Operation, Operation | None]]:
        """Each operation that a plan might compute, with its graph and the loop that it is in."""
        for outer in self.graph.operations:
            loop = outer.body
            bodies = [*map(loop.tile, loop.tile_choices)] if loop else []
            inside = [(body, inner) for body in bodies for inner in body.operations]
            around = outer if loop else None
            for graph, operation in inside or [(self.graph, outer)]:
                is_streamed = operation.name == ops.STREAMED
                parts = [block_product(operation), block_read(operation)] if is_streamed else []
                for part in parts or [operation]:
                    # Decoding is timed, because no estimate would be close on every GPU.
                    is_timed = graph.tier is Tier.DEVICE and decodes(part)
                    if is_timed or not part.facts.fetches:
                        yield graph, part, around

    def smoothed_costs(self, costs: Costs) -> dict[Hashable, Cost]:
        """The costs with timing noise removed, so that a row always costs less in a larger tile."""
        found = dict(costs)
        for loop in (operation.body for operation in self.graph.operations if operation.body):
            tile_rows = sorted(loop.tile_choices)
            for family in zip(*(loop.tile(rows).operations for rows in tile_rows), strict=True):
                row_seconds = math.inf
                for rows, operation in zip(map(int, tile_rows), family, strict=True):
                    is_streamed = operation.name == ops.STREAMED
                    key = (block_product(operation) if is_streamed else operation).signature()
                    if key in found:
                        row_seconds = min(row_seconds * _LARGER_TILE, found[key].seconds / rows)
                        found[key] = replace(found[key], seconds=row_seconds * rows)
        return found

    def search(self, costs: Costs, timed: bool = True) -> Search:
        timed = timed or not costs
        if timed not in self._searches or self._searches[timed][0] is not costs:
            search = Search(self.graph, costs, self.config, self.keepable, timed, self.tiles)
            self._searches[timed] = costs, search
        return self._searches[timed][1]

    def plan(self, limit: Limit | None, costs: Costs) -> Plan:
        """The fastest plan whose arena is within the limit. Raises `BudgetError` if none is."""
        plan = self.closest_plan(limit, costs)
        require_within(plan, limit)
        return plan

    def closest_plan(self, limit: Limit | None, costs: Costs, room_bytes: float = math.inf) -> Plan:
        """The fastest plan within the limit, or else the smallest.

        `room_bytes` is for the arena together with the keepable values that stay in memory.
        """
        plan = None
        if limit != "min" and room_bytes:
            search, limits = self.search(costs), (limit or math.inf, room_bytes)
            plan = search.overlapped(*limits) or search.fastest(*limits)
            if plan and plan.spill_bytes and costs.get(WEAR_RATE) == NO_DISK:
                # The search that finds the minimum may get lower with no spill.
                other = self.search(costs, timed=False).fastest(*limits) or plan
                plan = min(plan, other, key=lambda found: found.spill_bytes)
        if plan is None:
            # Timings differ from run to run. A minimum must hold in the next, so it ignores them.
            steady = self.search(costs, timed=False)
            minimum = steady.minimum_bytes()
            most = max(minimum if limit == "min" else limit or math.inf, minimum)
            plan = steady.fastest(most, max(room_bytes, minimum)) or steady.smallest()
        return self._finished(plan)

    def follow(self, recipe: Recipe, costs: Costs) -> Plan:
        return self._finished(self.search(costs).follow(recipe))

    def _finished(self, plan: Plan) -> Plan:
        verify(plan)
        counts = {**plan.counts, "reorder": self._passed.moved, "fuse": self._passed.fused}
        return replace(
            plan, counts=counts, unplanned_bytes=self._unplanned_bytes, pruned=self._passed.pruned
        )


def require_within(plan: Plan, limit: Limit | None) -> None:
    if isinstance(limit, int) and plan.arena_bytes > limit:
        raise BudgetError(
            f"A max_memory_usage of {format_size(limit)} is too small: this graph's values need at "
            f"least {format_size(plan.arena_bytes)}. Try max_memory_usage={plan.arena_bytes}.",
            plan.arena_bytes,
        )
