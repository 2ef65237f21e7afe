"""Sums over tensors of any size, a piece at a time, so that they take almost no memory.

Pieces are summed in float32 or wider, and their sums in float64.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.storage import grain_of

_PIECE_ITEMS = PIECE_BYTES // 4


@dataclass(frozen=True)
class Moments:
    """`squares` is the sum of squared distances from the mean. They add (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    zeros: int = 0

    def __add__(self, other: "Moments") -> "Moments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.count * other.count / count
        mean = self.mean + gap * other.count / count
        return Moments(count, mean, squares, self.zeros + other.zeros)


def moments_of(tensor: torch.Tensor) -> Moments:
    total = Moments()
    for piece in _pieces(tensor):
        count, wide = piece.numel(), _widened(piece)
        # The mean that is subtracted must be exactly a number of the piece's type.
        mean = wide.mean()
        work = wide - mean
        rest, squares = float(work.sum()), float(work.square_().sum())
        zeros = int(torch.eq(wide, 0, out=work).sum())
        total += Moments(count, float(mean) + rest / count, squares - rest * rest / count, zeros)
    return total


def absolute_sum(tensor: torch.Tensor) -> float:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return sum(float(_widened(piece).abs().sum()) for piece in _pieces(tensor))


def distance(before: torch.Tensor, after: torch.Tensor) -> float:
    """The sum of the absolute changes. `before` is overwritten."""
    total = 0.0
    for old, new in zip(_pieces(before), _pieces(after), strict=True):
        change = _widened(old).sub_(new)
        total += float((change.abs() if change.is_complex() else change.abs_()).sum())
    return total


def _widened(piece: torch.Tensor) -> torch.Tensor:
    return piece if piece.element_size() >= 4 else piece.float()


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """They follow from its shape and its device alone."""
    most = _PIECE_ITEMS * grain_of(tensor)
    if tensor.numel() <= most:
        yield from [tensor] * bool(tensor.numel())
    elif (row_items := tensor.numel() // len(tensor)) > most:
        for row in tensor:
            yield from _pieces(row)
    else:
        yield from tensor.split(most // row_items)
