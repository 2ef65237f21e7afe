"""Keeps each example's output of a frozen prefix in a scratch file, for when it comes again.

It changes no bit. Whether an example's numbers depend on its neighbours, or on its place in the
batch, is a matter of the model and the kernels. So the first batches that come again are computed
all the same, and compared. If they differ, the cache gives up and says so.
"""

import shutil
import sqlite3
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import torch
import xxhash

from snugfit import private_torch, system
from snugfit.devices.raw_bytes import as_bytes
from snugfit.devices.registry import device_at
from snugfit.errors import SnugfitWarning, StorageError
from snugfit.sizes import format_size

_BATCHES_COMPARED = 2
_SHARE_OF_THE_DISK = 0.5


class PrefixCache:
    """`inputs` says, for each slot of the batch that the prefix reads, whether it has `rows` too.

    `look_up` comes before each step. The graph then calls the cache on the prefix's output, to have
    it filled or kept.
    """

    def __init__(
        self,
        layer: str,
        rows: int,
        inputs: Mapping[int, bool],
        weights: Sequence[torch.Tensor],
        folder: Callable[[], Path],
    ) -> None:
        self._layer, self._rows, self._inputs = layer, rows, inputs
        self._weights, self._folder = weights, folder
        self._versions = [*map(private_torch.version_of, weights)]
        self._file: IO[bytes] | None = None
        self._room_bytes = self._used_bytes = self._compared = 0
        self._keys: list[bytes] = []
        self._known: list[tuple[int, bytes, int] | None] = []
        self._batch, self._is_hit, self._has_given_up = b"", False, False
        # With no name, SQLite keeps it in a temporary file, so it takes little of the budget.
        self._index = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, self._index.close)
        self._index.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -512;"
            "CREATE TABLE examples (key PRIMARY KEY, offset, batch, place) WITHOUT ROWID"
        )

    def look_up(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether the prefix may be left out for this batch."""
        self._is_hit = False
        if self._has_given_up:
            return False
        if (versions := [*map(private_torch.version_of, self._weights)]) != self._versions:
            self._versions, self._used_bytes = versions, 0
            self._index.execute("DELETE FROM examples")
        self._keys = [self._key(inputs, row) for row in range(self._rows)]
        self._batch = xxhash.xxh3_128_digest(b"".join(sorted(self._keys)))
        query = "SELECT offset, batch, place FROM examples WHERE key = ?"
        self._known = [self._index.execute(query, (key,)).fetchone() for key in self._keys]
        is_as_before = all(
            known and known[1:] == (self._batch, place) for place, known in enumerate(self._known)
        )
        self._is_hit = is_as_before or (self._compared >= _BATCHES_COMPARED and all(self._known))
        return self._is_hit

    def __call__(self, output: torch.Tensor) -> None:
        if self._has_given_up:
            return
        rows = output.view(self._rows, -1)
        if self._is_hit:
            for row, known in zip(rows, self._known, strict=True):
                assert known
                self._read(known[0], row)
            return
        try:
            if self._compared < _BATCHES_COMPARED:
                self._compare(rows)
            self._keep(rows)
        except (OSError, sqlite3.Error, StorageError) as error:
            self._give_up(str(getattr(error, "strerror", None) or error).rstrip("."))

    def _key(self, inputs: Sequence[torch.Tensor], row: int) -> bytes:
        checksum = xxhash.xxh3_128()
        for slot, has_rows in self._inputs.items():
            part = inputs[slot][row] if has_rows else inputs[slot]
            checksum.update(as_bytes(part.cpu().contiguous()).numpy().data)
        return checksum.digest()

    def _read(self, offset: int, row: torch.Tensor) -> torch.Tensor:
        def read(_at: int, part: memoryview) -> None:
            if file.readinto(part) != len(part):  # type: ignore[attr-defined]
                raise StorageError("The cache of the frozen layers' outputs has been cut short.")

        assert self._file is not None
        (file := self._file).seek(offset)
        device_at(row.device).upload(read, row)
        return row

    def _compare(self, rows: torch.Tensor) -> None:
        moved = 0
        for place, (row, known) in enumerate(zip(rows, self._known, strict=True)):
            if known:
                if not torch.equal(self._read(known[0], torch.empty_like(row)), row):
                    raise StorageError("an example's numbers depend on the rest of its batch")
                moved += known[1] != self._batch and known[2] != place
        self._compared += 2 * moved >= self._rows

    def _keep(self, rows: torch.Tensor) -> None:
        if self._file is None:
            self._room_bytes = int(shutil.disk_usage(self._folder()).free * _SHARE_OF_THE_DISK)
            self._file = system.nameless_file(self._folder())
            weakref.finalize(self, self._file.close)
        for place, (row, key, known) in enumerate(zip(rows, self._keys, self._known, strict=True)):
            if known:
                continue
            if self._used_bytes + row.nbytes > self._room_bytes:
                room = format_size(self._room_bytes)
                raise StorageError(f"they need more than {room}, half of the free scratch space")
            self._file.seek(self._used_bytes)
            self._file.write(row.cpu().numpy().data)
            entry = (key, self._used_bytes, self._batch, place)
            self._index.execute("INSERT OR IGNORE INTO examples VALUES (?, ?, ?, ?)", entry)
            self._used_bytes += row.nbytes
        self._file.flush()

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        with suppress(OSError):
            if self._file is not None:
                self._file.close()
        warnings.warn(
            f"The outputs of {self._layer} are computed each time, and not cached: {reason}.",
            SnugfitWarning,
            stacklevel=2,
        )
