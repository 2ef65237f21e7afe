"""How much memory each eager operation may take, going by a trial run.

The heap is trimmed only before an operation that might not fit. Until then freed memory is used
again, which saves faulting it in, and that is most of what a tight budget costs eager code.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

# The heap is never in quite the same state twice.
SPREAD = 1.15


class OperationMemory:
    """A call that the trial did not make may take as much as any that it did: `most_bytes`."""

    def __init__(self) -> None:
        self.most_bytes = 0
        self._known: dict[Hashable, int] = {}

    def knows(self, call: Hashable) -> bool:
        return call in self._known

    def note(self, call: Hashable, nbytes: int) -> None:
        nbytes = int(nbytes * SPREAD)
        self.most_bytes = max(self.most_bytes, nbytes)
        if call is not None:
            self._known[call] = max(self._known.get(call, 0), nbytes)

    def bytes_for(self, call: Hashable) -> int:
        return self._known.get(call, self.most_bytes)


def call_of(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """What decides the memory of a call, or None if its tensors' values do."""
    if torch.Tag.dynamic_output_shape in operator.tags:
        return None
    return operator, _outline([*args, *kwargs.values()])


def _outline(item: Any) -> Hashable:
    if isinstance(item, torch.Tensor):
        is_dense = item.layout is torch.strided and not item.is_nested
        # The shape of any other says little of its size, so it is like no earlier one.
        return (item.dtype, item.shape, item.stride()) if is_dense else object()
    if isinstance(item, list | tuple):
        return tuple(map(_outline, item))
    return item if isinstance(item, int | float | str | torch.dtype) else None
