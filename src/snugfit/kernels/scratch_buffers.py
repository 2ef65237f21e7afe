"""Scratch for kernels that work in pieces. Allocating for each piece would scatter the heap."""

import math

import torch


class Workspace:
    """One buffer for each purpose. What it held is lost when that purpose is asked for again."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._buffers: dict[str, torch.Tensor] = {}

    def tensor(self, purpose: str, *shape: int) -> torch.Tensor:
        count, buffer = math.prod(shape), self._buffers.get(purpose)
        if buffer is None or len(buffer) < count:
            buffer = self._buffers[purpose] = torch.empty(count, dtype=self._dtype)
        return buffer[:count].view(shape)

    def product(self, purpose: str, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """The product of two matrices, or of two batches of them."""
        out = self.tensor(purpose, *left.shape[:-1], right.shape[-1])
        return (torch.bmm if left.dim() == 3 else torch.mm)(left, right, out=out)
