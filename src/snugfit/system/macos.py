"""macOS, where a budget counts the physical footprint, which Activity Monitor shows as Memory.

That includes compressed pages and the GPU's buffers, and leaves out the pages of mapped files. The
numbers and layouts are those of XNU's <sys/resource.h>, <sys/mman.h> and <sys/fcntl.h>.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import resource
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_size_t, c_void_p

import numpy as np

from snugfit.sizes import GIB
from snugfit.system.interface import PAGE_BYTES, Pages, PageStates, Region
from snugfit.system.posix import Posix

# `rusage_info_v4` is all 64-bit words, once its UUID is counted as two.
_RUSAGE_INFO_V4, _USAGE_WORDS, _FOOTPRINT, _LIFETIME_MAX_FOOTPRINT = 4, 37, 9, 30
_INCORE, _PAGED_OUT, _COPIED, _ANONYMOUS = 0x1, 0x20, 0x40, 0x80
_MAP_FIXED, _OPEN_MAX = 0x10, 10240
# Without it, recent versions keep freed blocks in the footprint even when asked for relief.
_LEAN_HEAP = "MallocSpaceEfficient"
_F_PREALLOCATE, _F_RDADVISE, _F_FULLFSYNC = 42, 44, 51
_F_ALLOCATEALL, _F_PEOFPOSMODE = 4, 3
_FSTORE, _RADVISORY = struct.Struct("Iiqqq"), struct.Struct("qi4x")


class MacOS(Posix):
    def __init__(self) -> None:
        super().__init__()
        # A paged job can have more files open than the usual limit of 256.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_MAX:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_MAX, hard), hard))

    def cpu_name(self) -> str:
        name = ctypes.create_string_buffer(256)
        size, key = c_size_t(len(name)), b"machdep.cpu.brand_string"
        self._c.sysctlbyname(key, name, ctypes.byref(size), None, c_size_t(0))
        return name.value.decode() or super().cpu_name()

    def allocator_name(self) -> str:
        return f"libmalloc, with {_LEAN_HEAP}={os.environ.get(_LEAN_HEAP, 0)}"

    def heap_problem(self) -> str | None:
        is_lean = os.environ.get(_LEAN_HEAP) == "1"
        return None if is_lean else f"macOS keeps large blocks. Start Python with {_LEAN_HEAP}=1"

    def restart_for_heap(self) -> None:
        if _LEAN_HEAP not in os.environ:
            arguments = [sys.executable, *sys.orig_argv[1:]]
            os.execve(sys.executable, arguments, os.environ | {_LEAN_HEAP: "1"})

    def resident_bytes(self) -> int:
        return self._process_bytes(os.getpid())

    def high_water_bytes(self) -> int:
        usage = self._usage(os.getpid())
        return max(usage[_LIFETIME_MAX_FOOTPRINT], usage[_FOOTPRINT])

    def _process_bytes(self, pid: int) -> int:
        return self._usage(pid)[_FOOTPRINT]

    def _usage(self, pid: int) -> list[int]:
        words = (ctypes.c_uint64 * _USAGE_WORDS)()
        _require(self._c.proc_pid_rusage(pid, _RUSAGE_INFO_V4, words) == 0)
        return words[:]

    def trim_heap(self) -> None:
        self._c.malloc_zone_pressure_relief(None, c_size_t(0))

    def discard_pages(self, memory: Pages, start: int, stop: int) -> None:
        """No advice both frees pages at once and makes them zeros, so new ones take their place."""
        address = ctypes.addressof(ctypes.c_ubyte.from_buffer(memory, start))
        self._c.mmap.restype = c_void_p
        where = (c_void_p(address), c_size_t(stop - start))
        rights = mmap.PROT_READ | mmap.PROT_WRITE
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
        _require(self._c.mmap(*where, rights, flags, -1, ctypes.c_int64(0)) == address)

    def _states(self, pages: range) -> PageStates:
        """A mapped weight joins the footprint only once it is written."""
        flags, start = np.zeros(len(pages), np.uint8), c_void_p(pages.start * PAGE_BYTES)
        _require(self._c.mincore(start, c_size_t(len(pages) * PAGE_BYTES), flags.ctypes) == 0)
        is_own, is_held = flags & (_COPIED | _ANONYMOUS) != 0, flags & (_INCORE | _PAGED_OUT) != 0
        return PageStates(is_own & is_held, is_held & ~is_own)

    def _regions(self) -> Iterator[Region]:
        """Dropping a file's pages would gain nothing."""
        return iter(())

    def read_ahead(self, descriptor: int, offset_bytes: int, nbytes: int) -> None:
        with suppress(OSError):
            fcntl.fcntl(descriptor, _F_RDADVISE, _RADVISORY.pack(offset_bytes, min(nbytes, GIB)))

    def reserve_file(self, descriptor: int, nbytes: int) -> None:
        try:
            wanted = _FSTORE.pack(_F_ALLOCATEALL, _F_PEOFPOSMODE, 0, nbytes, 0)
            fcntl.fcntl(descriptor, _F_PREALLOCATE, wanted)
        except OSError as error:
            # Not every file system can.
            if error.errno == errno.ENOSPC:
                raise
        os.ftruncate(descriptor, nbytes)

    def _sync(self, descriptor: int) -> None:
        """`fsync` leaves the data in the drive's own cache, but is all that a network has."""
        try:
            fcntl.fcntl(descriptor, _F_FULLFSYNC)
        except OSError:
            os.fsync(descriptor)


def _require(has_worked: bool) -> None:
    if not has_worked:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
