"""Scratch files, which hold what does not fit in memory.

A scratch file has no name, so it is deleted however the process ends. Its space is reserved when it
is made, so a disk that fills later cannot refuse it. A tensor that lives in one is an ordinary
tensor over a shared mapping, whose pages take memory only from their use until `release`.
"""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

import torch

from snugfit import system
from snugfit.errors import StorageError
from snugfit.paths import cache_folder
from snugfit.sizes import format_size, round_up
from snugfit.weights.storage import File, FileBytes

_ALIGNMENT_BYTES = 256
_RELEASE_SECONDS = 0.005
_ADVICE = "Name a folder on a disk with --scratch, or in Python with scratch=."


def _problem_with(folder: Path) -> str | None:
    try:
        if folder.is_file():
            return f"{folder} is a file, not a folder"
        folder.mkdir(parents=True, exist_ok=True)
        system.nameless_file(folder).close()
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})"
    problem = system.scratch_problem(folder)
    return problem and f"{folder} {problem}"


def scratch_folder(named: str | os.PathLike[str] | None) -> Path:
    """Return the named folder, or else the first temporary or cache folder that is on a disk."""
    if named is not None:
        if problem := _problem_with(Path(named)):
            raise StorageError(f"The scratch folder {problem}. {_ADVICE}")
        return Path(named)
    problems, usual = [], (Path(tempfile.gettempdir()), cache_folder(), *system.DISK_FOLDERS)
    for folder in dict.fromkeys(usual):
        if not (problem := _problem_with(folder)):
            return folder
        problems.append(problem)
    raise StorageError(f"This job needs a scratch file, but {'; '.join(problems)}. {_ADVICE}")


def require_space(folder: Path, nbytes: int) -> None:
    if (free_bytes := shutil.disk_usage(folder).free) < nbytes:
        raise StorageError(
            f"This job needs {format_size(nbytes)} of scratch space, but the disk of {folder} has "
            f"only {format_size(free_bytes)} free. Make room, choose another scratch folder, or "
            "raise the budget."
        )


def space_for(nbytes: int) -> int:
    """Return the aligned size that a tensor of `nbytes` takes in a scratch file."""
    return round_up(nbytes, _ALIGNMENT_BYTES)


class ScratchFile(File):
    """An unnamed file of `nbytes` zeros."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        self.nbytes = nbytes
        try:
            with system.nameless_file(folder) as unnamed:
                super().__init__(os.dup(unnamed.fileno()), f"the scratch file in {folder}")
            system.reserve_file(self.descriptor, nbytes)
        except OSError as error:
            raise StorageError(
                f"Cannot make a scratch file of {format_size(nbytes)} in {folder}: "
                f"{error.strerror}. Make room, or choose another scratch folder."
            ) from None


class AddressableFile(Protocol):
    """A file whose bytes have addresses, so that tensors can live in it."""

    address: int
    nbytes: int

    @property
    def file(self) -> File: ...

    def take(self, nbytes: int) -> torch.Tensor: ...


class ScratchMapping(mmap.mmap):
    """A memory map of a scratch file, which lasts as long as some tensor lives in it."""

    file: ScratchFile
    address: int
    nbytes: int
    used_bytes: int

    def __new__(cls, folder: Path, nbytes: int) -> "ScratchMapping":
        file = ScratchFile(folder, nbytes)
        mapping = super().__new__(cls, file.descriptor, nbytes)
        mapping.file, mapping.nbytes, mapping.used_bytes = file, nbytes, 0
        mapping.address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
        register(mapping)
        return mapping

    def take(self, nbytes: int) -> torch.Tensor:
        """Allocate the next bytes, as a tensor with a storage of its own."""
        offset = self.used_bytes
        self.used_bytes += space_for(nbytes)
        return torch.frombuffer(self, dtype=torch.uint8, count=nbytes, offset=offset)


# These are searched for every weight in every step, and a `WeakValueDictionary` is slow to iterate.
_mappings: dict[int, weakref.ref[AddressableFile]] = {}


def register(home: AddressableFile) -> None:
    """Let `locate` find the tensors that live in `home`."""
    if (key := id(home)) not in _mappings:
        _mappings[key] = weakref.ref(home, lambda _: _mappings.pop(key))


def _live_mappings() -> list[AddressableFile]:
    return [found for known in list(_mappings.values()) if (found := known()) is not None]


def has_mappings() -> bool:
    """Whether any tensor can be in a scratch file or in pinned memory."""
    return bool(_mappings)


def locate(tensor: torch.Tensor) -> FileBytes | None:
    """Find the bytes of a tensor's whole storage, if that is in a scratch file or is pinned."""
    for mapping in _live_mappings() if _mappings else ():
        storage = tensor.untyped_storage()
        if 0 <= (offset := storage.data_ptr() - mapping.address) < mapping.nbytes:
            return FileBytes(mapping.file, offset, torch.uint8, (storage.nbytes(),))
    return None


def release() -> None:
    """Give back the memory that using paged tensors has taken. They keep their contents."""
    for mapping in _live_mappings():
        if isinstance(mapping, ScratchMapping):
            with suppress(OSError):
                system.release_mapping(mapping)


@contextmanager
def releasing(also: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Keep giving that memory back, while another library's code uses paged tensors."""
    done = threading.Event()

    def keep_releasing() -> None:
        while not done.wait(_RELEASE_SECONDS):
            release()
            also()

    (thread := threading.Thread(target=keep_releasing, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        release()
        also()
