"""Gives the user's code a tensor's real values in the middle of a step, as `.item()` asks for.

The graph shows the tensor, and waits while the shadow run goes on to its next read. A trace needs
real values too, since the code may log them. It computes them from the batch where that is cheap,
and otherwise stops, so that the graph so far can be run within the budget.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from snugfit.graph.values import View
from snugfit.sizes import MIB

_T = torch.Tensor
READERS = (
    *(_T.item, _T.tolist, _T.numpy, _T.__array__, _T.__repr__, _T.__format__),
    *(_T.__float__, _T.__int__, _T.__index__, _T.__complex__),
)
_LARGEST_READ_BYTES = 4 * MIB

Probed = dict[int, torch.Tensor]
"""The bytes of the values under some of a log's tensors, by the tensors' numbers."""


class ProbeNeeded(BaseException):
    """A read needs the graph so far to be run. `views` has the bytes of each value to keep."""

    def __init__(self, read: int, views: dict[int, View]) -> None:
        super().__init__()
        self.read, self.views = read, views


def is_read(function: Any, args: Any) -> bool:
    """A branch is not a read, since the graph that follows depends on it."""
    if function not in READERS or not isinstance(tensor := args[0], torch.Tensor):
        return False
    return bool(tensor.numel() * tensor.element_size() <= _LARGEST_READ_BYTES)


def answer(function: Callable[..., Any], real: torch.Tensor, args: Any, kwargs: Any) -> Any:
    """What the reading function gives for the real tensor. Call it outside any mode."""
    result = function(real, *args[1:], **kwargs)
    if isinstance(result, np.ndarray) and result.base is not None:
        # A write to the copy would be lost.
        result.flags.writeable = False
    return result
