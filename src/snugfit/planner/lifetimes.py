"""Lifetime analysis: when each value of a schedule is born and dies. Linear in its length."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.planner.search.problem import Problem


@dataclass(frozen=True)
class Timeline:
    """The lifetimes in a schedule. A value has one *life* for each time that it is computed.

    `value`, `start` and `end` describe each life. `reads` and `makes` give the lives that each step
    touches. `heir_of` maps a life to the one whose memory it takes over. `live_bytes` is the memory
    in use during each step.
    """

    steps: list[int]
    value: list[int]
    start: list[int]
    end: list[int]
    reads: list[list[int]]
    makes: list[range]
    heir_of: dict[int, int]
    live_bytes: NDArray[np.int64]

    def live_bytes_with(self, workspaces: Mapping[int, int]) -> NDArray[np.int64]:
        """`live_bytes` plus the workspaces of some operations, each of which runs once."""
        total = self.live_bytes.copy()
        for operation, nbytes in workspaces.items():
            total[self.steps.index(operation)] += nbytes
        return total

    def touches(self) -> list[list[int]]:
        """For each life, the steps that make and read it."""
        found = [[start] for start in self.start]
        for position, lives in enumerate(self.reads):
            for life in lives:
                found[life].append(position)
        return found


def lay_out(problem: Problem, order: list[int]) -> Timeline:
    return lay_out_steps(problem, problem.with_consumers(order))


def lay_out_steps(problem: Problem, steps: list[int]) -> Timeline:
    latest: dict[int, int] = {}
    value: list[int] = []
    start: list[int] = []
    end: list[int] = []
    reads, makes = [], []
    for position, operation in enumerate(steps):
        lives = [latest[v] for v in problem.reads[operation]]
        for life in lives:
            end[life] = position
        reads.append(lives)
        first = len(value)
        for made in problem.makes[operation]:
            latest[made] = len(value)
            value.append(made)
            start.append(position)
            end.append(position)
        makes.append(range(first, len(value)))

    heir_of: dict[int, int] = {}
    for position, operation in enumerate(steps):
        for old, new in problem.shares[operation]:
            dying = reads[position][problem.reads[operation].index(old)]
            if end[dying] == position:
                heir_of.setdefault(makes[position][problem.makes[operation].index(new)], dying)

    sizes = np.array(problem.size, dtype=np.int64)[value]
    born = np.array(start, dtype=np.int64)
    born[list(heir_of)] += 1
    change = np.zeros(len(steps) + 1, dtype=np.int64)
    np.add.at(change, born, sizes)
    np.subtract.at(change, np.array(end, dtype=np.int64) + 1, sizes)
    live_bytes = np.cumsum(change[:-1]) + np.array(problem.workspace, dtype=np.int64)[steps]
    return Timeline(steps, value, start, end, reads, makes, heir_of, live_bytes)
