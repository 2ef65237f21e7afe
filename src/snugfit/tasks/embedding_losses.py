"""An embedder's losses, as sentence-transformers has them: in-batch negatives, and CoSENT.

The `embeddings` are those of the anchors, then of their matches, and then of any negatives. A key
below 0 marks a filler.
"""

import torch
from torch.nn import functional as F

from snugfit.data.embedding_examples import ANCHORS_AT_ONCE

_SCALE = 20.0


def loss_of(
    embeddings: torch.Tensor, keys: torch.Tensor, scores: torch.Tensor, is_scored: bool
) -> torch.Tensor:
    count, units = scores.shape[0], F.normalize(embeddings)
    if is_scored:
        return _cosent(units, keys, scores)
    return _contrastive(units, keys, count, 0, count) / (keys[:count] >= 0).sum()


def loss_and_gradients(
    embeddings: torch.Tensor, keys: torch.Tensor, scores: torch.Tensor, is_scored: bool
) -> tuple[float, torch.Tensor]:
    """As `loss_of`, with only some of the anchors' scores in memory at a time."""
    leaf, count, total = embeddings.detach().requires_grad_(), len(scores), 0.0
    for start in [0] if is_scored else range(0, count, ANCHORS_AT_ONCE):
        with torch.enable_grad():
            units, stop = F.normalize(leaf), min(start + ANCHORS_AT_ONCE, count)
            if is_scored:
                loss = _cosent(units, keys, scores)
            else:
                loss = _contrastive(units, keys, count, start, stop) / count
            loss.backward()
        total += loss.item()
    assert leaf.grad is not None
    return total, leaf.grad


def _contrastive(
    units: torch.Tensor, keys: torch.Tensor, count: int, start: int, stop: int
) -> torch.Tensor:
    """The sum for some anchors. No copy of an anchor, or of a match of it, is a negative."""
    anchors, candidates = keys[:count], keys[count:]
    own, places = anchors[start:stop, None], torch.arange(start, stop, device=keys.device)
    # Each text stands at the place of its first copy among the candidates.
    ordered, order = candidates.sort(stable=True)
    firsts = order[torch.searchsorted(ordered, candidates)]
    tally = torch.zeros((stop - start, candidates.shape[0]), device=keys.device)
    is_match = tally.index_add(1, firsts[:count], (own == anchors).float())[:, firsts] > 0
    is_left_out = is_match | (own == candidates) | (candidates < 0)
    is_target = places[:, None] == torch.arange(candidates.shape[0], device=keys.device)
    scores = (_SCALE * units[start:stop] @ units[count:].T).masked_fill(
        is_left_out & ~is_target, -torch.inf
    )
    losses = scores.logsumexp(1) - scores.where(is_target, 0).sum(1)
    return (losses * (own[:, 0] >= 0)).sum()


def _cosent(units: torch.Tensor, keys: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """A pair with a higher score should be more alike than each with a lower (Su, 2022)."""
    count = scores.shape[0]
    alike, is_real = _SCALE * (units[:count] * units[count : 2 * count]).sum(1), keys[:count] >= 0
    is_lower = (scores[:, None] < scores) & is_real[:, None] & is_real
    gaps = (alike[:, None] - alike).masked_fill(~is_lower, -torch.inf)
    return F.pad(gaps.flatten(), (1, 0)).logsumexp(0)
