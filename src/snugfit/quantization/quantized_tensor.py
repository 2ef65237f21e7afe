"""Quantizes a single tensor to packed integers with float32 scales."""

import math
from dataclasses import dataclass, field

import torch

from snugfit.graph.quantized_layout import check_bits
from snugfit.quantization.calibration_methods import (
    Calibration,
    as_matrix,
    calibration_named,
    grid_for,
)
from snugfit.quantization.range_search import Lattice, grouped
from snugfit.weights.bit_packing import pack_codes, unpack_codes


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Each number is `(code - zero point) * scale`.

    Attributes:
        packed: The codes, in `bits` bits each, as a vector of bytes.
        scales: One for each group, in float32. For one group in all, it is a scalar.
        zero_points: One for each scale, in int8. They are 0 if the tensor is symmetric.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    bits: int
    group_size: int | None
    packed: torch.Tensor = field(repr=False)
    scales: torch.Tensor = field(repr=False)
    zero_points: torch.Tensor = field(repr=False)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + self.scales.nbytes + self.zero_points.nbytes

    def codes(self) -> torch.Tensor:
        """Return the codes as signed integers, in the tensor's shape."""
        unsigned = unpack_codes(self.packed[None], self.bits, math.prod(self.shape))
        return (unsigned.short() - (1 << self.bits - 1)).to(torch.int8).reshape(self.shape)

    def dequantize(self) -> torch.Tensor:
        """Return the numbers that the codes stand for, in the original shape and type."""
        scales, zeros = self.scales, self.zero_points
        if self.group_size and self.shape:
            groups = torch.arange(self.shape[-1], device=scales.device) // self.group_size
            scales, zeros = scales[..., groups], zeros[..., groups]
        numbers = (self.codes().float() - zeros) * scales
        largest = min(torch.finfo(self.dtype).max, torch.finfo(torch.float32).max)
        return numbers.clamp(-largest, largest).to(self.dtype).reshape(self.shape)


def quantize_tensor(
    tensor: torch.Tensor,
    bits: int,
    *,
    symmetric: bool = True,
    group_size: int | str | None = None,
    calibration: Calibration = Calibration.MIN_MAX,
) -> QuantizedTensor:
    """Round a tensor to integers of 2, 3, 4, 6 or 8 bits.

    Args:
        symmetric: The zero point is 0, and the lowest code is not used. Otherwise the range is
            widened to hold 0, and its zero point is rounded.
        group_size: How many numbers along the last dimension share a scale. A row's last group
            may be shorter. "row" is one scale for each row, and None one for the tensor.
        calibration: A method that needs no data.

    Example:
        small = snugfit.quantize_tensor(weight, 4, symmetric=False, group_size=32)
        error = (small.dequantize() - weight).norm() / weight.norm()
    """
    check_bits(bits)
    method = calibration_named(calibration)
    lattice = Lattice(bits, symmetric, compact=False)
    matrix, size, shape = as_matrix(tensor, group_size, method)
    grid = grid_for(matrix, size, lattice, method)
    codes = lattice.codes(grouped(matrix, size), grid).flatten(1)[:, : matrix.shape[1]]
    return QuantizedTensor(
        shape=tuple(tensor.shape),
        dtype=tensor.dtype,
        bits=bits,
        group_size=size if group_size else None,
        packed=pack_codes(codes.to(torch.uint8).reshape(1, -1), bits)[0].to(tensor.device),
        scales=grid.scales.reshape(shape).to(tensor.device),
        zero_points=(grid.zeros - (1 << bits - 1)).reshape(shape).to(tensor.device, torch.int8),
    )
