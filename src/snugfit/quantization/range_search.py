"""Quantization grids (a scale and a zero point for each group), and the search for the best.

Groups have the shape (rows, groups, size), and their scales and zero points (rows, groups, 1).
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from snugfit.weights.bit_packing import storable_scales, storable_zeros

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
# The search ends after _PATIENCE narrower ranges in a row each help under _FEW_GROUPS of groups.
_PATIENCE, _FEW_GROUPS = 2, 0.02
_NARROWEST_SHARE = 1e-3
# A grid is coarse if its step is over this multiple of its group's root mean square.
_COARSE_STEP = 2


class Grid(NamedTuple):
    """A code stands for `(code - zero) * scale`."""

    scales: torch.Tensor
    zeros: torch.Tensor


@dataclass(frozen=True)
class Lattice:
    """The integer codes, which count from 0, and the grids that are allowed for them.

    A `compact` grid is one that a packed row can hold. Otherwise a grid has float32 scales and
    whole zero points.
    """

    bits: int
    symmetric: bool
    compact: bool

    @property
    def lowest(self) -> int:
        return int(self.symmetric)

    @property
    def highest(self) -> int:
        return (1 << self.bits) - 1

    def covering(self, low: torch.Tensor, high: torch.Tensor) -> Grid:
        """Return the grid that spans `low` to `high`, widened to hold 0."""
        low, high = low.clamp(max=0).double(), high.clamp(min=0).double()
        width = 2 * high.maximum(-low) if self.symmetric else high - low
        scales = (width / (self.highest - self.lowest)).float().clamp(min=_SMALLEST_SCALE)
        if self.compact:
            scales = storable_scales(scales[..., 0])[..., None]
        if self.symmetric:
            return Grid(scales, torch.full_like(scales, 1 << self.bits - 1))
        # A scale that was rounded up has room to spare, half of which goes to each end.
        spare = (self.highest - width / scales) / 2 * (low < 0)
        return Grid(scales, self._storable((spare - low / scales).float()))

    def codes(self, groups: torch.Tensor, grid: Grid) -> torch.Tensor:
        codes = groups / grid.scales
        codes = codes.add_(grid.zeros).round_() if self.compact else codes.round_().add_(grid.zeros)
        return codes.clamp_(self.lowest, self.highest)

    def least_squares(self, groups: torch.Tensor, importance: torch.Tensor) -> Grid:
        """Search ever narrower ranges, each also shifted by its mean error.

        The search starts with the whole range, so no group ends with a larger weighted error.
        """
        low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
        best = self.covering(low, high)
        unit, least = best.scales, torch.full_like(low, torch.inf)
        importance = importance / importance.sum(2, keepdim=True).clamp(min=_SMALLEST_SCALE)
        narrowing = min(max(0.75 / self.highest, 0.04 if self.compact else 0.02), 0.1)
        typical = ((groups / unit).square_().mul_(importance)).sum(2, keepdim=True).sqrt()
        coarse_share = (_COARSE_STEP * typical).where(typical > _NARROWEST_SHARE, 1)
        share, idle_rounds = 1.0, 0
        while idle_rounds < _PATIENCE and share > _NARROWEST_SHARE:
            grid, before = self.covering(low * share, high * share), least
            exact = groups / grid.scales
            for is_last in (True,) if self.symmetric else (False, True):
                ideal = exact + grid.zeros
                errors = ideal.round().clamp_(self.lowest, self.highest).sub_(ideal)
                weighted = torch.mul(errors, importance, out=ideal)
                loss = errors.mul_(weighted).sum(2, keepdim=True) * (grid.scales / unit).square()
                wins = loss < least
                best = Grid(
                    grid.scales.where(wins, best.scales), grid.zeros.where(wins, best.zeros)
                )
                least = loss.minimum(least)
                if not is_last:
                    shifted = grid.zeros + weighted.sum(2, keepdim=True)
                    grid = Grid(grid.scales, self._storable(shifted))
            # While an outlier leaves nearly all else at zero, narrowing shows no gain yet.
            has_helped = ((least < before) | (share > coarse_share)).float().mean() >= _FEW_GROUPS
            share *= 1 - narrowing
            idle_rounds = 0 if has_helped else idle_rounds + 1
        if self.compact:
            # A group's scale may have shrunk too far below its row's largest to be stored.
            return Grid(storable_scales(best.scales[..., 0])[..., None], best.zeros)
        return best

    def _storable(self, zeros: torch.Tensor) -> torch.Tensor:
        if self.compact:
            return storable_zeros(zeros, self.bits)
        return zeros.round().clamp(0, self.highest)


def grouped(matrix: torch.Tensor, size: int) -> torch.Tensor:
    """A short last group is filled with zeros, which every grid's range holds anyway."""
    if missing := -matrix.shape[1] % size:
        matrix = torch.nn.functional.pad(matrix, (0, missing))
    return matrix.reshape(len(matrix), -1, size)
