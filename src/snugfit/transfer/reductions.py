"""Sums over tensors of any size, a piece at a time, so that they take almost no memory.

Pieces are summed in float32 or wider, and their sums in float64.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from snugfit.graph.costs import PIECE_BYTES
from snugfit.kernels import compiled_sums
from snugfit.weights.storage import grain_of

MOST_UNREAD = 2048
_PIECE_ITEMS = PIECE_BYTES // 4


@dataclass(frozen=True)
class RunningMoments:
    """A mean and `squares` of distances from it. Two can be added (Chan et al., 1979)."""

    count: int = 0
    mean: float = 0.0
    squares: float = 0.0
    zeros: int = 0

    def __add__(self, other: "RunningMoments") -> "RunningMoments":
        if not (self.count and other.count):
            return self if self.count else other
        count, gap = self.count + other.count, other.mean - self.mean
        squares = self.squares + other.squares + gap * gap * self.count * other.count / count
        mean = self.mean + gap * other.count / count
        return RunningMoments(count, mean, squares, self.zeros + other.zeros)


class Readings:
    """Passes each piece's sums to `add`: at once on the CPU, and at `settle` on a GPU.

    The host then waits for the GPU once, and not for each sum.
    """

    def __init__(self) -> None:
        self.unread: list[tuple[list[torch.Tensor], Callable[..., None]]] = []

    def moments(self, tensor: torch.Tensor, add: Callable[[RunningMoments], None]) -> None:
        def add_piece(count: int, mean: float, rest: float, squares: float, zeros: float) -> None:
            squares -= rest * rest / count
            add(RunningMoments(count, mean + rest / count, squares, int(zeros)))

        for piece in map(_widened, _pieces(tensor)):
            # The mean that is subtracted must be exactly a number of the piece's type.
            mean = piece.mean()
            work = piece - mean
            sums = [mean, work.sum(), work.square_().sum(), torch.eq(piece, 0, out=work).sum()]
            self._read(sums, partial(add_piece, piece.numel()))

    def absolute_sum(self, tensor: torch.Tensor, add: Callable[[float], None]) -> None:
        for piece in _pieces(tensor.coalesce().values() if tensor.is_sparse else tensor):
            if compiled_sums.takes(piece):
                add(compiled_sums.absolute_sum(piece))
            else:
                self._read([_widened(piece).abs().sum()], add)

    def distance(
        self, before: torch.Tensor, after: torch.Tensor, add: Callable[[float], None]
    ) -> None:
        """Sum the absolute changes. `before` may be overwritten."""
        for old, new in zip(_pieces(before), _pieces(after), strict=True):
            if compiled_sums.takes(old, new):
                add(compiled_sums.absolute_sum(old, new))
                continue
            change = _widened(old).sub_(new)
            self._read([(change.abs() if change.is_complex() else change.abs_()).sum()], add)

    def settle(self) -> None:
        unread, self.unread = self.unread, []
        numbers = iter(read_together([total for sums, _ in unread for total in sums]))
        for sums, add in unread:
            add(*islice(numbers, len(sums)))

    def _read(self, sums: list[torch.Tensor], add: Callable[..., None]) -> None:
        if sums[0].is_cpu:
            add(*map(float, sums))
        else:
            self.unread.append((sums, add))
        if len(self.unread) >= MOST_UNREAD:
            self.settle()


def read_together(numbers: Sequence[torch.Tensor]) -> list[float]:
    """Read scalar tensors. Those on a GPU cross the bus in one copy."""
    distant = [number for number in numbers if not number.is_cpu]
    arrived = iter(torch.stack(distant).tolist() if distant else ())
    return [float(number if number.is_cpu else next(arrived)) for number in numbers]


def _widened(piece: torch.Tensor) -> torch.Tensor:
    return piece if piece.element_size() >= 4 else piece.float()


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Split a tensor into pieces that depend only on its shape and its device."""
    most = _PIECE_ITEMS * grain_of(tensor)
    if tensor.numel() <= most:
        if tensor.numel():
            yield tensor
    elif (row_items := tensor.numel() // len(tensor)) > most:
        for row in tensor:
            yield from _pieces(row)
    else:
        yield from tensor.split(most // row_items)
