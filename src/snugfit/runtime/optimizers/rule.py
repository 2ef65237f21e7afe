"""What an optimizer must supply for its weights to be updated one at a time, inside a plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch

ParameterGroup = dict[str, Any]
State = dict[str, Any]


class Chunks(Protocol):
    """Hands a rule its tensors in memory, wherever they are kept. Gradients come clipped."""

    def __call__(self, state: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Yields matching chunks of the weight, of this `state` and of the gradient. Call it once.

        A chunk is the whole tensor, or a vector of its next elements. Changes are kept.
        """

    def survey(self) -> Iterator[list[torch.Tensor]]:
        """Yields the same chunks of the weight and of the gradient beforehand, only to read."""

    def whole(self, state: list[torch.Tensor]) -> AbstractContextManager[list[torch.Tensor]]:
        """Gives small state whole, and keeps the changes."""


class UpdateRule(ABC):
    """An optimizer's arithmetic. With `may_fuse`, it need agree with PyTorch's only to rounding."""

    def __init__(self, may_fuse: bool) -> None:
        self.may_fuse = may_fuse

    @abstractmethod
    def state_names(self, group: ParameterGroup) -> list[str]:
        """The entries of a weight's state that are tensors like the weight."""

    def state_like(self, weight: torch.Tensor, group: ParameterGroup) -> dict[str, torch.Tensor]:
        """Meta tensors like all of a weight's state, but for its count of steps."""
        return {name: like(weight) for name in self.state_names(group)}

    @abstractmethod
    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        """How many copies of a weight, or of a chunk, an unfused update allocates."""

    def chunk_unit(self, weight: torch.Tensor) -> int:
        """A chunk has a multiple of so many elements, unless it is the last."""
        return 1

    def flops(self, weight: torch.Tensor, group: ParameterGroup) -> int:
        """The operations in float32 that would take as long as an update's matrix products."""
        return 0

    @abstractmethod
    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        """Updates every chunk. In the first update, all of `state_like` has been given zeros."""

    def is_fused(self, weight: torch.Tensor, group: ParameterGroup) -> bool:
        """Whether the update is one kernel that needs no scratch."""
        return bool(group.get("fused"))

    def can_batch(self, weight: torch.Tensor, group: ParameterGroup) -> bool:
        """Whether `update_batch` can take this weight."""
        return False

    def update_batch(
        self,
        columns: list[list[torch.Tensor]],
        group: ParameterGroup,
        states: list[State],
        factor: torch.Tensor | None,
    ) -> None:
        """Updates many weights from `factor` times their gradients. Columns are as in a chunk."""
        raise NotImplementedError


def like(weight: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    return torch.empty_like(weight, dtype=dtype, device="meta")


def count_step(state: State, is_first: bool) -> float:
    """Counts an update in the state, and returns its number."""
    if is_first:
        # PyTorch's own state has the count first, and a checkpoint's bytes follow that order.
        others = {name: state.pop(name) for name in list(state)}
        state.update(step=torch.zeros((), dtype=torch.float32), **others)
    state["step"] += 1
    return float(state["step"])
