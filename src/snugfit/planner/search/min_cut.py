"""Chooses what the backward pass recomputes, by minimum cut (He and Yu, 2023).

At a given price of a byte, one cut minimises the time plus the price of the bytes kept. Trying the
price at which two known choices tie finds every corner of the curve of time against bytes kept
(Eisner and Severance, 1976), in a few dozen cuts whatever the model's scale.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from snugfit.graph import operations as ops
from snugfit.planner.lifetimes import Timeline
from snugfit.planner.search.problem import Problem

# The spacings are shares of the bytes kept with no recomputation.
_CORNER_SPACING = 0.03
_BLEND_SPACING = 0.01
_LARGEST_CAPACITY = 2**28
_UNCUTTABLE = 2**30


@dataclass(frozen=True)
class Cut:
    recomputed: frozenset[int]
    nanoseconds: int
    kept_bytes: int


class MinCutSolver:
    """Finds cuts between the forward pass, which ends at the turning point, and the rest."""

    def __init__(self, problem: Problem, plain: Timeline) -> None:
        self._problem = problem
        self._turn = _turning_point(problem, plain)
        self._forward = [op for op in problem.base_order if op <= self._turn]
        self._backward = problem.base_order[len(self._forward) :]
        read = {value for op in self._backward for value in problem.reads[op]}
        self._wanted = sorted(v for v in read if problem.producer[v] <= self._turn)

    def corners(self) -> list[Cut]:
        """The corners of the curve, from keeping everything to keeping the least."""
        keep_all = self._priced(())
        keep_least = self._priced(op for op in self._forward if self._problem.repeatable[op])
        found = {keep_all, keep_least}
        spacing = keep_all.kept_bytes * _CORNER_SPACING
        network = _Network(self._problem, self._forward, self._wanted)
        pending = [(keep_all, keep_least)]
        while pending:
            fast, small = pending.pop()
            if fast.kept_bytes - small.kept_bytes <= spacing:
                continue
            price = (small.nanoseconds - fast.nanoseconds) / (fast.kept_bytes - small.kept_bytes)
            middle = self._priced(network.cut(price))
            if small.kept_bytes < middle.kept_bytes < fast.kept_bytes:
                found.add(middle)
                pending += [(fast, middle), (middle, small)]
        return sorted(found, key=lambda cut: (cut.nanoseconds, cut.kept_bytes))

    def blends(self, corners: list[Cut]) -> Iterator[Cut]:
        """Cuts between two corners: early layers follow the smaller, and late ones the faster."""
        spacing = max(corners[0].kept_bytes * _BLEND_SPACING, 1)
        for fast, small in pairwise(corners):
            differing = sorted(fast.recomputed ^ small.recomputed)
            pieces = min(int((fast.kept_bytes - small.kept_bytes) / spacing), len(differing))
            for piece in range(1, pieces):
                split = differing[len(differing) * piece // pieces]
                early = (op for op in small.recomputed if op < split)
                yield self._priced((*early, *(op for op in fast.recomputed if op >= split)))

    def order(self, cut: Cut, by_tiles: bool = False) -> list[int]:
        """The cut's schedule, in which each recomputation runs once, just before its first use.

        `by_tiles`, a tile's values are recomputed each time that the backward pass comes to it.
        """
        problem, order = self._problem, list(self._forward)
        waiting, last_tile, passed = set(cut.recomputed), None, 0
        for operation in self._backward:
            if by_tiles and (tile := self._tile_of(operation)) not in (None, last_tile):
                ran = cut.recomputed.intersection(order[passed:])
                # Of what a tile's operations read, only the whole values are kept.
                waiting.update(op for op in ran if not self._is_shared(op))
                last_tile, passed = tile, len(order)
            chain, stack = [], [operation]
            while stack:
                for value in problem.reads[stack.pop()]:
                    if (producer := problem.producer[value]) in waiting:
                        waiting.remove(producer)
                        chain.append(producer)
                        stack.append(producer)
            order += sorted(chain)
            order.append(operation)
        return order

    def _tile_of(self, operation: int) -> int | None:
        values = self._problem.graph.values
        return next((values[value].tile for value in self._problem.makes[operation]), None)

    def _is_shared(self, operation: int) -> bool:
        is_read = self._problem.graph.operations[operation].facts.fetches
        return self._tile_of(operation) is None and not is_read

    def _priced(self, allowed: Iterable[int]) -> Cut:
        """The cut that recomputes as much of `allowed` as the backward pass needs."""
        problem, chosen = self._problem, set(allowed)
        recomputed: set[int] = set()
        kept: set[int] = set()
        stack = list(self._wanted)
        while stack:
            producer = problem.producer[value := stack.pop()]
            if producer not in chosen:
                kept.add(value)
            elif producer not in recomputed:
                recomputed.add(producer)
                stack += problem.reads[producer]
        nanoseconds = sum(problem.nanoseconds[op] for op in recomputed)
        return Cut(frozenset(recomputed), nanoseconds, sum(problem.size[v] for v in kept))


def _turning_point(problem: Problem, plain: Timeline) -> int:
    """The operation at which the backward pass starts to free memory.

    What is needed before then is alive at the peak either way, so dropping it gains nothing.
    """
    operations = problem.graph.operations
    check = next((t for t, op in enumerate(plain.steps) if operations[op].name == ops.CHECK), 0)
    deaths = sorted(
        (end, problem.size[value])
        for value, start, end in zip(plain.value, plain.start, plain.end, strict=True)
        if start <= check < end
    )
    left = sum(size for _, size in deaths) * _BLEND_SPACING
    for end, size in deaths:
        left -= size
        if left <= 0:
            return max(op for op in plain.steps[: end + 1] if op not in problem.consumers)
    return plain.steps[check]


class _Network:
    """The source's side of a cut holds what the backward pass needs, and what it recomputes.

    Cutting from a value to its producer keeps the value. Cutting from an operation to the sink
    recomputes it, and then its inputs are needed too.
    """

    def __init__(self, problem: Problem, forward: list[int], wanted: list[int]) -> None:
        self._values_from = first = len(problem.reads)
        self._source, self._sink = first + len(problem.size), first + len(problem.size) + 1
        edges = [(self._source, first + value, 0, -1) for value in wanted]
        for op in forward:
            repeatable = problem.repeatable[op]
            owner = op if repeatable else self._sink
            edges += [(first + v, owner, problem.size[v], 0) for v in problem.makes[op]]
            if repeatable:
                edges.append((op, self._sink, 0, problem.nanoseconds[op] + 1))
                edges += [(op, first + value, 0, -1) for value in problem.reads[op]]
        table = np.array(edges, dtype=np.int64).reshape(-1, 4)
        self._ends = (table[:, 0].astype(np.int32), table[:, 1].astype(np.int32))
        self._bytes, self._nanoseconds = table[:, 2], table[:, 3]
        self._scale = _LARGEST_CAPACITY / max(self._nanoseconds.clip(min=0).sum(), 1)

    def cut(self, nanoseconds_per_byte: float) -> list[int]:
        weights = (self._bytes * nanoseconds_per_byte + self._nanoseconds) * self._scale
        capacities = np.where(
            self._nanoseconds < 0, _UNCUTTABLE, np.ceil(weights).clip(max=_LARGEST_CAPACITY)
        )
        nodes = self._sink + 1
        network = csr_array((capacities.astype(np.int32), self._ends), shape=(nodes, nodes))
        spare = csr_array(network - maximum_flow(network, self._source, self._sink).flow)
        spare.eliminate_zeros()
        reached = breadth_first_order(spare, self._source, return_predecessors=False)
        return [int(node) for node in reached if node < self._values_from]
