"""Lays a causal model's examples end to end in one row, so that no padding is computed.

What all of a row's examples begin with, such as a system prompt, is in the row only once.
"""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from snugfit.data.batches import IGNORED, Batch

Example = tuple[list[int], list[int]]
"""Token ids, and which of them get the loss."""

_NAMES = ("input_ids", "labels", "position_ids", "starts", "shared")


def shared_count(examples: Iterable[Example]) -> int:
    """How many first tokens can be computed once. None may be learned, or predict one that is."""
    common: list[int] | None = None
    for ids, marks in examples:
        own = ids[: marks.index(1, 1) - 1]
        common = own if common is None else os.path.commonprefix([common, own])  # type: ignore[assignment]  # noqa: RUF071
        if not common:
            break
    return len(common or ())


def in_rows(examples: Sequence[Example], most_tokens: int, shared: int = 0) -> list[list[Example]]:
    """Divides the examples among as few rows as it can, of about equal lengths."""
    count = -(-sum(len(ids) - shared for ids, _ in examples) // (most_tokens - shared))
    while True:
        rows: list[list[Example]] = [[] for _ in range(count)]
        totals = [shared] * count
        for example in sorted(examples, key=lambda example: -len(example[0]) if count > 1 else 0):
            rows[shortest := totals.index(min(totals))].append(example)
            totals[shortest] += len(example[0]) - shared
        if max(totals, default=0) <= most_tokens or count >= len(examples):
            return [row for row in rows if row]
        count += 1


def batch_of(
    examples: Sequence[Example], shares_prefix: bool, lengths: Sequence[int] = ()
) -> Batch:
    """With `lengths`, the row is filled to the first that is long enough, with lone tokens."""
    shared, parts, end = shared_count(examples) if shares_prefix else 0, [], 0
    for ids, marks in examples:
        skipped = shared if end else 0
        labels = np.where(marks, ids, IGNORED)
        # An example's first token would be predicted from the example before it.
        labels[0] = IGNORED
        columns = np.broadcast_arrays(ids, labels, np.arange(len(ids)), end - skipped, skipped)
        parts.append(np.stack(columns)[:, skipped:])
        end += len(ids) - skipped
    filling = np.arange(end, next((length for length in lengths if length >= end), end))
    parts.append(np.stack(np.broadcast_arrays(0, IGNORED, 0, filling, 0)))
    rows = torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.int64))
    return {name: row[None].clone() for name, row in zip(_NAMES, rows, strict=True)}


def blank(length: int) -> Batch:
    """A batch to plan with."""
    return {name: torch.zeros((1, length), dtype=torch.int64) for name in _NAMES}
