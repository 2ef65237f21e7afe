"""Where a weight's bytes are kept: in memory, as a tensor, or in a file. Either may be packed.

Files are read and written with system calls, never through a mapping. So their pages are the page
cache's and not the process's, and a file that shrinks or a disk that fills gives an error instead
of a bus fault.
"""

import math
import os
import weakref
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from snugfit import native, system
from snugfit.devices.raw_bytes import bytes_of
from snugfit.devices.registry import device_at
from snugfit.errors import StorageError
from snugfit.graph.costs import PIECE_BYTES, UNPACKING_BYTES
from snugfit.graph.quantized_layout import Packing
from snugfit.graph.values import Tier
from snugfit.sizes import MIB
from snugfit.weights.bit_packing import scratch_bytes_of_a_row, unpack

PREFETCH_BYTES = 128 * MIB
"""How far ahead of its reads a step prefetches."""
# One thread cannot copy as fast as they all multiply.
_LEAST_PARALLEL_BYTES = MIB // 2


class FileRange(NamedTuple):
    file: "File"
    offset_bytes: int
    nbytes: int


class File:
    """An open file, which is closed when nothing refers to it any more."""

    density = 1.0
    """The bytes that are really stored for each that is read."""

    def __init__(self, descriptor: int, title: str) -> None:
        self.descriptor, self.title = descriptor, title
        weakref.finalize(self, os.close, descriptor)

    def read(self, offset_bytes: int, target: memoryview) -> None:
        if len(target) >= _LEAST_PARALLEL_BYTES and native.read(
            self.descriptor, offset_bytes, target
        ):
            target = target[:0]
        try:
            while target and (count := system.read_at(self.descriptor, offset_bytes, target)):
                target, offset_bytes = target[count:], offset_bytes + count
        except OSError as error:
            raise StorageError(f"Cannot read {self.title}: {error.strerror}.") from None
        if target:
            raise StorageError(f"{self.title} was cut short while in use. Fetch it again.")
        self.require_unchanged()

    def require_unchanged(self) -> None:
        """Raises if another program may have written to the file since it was opened."""

    def write(self, offset_bytes: int, source: memoryview) -> None:
        try:
            while source:
                count = system.write_at(self.descriptor, offset_bytes, source)
                source, offset_bytes = source[count:], offset_bytes + count
        except OSError as error:
            raise StorageError(
                f"Cannot write to {self.title}: {error.strerror}. "
                "Make room, or choose another scratch folder."
            ) from None

    def load(self, offset_bytes: int, out: torch.Tensor) -> None:
        """Read into a contiguous tensor on any device."""
        device_at(out.device).upload(lambda at, part: self.read(offset_bytes + at, part), out)

    def convert(self, offset_bytes: int, dtype: torch.dtype, out: torch.Tensor) -> None:
        """Read numbers of `dtype` into a vector of another type, a piece at a time."""
        count = PIECE_BYTES * grain_of(out) // dtype.itemsize
        staging = out.new_empty(min(count, len(out)), dtype=dtype)
        for start in range(0, len(out), count):
            self.load(offset_bytes + start * dtype.itemsize, piece := staging[: len(out) - start])
            out[start : start + count].copy_(piece)

    def store(self, offset_bytes: int, source: torch.Tensor) -> None:
        device = device_at(source.device)
        device.download(lambda at, part: self.write(offset_bytes + at, part), source)

    def view(self, offset_bytes: int, nbytes: int, place: torch.device) -> torch.Tensor | None:
        """Return these bytes as a tensor on `place`, or None if that device cannot address them."""
        return None

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        system.read_ahead(self.descriptor, offset_bytes, nbytes)

    def stretches(self, offset_bytes: int, nbytes: int) -> Iterator[FileRange]:
        """Where these bytes really are."""
        yield FileRange(self, offset_bytes, nbytes)


class WeightsFile(File):
    """One of the user's files. It is opened only for reading, and must not change meanwhile.

    Two files with the same `identity` have the same contents.
    """

    def __init__(self, path: Path) -> None:
        try:
            super().__init__(system.open_to_read(path), str(path))
        except OSError as error:
            raise StorageError(f"Cannot open {path}: {error.strerror}.") from None
        self.nbytes, self._modified = self._stamp()
        status = os.fstat(self.descriptor)
        self.identity = (status.st_dev, status.st_ino, status.st_ctime_ns, *self._stamp())

    def require_unchanged(self) -> None:
        if self._stamp() != (self.nbytes, self._modified):
            raise StorageError(
                f"{self.title} changed while its weights were in use. Start again, and leave the "
                "file alone meanwhile."
            )

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


class JoinedFile(File):
    """Some stretches of other files, read as if they followed one another in one."""

    def __init__(self, parts: Sequence[FileRange]) -> None:
        self.title, self._parts = parts[0].file.title, parts
        self._starts = [0, *accumulate(part.nbytes for part in parts)]
        self.density = sum(p.nbytes * p.file.density for p in parts) / self._starts[-1]

    def stretches(self, offset_bytes: int, nbytes: int) -> Iterator[FileRange]:
        number, stop = bisect_right(self._starts, offset_bytes) - 1, offset_bytes + nbytes
        while offset_bytes < stop:
            part, skipped = self._parts[number], offset_bytes - self._starts[number]
            count = min(part.nbytes - skipped, stop - offset_bytes)
            yield FileRange(part.file, part.offset_bytes + skipped, count)
            number, offset_bytes = number + 1, offset_bytes + count

    def read(self, offset_bytes: int, target: memoryview) -> None:
        for file, start, count in self.stretches(offset_bytes, len(target)):
            file.read(start, target[:count])
            target = target[count:]

    def convert(self, offset_bytes: int, dtype: torch.dtype, out: torch.Tensor) -> None:
        for file, start, count in self.stretches(offset_bytes, len(out) * dtype.itemsize):
            file.convert(start, dtype, out[: count // dtype.itemsize])
            out = out[count // dtype.itemsize :]

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        for file, start, count in self.stretches(offset_bytes, nbytes):
            file.prefetch(start, count)


class AbsentFile(File):
    """Stands for weights that were never downloaded, on which a step can be planned but not run."""

    _are_zeros = ContextVar("absent weights are zeros", default=False)

    def __init__(self, title: str, density: float = 1.0) -> None:
        self.title, self.density = title, density

    def read(self, offset_bytes: int, target: memoryview) -> None:
        if not self._are_zeros.get():
            raise StorageError(f"{self.title} was opened without its weights, so it cannot be run.")
        np.frombuffer(target, np.uint8).fill(0)

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        """There is nothing to read ahead."""

    @classmethod
    @contextmanager
    def as_zeros(cls) -> Iterator[None]:
        """Lets eager code be tried for its sizes, where its results are of no use."""
        token = cls._are_zeros.set(True)
        try:
            yield
        finally:
            cls._are_zeros.reset(token)


@dataclass(frozen=True, eq=False)
class FileBytes:
    """A contiguous tensor at `offset_bytes` in a file."""

    file: File
    offset_bytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def stored_nbytes(self) -> int:
        return round(self.nbytes * self.file.density)

    def window(self, dtype: torch.dtype, offset: int, shape: tuple[int, ...]) -> "FileBytes":
        """Return the tensor that starts `offset` elements of `dtype` further on."""
        return FileBytes(self.file, self.offset_bytes + offset * dtype.itemsize, dtype, shape)

    def __getitem__(self, rows: slice) -> "FileBytes":
        start, stop, _ = rows.indices(self.shape[0])
        rest = self.shape[1:]
        return self.window(self.dtype, start * math.prod(rest), (stop - start, *rest))

    def read(self, place: torch.device | None = None) -> torch.Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device=place or "cpu"))

    def read_into(self, out: torch.Tensor) -> torch.Tensor:
        """Read into a contiguous `out`. If its type differs, convert a piece at a time."""
        if out.dtype == self.dtype:
            self.file.load(self.offset_bytes, out)
        else:
            self.file.convert(self.offset_bytes, self.dtype, out.view(-1))
        return out

    def read_columns(self, columns: slice) -> torch.Tensor:
        """Read only these columns of a matrix that is in a real file."""
        (rows, width), item_bytes = self.shape, self.dtype.itemsize
        out = torch.empty((rows, columns.stop - columns.start), dtype=self.dtype)
        first, pitch_bytes = self.offset_bytes + columns.start * item_bytes, width * item_bytes
        if not native.read(self.file.descriptor, first, bytes_of(out), rows, pitch_bytes):
            for number, row in enumerate(out):
                self.file.read(first + number * pitch_bytes, bytes_of(row))
        self.file.require_unchanged()
        return out

    def write(self, source: torch.Tensor) -> None:
        self.file.store(self.offset_bytes, source)

    def stretches(self) -> Iterator[FileRange]:
        return self.file.stretches(self.offset_bytes, self.nbytes)

    def prefetch(self) -> None:
        self.file.prefetch(self.offset_bytes, self.nbytes)


PlainBytes = torch.Tensor | FileBytes


@dataclass(frozen=True, eq=False)
class PackedBytes:
    """A quantized tensor of `shape`. `records` has its packed rows, whose bytes never change."""

    records: PlainBytes
    packing: Packing
    shape: tuple[int, ...]

    dtype = torch.float32

    @classmethod
    def matrix(cls, records: PlainBytes, packing: Packing) -> "PackedBytes":
        return cls(records, packing, (records.shape[0], packing.columns))

    @property
    def nbytes(self) -> int:
        return self.records.nbytes

    def __getitem__(self, rows: slice) -> "PackedBytes":
        """Return these packed rows as a matrix."""
        return PackedBytes.matrix(self.records[rows], self.packing)

    def read_into(self, out: torch.Tensor) -> torch.Tensor:
        rows = out.view(-1, self.packing.columns)
        try_unpacking = device_at(out.device).try_unpacking
        if torch.is_tensor(self.records) and try_unpacking(self.records, self.packing, rows):
            return out
        row_bytes = scratch_bytes_of_a_row(self.packing)
        if out.dtype is not self.dtype:
            row_bytes += self.packing.columns * self.dtype.itemsize
        height = max(UNPACKING_BYTES * grain_of(out) // row_bytes, 1)
        for start in range(0, len(rows), height):
            packed, target = self.records[start : start + height], rows[start : start + height]
            bring = packed.read if isinstance(packed, FileBytes) else packed.to
            if try_unpacking(packed := bring(out.device), self.packing, target):
                continue
            if out.dtype is self.dtype:
                unpack(packed, self.packing, target)
            else:
                wide = target.new_empty(target.shape, dtype=self.dtype)
                target.copy_(unpack(packed, self.packing, wide))
        return out


StoredBytes = PlainBytes | PackedBytes


def grain_of(tensor: torch.Tensor) -> int:
    return (Tier.HOST if tensor.is_cpu else Tier.DEVICE).grain


def type_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def plain_bytes(stored: StoredBytes) -> PlainBytes:
    """Return the bytes that are really in memory or in a file, which may be packed rows."""
    return stored.records if isinstance(stored, PackedBytes) else stored


def read_into(stored: StoredBytes, out: torch.Tensor) -> torch.Tensor:
    if isinstance(stored, torch.Tensor):
        return out.copy_(stored.view(out.shape))
    return stored.read_into(out)


def read_as(stored: StoredBytes, dtype: torch.dtype) -> torch.Tensor:
    """Return a copy of the numbers on the host."""
    return read_into(stored, torch.empty(stored.shape, dtype=dtype))


def write_to(place: PlainBytes, source: torch.Tensor) -> None:
    if isinstance(place, FileBytes):
        place.write(source)
    else:
        place.copy_(source)


def flattened(stored: PlainBytes) -> PlainBytes:
    if isinstance(stored, FileBytes):
        return replace(stored, shape=(math.prod(stored.shape),))
    return stored.view(-1)


def moved(stored: StoredBytes, place: torch.device) -> StoredBytes:
    """Move bytes that are in memory to `place`. Bytes in a file stay there."""
    if isinstance(plain := plain_bytes(stored), FileBytes) or plain.device == place:
        return stored
    there = plain.to(place)
    return replace(stored, records=there) if isinstance(stored, PackedBytes) else there


def read_in_pieces(stored: StoredBytes, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Yield the numbers in order, as short host vectors. The cuts depend only on `dtype`."""
    count = PIECE_BYTES // dtype.itemsize
    for start in range(0, math.prod(stored.shape), count):
        part: StoredBytes
        if isinstance(stored, PackedBytes):
            first, skipped = divmod(start, columns := stored.packing.columns)
            part = stored[first : -(-(start + count) // columns)]
        else:
            part, skipped = flattened(stored)[start : start + count], 0
        yield read_as(part, dtype).view(-1)[skipped : skipped + count]


def read_rows(table: StoredBytes, indices: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    """Look up an embedding, reading only the rows that are needed. `out` is contiguous."""
    rows, indices = out.view(-1, table.shape[1]), indices.reshape(-1)
    if isinstance(plain := _addressed(plain_bytes(table), out.device), FileBytes):
        indices = indices.cpu()
    # A GPU checks the indices itself, as it does in eager PyTorch.
    if indices.is_cpu and len(indices) and not 0 <= indices.min() <= indices.max() < table.shape[0]:
        raise IndexError("index out of range in self")
    height = max(PIECE_BYTES * grain_of(out) // (table.shape[1] * table.dtype.itemsize), 1)
    for start in range(0, len(indices), height):
        found: StoredBytes = _select(plain, indices[start : start + height])
        if isinstance(table, PackedBytes):
            found = PackedBytes.matrix(plain_bytes(found), table.packing)
        read_into(found, rows[start : start + height])
    return out


def _addressed(stored: PlainBytes, place: torch.device) -> PlainBytes:
    """Return a file's bytes as a tensor if the device can address them, and else unchanged."""
    if isinstance(stored, FileBytes):
        found = stored.file.view(stored.offset_bytes, stored.nbytes, place)
        return stored if found is None else found.view(stored.dtype).view(stored.shape)
    return stored


def _select(table: PlainBytes, indices: torch.Tensor) -> torch.Tensor:
    if not isinstance(table, FileBytes):
        return table.index_select(0, indices)
    found = indices.new_empty((len(indices), table.shape[1]), dtype=table.dtype)
    target, row_bytes = bytes_of(found), table.shape[1] * table.dtype.itemsize
    read: dict[int, memoryview] = {}
    for place, row in enumerate(indices.tolist()):
        piece = target[place * row_bytes : (place + 1) * row_bytes]
        if row in read:
            piece[:] = read[row]
        else:
            table.file.read(table.offset_bytes + row * row_bytes, piece)
            read[row] = piece
    return found
