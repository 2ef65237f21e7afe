"""Fake results for the operations whose shapes depend on their operands' values.

Each rule computes the size with ordinary operations, and asks `count` for it as a number.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Count = Callable[[torch.Tensor], Any]


def _nonzero(count: Count, tensor: torch.Tensor) -> torch.Tensor:
    rows = count((tensor if tensor.dtype is torch.bool else tensor != 0).sum())
    return tensor.new_empty((tensor.dim(), rows), dtype=torch.long).t()


def _unique(
    count: Count,
    tensor: torch.Tensor,
    _sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    ordered = tensor.flatten().sort().values
    length = count((ordered[1:] != ordered[:-1]).sum() + 1) if tensor.numel() else 0
    shapes = (tensor.shape if return_inverse else [0], [length if return_counts else 0])
    return tensor.new_empty([length]), *(tensor.new_empty(s, dtype=torch.long) for s in shapes)


def _bincount(count: Count, tensor: torch.Tensor, weights: Any = None, minlength: int = 0) -> Any:
    length = count((tensor.max() + 1).clamp(min=minlength)) if tensor.numel() else minlength
    weighted = torch.float32 if getattr(weights, "dtype", None) is torch.float32 else torch.float64
    return tensor.new_empty([length], dtype=torch.long if weights is None else weighted)


def _repeat_interleave(count: Count, repeats: torch.Tensor, **_: Any) -> torch.Tensor:
    return repeats.new_empty([count(repeats.sum())])


RESULTS: dict[str, Callable[..., Any]] = {
    "nonzero": _nonzero,
    "_unique2": _unique,
    "bincount": _bincount,
    "repeat_interleave": _repeat_interleave,
}
"""`rule(count, *args, **kwargs)` gives uninitialised results of the right layouts."""


def _index(tensor: torch.Tensor, indices: Sequence[Any]) -> Any:
    whole: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        whole += index.nonzero().unbind(1) if is_mask else [index]
    return torch.ops.aten.index.Tensor(tensor, whole)


def _masked_select(tensor: torch.Tensor, mask: torch.Tensor) -> Any:
    tensor, mask = (t if t.dim() else t.view(1) for t in (tensor, mask))
    shape = torch.broadcast_shapes(tensor.shape, mask.shape)
    return _index(tensor.expand(shape), [mask.expand(shape)])


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {"index": _index, "masked_select": _masked_select}
"""These give the same bits by way of `nonzero`, as PyTorch's own kernels do."""
