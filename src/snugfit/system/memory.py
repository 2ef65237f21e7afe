"""Measures the memory of this process and of the machine, and gives pages back."""

import ctypes
import functools
import mmap
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from snugfit.sizes import KIB, MIB

PAGE_BYTES = mmap.PAGESIZE
_LINUX = sys.platform == "linux"
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
CAN_STEER_HEAP, CAN_DISCARD_PAGES = _GLIBC is not None, _LINUX

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_PRESENT_BIT, _FILE_BIT = 63, 61
# Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000


def shortcoming() -> str | None:
    """Return why a budget might not hold on this system, or None."""
    if CAN_STEER_HEAP and CAN_DISCARD_PAGES:
        return None
    return (
        "Only on Linux with glibc can memory be given back during a step, so the budget is aimed "
        "at here, and not promised. A step that goes over says so. This system is untested."
    )


@functools.cache
def _opened(pid: int, name: str) -> int:
    return os.open(f"/proc/{pid}/{name}", os.O_RDONLY)


def resident_bytes() -> int:
    """Return this process's resident memory, quickly enough to call between kernels."""
    if _LINUX:
        return int(os.pread(_opened(os.getpid(), "statm"), 64, 0).split(None, 2)[1]) * PAGE_BYTES
    return int(psutil.Process().memory_info().rss)


def _field_bytes(path: Path, name: str) -> int:
    with suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1]) * KIB
    return 0


def high_water_bytes() -> int:
    """Return this process's peak resident memory."""
    status = os.pread(_opened(os.getpid(), "status"), 16 * KIB, 0) if _LINUX else b""
    words = status.partition(b"VmHWM:")[2].split(None, 1)
    return int(words[0]) * KIB if words else resident_bytes()


def _has_children() -> bool:
    """`waitid` is far quicker than listing the children, and `WNOWAIT` reaps none of them."""
    if _LINUX:
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
    return False


def _descendants(pid: int) -> Iterator[int]:
    with suppress(OSError):
        for task in Path("/proc", str(pid), "task").iterdir():
            for child in map(int, (task / "children").read_text().split()):
                yield child
                yield from _descendants(child)


def children_bytes(about_to_write_bytes: int = 0) -> int:
    """Return what descendants, such as a data loader's workers, add to the resident memory.

    A page that is shared since a fork counts once, until this process writes to it.
    """
    pids = _descendants(os.getpid()) if _has_children() else ()
    members = [Path(f"/proc/{pid}/smaps_rollup") for pid in pids]
    if not members:
        return 0
    own = Path("/proc/self/smaps_rollup")
    together = sum(_field_bytes(member, "Pss:") for member in (own, *members))
    # Libraries are also shared with unrelated processes, which must not make children look smaller.
    private = sum(_field_bytes(member, "Private_Dirty:") for member in members)
    copied = about_to_write_bytes and min(about_to_write_bytes, _field_bytes(own, "Shared_Dirty:"))
    return max(together - resident_bytes(), private) + copied


def page_fault_bytes() -> int:
    """Return a counter that rises by a page's size at each minor page fault."""
    if not _LINUX:
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt * PAGE_BYTES


def _page_flags(table: int, address: int, nbytes: int, bit: int) -> NDArray[np.bool_]:
    first, stop = address // PAGE_BYTES, -(-(address + nbytes) // PAGE_BYTES)
    entries = np.frombuffer(os.pread(table, (stop - first) * 8, first * 8), dtype=np.uint64)
    return (entries & np.uint64(1 << bit)).astype(np.bool_)


def absent_bytes(ranges: Iterable[tuple[int, int]]) -> int:
    """Return how much of the `(address, length)` ranges is not resident.

    Weights mapped from a file take no memory until they are first read. On a system with no page
    map, this function reads them and returns 0.
    """
    ranges = list(ranges)
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
            flags = (_page_flags(table.fileno(), *span, _PRESENT_BIT) for span in ranges)
            return sum(int(np.count_nonzero(~present)) for present in flags) * PAGE_BYTES
    except OSError:
        for address, nbytes in ranges:
            memoryview((ctypes.c_ubyte * nbytes).from_address(address))[::PAGE_BYTES].tobytes()
        return 0


def drop_file_pages(address: int, nbytes: int) -> None:
    """Release the pages of a range that a file still backs, so that no data is lost."""
    if not _GLIBC:
        return
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        filed = _page_flags(table.fileno(), address, nbytes, _FILE_BIT)
        edges = np.flatnonzero(np.diff(filed, prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2).tolist():
            first = ctypes.c_void_p((address // PAGE_BYTES + start) * PAGE_BYTES)
            _GLIBC.madvise(first, ctypes.c_size_t((stop - start) * PAGE_BYTES), mmap.MADV_DONTNEED)


def _drop_mapped(is_wanted: Callable[[bytes, bytes], bool]) -> None:
    """`is_wanted` is given each mapping's file and its rights."""
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, rights, *_, name = line.split(None, 5)
            if is_wanted(name, rights):
                start, stop = (int(address, 16) for address in span.split(b"-"))
                drop_file_pages(start, stop - start)


def drop_library_pages() -> None:
    """Release the pages of shared libraries' code and constants, which fault back in on use."""
    _drop_mapped(lambda name, rights: b".so" in name and b"w" not in rights)


def drop_pages_of(files: Collection[Path]) -> None:
    """Release what has been read of mapped files. Nothing may write to those mappings meanwhile."""
    names = {os.fsencode(file.resolve()) for file in files}
    _drop_mapped(lambda name, _: name in names)


def available_bytes(root: Path = Path("/")) -> int:
    """Return how much more memory this process could take, within its cgroup's limits."""
    limits = [int(psutil.virtual_memory().available)]
    groups = root / "sys/fs/cgroup"
    folders = [groups, groups / "memory"]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = groups / controller / path.lstrip("/")
            folders += [own, *(parent for parent in own.parents if groups in parent.parents)]
    for folder in folders:
        for limit, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                lines = (folder / "memory.stat").read_text().splitlines()
                used = int(dict(line.split() for line in lines).get(held, 0))
                limits.append(int((folder / limit).read_text()) - used)
    return max(min(limits), 0)


def trim_heap() -> None:
    """Give the allocator's free memory back to the system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def steady_heap() -> Iterator[None]:
    """Keep freed memory in the process until `trim_heap` is called.

    Kernels then reuse their scratch without page faults, and resident memory is a high-water mark.
    On exit, the thresholds are set to those that glibc reaches by itself under PyTorch.
    """
    if not _GLIBC:
        yield
        return
    _GLIBC.mallopt(_M_MMAP_MAX, 0)
    _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _GLIBC.mallopt(_M_MMAP_MAX, 65536)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 64 * MIB)


def map_memory(nbytes: int) -> mmap.mmap:
    """Map private memory in huge pages, which forked workers do not inherit."""
    if not _LINUX:
        return mmap.mmap(-1, nbytes)
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
        with suppress(OSError):
            memory.madvise(advice)
    return memory


def map_zeros(nbytes: int) -> mmap.mmap:
    """Map private memory that can be read without becoming resident."""
    if not _LINUX:
        return mmap.mmap(-1, nbytes)
    return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def discard_pages(memory: mmap.mmap, start: int, stop: int) -> None:
    """Release pages. Private memory becomes zeros, and a shared file keeps its contents."""
    if CAN_DISCARD_PAGES and start < stop:
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)
