"""Puts weights, optimizer state and accumulated gradients where a plan wants them.

A tensor is paged by moving its storage into a scratch file's mapping, or from a GPU into pinned
memory. So it keeps its identity, its class and its views, and any code can use it between steps.
A GPU cannot address a file, so optimizer state that goes on from there to disk is the host's.
"""

import gc
import math
import os
import shutil
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.raw_bytes import bytes_in
from snugfit.errors import StorageError
from snugfit.graph.values import Role
from snugfit.runtime.arena import Arena
from snugfit.runtime.optimizers.updater import Updater
from snugfit.runtime.persistent_tensors import PersistentTensor, Places
from snugfit.runtime.weight_copies import copies_on
from snugfit.weights import scratch
from snugfit.weights.pinned_memory import PinnedFile, is_pinned
from snugfit.weights.scratch import AddressableFile, ScratchFile, locate
from snugfit.weights.storage import FileBytes, plain_bytes, read_into
from snugfit.weights.storage_swap import decode_into, has_layout_of, swap_storage, view_like
from snugfit.weights.stored_weight import StoredWeight, replace_contents


class Pager:
    """`paged` has, by key, all that the last `settle` of each value left in a file."""

    def __init__(
        self, folder: str | os.PathLike[str] | None, updater: Updater | None, arena: Arena
    ) -> None:
        self.paged: dict[Hashable, PersistentTensor] = {}
        self.spill_file: ScratchFile | PinnedFile | None = None
        self.gradient_rooms: dict[int, torch.Tensor] = {}
        self._updater, self._has_settled = updater, False
        self._arena, self._device = arena, arena.device
        self._copies = copies_on(arena.device)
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
        filed = (i for i in self.paged.values() if not (i.has_own_file or self.is_pinned(i)))
        spill_bytes = self.spill_file.nbytes if isinstance(self.spill_file, ScratchFile) else 0
        return free_bytes + sum(item.nbytes for item in filed) + spill_bytes

    def has_paged(self) -> bool:
        return bool(self.paged or self._copies.evicted)

    def is_pinned(self, item: PersistentTensor) -> bool:
        if self._device.is_host or item.has_own_file:
            return item.has_own_file and item.owner in self._copies.pinned
        return any(is_pinned(locate(tensor)) for tensor in self._tensors(item) or self._rooms(item))

    def is_evicted(self, item: PersistentTensor) -> bool:
        """Whether a weight is out of memory now, by whoever's plan."""
        if item.has_own_file:
            return not self._device.is_host and item.owner in self._copies.evicted
        return locate(item.owner) is not None

    def resident_bytes(self, items: Iterable[PersistentTensor], mapped: bool) -> int:
        """The memory that the items hold now. With `mapped`, pages never yet read are left out."""
        storages = {
            storage.data_ptr(): storage
            for item in items
            for tensor in self._tensors(item)
            if locate(tensor) is None and tensor.device == self._device.place
            for storage in [tensor.untyped_storage()]
        }
        ranges = [(address, storage.nbytes()) for address, storage in storages.items()]
        absent_bytes = self._device.absent_bytes(ranges) if mapped else 0
        return sum(self._device.taken_bytes(nbytes) for _, nbytes in ranges) - absent_bytes

    def resolved(self, slots: Sequence[Any], paged: Set[int] = frozenset()) -> list[Any]:
        """What a program finds in each slot: the paged as bytes in a file, the rest as tensors."""
        copies = self._copies
        return [
            (copies.pinned.get(held, held) if slot in paged else copies.resident.get(held))
            if isinstance(held, FileBytes)
            else (locate(held) if slot in paged else held)
            for slot, held in enumerate(slots)
        ]

    def settle(self, persistent: Mapping[int, PersistentTensor], places: Places) -> None:
        """All that leaves memory does so before anything comes in."""
        self._has_settled, keys = True, {item.key for item in persistent.values()}
        # A weight may have left its file, such as a checkpoint's, which must not be kept open.
        self.paged = {k: i for k, i in self.paged.items() if k in keys or not i.has_own_file}
        leaving = {
            i: slot in places.pinned for slot, i in persistent.items() if slot in places.paged
        }
        staying = [item for slot, item in persistent.items() if slot not in places.paged]
        stored = {i.owner for i in persistent.values() if isinstance(i.owner, StoredWeight)}
        if stored:
            # What is left of the trace would stop them from being replaced.
            gc.collect()
        for parameter in stored:
            if parameter.weight.is_decoded:
                replace_contents(parameter, parameter.decoded())
        if self._page_out(leaving, places):
            self._device.trim()
        for item in staying:
            self._page_in(item)

    def make_rooms(
        self,
        role: Role,
        wanted: Sequence[tuple[torch.Tensor, torch.Tensor]],
        is_tight: bool,
        pinnable_bytes: int = 0,
    ) -> list[torch.Tensor]:
        """For parameters' state or gradients, empty tensors like the given meta ones.

        They are paged where a plan has them so, or if memory `is_tight` before any plan.
        """
        can_page = self._device.can_page_in_place or role is not Role.GRADIENT
        filed = [
            bool(like.nbytes and can_page)
            and ((role, id(parameter)) in self.paged or (is_tight and not self._has_settled))
            for parameter, like in wanted
        ]
        sizes = (scratch.space_for(like.nbytes) for _, like in compress(wanted, filed))
        if nbytes := sum(sizes):
            if role is Role.OPTIMIZER_STATE and self._updater:
                self._updater.reserved.clear()
            can_pin = role is Role.GRADIENT or nbytes <= pinnable_bytes
            if not (pins := can_pin and self._device.can_pin):
                scratch.require_space(self.folder, nbytes)
            mapping = self._home(nbytes, pins)
        return [
            view_like(mapping.take(like.nbytes), like)
            if in_file
            else torch.empty_like(like, device=self._device.place)
            for (_, like), in_file in zip(wanted, filed, strict=True)
        ]

    def _tensors(self, item: PersistentTensor) -> list[torch.Tensor]:
        """The plain tensors that hold the item now."""
        if item.role is Role.OPTIMIZER_STATE:
            state = self._updater.state_tensors(item.owner) if self._updater else []
            return [tensor for tensor in state if not tensor.is_sparse]
        held = item.owner.grad if item.role is Role.GRADIENT else item.owner
        if isinstance(held, StoredWeight):
            held = plain_bytes(held.weight.stored)
        if isinstance(held, FileBytes):
            held = self._copies.resident.get(held)
        return [] if held is None or held.is_sparse else [held]

    def _rooms(self, item: PersistentTensor) -> list[torch.Tensor]:
        """The tensors reserved for a gradient, or for optimizer state, that does not exist yet."""
        if item.role is Role.OPTIMIZER_STATE and self._updater:
            return self._updater.reserved.get(id(item.owner), [])
        room = self.gradient_rooms.get(id(item.owner)) if item.role is Role.GRADIENT else None
        return [] if room is None else [room]

    def _home(self, nbytes: int, pins: bool) -> AddressableFile:
        if pins:
            return PinnedFile(self._device, nbytes)
        return scratch.ScratchMapping(self.folder, nbytes)

    def _lacking(self, item: PersistentTensor) -> list[int]:
        """The sizes of the stretches of scratch file that paging the item would take."""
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
                and has_layout_of(room, item.owner)
                and not private_torch.has_other_users(room)
            )
            return [] if is_free else [item.nbytes]
        likes, rooms = self._state_like(item), self._rooms(item)
        is_reserved = len(rooms) == len(likes) and all(map(has_layout_of, rooms, likes))
        return [] if is_reserved else [like.nbytes for like in likes]

    def _state_like(self, item: PersistentTensor) -> list[torch.Tensor]:
        return [*self._updater.state_like(item.owner).values()] if self._updater else []

    def _page_out(self, items: Mapping[PersistentTensor, bool], places: Places) -> bool:
        """Each item says whether it is to be pinned. Returns whether any memory was freed."""
        lacking = {item: sizes for item in items if (sizes := self._lacking(item))}
        # A file for each role, so that dropping the optimizer frees the space of its state.
        wanted = Counter[tuple[Role, bool]]()
        for item, sizes in lacking.items():
            wanted[item.role, items[item]] += sum(map(scratch.space_for, sizes))
        has_spill_file = self.spill_file and self.spill_file.nbytes >= places.spill_bytes
        spill_bytes = 0 if has_spill_file else places.spill_bytes
        filed_bytes = sum(nbytes for (_, pins), nbytes in wanted.items() if not pins)
        if filed_bytes := filed_bytes + (0 if places.pins_spills else spill_bytes):
            scratch.require_space(self.folder, filed_bytes)
        homes = {key: self._home(nbytes, key[1]) for key, nbytes in wanted.items()}
        if spill_bytes and places.pins_spills:
            self.spill_file = PinnedFile(self._device, spill_bytes)
        elif spill_bytes:
            self.spill_file = ScratchFile(self.folder, spill_bytes)
        for item, sizes in lacking.items():
            self._move_out(item, [*map(homes[item.role, items[item]].take, sizes)])
        dropped = self._evict({i.owner: pins for i, pins in items.items() if i.has_own_file})
        self.paged.update((item.key, item) for item in items)
        return bool(lacking) or dropped

    def _evict(self, weights: Mapping[FileBytes, bool]) -> bool:
        """Pages out the weights that have files of their own, as `_page_out` does the others."""
        copies = self._copies
        if fresh := [held for held, pins in weights.items() if pins and held not in copies.pinned]:
            file = PinnedFile(self._device, sum(scratch.space_for(held.nbytes) for held in fresh))
            copies.pinned.update((held, file.copy_of(held)) for held in fresh)
        copies.evicted.update(weights)
        dropped = [copies.resident.pop(held, None) is not None for held in weights]
        if any(dropped) and not self._device.is_host:
            # Another step's program may still be bound to them.
            self._arena.let_go()
        return any(dropped)

    def _move_out(self, item: PersistentTensor, rooms: list[torch.Tensor]) -> None:
        owner = item.owner
        if item.role is Role.TRAINABLE and isinstance(owner, StoredWeight):
            decode_into(owner, rooms[0].view(owner.dtype))
        elif tensors := self._tensors(item):
            resident = [tensor for tensor in tensors if locate(tensor) is None]
            for tensor, room in zip(resident, rooms, strict=False):
                stretch = locate(room)
                assert stretch is not None
                stretch.write(bytes_in(tensor.untyped_storage()))
                swap_storage(tensor, room)
        elif item.role is Role.GRADIENT:
            self.gradient_rooms[id(owner)] = view_like(rooms[0], owner)
        elif self._updater:
            self._updater.reserved[id(owner)] = [*map(view_like, rooms, self._state_like(item))]

    def _page_in(self, item: PersistentTensor) -> None:
        owner, place = item.owner, self._device.place
        self.paged.pop(item.key, None)
        if item.has_own_file:
            if owner not in (copies := self._copies).resident:
                copies.resident[owner] = _read(copies.pinned.get(owner, owner), place)
                copies.evicted.discard(owner)
            return
        if item.role is Role.GRADIENT:
            self.gradient_rooms.pop(id(owner), None)
        elif item.role is Role.OPTIMIZER_STATE and self._updater:
            self._updater.reserved.pop(id(owner), None)
        elif isinstance(owner, StoredWeight):
            decode_into(owner, owner.new_empty(math.prod(owner.weight.shape)))
        for tensor in self._tensors(item):
            if stretch := locate(tensor):
                swap_storage(tensor, _read(stretch, place))


def _read(stored: FileBytes, place: torch.device) -> torch.Tensor:
    read_into(stored, out := torch.empty(stored.shape, dtype=stored.dtype, device=place))
    return out
