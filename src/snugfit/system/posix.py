"""What Linux and macOS share."""

import ctypes
import mmap
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import IO

import psutil

from snugfit.sizes import GIB
from snugfit.system.interface import IN_MEMORY, PAGE_BYTES, Pages, System

assert sys.platform != "win32"

import resource

# macOS refuses a call for 2 GiB or more.
_MOST_CALL_BYTES = GIB
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")


class Posix(System):
    disk_folders = (Path("/var/tmp"),)

    def __init__(self) -> None:
        self._c = ctypes.CDLL(None, use_errno=True)

    def quoted(self, word: str) -> str:
        return shlex.quote(word)

    def page_fault_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * PAGE_BYTES

    def map_memory(self, nbytes: int) -> Pages:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def release_mapping(self, mapping: mmap.mmap) -> None:
        mapping.madvise(mmap.MADV_DONTNEED)

    def _evict(self, address: int, nbytes: int) -> None:
        self._c.madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), mmap.MADV_DONTNEED)

    def open_to_read(self, path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    def nameless_file(self, folder: Path) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=folder)

    def read_at(self, descriptor: int, offset_bytes: int, target: memoryview) -> int:
        return os.preadv(descriptor, [target[:_MOST_CALL_BYTES]], offset_bytes)

    def write_at(self, descriptor: int, offset_bytes: int, source: memoryview) -> int:
        return os.pwrite(descriptor, source[:_MOST_CALL_BYTES], offset_bytes)

    def scratch_problem(self, folder: Path) -> str | None:
        folder = folder.resolve()
        mounts = [m for m in psutil.disk_partitions(True) if folder.is_relative_to(m.mountpoint)]
        # Of two mounts at one place, the later hides the earlier.
        mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
        if mount and (mount.fstype in _MEMORY_FILE_SYSTEMS or mount.device.startswith("/dev/zram")):
            return IN_MEMORY
        return None

    def flush(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            self._sync(descriptor)
        finally:
            os.close(descriptor)

    def _sync(self, descriptor: int) -> None:
        os.fsync(descriptor)

    def move(self, source: Path, target: Path) -> None:
        source.rename(target)
