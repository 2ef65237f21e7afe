"""Linux, where a budget counts the resident set, and /proc tells about it."""

import functools
import mmap
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np

from snugfit.sizes import KIB, MIB
from snugfit.system.interface import PAGE_BYTES, Pages, PageStates, Region
from snugfit.system.linux_heap import Heap
from snugfit.system.posix import Posix

assert sys.platform == "linux"

_PRESENT, _FILED = np.uint64(1 << 63), np.uint64(1 << 61)
# Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000
# The kernel limits how much it reads ahead for one call of `posix_fadvise`.
_ADVICE_BYTES = 2 * MIB


class Linux(Posix):
    has_zero_page = True

    def __init__(self) -> None:
        super().__init__()
        self._heap = Heap(self._c)
        self.is_tested = platform.machine() == "x86_64" and self._heap.name is not None

    def cpu_name(self) -> str:
        facts = _cpu_facts()
        with suppress(KeyError):
            return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
        with suppress(KeyError):
            return f"Arm (implementer {facts['CPU implementer']}, part {facts['CPU part']})"
        return super().cpu_name()

    def allocator_name(self) -> str:
        return self._heap.name or "unknown"

    def heap_problem(self) -> str | None:
        return None if self._heap.name else "the allocator is not known. Unset LD_PRELOAD"

    def resident_bytes(self) -> int:
        return int(os.pread(_opened(os.getpid(), "statm"), 64, 0).split(None, 2)[1]) * PAGE_BYTES

    def high_water_bytes(self) -> int:
        status = os.pread(_opened(os.getpid(), "status"), 16 * KIB, 0)
        words = status.partition(b"VmHWM:")[2].split(None, 1)
        return int(words[0]) * KIB if words else self.resident_bytes()

    def children_bytes(self, about_to_write_bytes: int = 0) -> int:
        pids = _descendants(os.getpid()) if _has_children() else ()
        members = [Path(f"/proc/{pid}/smaps_rollup") for pid in pids]
        if not members:
            return 0
        own = Path("/proc/self/smaps_rollup")
        together = sum(_field_bytes(member, "Pss:") for member in (own, *members))
        # Unrelated processes share the libraries too, which must not make children look smaller.
        private = sum(_field_bytes(member, "Private_Dirty:") for member in members)
        shared = about_to_write_bytes and _field_bytes(own, "Shared_Dirty:")
        return max(together - self.resident_bytes(), private) + min(about_to_write_bytes, shared)

    def available_bytes(self) -> int:
        return max(min([super().available_bytes(), *cgroup_room_bytes(Path("/"))]), 0)

    def trim_heap(self) -> None:
        self._heap.trim()

    def steady_heap(self) -> AbstractContextManager[None]:
        return self._heap.steady()

    def map_memory(self, nbytes: int) -> Pages:
        """In huge pages, which forked workers do not inherit."""
        memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):
            with suppress(OSError):
                memory.madvise(advice)
        return memory

    def map_zeros(self, nbytes: int) -> Pages:
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)

    def discard_pages(self, memory: Pages, start: int, stop: int) -> None:
        assert isinstance(memory, mmap.mmap)
        memory.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def _states(self, pages: range) -> PageStates:
        table = os.pread(_opened(os.getpid(), "pagemap"), len(pages) * 8, pages.start * 8)
        entries = np.frombuffer(table, dtype=np.uint64)
        return PageStates(entries & _PRESENT != 0, entries & _FILED != 0)

    def _regions(self) -> Iterator[Region]:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, rights, _, _, _, *name = line.split(None, 5)
            if name and b"r" in rights:
                start, stop = (int(address, 16) for address in span.split(b"-"))
                yield Region(os.fsdecode(name[0]), start, stop - start, b"w" in rights)

    def read_ahead(self, descriptor: int, offset_bytes: int, nbytes: int) -> None:
        for done in range(0, nbytes, _ADVICE_BYTES):
            count = min(_ADVICE_BYTES, nbytes - done)
            if not _is_cached(descriptor, offset_bytes + done + count - 1):
                os.posix_fadvise(descriptor, offset_bytes + done, count, os.POSIX_FADV_WILLNEED)

    def reserve_file(self, descriptor: int, nbytes: int) -> None:
        os.posix_fallocate(descriptor, 0, nbytes)


@functools.cache
def _cpu_facts() -> dict[str, str]:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
        return {key.strip(): text.strip() for key, _, text in (x.partition(":") for x in lines)}
    return {}


@functools.cache
def _opened(pid: int, name: str) -> int:
    return os.open(f"/proc/{pid}/{name}", os.O_RDONLY)


def _field_bytes(path: Path, name: str) -> int:
    with suppress(OSError):
        for line in path.read_text().splitlines():
            if line.startswith(name):
                return int(line.split()[1]) * KIB
    return 0


def _has_children() -> bool:
    """`waitid` is far quicker than listing the children, and `WNOWAIT` reaps none of them."""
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


def cgroup_room_bytes(root: Path) -> Iterator[int]:
    """What each of the process's control groups has left under its limit."""
    groups = root / "sys/fs/cgroup"
    folders = [groups, groups / "memory"]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controller, path = line.split(":", 2)
            own = groups / controller / path.lstrip("/")
            folders += [own, *(parent for parent in own.parents if groups in parent.parents)]
    for folder in dict.fromkeys(folders):
        for limit, held in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
            with suppress(OSError, ValueError):
                lines = (folder / "memory.stat").read_text().splitlines()
                used = int(dict(line.split() for line in lines).get(held, 0))
                yield int((folder / limit).read_text()) - used


def _is_cached(descriptor: int, offset_bytes: int) -> bool:
    """Asking about one byte is far quicker than advice, which looks up each of its pages."""
    with suppress(OSError, AttributeError):
        return bool(os.preadv(descriptor, [bytearray(1)], offset_bytes, os.RWF_NOWAIT))
    return False
