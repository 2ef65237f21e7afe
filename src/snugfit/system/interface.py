"""What snugfit needs of an operating system, and the parts of that which all have in common."""

import ctypes
import mmap
import multiprocessing
import platform
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np
import psutil
from numpy.typing import NDArray

PAGE_BYTES = mmap.PAGESIZE
IN_MEMORY = "lives in memory, so paging there saves none"

Pages: TypeAlias = "mmap.mmap | ctypes.Array[ctypes.c_ubyte]"


class Region(NamedTuple):
    """Readable addresses to which a file is mapped."""

    path: str
    address: int
    nbytes: int
    is_writable: bool


class PageStates(NamedTuple):
    """For each page: whether it counts as resident, and whether a file holds the same bytes."""

    resident: NDArray[np.bool_]
    filed: NDArray[np.bool_]


def pages_in(address: int, nbytes: int) -> range:
    return range(address // PAGE_BYTES, -(-(address + nbytes) // PAGE_BYTES))


class System(ABC):
    """Resident memory is what a budget counts, by whichever name the system has for it.

    Attributes:
        is_tested: The project's own tests have run on such a system, and not only on a stand-in.
        has_zero_page: Memory that has never been written can be read without becoming resident.
        disk_folders: Further temporary folders, to try if the usual ones are in memory.
    """

    is_tested = has_zero_page = False
    disk_folders: tuple[Path, ...] = ()

    def cpu_name(self) -> str:
        return platform.processor() or platform.machine()

    @abstractmethod
    def allocator_name(self) -> str:
        """The process's `malloc`."""

    def heap_problem(self) -> str | None:
        """Why `trim_heap` may give nothing back, and what to do."""
        return None

    def restart_for_heap(self) -> None:
        """Starts the program again, if its allocator needs a setting that only the start reads."""
        return

    @abstractmethod
    def quoted(self, word: str) -> str:
        """The word as one argument of a command that the user is to type."""

    @abstractmethod
    def resident_bytes(self) -> int:
        """It is quick enough to call between kernels."""

    @abstractmethod
    def high_water_bytes(self) -> int:
        """The system's own record of this process's peak."""

    def children_bytes(self, about_to_write_bytes: int = 0) -> int:
        """What children, such as a data loader's workers, add to the resident memory.

        A page that is shared since a fork counts once, until this process writes to it.
        """
        total = 0
        for child in multiprocessing.active_children():
            with suppress(OSError, psutil.Error):
                total += self._process_bytes(child.pid or 0)
        return total

    def _process_bytes(self, pid: int) -> int:
        return int(psutil.Process(pid).memory_info().rss)

    def available_bytes(self) -> int:
        """How much more memory this process could take."""
        return int(psutil.virtual_memory().available)

    @abstractmethod
    def page_fault_bytes(self) -> int:
        """A counter that rises by a page's size at each page fault that needs no disk."""

    @abstractmethod
    def trim_heap(self) -> None:
        """Gives the allocator's free memory back to the system."""

    def steady_heap(self) -> AbstractContextManager[None]:
        """Keeps freed memory in the process until `trim_heap`, if the allocator can be told to."""
        return nullcontext()

    @abstractmethod
    def map_memory(self, nbytes: int) -> Pages:
        """Private zeros, which become resident as they are used."""

    def map_zeros(self, nbytes: int) -> Pages:
        """The same, for memory that will only be read, and may exceed the machine's."""
        return self.map_memory(nbytes)

    @abstractmethod
    def discard_pages(self, memory: Pages, start: int, stop: int) -> None:
        """Gives back whole pages of what `map_memory` gave. They become zeros again."""

    @abstractmethod
    def release_mapping(self, mapping: mmap.mmap) -> None:
        """Gives back the pages of a shared mapping of a file, which keeps their contents."""

    @abstractmethod
    def _states(self, pages: range) -> PageStates:
        """Raises `OSError` if the system will not tell."""

    @abstractmethod
    def _evict(self, address: int, nbytes: int) -> None:
        """Takes whole pages that a file backs out of the resident memory."""

    @abstractmethod
    def _regions(self) -> Iterator[Region]: ...

    def absent_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        """How much of the `(address, length)` ranges is not resident.

        Weights mapped from a file take no memory until they are first read. If the system will not
        tell, this reads them and returns 0.
        """
        ranges = list(ranges)
        try:
            states = (self._states(pages_in(*span)) for span in ranges if span[1])
            return sum(int(np.count_nonzero(~found.resident)) for found in states) * PAGE_BYTES
        except OSError:
            for address, nbytes in ranges:
                memoryview((ctypes.c_ubyte * nbytes).from_address(address))[::PAGE_BYTES].tobytes()
            return 0

    def drop_file_pages(self, address: int, nbytes: int) -> None:
        """Releases the pages of a range that a file still backs, so that no data is lost."""
        pages = pages_in(address, nbytes)
        with suppress(OSError):
            edges = np.flatnonzero(np.diff(self._states(pages).filed, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                self._evict(pages[start] * PAGE_BYTES, (stop - start) * PAGE_BYTES)

    def library_regions(self, name: str = "") -> list[Region]:
        """Those of the shared libraries whose files' names have this in them."""
        with suppress(OSError, psutil.Error):
            named = ((Path(region.path).name.lower(), region) for region in self._regions())
            return [r for file, r in named if name in file and (".so" in file or ".dll" in file)]
        return []

    def drop_library_pages(self) -> None:
        """Releases the pages of libraries' code and constants, which fault back in on use."""
        for region in self.library_regions():
            if not region.is_writable:
                self.drop_file_pages(region.address, region.nbytes)

    def drop_pages_of(self, files: Collection[Path]) -> None:
        """Releases what has been read of mapped files. Nothing may write to those meanwhile."""
        names = {str(file.resolve()) for file in files}
        with suppress(OSError, psutil.Error):
            for region in [region for region in self._regions() if region.path in names]:
                self.drop_file_pages(region.address, region.nbytes)

    @abstractmethod
    def open_to_read(self, path: Path) -> int:
        """A descriptor that does not stop others from writing or removing the file."""

    @abstractmethod
    def nameless_file(self, folder: Path) -> IO[bytes]:
        """A new file that vanishes once it is closed, however the process ends."""

    @abstractmethod
    def read_at(self, descriptor: int, offset_bytes: int, target: memoryview) -> int:
        """Returns how many bytes were read, which may be fewer than `target` holds.

        Several threads may read and write one file at once.
        """

    @abstractmethod
    def write_at(self, descriptor: int, offset_bytes: int, source: memoryview) -> int:
        """Returns how many bytes were written, which may be fewer than `source` holds."""

    def read_ahead(self, descriptor: int, offset_bytes: int, nbytes: int) -> None:
        """Has the system start to read these bytes into its cache, if it takes such advice."""
        return

    @abstractmethod
    def reserve_file(self, descriptor: int, nbytes: int) -> None:
        """Sets an empty file's length, and takes its space on the disk at once."""

    @abstractmethod
    def scratch_problem(self, folder: Path) -> str | None:
        """What makes the folder unfit for paging, if anything. It follows the folder's name."""

    @abstractmethod
    def flush(self, path: Path) -> None:
        """Returns once the disk has the file's contents, or the folder's names."""

    @abstractmethod
    def move(self, source: Path, target: Path) -> None:
        """Renames a file or a folder atomically. A file replaces any that is there."""
