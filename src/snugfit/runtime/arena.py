"""One block of memory for the values of every step in the process."""

import gc
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

import torch

from snugfit import system
from snugfit.planner.problem import HUGE_PAGE_BYTES
from snugfit.sizes import round_up


class User(Protocol):
    def unbind(self) -> None: ...


class Arena:
    """`generation` changes when the block moves, and views of it must then be made again.

    Where the system cannot discard pages, the block shrinks by being replaced. The `users` are then
    told to `unbind`, for their views would keep the old one.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0
        self.resident_bytes = 0
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        self._memory: mmap.mmap | None = None
        self._start = 0
        self._capacity_bytes = 0

    def occupy(self, nbytes: int) -> None:
        """Make the first `nbytes` resident, and no more.

        Touching it all now means that, in a step, only kernels' own scratch can add memory.
        """
        nbytes = round_up(nbytes, HUGE_PAGE_BYTES)
        if nbytes < self.resident_bytes and not system.CAN_DISCARD_PAGES:
            self._drop()
        if nbytes > self._capacity_bytes:
            self.occupy(0)
            self._memory = system.map_memory(nbytes + HUGE_PAGE_BYTES)
            address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
            self._start, self._capacity_bytes = -address % HUGE_PAGE_BYTES, nbytes
            self.generation += 1
        self._discard(nbytes, self.resident_bytes)
        self._touch(self.resident_bytes, nbytes)
        self.resident_bytes = nbytes

    def window(self, offset: int, nbytes: int) -> torch.Tensor:
        """These bytes, in a storage of their own that no kernel can resize."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(
            self._memory, dtype=torch.uint8, count=nbytes, offset=self._start + offset
        )

    @contextmanager
    def lend(self, offset: int, nbytes: int) -> Iterator[None]:
        """Hand these bytes to the system, so that a kernel can allocate as many for itself."""
        start = round_up(offset, HUGE_PAGE_BYTES)
        stop = (offset + nbytes) // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES
        self._discard(start, stop)
        try:
            yield
        finally:
            system.trim_heap()
            self._touch(start, stop)

    def start_afresh(self) -> None:
        """In a forked process, which has not inherited the block."""
        # Closing it would unmap whatever has since been put at its address.
        _never_closed.append(self._memory)
        self._forget()

    def _forget(self) -> None:
        self._memory, self.resident_bytes, self._capacity_bytes = None, 0, 0
        self.generation += 1

    def _drop(self) -> None:
        former = self._memory and weakref.ref(self._memory)
        self._forget()
        for user in list(self.users):
            user.unbind()
        if former and former():
            # A program's calls refer back to it.
            gc.collect()

    def _discard(self, start: int, stop: int) -> None:
        if self._memory is not None:
            system.discard_pages(self._memory, self._start + start, self._start + stop)

    def _touch(self, start: int, stop: int) -> None:
        if start < stop:
            self.window(start, stop - start)[:: system.PAGE_BYTES].zero_()


_shared: "weakref.WeakValueDictionary[None, Arena]" = weakref.WeakValueDictionary()
_never_closed: list[mmap.mmap | None] = []


def _after_fork() -> None:
    for arena in _shared.values():
        arena.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def shared_arena() -> Arena:
    """The process's arena, which lasts for as long as some step holds it."""
    return _shared.setdefault(None, Arena())
