"""Calibration methods, which choose the range that a group of weights is quantized to."""

from enum import Enum
from typing import Any

import numpy as np
import torch

from snugfit.errors import UsageError
from snugfit.graph.quantized_layout import check_bits
from snugfit.quantization.range_search import Grid, Lattice, grouped

PERCENTILE = 99.9

Range = tuple[torch.Tensor, torch.Tensor]


class Calibration(Enum):
    """How a range is chosen.

    Attributes:
        MIN_MAX: From the least number to the greatest. Nothing is clipped.
        ABS_MEAN: The mean magnitude, either side of zero. It is meant for 2 bits.
        PERCENTILE: Clips the outer 0.1% at each end.
        MSE: Searches for the least squared error.
        ACTIVATION_AWARE: MSE, with each input channel weighted by its activations.
        GPTQ: Also compensates for each rounding error in the weights not yet rounded, so that the
            layer's output changes least (Frantar et al., 2023).

    Example:
        low, high = snugfit.Calibration.MIN_MAX.range(weight, group_size=32)
    """

    MIN_MAX = "min-max"
    ABS_MEAN = "abs-mean"
    PERCENTILE = "percentile"
    MSE = "mse"
    ACTIVATION_AWARE = "activation-aware"
    GPTQ = "gptq"

    @property
    def needs_data(self) -> bool:
        return self in (Calibration.ACTIVATION_AWARE, Calibration.GPTQ)

    def range(
        self,
        tensor: torch.Tensor,
        group_size: int | str | None = None,
        *,
        bits: int = 8,
        symmetric: bool = False,
    ) -> Range:
        """Return `(low, high)` for each group along the last dimension, or scalars for no groups.

        Only MSE's range depends on `bits` and `symmetric`.
        """
        check_bits(bits)
        matrix, size, shape = as_matrix(tensor, group_size, self)
        if self is Calibration.MSE:
            lattice = Lattice(bits, symmetric, compact=False)
            scales, zeros = grid_for(matrix, size, lattice, self)
            low, high = ((code - zeros) * scales for code in (lattice.lowest, lattice.highest))
        else:
            low, high = _ranges(matrix, size, self)
        return low.reshape(shape), high.reshape(shape)


def grid_for(
    matrix: torch.Tensor,
    size: int,
    lattice: Lattice,
    method: Calibration,
    importance: torch.Tensor | None = None,
) -> Grid:
    """Choose a grid for each group of `size`. A search weights each column by `importance`."""
    if method is Calibration.MSE or method.needs_data:
        importance = torch.ones_like(matrix[0]) if importance is None else importance
        return lattice.least_squares(grouped(matrix, size), grouped(importance[None], size))
    return lattice.covering(*_ranges(matrix, size, method))


def _ranges(matrix: torch.Tensor, size: int, method: Calibration) -> Range:
    whole = matrix.shape[1] // size * size
    parts = [grouped(matrix[:, :whole], size)]
    if whole < matrix.shape[1]:
        parts.append(matrix[:, None, whole:])
    lows, highs = zip(*(_range_of(groups, method) for groups in parts), strict=True)
    return torch.cat(lows, 1), torch.cat(highs, 1)


def _range_of(groups: torch.Tensor, method: Calibration) -> Range:
    if method is Calibration.ABS_MEAN:
        mean = groups.abs().mean(2, keepdim=True, dtype=torch.float64).float()
        return -mean, mean
    if method is Calibration.PERCENTILE:
        # PyTorch's quantile refuses large tensors.
        ends = np.percentile(groups.numpy(), [100 - PERCENTILE, PERCENTILE], 2, keepdims=True)
        low, high = torch.from_numpy(ends).float()
        return low, high
    return groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)


def as_matrix(
    tensor: torch.Tensor, group_size: int | str | None, method: Calibration
) -> tuple[torch.Tensor, int, tuple[int, ...]]:
    """Check a tensor, and return it as a float32 matrix, with its group size and scales' shape."""
    check_group_size(group_size)
    if method.needs_data:
        raise UsageError(
            f"{method.name} needs a layer's inputs, and a tensor has none. Use "
            "snugfit.quantize(model, data=...), or another calibration."
        )
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.is_meta:
        found = f"{tensor.dtype} on {tensor.device}" if torch.is_tensor(tensor) else type(tensor)
        raise UsageError(f"Only a tensor of floating-point numbers can be quantized, not {found}.")
    if not tensor.numel():
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} has no numbers to quantize.")
    columns = tensor.shape[-1] if tensor.dim() and group_size else tensor.numel()
    matrix = tensor.detach().to("cpu", torch.float32).reshape(-1, columns).clone()
    require_finite(matrix, "The tensor")
    size = size_of_groups(group_size, columns)
    return matrix, size, (*tensor.shape[:-1], -(-columns // size)) if group_size else ()


def size_of_groups(group_size: int | str | None, columns: int) -> int:
    return min(group_size, columns) if isinstance(group_size, int) else columns


def require_finite(numbers: torch.Tensor, name: str) -> None:
    """Numbers so large that a range of them would overflow count as infinite."""
    for found in map(float, numbers.aminmax()):
        if not abs(found) < 1e36:
            raise UsageError(
                f"{name} holds {found:g}, so it cannot be quantized. Its numbers must be finite, "
                "and below 1e36: check where it came from."
            )


def check_group_size(group_size: Any) -> None:
    if group_size not in (None, "row") and (type(group_size) is not int or group_size < 1):
        raise UsageError(
            f'group_size must be a positive whole number, "row", or None for one scale for the '
            f"tensor, not {group_size!r}."
        )


def calibration_named(given: Any) -> Calibration:
    """Accept a member of `Calibration`, or its name as the command line takes it."""
    letters = given.lower().replace("_", "").replace("-", "") if isinstance(given, str) else None
    for member in Calibration:
        if given is member or letters == member.value.replace("-", ""):
            return member
    known = ", ".join(member.value for member in Calibration)
    raise UsageError(f"The calibration must be one of {known}, not {given!r}.")
