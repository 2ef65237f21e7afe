"""Cuts large data into shards that are read one at a time, as training reaches them.

A shard has pieces from all over the data, so a file that is sorted gives mixed batches. Where a
file can only be read from its start, a shard has the rows that come next.
"""

import pickle
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import xxhash

from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats import files
from snugfit.data.formats.file_reader import GOES_ON, FileReader, Pieces
from snugfit.data.rows import Row
from snugfit.data.token_store import DiskList
from snugfit.errors import UsageError
from snugfit.paths import stamp_of
from snugfit.sizes import KIB, MIB

WHOLE_BYTES = 8 * MIB
"""Data up to this size is read and tokenized before training."""
SPOOLED_BYTES = 96 * MIB
"""In data up to this size, a file that cannot seek is copied to scratch so that it can be mixed."""
SHARD_BYTES = 2 * MIB

_PIECE_BYTES = 32 * KIB


def is_large(data: DataFiles) -> bool:
    return data.nbytes > WHOLE_BYTES


class Shards:
    """The shards depend only on the data and the seed. `is_mixed` if most rows are shuffled."""

    def __init__(self, data: DataFiles, seed: int) -> None:
        self._stamps = {path: stamp_of(path) for path in data.files}
        whole = xxhash.xxh3_128()
        self._checksums = {path: _checksum(path, whole) for path in data.files}
        may_spool = data.nbytes <= SPOOLED_BYTES
        self._files = [
            _spooled(reader, data) if may_spool and not reader.has_spans else reader.pieces()
            for reader in data.readers
        ]
        sizes = np.concatenate([np.array(pieces.sizes, np.int64) for pieces in self._files])
        self.nbytes, self.digest = int(sizes.sum()), whole.hexdigest()
        self.is_mixed = bool(2 * sizes[sizes > SHARD_BYTES].sum() < self.nbytes)
        self._order = np.random.default_rng([seed, len(sizes)]).permutation(len(sizes))
        self._firsts = [*accumulate((len(pieces.sizes) for pieces in self._files), initial=0)]
        self.first_bytes = 0

    def __iter__(self) -> Iterator[Iterator[Row]]:
        """A shard is valid until the next is taken."""
        rows = chain.from_iterable(map(self._piece, self._order))
        for number, first in enumerate(rows):
            yield (shard := self._shard(chain([first], rows), is_first=not number))
            for _ in shard:
                pass

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check the files around the reading of a shard. A change explains any other error."""
        self._require_unchanged()
        try:
            yield
        except UsageError:
            self._require_unchanged()
            raise
        self._require_unchanged()

    def _require_unchanged(self) -> None:
        for path, known in self._stamps.items():
            if (stamp := stamp_of(path)) == known:
                continue
            # A file that was only touched, or written again as it was, is the same data.
            with suppress(UsageError):
                if _checksum(path) == self._checksums[path]:
                    self._stamps[path] = stamp
                    continue
            raise files.changed(path)

    def _piece(self, number: int) -> Iterator[Row]:
        file = bisect_right(self._firsts, number) - 1
        return self._files[file].rows(int(number) - self._firsts[file])

    def _shard(self, rows: Iterator[Row], is_first: bool) -> Iterator[Row]:
        nbytes = 0
        for row in rows:
            yield row
            if (nbytes := nbytes + max(row.nbytes, 1)) >= SHARD_BYTES:
                break
        self.first_bytes = nbytes if is_first else self.first_bytes


def _spooled(reader: FileReader, data: DataFiles) -> Pieces:
    stored, held, nbytes = DiskList(data.reading.scratch), list[Row](), 0
    sizes = []

    def rows(index: int) -> Iterator[Row]:
        found: list[Row] = pickle.loads(stored[index])
        if reader.kind == "text" and isinstance(found[0].content, dict):
            found[0].content[GOES_ON] = False
        return iter(found)

    for row in chain(reader.rows(), [None]):
        if held and (row is None or nbytes >= _PIECE_BYTES):
            stored.add(pickle.dumps(held))
            sizes.append(nbytes)
            held, nbytes = [], 0
        if row:
            held.append(row)
            nbytes += row.nbytes
    return Pieces(sizes, rows)


def _checksum(path: Path, whole: xxhash.xxh3_128 | None = None) -> bytes:
    """Return the file's checksum, and also add the file to the checksum `whole`."""
    checksum = xxhash.xxh3_128()
    with files.readable(path), path.open("rb") as file:
        while block := file.read(256 * KIB):
            checksum.update(block)
            if whole is not None:
                whole.update(block)
    return checksum.digest()
