"""A graph and its costs, boiled down to the lists that the search works on.

A schedule is an *order*: operation numbers, where a number that comes again is a recomputation,
and each read sees the latest run of its value's producer. Orders leave out the operations that
consume gradients; `Problem.with_consumers` puts each at the first safe place.
"""

from dataclasses import dataclass

from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, Costs, cost_of, estimate
from snugfit.graph.step_graph import Graph
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.in_place import overwritable_inputs
from snugfit.planner.ordering import dependencies
from snugfit.sizes import MIB, round_up

ALIGNMENT_BYTES = 64
HUGE_PAGE_BYTES = 2 * MIB

LARGEST_HEAP_SCRATCH_BYTES = 24 * MIB
"""A kernel that allocates more than this is given room in the arena, which the runtime lends to
the system while the kernel runs. So one hungry kernel does not raise the whole step's reserve."""


@dataclass(frozen=True)
class Problem:
    """Lists run over operations, except `size` over values. Only temporary values appear.

    `shares` are `(input, output)` pairs that use the same memory if the input dies there.
    """

    graph: Graph
    size: list[int]
    producer: dict[int, int]
    reads: list[tuple[int, ...]]
    makes: list[tuple[int, ...]]
    shares: list[list[tuple[int, int]]]
    costs: list[Cost]
    nanoseconds: list[int]
    workspace: list[int]
    repeatable: list[bool]
    base_order: list[int]
    consumers: dict[int, set[int]]
    early_update: bool

    def time_of(self, order: list[int]) -> int:
        return sum(map(self.nanoseconds.__getitem__, (*order, *self.consumers)))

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


def formulate(
    graph: Graph, costs: Costs, config: MemoryOptimizationConfig, timed: bool = True
) -> Problem:
    """Unless `timed`, choices follow estimated times, which are the same in every process."""
    operations = graph.operations
    own = [value.temporary for value in graph.values]
    priced = [cost_of(operation, costs) for operation in operations]
    before = dependencies(graph)
    # Updates wait for recomputation. Any other change to a caller's tensor does not.
    fleeting = {
        old
        for operation in operations
        if operation.name not in ops.CONSUMERS
        for old, _ in operation.overwrites
        if not own[old]
    }
    shares = [[pair for pair in op.overwrites if own[pair[0]]] for op in operations]
    if config.in_place:
        for pairs, operation in zip(shares, operations, strict=True):
            pairs += [(v, operation.output.value) for v in overwritable_inputs(graph, operation)]
    return Problem(
        graph=graph,
        size=[round_up(value.nbytes, ALIGNMENT_BYTES) for value in graph.values],
        producer=graph.producers(),
        reads=[tuple(v for v in op.reads if own[v]) for op in operations],
        makes=[tuple(v for v in op.writes if own[v]) for op in operations],
        shares=shares,
        costs=priced,
        nanoseconds=[
            round(c.seconds * 1e9) for c in (priced if timed else map(estimate, operations))
        ],
        workspace=[_workspace_bytes(cost) for cost in priced],
        repeatable=[
            not (op.effect or op.name == ops.LOOP or fleeting.intersection(op.repeated().reads))
            for op in operations
        ],
        base_order=[i for i, op in enumerate(operations) if op.name not in ops.CONSUMERS],
        consumers={i: before[i] for i, op in enumerate(operations) if op.name in ops.CONSUMERS},
        early_update=config.early_update,
    )


def _workspace_bytes(cost: Cost) -> int:
    if cost.scratch_bytes <= LARGEST_HEAP_SCRATCH_BYTES:
        return 0
    # Memory is lent in whole huge pages, wherever the room happens to start.
    return round_up(cost.scratch_bytes, HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES
