"""Rounds a weight's matrices a block of rows at a time, and measures the error.

The blocks are the same under any budget, and so are the results.
"""

import math
from dataclasses import dataclass

import torch

from snugfit.graph.costs import PIECE_BYTES
from snugfit.quantization.calibration_methods import Calibration, grid_for
from snugfit.quantization.gptq import Feedback, round_with_feedback
from snugfit.quantization.input_moments import InputMoments
from snugfit.quantization.range_search import Grid, Lattice, grouped
from snugfit.quantization.targets import Target
from snugfit.weights import bit_packing
from snugfit.weights.storage import PackedBytes, write_to

_NUMBERS_IN_A_BLOCK, _FEWEST_ROWS = 2**21, 256
_COPIES_OF_A_BLOCK = 4
# A scale for a whole tensor is found from a sample of about this many numbers.
_NUMBERS_SAMPLED = 2**20
# The output's error is measured on at most this many evenly spaced rows of a block.
_ROWS_MEASURED = 192


def block_rows(target: Target) -> int:
    return min(max(_NUMBERS_IN_A_BLOCK // target.columns, _FEWEST_ROWS), target.rows)


def workspace_bytes(target: Target) -> int:
    return 4 * block_rows(target) * target.columns * _COPIES_OF_A_BLOCK


@dataclass
class _Ratio:
    change: float = 0.0
    whole: float = 0.0

    @property
    def root(self) -> float:
        return math.sqrt(max(self.change, 0) / self.whole) if self.whole > 0 else 0.0


class Rounding:
    """Fills in `packed`, which may be in a file. `unseen` counts the matrices with no inputs."""

    def __init__(
        self, target: Target, packed: PackedBytes, method: Calibration, by_tensor: bool
    ) -> None:
        self.target, self.packed = target, packed
        self.unseen = 0
        self._method, self._by_tensor = method, by_tensor
        self._lattice = Lattice(packed.packing.bits, packed.packing.symmetric, compact=True)
        self._weights, self._outputs = _Ratio(), _Ratio()
        self._shared: Grid | None = None

    @property
    def error(self) -> float:
        return self._weights.root

    @property
    def output_error(self) -> float | None:
        return self._outputs.root if self._outputs.whole else None

    def round(self, matrix: int, moments: InputMoments | None, feedback: Feedback | None) -> None:
        target, packing = self.target, self.packed.packing
        importance = None
        if moments is None:
            self.unseen += 1
        else:
            # A channel that was zero on this data may not be zero on other data.
            importance = moments.squares + 0.01 * moments.squares.median() + 1e-30
        start = matrix * target.rows // target.matrices
        for block in target.blocks(matrix, block_rows(target)):
            grid = self._grid(block, importance)
            if feedback:
                codes = round_with_feedback(
                    block, packing.group_size, grid, self._lattice, feedback
                )
            else:
                codes = self._lattice.codes(grouped(block, packing.group_size), grid).flatten(1)
            scales, zeros = (part[..., 0] for part in grid)
            packed = bit_packing.pack(codes[:, : packing.columns], scales, zeros, packing)
            del codes
            write_to(self.packed.records[start : start + len(block)], packed)
            start += len(block)
            change = bit_packing.unpack(packed, packing, torch.empty_like(block)).sub_(block)
            self._measure(block, change, moments)

    def _grid(self, block: torch.Tensor, importance: torch.Tensor | None) -> Grid:
        size = self.packed.packing.group_size
        if self._by_tensor:
            self._shared = self._shared or self._tensor_grid(importance)
            return Grid(*(part.expand(len(block), 1, 1) for part in self._shared))
        # A search reads its numbers many times, so each piece is small enough to stay in cache.
        pieces = block.split(max(PIECE_BYTES // block[0].nbytes, 1))
        grids = [grid_for(piece, size, self._lattice, self._method, importance) for piece in pieces]
        return Grid(*map(torch.cat, zip(*grids, strict=True)))

    def _tensor_grid(self, importance: torch.Tensor | None) -> Grid:
        """Find one grid from evenly spaced rows, or for MIN_MAX from every block's extremes."""
        target = self.target
        step = -(-target.parameter.numel() // _NUMBERS_SAMPLED)
        is_exact = self._method is Calibration.MIN_MAX
        sample = torch.cat(
            [
                torch.stack(block.aminmax())[None] if is_exact else block[::step].clone()
                for matrix in range(target.matrices)
                for block in target.blocks(matrix, block_rows(target))
            ]
        )
        repeated = None if importance is None else importance.repeat(len(sample))
        return grid_for(sample.view(1, -1), sample.numel(), self._lattice, self._method, repeated)

    def _measure(
        self, block: torch.Tensor, change: torch.Tensor, moments: InputMoments | None
    ) -> None:
        self._weights.change += _squared(change)
        self._weights.whole += _squared(block)
        if moments is not None:
            self._outputs.change += _squared_outputs(change, moments)
            self._outputs.whole += _squared_outputs(block, moments)


def _squared(rows: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(rows, dim=1).double().square().sum())


def _squared_outputs(rows: torch.Tensor, moments: InputMoments) -> float:
    """Sum the squared outputs. With only a diagonal, the inputs are taken to be uncorrelated."""
    if not moments.is_full:
        return _squared(rows * moments.sums.sqrt())
    sample = rows[:: -(-len(rows) // _ROWS_MEASURED)]
    return float((sample @ moments.sums).mul_(sample).sum()) * len(rows) / len(sample)
