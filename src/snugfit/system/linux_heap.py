"""Steers whichever allocator a Linux process has: glibc's, or one that was preloaded."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from snugfit.sizes import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
# Each allocator's call that gives back its free memory. To jemalloc, arena 4096 is all of them.
_TRIMMING = {
    "tcmalloc": ("MallocExtension_ReleaseFreeMemory", ()),
    "jemalloc": ("mallctl", (b"arena.4096.purge", None, None, None, ctypes.c_size_t(0))),
    "mimalloc": ("mi_collect", (True,)),
}


class Heap:
    """`name` is None for an allocator that is none of those known."""

    def __init__(self, process: ctypes.CDLL) -> None:
        self._process, self.name = process, None
        with suppress(OSError):
            glibc = ctypes.CDLL("libc.so.6")
            addresses = {ctypes.cast(c.malloc, ctypes.c_void_p).value for c in (glibc, process)}
            self.name = "glibc" if len(addresses) == 1 else None
        preloaded = (name for name, (call, _) in _TRIMMING.items() if hasattr(process, call))
        self.name = self.name or next(preloaded, None)

    def trim(self) -> None:
        if self.name == "glibc":
            self._process.malloc_trim(0)
        elif self.name:
            call, arguments = _TRIMMING[self.name]
            getattr(self._process, call)(*arguments)

    @contextmanager
    def steady(self) -> Iterator[None]:
        """Kernels then reuse their scratch without page faults. The other allocators do so anyway.

        On exit, the thresholds are set to those that glibc reaches by itself under PyTorch.
        """
        if self.name != "glibc":
            yield
            return
        self._process.mallopt(_M_MMAP_MAX, 0)
        self._process.mallopt(_M_TRIM_THRESHOLD, -1)
        try:
            yield
        finally:
            self._process.mallopt(_M_MMAP_MAX, 65536)
            self._process.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
            self._process.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)
