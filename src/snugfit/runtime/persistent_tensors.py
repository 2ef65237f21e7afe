"""The values that outlive a step, and where a plan wants them."""

from collections.abc import Hashable, Set
from dataclasses import dataclass
from typing import Any

from snugfit.devices.interface import Device
from snugfit.graph.values import Role
from snugfit.runtime.chunking import flat_views
from snugfit.weights.storage import FileBytes
from snugfit.weights.stored_weight import StoredWeight

_OF_A_PARAMETER = (Role.OPTIMIZER_STATE, Role.GRADIENT)


@dataclass(frozen=True, eq=False)
class PersistentTensor:
    """A value that outlives the step. State and gradients have their parameter as `owner`."""

    role: Role
    owner: Any
    nbytes: int
    part_bytes: tuple[int, ...] = ()
    """The size of each tensor of the state, if that is known."""

    @property
    def key(self) -> Hashable:
        return (self.role in _OF_A_PARAMETER and self.role, id(self.owner))

    @property
    def has_own_file(self) -> bool:
        return isinstance(self.owner, FileBytes)

    @property
    def can_move(self) -> bool:
        """It cannot move if other processes share it, or an update could not take it in chunks."""
        if self.has_own_file or isinstance(self.owner, StoredWeight):
            return True
        dense = self.role is Role.FROZEN or flat_views([self.owner.detach()]) is not None
        return dense and not (self.owner.is_cpu and self.owner.is_shared())

    @property
    def needs_memory(self) -> bool:
        """Whether, from a GPU, it can be paged only to pinned memory."""
        return not (self.has_own_file or self.role is Role.OPTIMIZER_STATE)

    def taken_bytes(self, device: Device) -> int:
        if device.is_host:
            return self.nbytes
        if self.part_bytes:
            return sum(map(device.taken_bytes, self.part_bytes))
        is_per_parameter = self.role in _OF_A_PARAMETER and self.nbytes
        count = self.nbytes // self.owner.nbytes if is_per_parameter else 1
        return count * device.taken_bytes(self.nbytes // count) if count else self.nbytes


@dataclass(frozen=True)
class Places:
    """The slots that are `paged`, and those of them that are `pinned`."""

    paged: Set[int]
    pinned: Set[int] = frozenset()
    spill_bytes: int = 0
    pins_spills: bool = False
