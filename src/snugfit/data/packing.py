"""Packs short examples end to end into rows, with position ids that show where each starts.

In a shuffled order, each example goes to the fullest packed row with room: best fit, in O(n log n).
"""

import bisect
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.data.batches import IGNORED, Batch, fitting_length
from snugfit.data.causal_examples import CausalExamples


class PackedExamples(CausalExamples):
    def __init__(self, examples: CausalExamples, max_length: int, seed: int) -> None:
        vars(self).update(vars(examples))
        sizes = examples.lengths()
        owners, count = np.zeros(len(sizes), np.int64), 0
        free: list[tuple[int, int]] = []  # Each packed row's free tokens and number, sorted.
        for row in np.random.default_rng([seed, len(sizes)]).permutation(len(sizes)).tolist():
            at = bisect.bisect_left(free, (int(sizes[row]), 0))
            room, owner = free.pop(at) if at < len(free) else (max_length, count)
            owners[row], count = owner, max(count, owner + 1)
            bisect.insort(free, (room - int(sizes[row]), owner))
        self._members = np.argsort(owners, kind="stable")
        self._ends = np.cumsum([0, *np.bincount(owners)])
        self._lengths = np.bincount(owners, sizes).astype(np.int64)

    def __len__(self) -> int:
        return len(self._lengths)

    def lengths(self) -> NDArray[np.int64]:
        return self._lengths

    def token_count(self, rows: Sequence[int]) -> int:
        return int(self._lengths[list(rows)].sum())

    def batch(self, rows: Sequence[int], size: int, lengths: Sequence[int]) -> Batch:
        batch = self.blank(size, fitting_length(lengths, int(self._lengths[list(rows)].max())))
        batch["labels"].fill_(IGNORED)
        for place, row in enumerate(rows):
            start, positions = 0, batch["position_ids"][place]
            for member in self._members[self._ends[row] : self._ends[row + 1]]:
                ids, labelled = map(torch.tensor, self.tokens[member])
                # An example's first token would be predicted from the example before it.
                labelled[0] = 0
                stop = start + len(ids)
                batch["input_ids"][place, start:stop] = ids
                batch["labels"][place, start:stop] = ids.where(labelled > 0, IGNORED)
                positions[start:] = torch.arange(len(positions) - start)
                start = stop
        return batch

    def examples_in(self, rows: Sequence[int]) -> list[tuple[list[int], list[int]]]:
        members = (self._members[self._ends[row] : self._ends[row + 1]] for row in rows)
        return [self.tokens[member] for row in members for member in row]

    def blank(self, size: int, length: int) -> Batch:
        return super().blank(size, length) | {"position_ids": torch.arange(length).repeat(size, 1)}

    def summary(self, max_length: int) -> str:
        first, _, rest = super().summary(max_length).partition("\n")
        first = first.replace(f"{len(self):,} example", f"{len(self.tokens):,} example", 1)
        share = self.tokens.total / max(len(self) * max_length, 1)
        return f"{first}\n{rest}\n  Packed into {len(self):,} rows, which are {share:.0%} full."
