"""Reduces a graph and its costs to the lists that the search works on.

A schedule is an *order*: operation numbers, where a number that comes again is a recomputation, and
each read sees the latest run of its value's producer. Orders leave out the operations that consume
gradients; `Problem.with_consumers` puts each at the first safe place.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from snugfit.graph import operations as ops
from snugfit.graph.costs import PIECE_BYTES, Cost, Costs
from snugfit.graph.io_traffic import NO_TRAFFIC, Traffic, cost_of, traffic_of
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Tier
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.in_place import overwritable_inputs
from snugfit.planner.passes.reordering import dependencies
from snugfit.sizes import HUGE_PAGE_BYTES, MIB, round_up

ALIGNMENT_BYTES = {Tier.HOST: 64, Tier.DEVICE: 256}
"""At a smaller alignment, kernels may round differently or be slower."""

LARGEST_HEAP_SCRATCH_BYTES = 24 * MIB
"""A kernel that allocates more than this is given room in the arena, which the runtime lends to
the system while the kernel runs. So one such kernel does not raise the whole step's reserve. A
GPU's arena cannot be lent."""

# An update stages a piece of a weight, and a piece of each of up to three moments.
_STAGING_BYTES = 4 * PIECE_BYTES


@dataclass(frozen=True)
class Problem:
    """Each list has an item for each operation, but `size` for each value. Only temporaries appear.

    `shares` are `(input, output)` pairs that use the same memory if the input dies there. `costs`
    include the time of the `traffic` with files, which `rates` price.
    """

    graph: Graph
    size: list[int]
    producer: dict[int, int]
    reads: list[tuple[int, ...]]
    makes: list[tuple[int, ...]]
    shares: list[list[tuple[int, int]]]
    costs: list[Cost]
    traffic: list[Traffic]
    rates: Costs
    nanoseconds: list[int]
    workspace: list[int]
    repeatable: list[bool]
    base_order: list[int]
    consumers: dict[int, set[int]]
    early_update: bool

    def time_of(self, order: list[int]) -> int:
        return sum(map(self.nanoseconds.__getitem__, (*order, *self.consumers)))

    def extended(self, added: Sequence[tuple[ops.Operation, Traffic]]) -> "Problem":
        """The problem with more operations, which only move values or wait for them."""
        operations = [operation for operation, _ in added]
        return replace(
            self,
            graph=replace(self.graph, operations=(*self.graph.operations, *operations)),
            reads=self.reads + [operation.reads for operation in operations],
            makes=self.makes + [operation.writes for operation in operations],
            shares=self.shares + [[] for _ in added],
            costs=self.costs + [Cost(traffic.seconds(self.rates)) for _, traffic in added],
            traffic=self.traffic + [traffic for _, traffic in added],
            workspace=self.workspace + [0] * len(added),
        )

    def with_consumers(self, order: list[int]) -> list[int]:
        """Add each update once its gradient exists and its weight is read for the last time."""
        if not self.early_update:
            return [*order, *self.consumers]
        last = {operation: position for position, operation in enumerate(order)}
        following: dict[int, list[int]] = {}
        for consumer, earlier in self.consumers.items():
            last[consumer] = max(map(last.__getitem__, earlier))
            following.setdefault(last[consumer], []).append(consumer)
        steps = []
        for position, operation in enumerate(order):
            steps.append(operation)
            if position in following:
                steps += following[position]
        return steps


def unpriced(graph: Graph, config: MemoryOptimizationConfig) -> Problem:
    """A problem for finding lifetimes, in which nothing has a cost or may be recomputed."""
    operations = graph.operations
    own, count = [value.temporary for value in graph.values], len(operations)
    before = dependencies(graph)
    shares = [[pair for pair in op.overwrites if own[pair[0]]] for op in operations]
    if config.in_place:
        for pairs, operation in zip(shares, operations, strict=True):
            pairs += [(v, operation.output.value) for v in overwritable_inputs(graph, operation)]
    return Problem(
        graph=graph,
        size=[round_up(int(value.nbytes), ALIGNMENT_BYTES[graph.tier]) for value in graph.values],
        producer=graph.producers(),
        reads=[tuple([v for v in op.reads if own[v]]) for op in operations],
        makes=[tuple([v for v in op.writes if own[v]]) for op in operations],
        shares=shares,
        costs=[Cost(0)] * count,
        traffic=[NO_TRAFFIC] * count,
        rates={},
        nanoseconds=[0] * count,
        workspace=[0] * count,
        repeatable=[False] * count,
        base_order=[i for i, op in enumerate(operations) if op.name not in ops.CONSUMERS],
        consumers={i: before[i] for i, op in enumerate(operations) if op.name in ops.CONSUMERS},
        early_update=config.early_update,
    )


def formulate(
    graph: Graph, costs: Costs, config: MemoryOptimizationConfig, timed: bool = True
) -> Problem:
    """The problem with costs. Unless `timed`, choices follow estimates, which never vary."""
    operations, tier = graph.operations, graph.tier
    traffic = [traffic_of(graph, operation) for operation in operations]

    def with_traffic(operation: ops.Operation, cost: Cost, moved: Traffic) -> Cost:
        if moved is NO_TRAFFIC:
            return cost
        scratch_bytes = cost.scratch_bytes
        if operation.name == ops.UPDATE and not config.tile:
            scratch_bytes += moved.read_bytes
        elif operation.name in ops.CONSUMERS:
            scratch_bytes += min(moved.read_bytes, _STAGING_BYTES * tier.grain)
        return replace(
            cost, seconds=cost.seconds + moved.seconds(costs), scratch_bytes=scratch_bytes
        )

    def priced_by(known: Costs) -> list[Cost]:
        pairs = zip(operations, traffic, strict=True)
        return [with_traffic(op, cost_of(op, known, tier), moved) for op, moved in pairs]

    priced = priced_by(costs)
    # Updates wait for recomputation. Any other change to a caller's tensor does not.
    changing = {v for v in graph.changed_before_updates() if not graph.values[v].temporary}
    return replace(
        unpriced(graph, config),
        costs=priced,
        traffic=traffic,
        rates=costs,
        nanoseconds=[round(cost.seconds * 1e9) for cost in (priced if timed else priced_by({}))],
        workspace=[_workspace_bytes(cost, tier) for cost in priced],
        repeatable=[
            not (op.effect or op.name == ops.LOOP or changing.intersection(op.repeated().reads))
            for op in operations
        ],
    )


def is_on_heap(scratch_bytes: int, tier: Tier) -> bool:
    """Whether a kernel's scratch comes from the step's reserve, and not from its arena."""
    return scratch_bytes <= LARGEST_HEAP_SCRATCH_BYTES or tier is Tier.DEVICE


def _workspace_bytes(cost: Cost, tier: Tier) -> int:
    if is_on_heap(cost.scratch_bytes, tier):
        return 0
    # Memory is lent in whole huge pages, wherever the room happens to start.
    return round_up(cost.scratch_bytes, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES
