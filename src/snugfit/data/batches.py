"""Shuffles examples into batches, padded to a few lengths so that planning stays rare."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import torch

from snugfit.data.examples import Examples
from snugfit.sizes import round_up

IGNORED = -100

Batch = dict[str, torch.Tensor]

_LENGTH_MULTIPLE = 16
# Planning one more length takes about as long as training on this many more tokens.
_PLANNING_TOKENS = 2500
_LEAST_SAVING = 0.01


@dataclass(frozen=True)
class Order:
    """Which examples go in which update. Each epoch's shuffle follows from the seed alone."""

    example_count: int
    batch_size: int
    accumulate: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.example_count // (self.batch_size * self.accumulate))

    def updates(self, steps: int, done: int = 0) -> Iterator[list[list[int]]]:
        """For each update after those `done`, the examples of each of its batches."""
        first, skipped = divmod(done, self.steps_per_epoch)
        coming = (update for epoch in count(first) for update in self._epoch(epoch))
        return islice(coming, skipped, skipped + steps - done)

    def _epoch(self, epoch: int) -> Iterator[list[list[int]]]:
        shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.example_count)
        size, window = self.batch_size, self.batch_size * self.accumulate
        for start in range(0, self.example_count, window):
            chosen = shuffled[start : start + window].tolist()
            yield [chosen[i : i + size] for i in range(0, len(chosen), size)]


def choose_lengths(
    examples: Examples, order: Order, steps: int, max_length: int, most: float = math.inf
) -> list[int]:
    """The lengths to pad to: those with the least padding, at a price for each one more."""
    lengths = examples.lengths()
    sampled_steps = min(steps, order.steps_per_epoch)
    longest = [
        int(lengths[rows].max()) for update in order.updates(sampled_steps) for rows in update
    ]
    sizes, batches = np.unique(
        [min(round_up(n, _LENGTH_MULTIPLE), max_length) for n in longest], return_counts=True
    )
    rows_up_to = np.cumsum([0, *batches]) * order.batch_size * steps / sampled_steps
    price = max(_PLANNING_TOKENS, _LEAST_SAVING * float(np.diff(rows_up_to) @ sizes))
    while len(chosen := _cheapest(sizes.tolist(), rows_up_to.tolist(), price)) > most:
        price *= 1.25
    return chosen


def _cheapest(sizes: list[int], rows_up_to: list[float], price: float) -> list[int]:
    # best[i]: the least cost of the i shortest sizes, and the lengths that reach it.
    best: list[tuple[float, list[int]]] = [(0.0, [])]
    for top, size in enumerate(sizes, start=1):
        best.append(
            min(
                (cost + price + size * (rows_up_to[top] - rows_up_to[low]), [*chosen, size])
                for low, (cost, chosen) in enumerate(best)
            )
        )
    return best[-1][1]


def make_batch(
    examples: Examples, rows: Sequence[int], batch_size: int, lengths: Sequence[int]
) -> Batch:
    """Padding goes on the right, where a causal model never looks, so it needs no mask.

    A short batch is filled with rows that have no labels, so that it keeps its shape.
    """
    chosen = [examples[row] for row in rows]
    length = min(n for n in lengths if n >= max((len(ids) for ids, _ in chosen), default=0))
    input_ids = torch.zeros((batch_size, length), dtype=torch.int64)
    labels = torch.full((batch_size, length), IGNORED)
    for row, (ids, labelled) in enumerate(chosen):
        input_ids[row, : len(ids)] = tokens = torch.tensor(ids)
        labels[row, : len(ids)] = tokens.where(torch.tensor(labelled), IGNORED)
    return {"input_ids": input_ids, "labels": labels}


def blank_batch(batch_size: int, length: int) -> Batch:
    """A batch to plan with."""
    return {
        key: torch.zeros((batch_size, length), dtype=torch.int64) for key in ("input_ids", "labels")
    }


def label_count(batch: Batch) -> int:
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def weighted(batches: list[Batch]) -> list[tuple[Batch, float]]:
    """Each with its share of the labelled tokens, so that their gradients add up to the whole's."""
    counts = [label_count(batch) for batch in batches]
    return [(batch, n / max(sum(counts), 1)) for batch, n in zip(batches, counts, strict=True)]


def split_batch(batch: Batch, count: int) -> list[tuple[Batch, float]]:
    """At most `count` micro-batches. The last is filled up, so that one plan serves them all."""
    rows = -(-len(batch["labels"]) // count)
    filling = (0, 0, 0, -len(batch["labels"]) % rows)
    ids = torch.nn.functional.pad(batch["input_ids"], filling).split(rows)
    labels = torch.nn.functional.pad(batch["labels"], filling, value=IGNORED).split(rows)
    return weighted([{"input_ids": i, "labels": j} for i, j in zip(ids, labels, strict=True)])
