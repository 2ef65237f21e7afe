"""What an optimizer must supply for its weights to be updated one at a time, inside a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch

ParameterGroup = dict[str, Any]
State = dict[str, Any]
Chunks = Callable[[list[torch.Tensor]], Iterator[list[torch.Tensor]]]
"""Given a weight's state tensors, yields matching chunks of the weight, them and the gradient."""


class UpdateRule(ABC):
    """An optimizer's arithmetic. With `may_fuse`, it need agree with PyTorch's only to rounding."""

    def __init__(self, may_fuse: bool) -> None:
        self.may_fuse = may_fuse

    @abstractmethod
    def state_names(self, group: ParameterGroup) -> list[str]:
        """The entries of a weight's state that are as large as the weight."""

    @abstractmethod
    def temporaries(self, group: ParameterGroup, is_whole: bool) -> int:
        """How many copies of a weight, or of a chunk, an unfused update allocates."""

    @abstractmethod
    def update(
        self,
        weight: torch.Tensor,
        group: ParameterGroup,
        state: State,
        chunks: Chunks,
        is_first: bool,
    ) -> None:
        """Updates every chunk. In the first update, the `state_names` have been given zeros."""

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
