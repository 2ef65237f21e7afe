"""Finds the dependencies between operations, and a valid order that keeps fewer bytes alive.

Reordering is one pass of list scheduling. It delays an operation that makes more than it can free
until its result is needed, and runs one that frees more than it makes as soon as it can.
"""

import heapq
from dataclasses import replace
from itertools import pairwise

from snugfit.graph.operations import BARRIERS, CONSUMERS, SEND
from snugfit.graph.step_graph import Graph


def dependencies(graph: Graph) -> list[set[int]]:
    """For each operation, those that must come first."""
    producers, readers = graph.producers(), graph.readers()
    before: list[set[int]] = []
    last_ordered = last_barrier = last_sent = None
    for index, operation in enumerate(graph.operations):
        earlier = {producers[value] for value in operation.reads if value in producers}
        for old, _ in operation.overwrites:
            earlier.update(readers[old])
        if operation.random or (operation.effect and operation.name not in CONSUMERS):
            if last_ordered is not None:
                earlier.add(last_ordered)
            last_ordered = index
        if operation.name == SEND:
            if last_sent is not None:
                earlier.add(last_sent)
            last_sent = index
        if last_barrier is not None:
            earlier.add(last_barrier)
        if operation.name in BARRIERS:
            last_barrier = index
        before.append(earlier - {index})
    return before


def _dependents(before: list[set[int]]) -> list[list[int]]:
    after: list[list[int]] = [[] for _ in before]
    for index, earlier in enumerate(before):
        for other in earlier:
            after[other].append(index)
    return after


def in_dependency_order(graph: Graph) -> Graph | None:
    """The graph in the valid order nearest to its own, or None if it has a cycle."""
    before = dependencies(graph)
    after = _dependents(before)
    waiting = [len(earlier) for earlier in before]
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for later in after[order[-1]]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, later)
    return permuted(graph, order) if len(order) == len(before) else None


def permuted(graph: Graph, order: list[int]) -> Graph:
    return replace(graph, operations=tuple(graph.operations[index] for index in order))


def frugal_order(graph: Graph, early_update: bool) -> tuple[list[int], int]:
    """An order of the operations, and how many of them were delayed or brought forward."""
    operations = graph.operations
    size = [value.nbytes if value.temporary else 0 for value in graph.values]
    before = dependencies(graph)
    after = _dependents(before)
    unread = {value: set(indices) for value, indices in graph.readers().items()}
    ends = {i for i, op in enumerate(operations) if early_update and op.name in CONSUMERS}
    # A gradient that is used at once and dropped holds no memory for long.
    made = [
        sum(size[v] for v in op.writes if not unread.get(v, set()) <= ends) for op in operations
    ]
    waiting = [len(earlier) for earlier in before]
    done: dict[int, None] = {}

    def is_worth_hurrying(index: int) -> bool:
        operation = operations[index]
        if operation.name in CONSUMERS:
            return early_update
        return made[index] < sum(size[v] for v in operation.reads if len(unread[v]) == 1)

    def run(first: int) -> None:
        ready = [first]
        while ready:
            index = ready.pop()
            if index in done:
                continue
            done[index] = None
            touched = set(after[index])
            for later in after[index]:
                waiting[later] -= 1
            for value in operations[index].reads:
                unread[value].discard(index)
                if len(unread[value]) == 1:
                    touched |= unread[value]
            ready += sorted(i for i in touched if not waiting[i] and is_worth_hurrying(i))[::-1]

    for index, operation in enumerate(operations):
        free_to_wait = not (operation.random or operation.effect or operation.overwrites)
        if free_to_wait and made[index] > sum(size[value] for value in operation.reads):
            continue
        for needed in _with_ancestors(index, before, done):
            run(needed)
    order = list(done)
    return order, sum(b < a for a, b in pairwise(order))


def _with_ancestors(index: int, before: list[set[int]], done: dict[int, None]) -> list[int]:
    found, stack = {index}, [index]
    while stack:
        fresh = [i for i in before[stack.pop()] if i not in done and i not in found]
        found.update(fresh)
        stack += fresh
    return sorted(found)
