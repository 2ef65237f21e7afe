"""Measures of how well documents are ranked for a query."""

import math
from collections.abc import Sequence

DEPTH = 10
NAMES = ("recall_at_1", "recall_at_10", "ndcg_at_10")


def ranking_scores(ranked: Sequence[float], relevant: Sequence[float]) -> list[float]:
    """The measures of one query, in the order of the `NAMES`.

    `ranked` are the gains of the first documents that were found, and `relevant` all above 0.
    """
    recalls = (sum(gain > 0 for gain in ranked[:depth]) / len(relevant) for depth in (1, DEPTH))
    return [*recalls, _discounted(ranked) / _discounted(sorted(relevant, reverse=True))]


def _discounted(gains: Sequence[float]) -> float:
    return sum(gain / math.log2(rank) for rank, gain in enumerate(gains[:DEPTH], start=2))
