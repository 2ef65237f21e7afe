"""Cuts large data into shards that are read one at a time, as training reaches them.

A shard has pieces from all over the data, so a file that is sorted gives mixed batches. Where a
file can only be read from its start, a shard has the rows that come next.
"""

import pickle
from collections.abc import Iterator
from functools import partial
from itertools import chain

import numpy as np
import xxhash

from snugfit.data import files
from snugfit.data.readers import GOES_ON, FileReader, Piece
from snugfit.data.rows import Row
from snugfit.data.sources import Data
from snugfit.data.spools import Records
from snugfit.sizes import KIB, MIB

WHOLE_BYTES = 8 * MIB
"""Up to here, data is read and tokenized before training."""
SURVEYED_BYTES = 96 * MIB
"""Up to here, it is parsed once before training, so any file can be read in any order."""
SHARD_BYTES = 2 * MIB

_PIECE_BYTES = 32 * KIB


def is_large(data: Data) -> bool:
    return sum(reader.nbytes() for reader in data.readers) > WHOLE_BYTES


class Shards:
    """They follow from the data and the seed. `is_mixed` unless most rows come in their order."""

    def __init__(self, data: Data, seed: int) -> None:
        self.nbytes = sum(reader.nbytes() for reader in data.readers)
        self.is_surveyed = self.nbytes <= SURVEYED_BYTES
        pieces = [
            piece
            for reader in data.readers
            for piece in (
                _spooled(reader, data)
                if self.is_surveyed and not reader.has_spans
                else reader.pieces()
            )
        ]
        self.nbytes = sum(piece.nbytes for piece in pieces)
        self.is_mixed = 2 * sum(p.nbytes for p in pieces if p.nbytes > SHARD_BYTES) < self.nbytes
        order = np.random.default_rng([seed, len(pieces)]).permutation(len(pieces))
        self._pieces, self.digest = [pieces[index] for index in order], _checksum(data)
        self.first_bytes = 0

    def __iter__(self) -> Iterator[Iterator[Row]]:
        """A shard is valid until the next is taken."""
        rows = chain.from_iterable(piece.rows() for piece in self._pieces)
        for number, first in enumerate(rows):
            yield (shard := self._shard(chain([first], rows), is_first=not number))
            for _ in shard:
                pass

    def _shard(self, rows: Iterator[Row], is_first: bool) -> Iterator[Row]:
        nbytes = 0
        for row in rows:
            yield row
            if (nbytes := nbytes + max(row.nbytes, 1)) >= SHARD_BYTES:
                break
        self.first_bytes = nbytes if is_first else self.first_bytes


def _spooled(reader: FileReader, data: Data) -> Iterator[Piece]:
    records, held, nbytes = Records(data.reading.scratch), list[Row](), 0

    def rows(index: int) -> Iterator[Row]:
        found: list[Row] = pickle.loads(records[index])
        if reader.kind == "text" and isinstance(found[0].content, dict):
            found[0].content[GOES_ON] = False
        return iter(found)

    for row in chain(reader.rows(), [None]):
        if held and (row is None or nbytes >= _PIECE_BYTES):
            records.add(pickle.dumps(held))
            yield Piece(nbytes, partial(rows, len(records) - 1))
            held, nbytes = [], 0
        if row:
            held.append(row)
            nbytes += row.nbytes


def _checksum(data: Data) -> str:
    checksum = xxhash.xxh3_128()
    for path in data.files:
        with files.readable(path), path.open("rb") as file:
            while block := file.read(256 * KIB):
                checksum.update(block)
    return checksum.hexdigest()
