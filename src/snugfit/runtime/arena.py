"""One block of memory for the values of every step on a device."""

import gc
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device, MemoryBlock
from snugfit.sizes import HUGE_PAGE_BYTES, round_up


class User(Protocol):
    def unbind(self) -> None: ...


class Arena:
    """`generation` changes when the block moves, and views of it must then be made again.

    A block that cannot discard pages shrinks by being replaced. The `users` are then told to
    `unbind`, for their views would keep the old one. On a GPU, `graphs` are those over the block.
    """

    def __init__(self, device: Device = CPU) -> None:
        self.device, self.lock = device, threading.RLock()
        self.generation, self.graphs = 0, device.new_graph_pool()
        self.resident_bytes = 0
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self._block: MemoryBlock | None = None
        self._capacity_bytes = 0

    @property
    def shrinks_in_place(self) -> bool:
        return self._block is None or self._block.can_discard

    def occupy(self, nbytes: int) -> None:
        """Make the first `nbytes` resident, and no more.

        Touching it all now means that, in a step, only kernels' own scratch can add memory.
        """
        nbytes = round_up(nbytes, HUGE_PAGE_BYTES) if self.device.has_arena else 0
        if nbytes < self.resident_bytes and not self.shrinks_in_place:
            used_bytes = self.device.held_bytes() - self.device.cached_bytes()
            expected_bytes = used_bytes - self.resident_bytes // 2
            self._forget()
            self.let_go(expected_bytes)
        if nbytes > self._capacity_bytes:
            self.occupy(0)
            self._block, self._capacity_bytes = self.device.block(nbytes), nbytes
            self.generation += 1
        if self._block:
            self._block.discard(nbytes, self.resident_bytes)
            self._block.touch(self.resident_bytes, nbytes)
        self.resident_bytes = nbytes

    def window(self, offset: int, nbytes: int) -> torch.Tensor:
        """These bytes, in a storage of their own that no kernel can resize.

        On a device that has no arena, each window is new memory.
        """
        if not (nbytes and self._block):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device.place)
        return self._block.window(offset, nbytes)

    @contextmanager
    def lend(self, offset: int, nbytes: int) -> Iterator[None]:
        """Hand these bytes to the system, so that a kernel can allocate as many for itself."""
        assert self._block is not None
        start = round_up(offset, HUGE_PAGE_BYTES)
        stop = (offset + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        self._block.discard(start, stop)
        try:
            yield
        finally:
            self.device.trim()
            self._block.touch(start, stop)

    def let_go(self, expected_bytes: int = 0) -> None:
        """Unbind the users, so that memory which only they hold is freed, to `expected_bytes`."""
        for user in list(self.users):
            user.unbind()
        self.drop_graphs()
        self.device.trim()
        if self.device.held_bytes() > expected_bytes:
            # A program's calls refer back to it.
            gc.collect()
            self.device.trim()

    def drop_graphs(self) -> None:
        if self.graphs is not None:
            self.graphs.clear()

    def start_afresh(self) -> None:
        """Resets the arena in a forked process, which has not inherited the block."""
        # Closing it would unmap whatever has since been put at its address.
        _never_closed.append(self._block)
        self._forget()

    def _forget(self) -> None:
        self._block, self.resident_bytes, self._capacity_bytes = None, 0, 0
        self.generation += 1


_shared: "weakref.WeakValueDictionary[Device, Arena]" = weakref.WeakValueDictionary()
_never_closed: list[MemoryBlock | None] = []


def _after_fork() -> None:
    for arena in _shared.values():
        arena.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def shared_arena(device: Device = CPU) -> Arena:
    """The process's arena there, which lasts for as long as some step holds it."""
    return _shared.setdefault(device, Arena(device))
