"""Puts weights, optimizer state and accumulated gradients where a plan wants them.

A tensor is paged by moving its storage into a scratch file's mapping. So it keeps its identity, its
class and its views, and any code can use it between steps.
"""

import gc
import math
import os
import shutil
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from snugfit import private_torch, system
from snugfit.errors import StorageError
from snugfit.graph.values import Role
from snugfit.runtime.optimizers import Updater
from snugfit.runtime.pieces import flat_views
from snugfit.weights import scratch
from snugfit.weights.scratch import ScratchFile, locate
from snugfit.weights.storage import FileBytes, plain_bytes
from snugfit.weights.stored_weight import StoredWeight, replace_contents
from snugfit.weights.tensor_files import fill

_OF_A_PARAMETER = (Role.OPTIMIZER_STATE, Role.GRADIENT)


@dataclass(frozen=True, eq=False)
class Lasting:
    """A value that outlives the step. State and gradients have their parameter as `owner`."""

    role: Role
    owner: Any
    nbytes: int

    @property
    def key(self) -> Hashable:
        return (self.role in _OF_A_PARAMETER and self.role, id(self.owner))

    @property
    def has_own_file(self) -> bool:
        return isinstance(self.owner, FileBytes)

    @property
    def can_move(self) -> bool:
        """Not if other processes share it, or an update could not take it in pieces."""
        if self.has_own_file or isinstance(self.owner, StoredWeight):
            return True
        dense = self.role is Role.FROZEN or flat_views([self.owner.detach()]) is not None
        return dense and not self.owner.is_shared()


class Pager:
    """`paged` has, by key, all that the last `settle` of each value left in a file."""

    def __init__(self, folder: str | os.PathLike[str] | None, updater: Updater | None) -> None:
        self.paged: dict[Hashable, Lasting] = {}
        self.spill_file: ScratchFile | None = None
        self.gradient_rooms: dict[int, torch.Tensor] = {}
        self._updater, self._has_settled = updater, False
        self._copies: dict[FileBytes, torch.Tensor] = {}
        if folder is not None:
            self.folder = scratch.scratch_folder(folder)

    @cached_property
    def folder(self) -> Path:
        return scratch.scratch_folder(None)

    def space_bytes(self) -> int:
        """The scratch space that is free or already taken. 0 if there is no folder for it."""
        try:
            free_bytes = shutil.disk_usage(self.folder).free
        except (StorageError, OSError):
            return 0
        taken = (item.nbytes for item in self.paged.values() if not item.has_own_file)
        return free_bytes + sum(taken) + (self.spill_file.nbytes if self.spill_file else 0)

    def resident_bytes(self, items: Iterable[Lasting], mapped: bool) -> int:
        """What they hold of memory now. With `mapped`, pages that were never read are left out."""
        storages = {
            storage.data_ptr(): storage
            for item in items
            for tensor in self._tensors(item)
            if locate(tensor) is None
            for storage in [tensor.untyped_storage()]
        }
        ranges = [(address, storage.nbytes()) for address, storage in storages.items()]
        absent_bytes = system.absent_bytes(ranges) if mapped else 0
        return sum(nbytes for _, nbytes in ranges) - absent_bytes

    def resolved(self, slots: Sequence[Any], paged: Set[int] = frozenset()) -> list[Any]:
        """What a program finds in each slot: the paged as bytes in a file, the rest as tensors."""
        return [
            (held if slot in paged else self._copies.get(held))
            if isinstance(held, FileBytes)
            else (locate(held) if slot in paged else held)
            for slot, held in enumerate(slots)
        ]

    def settle(self, lasting: Mapping[int, Lasting], paged: Set[int], spill_bytes: int) -> None:
        """All that leaves memory does so before anything comes in."""
        self._has_settled = True
        leaving = [item for slot, item in lasting.items() if slot in paged]
        staying = [item for slot, item in lasting.items() if slot not in paged]
        stored = {i.owner for i in lasting.values() if isinstance(i.owner, StoredWeight)}
        if stored:
            # What is left of the trace would stop them from being replaced.
            gc.collect()
        for parameter in stored:
            if parameter.weight.is_decoded:
                replace_contents(parameter, parameter.decoded())
        if self._page_out(leaving, spill_bytes):
            system.trim_heap()
        for item in staying:
            self._page_in(item)

    def make_rooms(
        self, role: Role, wanted: Sequence[tuple[torch.Tensor, torch.Tensor]], is_tight: bool
    ) -> list[torch.Tensor]:
        """For parameters' state or gradients, empty tensors like the given meta ones.

        They are in a scratch file where a plan has them, or if memory `is_tight` before any plan.
        """
        filed = [
            bool(like.nbytes)
            and ((role, id(parameter)) in self.paged or (is_tight and not self._has_settled))
            for parameter, like in wanted
        ]
        sizes = (scratch.space_for(like.nbytes) for _, like in compress(wanted, filed))
        if nbytes := sum(sizes):
            if role is Role.OPTIMIZER_STATE and self._updater:
                self._updater.reserved.clear()
            scratch.require_space(self.folder, nbytes)
            mapping = scratch.Mapping(self.folder, nbytes)
        return [
            _shaped(mapping.take(like.nbytes), like)
            if in_file
            else torch.empty_like(like, device="cpu")
            for (_, like), in_file in zip(wanted, filed, strict=True)
        ]

    def _tensors(self, item: Lasting) -> list[torch.Tensor]:
        """The plain tensors that hold it now."""
        if item.role is Role.OPTIMIZER_STATE:
            state = self._updater.state_tensors(item.owner) if self._updater else []
            return [tensor for tensor in state if not tensor.is_sparse]
        held = item.owner.grad if item.role is Role.GRADIENT else item.owner
        if isinstance(held, StoredWeight):
            held = plain_bytes(held.weight.stored)
        if isinstance(held, FileBytes):
            held = self._copies.get(held)
        return [] if held is None or held.is_sparse else [held]

    def _lacking(self, item: Lasting) -> list[int]:
        """The sizes of the stretches of scratch file that paging it would take."""
        if item.has_own_file:
            return []
        if item.role is Role.TRAINABLE and isinstance(item.owner, StoredWeight):
            return [item.nbytes]
        if tensors := self._tensors(item):
            return [t.untyped_storage().nbytes() for t in tensors if locate(t) is None]
        if item.role is Role.GRADIENT:
            room = self.gradient_rooms.get(id(item.owner))
            # The user may still hold the last gradient that was there.
            is_free = (
                room is not None
                and _suits(room, item.owner)
                and not private_torch.has_other_users(room)
            )
            return [] if is_free else [item.nbytes]
        assert self._updater is not None
        count, rooms = (
            item.nbytes // item.owner.nbytes,
            self._updater.reserved.get(id(item.owner), []),
        )
        is_reserved = len(rooms) == count and all(_suits(room, item.owner) for room in rooms)
        return [] if is_reserved else [item.owner.nbytes] * count

    def _page_out(self, items: list[Lasting], spill_bytes: int) -> bool:
        lacking = {item: sizes for item in items if (sizes := self._lacking(item))}
        by_role = dict.fromkeys((item.role for item in lacking), 0)
        for item, sizes in lacking.items():
            by_role[item.role] += sum(map(scratch.space_for, sizes))
        if self.spill_file and self.spill_file.nbytes >= spill_bytes:
            spill_bytes = 0
        if lacking or spill_bytes:
            scratch.require_space(self.folder, sum(by_role.values()) + spill_bytes)
        # A file for each role, so that dropping the optimizer frees the space of its state.
        mappings = {role: scratch.Mapping(self.folder, n) for role, n in by_role.items()}
        if spill_bytes:
            self.spill_file = ScratchFile(self.folder, spill_bytes)
        for item, sizes in lacking.items():
            self._move_out(item, [mappings[item.role].take(nbytes) for nbytes in sizes])
        dropped = [self._copies.pop(i.owner, None) is not None for i in items if i.has_own_file]
        self.paged.update((item.key, item) for item in items)
        return bool(lacking) or any(dropped)

    def _move_out(self, item: Lasting, rooms: list[torch.Tensor]) -> None:
        owner = item.owner
        if item.role is Role.TRAINABLE and isinstance(owner, StoredWeight):
            _decode_into(owner, rooms[0].view(owner.dtype))
        elif tensors := self._tensors(item):
            resident = [tensor for tensor in tensors if locate(tensor) is None]
            for tensor, room in zip(resident, rooms, strict=False):
                stretch = locate(room)
                assert stretch is not None
                stretch.write(_whole(tensor))
                _rehouse(tensor, room)
        elif item.role is Role.GRADIENT:
            self.gradient_rooms[id(owner)] = _shaped(rooms[0], owner)
        elif self._updater:
            self._updater.reserved[id(owner)] = [_shaped(room, owner) for room in rooms]

    def _page_in(self, item: Lasting) -> None:
        owner = item.owner
        self.paged.pop(item.key, None)
        if item.has_own_file:
            if owner not in self._copies:
                self._copies[owner] = owner.read()
            return
        if item.role is Role.GRADIENT:
            self.gradient_rooms.pop(id(owner), None)
        elif item.role is Role.OPTIMIZER_STATE and self._updater:
            self._updater.reserved.pop(id(owner), None)
        elif isinstance(owner, StoredWeight):
            _decode_into(owner, torch.empty(math.prod(owner.weight.shape), dtype=owner.dtype))
        for tensor in self._tensors(item):
            if stretch := locate(tensor):
                _rehouse(tensor, stretch.read())


def bring_in(tensors: Iterable[torch.Tensor]) -> None:
    """Make tensors resident, if they are mapped from a file that is not a scratch file."""
    for tensor in tensors:
        if locate(tensor) is None:
            _whole(tensor)[:: system.PAGE_BYTES].sum()


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _suits(room: torch.Tensor, parameter: torch.Tensor) -> bool:
    wanted = (parameter.dtype, parameter.shape, _strides_like(parameter))
    return (room.dtype, room.shape, room.stride()) == wanted


def _strides_like(parameter: torch.Tensor) -> tuple[int, ...]:
    return torch.empty_like(parameter, device="meta").stride()


def _shaped(room: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=parameter.dtype)
    return empty.set_(room.untyped_storage(), 0, parameter.shape, _strides_like(parameter))


def _decode_into(parameter: StoredWeight, vector: torch.Tensor) -> None:
    """The parameter becomes a plain tensor over `vector`."""
    fill(vector, parameter.weight.stored)
    # Views that were taken earlier, as by `state_dict`, go on following it.
    parameter.weight.stored = vector.view(parameter.weight.shape)
    replace_contents(parameter, parameter.decoded())


def _rehouse(tensor: torch.Tensor, room: torch.Tensor) -> None:
    """`room` holds a copy of the tensor's storage, and the two change places."""
    storage, former = tensor.untyped_storage(), room.untyped_storage()
    # A NumPy array holds a bare pointer, which must not be left to dangle.
    exported = not storage.resizable() and private_torch.has_other_users(tensor)
    private_torch.swap_memory(storage, former)
    system.drop_file_pages(former.data_ptr(), former.nbytes())
    if exported:
        vars(storage).setdefault("former_memory", []).append(former)
