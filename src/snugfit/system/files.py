"""Reads and writes files at an offset, and tells a disk from a folder that lives in memory."""

import io
import os
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from snugfit.sizes import MIB

# The kernel limits how much it reads ahead for one call of `posix_fadvise`.
_ADVICE_BYTES = 2 * MIB
_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs", "devtmpfs", "hugetlbfs")

_seeking = threading.Lock()


def open_to_read(path: Path) -> int:
    return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))


def read_at(descriptor: int, offset_bytes: int, target: memoryview) -> int:
    """Return the number of bytes read, which may be fewer than `target` holds."""
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [target], offset_bytes)
    with _seeking, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset_bytes)
        return file.readinto(target) or 0


def write_at(descriptor: int, offset_bytes: int, source: memoryview) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(descriptor, source, offset_bytes)
    with _seeking:
        os.lseek(descriptor, offset_bytes, os.SEEK_SET)
        return os.write(descriptor, source)


def read_ahead(descriptor: int, offset_bytes: int, nbytes: int) -> None:
    """Have the system start to read these bytes into the page cache."""
    for done in range(0, nbytes, _ADVICE_BYTES) if hasattr(os, "posix_fadvise") else ():
        count = min(_ADVICE_BYTES, nbytes - done)
        if not _is_cached(descriptor, offset_bytes + done + count - 1):
            os.posix_fadvise(descriptor, offset_bytes + done, count, os.POSIX_FADV_WILLNEED)


def _is_cached(descriptor: int, offset_bytes: int) -> bool:
    """Asking about one byte is far quicker than advice, which looks up each of its pages."""
    with suppress(OSError, AttributeError):
        return bool(os.preadv(descriptor, [bytearray(1)], offset_bytes, os.RWF_NOWAIT))
    return False


def reserve_file(descriptor: int, nbytes: int) -> None:
    """Set a file's length, and allocate its disk space at once where the system can."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, nbytes)
    os.ftruncate(descriptor, nbytes)


def lives_in_memory(folder: Path) -> bool:
    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda m: len(m.mountpoint), default=None)
    return mount is not None and (
        mount.fstype in _MEMORY_FILE_SYSTEMS or mount.device.startswith("/dev/zram")
    )
