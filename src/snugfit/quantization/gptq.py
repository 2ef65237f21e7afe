"""Rounds a matrix a column at a time, so that each column compensates for earlier errors.

This is GPTQ (Frantar et al., 2023) in the form of LDLQ (Chee et al., 2023), which needs one
Cholesky factor and no inverse. The columns with the largest activations go first, and the grids
are fixed beforehand, so nothing about the order is stored. It costs rows x columns^2.
"""

from dataclasses import dataclass

import torch

from snugfit.quantization.range_search import Grid, Lattice

_COLUMNS_IN_A_BLOCK = 64
# This share of the diagonal's mean is added to the diagonal.
_DAMPING = 0.003
# Few samples make channels look more alike than they are, so the diagonal grows by this share when
# there is one sample for each channel.
_SHRINKAGE = 2


@dataclass(frozen=True)
class Feedback:
    """Row `k` of `shares` says how much of each later column's error column `k` takes on.

    Columns are numbered by their place in `order`, and are rounded from the last to the first.
    """

    order: torch.Tensor
    shares: torch.Tensor


def feedback_for(moments: torch.Tensor, samples: int) -> Feedback:
    """Factor `moments`, the sum of `x x^T` over the inputs, into one more matrix of its size."""
    order = moments.diagonal().argsort(stable=True)
    shrinkage = _SHRINKAGE * len(moments) / samples
    typical = float(moments.diagonal().mean()) or 1.0
    factor = torch.empty_like(moments)
    damping = _DAMPING
    while True:
        for rows, chosen in zip(factor.split(256), order.split(256), strict=True):
            torch.index_select(moments[chosen], 1, order, out=rows)
        factor.div_(typical).diagonal().mul_(1 + shrinkage).add_(damping)
        # LAPACK works in place on a matrix that is stored by columns.
        lower, status = factor.mT, torch.empty((), dtype=torch.int32)
        torch.linalg.cholesky_ex(lower, out=(lower, status))
        if not status:
            break
        damping *= 10
    return Feedback(order, factor.div_(factor.diagonal().clone()[:, None]))


def round_with_feedback(
    matrix: torch.Tensor, size: int, grid: Grid, lattice: Lattice, feedback: Feedback
) -> torch.Tensor:
    """Return the codes, as float32, for a matrix in groups of `size`."""
    scales, zeros = (part[..., 0].T.contiguous() for part in grid)
    # A group of zeros takes on no error.
    is_live = torch.stack([group.any(1) for group in matrix.split(size, 1)])
    inverses = (is_live / scales).unbind()
    offsets, scale_of, zero_of = (zeros * scales).unbind(), scales.unbind(), zeros.unbind()
    groups, shares = (feedback.order // size).tolist(), feedback.shares
    # Each column is first the weight, and then its error.
    errors = matrix.T[feedback.order].contiguous()
    codes = torch.empty_like(errors)
    for stop in range(len(errors), 0, -_COLUMNS_IN_A_BLOCK):
        start = max(stop - _COLUMNS_IN_A_BLOCK, 0)
        block = codes[start:stop]
        torch.addmm(errors[start:stop], shares[start:stop, stop:], errors[stop:], out=block)
        for column in reversed(range(start, stop)):
            code, group = codes[column], groups[column]
            code.addmv_(errors[column + 1 : stop].T, shares[column, column + 1 : stop])
            torch.addcmul(zero_of[group], code, inverses[group], out=code)
            code.round_().clamp_(lattice.lowest, lattice.highest)
            errors[column].add_(offsets[group]).addcmul_(code, scale_of[group], value=-1)
    return errors.index_copy_(0, feedback.order, codes).T
