"""Keeps tokens and other bytes in scratch files, so that only an index counts against a budget."""

import os
import weakref
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np
import xxhash
from numpy.typing import NDArray

from snugfit import system
from snugfit.errors import StorageError
from snugfit.sizes import KIB
from snugfit.weights.scratch import scratch_folder

_HELD_BYTES = 256 * KIB


class Spool:
    """An append-only buffer in a scratch file. The latest bytes are still in memory."""

    def __init__(self, scratch: Path | None) -> None:
        self._scratch, self._filed_bytes, self._held = scratch, 0, bytearray()
        self._file: IO[bytes] | None = None

    def __len__(self) -> int:
        return self._filed_bytes + len(self._held)

    def add(self, item: bytes) -> None:
        self._held += item
        if len(self._held) < _HELD_BYTES:
            return
        try:
            if self._file is None:
                self._file = system.nameless_file(scratch_folder(self._scratch))
                weakref.finalize(self, self._file.close)
            self._file.seek(0, os.SEEK_END)
            self._file.write(self._held)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"Cannot keep the data in a scratch file: {error.strerror}. Make room, or name "
                "another folder with --scratch."
            ) from None
        self._filed_bytes, self._held = len(self), bytearray()

    def read(self, start: int, stop: int) -> bytes:
        """The range must not straddle the file's end, which no single added item does."""
        if start >= self._filed_bytes:
            return bytes(self._held[start - self._filed_bytes : stop - self._filed_bytes])
        assert self._file is not None
        self._file.seek(start)
        return self._file.read(stop - start)

    def blocks(self) -> Iterator[bytes]:
        for start in range(0, self._filed_bytes, _HELD_BYTES):
            yield self.read(start, start + _HELD_BYTES)
        yield bytes(self._held)


class DiskList:
    """An append-only list of byte strings."""

    def __init__(self, scratch: Path | None) -> None:
        self._spool, self._ends = Spool(scratch), array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._spool.read(self._ends[index], self._ends[index + 1])

    def add(self, item: bytes) -> None:
        self._spool.add(item)
        self._ends.append(len(self._spool))


class TokenStore:
    """Rows of token ids, with a byte that marks each token."""

    def __init__(self, scratch: Path | None = None) -> None:
        self.highest_id = 0
        self._ids, self._marks, self._ends = Spool(scratch), Spool(scratch), array("q", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> tuple[list[int], list[int]]:
        start, end = self._ends[index], self._ends[index + 1]
        ids = array("i", self._ids.read(4 * start, 4 * end))
        return ids.tolist(), list(self._marks.read(start, end))

    @property
    def total(self) -> int:
        return self._ends[-1]

    def add(self, ids: Sequence[int], marks: Sequence[int]) -> None:
        self._ids.add(array("i", ids).tobytes())
        self._marks.add(bytes(marks))
        self._ends.append(len(self._marks))
        self.highest_id = max(self.highest_id, *ids)

    def length_of(self, index: int) -> int:
        return self._ends[index + 1] - self._ends[index]

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends).astype(np.int64)

    def digest(self) -> bytes:
        checksum = xxhash.xxh3_128()
        for spool in (self._ids, self._marks):
            for block in spool.blocks():
                checksum.update(block)
        checksum.update(self._ends)
        return checksum.digest()
