"""Shuffles examples into batches, padded to a few lengths so that planning stays rare."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.sizes import round_up

IGNORED = -100
COUNTED = "counted"
"""Where a loss is a mean over examples, this entry of a batch has 1 for each, and 0 for padding."""

Batch = dict[str, torch.Tensor]

_LENGTH_MULTIPLE = 16
# Planning one more length takes about as long as training on this many more tokens.
_PLANNING_TOKENS = 2500
_LEAST_SAVING = 0.01
_SAMPLED_UPDATES = 200
# A classifier's plan is worth more tokens: the model is small, and freezing a layer plans again.
_GROUP_MULTIPLE, _GROUP_TOKENS, _GROUP_SAVING, _MOST_GROUPS = 4, 8000, 0.08, 4
_SORTED_BATCHES, _LENGTHS_IN_A_DOUBLING, _SHORTEST = 50, 16, 8


class Dataset(Protocol):
    """A task's examples. Making a batch of them takes up to `making_bytes`."""

    @property
    def making_bytes(self) -> int: ...

    def __len__(self) -> int: ...

    def lengths(self) -> NDArray[np.int64]: ...

    def token_count(self, rows: Sequence[int]) -> int: ...

    def highest_id(self) -> int: ...

    def digest(self) -> str: ...

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        """Filled up to `size` with rows that have no labels, and padded to one of the `lengths`."""

    def blank(self, size: int, length: int) -> Batch:
        """A batch to plan with."""

    def inputs_of(self, row: int) -> Batch:
        """One example as the model's arguments, with no padding."""


@dataclass(frozen=True, eq=False)
class BatchOrder:
    """Assigns examples to updates. Each epoch's shuffle depends only on the seed.

    With `groups`, each batch comes from one group, and a group's batches are of similar size.
    With the examples' `lengths` too, each few dozen batches are dealt in order of length.
    """

    example_count: int
    batch_size: int
    accumulate: int
    seed: int
    groups: Sequence[NDArray[np.int64]] = ()
    lengths: NDArray[np.int64] | None = None

    @property
    def steps_per_epoch(self) -> int:
        sizes = [len(group) for group in self.groups] or [self.example_count]
        return -(-sum(-(-size // self.batch_size) for size in sizes) // self.accumulate)

    def updates(self, steps: int, done: int = 0) -> Iterator[list[list[int]]]:
        """Yield the examples of each batch, for each update after the first `done`."""
        first, skipped = divmod(done, self.steps_per_epoch)
        coming = (update for epoch in count(first) for update in self.epoch(epoch))
        return islice(coming, skipped, skipped + steps - done)

    def epoch(self, epoch: int) -> Iterator[list[list[int]]]:
        generator, size = np.random.default_rng([self.seed, epoch]), self.batch_size
        if self.groups:
            shuffles = (self._partly_sorted(generator.permutation(g)) for g in self.groups)
            parts = (np.array_split(rows, -(-len(rows) // size)) for rows in shuffles)
            listed = [batch for part in parts for batch in part]
            batches = (listed[index] for index in generator.permutation(len(listed)))
        else:
            shuffled = generator.permutation(self.example_count)
            batches = (shuffled[start : start + size] for start in range(0, len(shuffled), size))
        while update := [batch.tolist() for batch in islice(batches, self.accumulate)]:
            yield update

    def _partly_sorted(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Every other window descends, so a batch that straddles two has like lengths too."""
        if self.lengths is None:
            return rows
        windows = np.arange(len(rows)) // (_SORTED_BATCHES * self.batch_size)
        return rows[np.lexsort((self.lengths[rows] * (-1) ** windows, windows))]


def group_by_length(
    lengths: NDArray[np.int64], batch_size: int, max_length: int
) -> dict[int, NDArray[np.int64]]:
    """Bucket the examples into a few groups, keyed by the length that each is padded to."""
    rounded = np.minimum(-(-lengths // _GROUP_MULTIPLE) * _GROUP_MULTIPLE, max_length)
    sizes, counts = np.unique(rounded, return_counts=True)
    price = max(_GROUP_TOKENS, _GROUP_SAVING * float(rounded.sum()))
    while True:
        bounds = _cheapest(sizes.tolist(), np.cumsum([0, *counts]).tolist(), price, batch_size)
        if len(bounds) <= _MOST_GROUPS:
            places = np.searchsorted(bounds, rounded)
            return {size: np.flatnonzero(places == place) for place, size in enumerate(bounds)}
        price *= 1.25


def close_lengths(lengths: NDArray[np.int64], shortest: int, longest: int) -> list[int]:
    """Lengths to pad to where they cost no plans. Some kernels keep memory for each, so not all."""

    def rounded(length: int) -> int:
        unit = max((1 << length.bit_length() - 1) // _LENGTHS_IN_A_DOUBLING, 1)
        return min(round_up(length, unit), longest)

    sizes = np.unique(lengths.clip(max(shortest, _SHORTEST))).tolist()
    return sorted({longest, *map(rounded, sizes)})


def choose_lengths(
    lengths: NDArray[np.int64],
    order: BatchOrder,
    steps: int,
    max_length: int,
    most: float = math.inf,
) -> list[int]:
    """Choose at most `most` lengths to pad to, trading padding against the cost of planning."""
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


def count_to_join(
    lengths: NDArray[np.int64], order: BatchOrder, reading_tokens: float, most_tokens: float
) -> int:
    """How many of an update's batches to run as one, which has more padding, but reads each weight
    once. Reading them all takes as long as computing `reading_tokens`.
    """
    updates = list(islice(order.epoch(0), _SAMPLED_UPDATES))

    def cost(count: int) -> float:
        joined = (joined_batches(update, count) for update in updates)
        widths = [lengths[rows].max() for update in joined for rows in update]
        return float(sum(widths) * count * order.batch_size + len(widths) * reading_tokens)

    most = min(most_tokens // (order.batch_size * lengths.max()), order.accumulate)
    return min((n for n in range(1, int(max(most, 1)) + 1) if not order.accumulate % n), key=cost)


def joined_batches(update: Sequence[list[int]], count: int) -> list[list[int]]:
    return [[*chain(*update[start : start + count])] for start in range(0, len(update), count)]


def _cheapest(
    sizes: list[int], rows_up_to: list[float], price: float, fewest: int = 0
) -> list[int]:
    """Minimise the padded tokens plus `price` for each length, by dynamic programming."""
    # best[i]: the least cost of the i shortest sizes, and the lengths that reach it.
    best: list[tuple[float, list[int]]] = [(0.0, [])]
    for high, size in enumerate(sizes, start=1):
        best.append(
            min(
                (cost + price + size * (rows_up_to[high] - rows_up_to[low]), [*chosen, size])
                for low, (cost, chosen) in enumerate(best)
                if not low or fewest <= min(rows_up_to[low], rows_up_to[high] - rows_up_to[low])
            )
        )
    return best[-1][1]


def fitting_length(lengths: Sequence[int], longest: int) -> int:
    return min(length for length in lengths if length >= longest)


def label_count(batch: Batch) -> int:
    """Count the labels. A causal model's batch has no mask, and its first label is never used."""
    if COUNTED in batch:
        return int(batch[COUNTED].sum())
    labels = batch["labels"]
    if labels.is_floating_point():
        return int((~labels[:, 0].isnan()).sum())
    is_causal = labels.dim() > 1 and "input_ids" in batch and "attention_mask" not in batch
    return int(((labels[:, 1:] if is_causal else labels) != IGNORED).sum())


def no_label(labels: torch.Tensor) -> float:
    return math.nan if labels.is_floating_point() else IGNORED


def split_batch(batch: Batch, count: int) -> list[tuple[Batch, float]]:
    """Return at most `count` micro-batches, each with its share of the labels as its weight.

    The last micro-batch is padded, so that one plan serves them all.
    """
    size = len(batch["labels"])
    rows = -(-size // count)
    # A row of a classifier's batch must be a real example, even with no label.
    filling = torch.arange(-size % rows) % size
    whole = {name: torch.cat([tensor, tensor[filling]]) for name, tensor in batch.items()}
    whole["labels"][size:] = no_label(whole["labels"])
    if COUNTED in whole:
        whole[COUNTED][size:] = 0
    pieces = zip(*(tensor.split(rows) for tensor in whole.values()), strict=True)
    parts = [dict(zip(whole, piece, strict=True)) for piece in pieces]
    counts = [label_count(part) for part in parts]
    return [(part, n / max(sum(counts), 1)) for part, n in zip(parts, counts, strict=True)]
