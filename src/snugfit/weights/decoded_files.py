"""Presents weights that are stored in another form as a file of float32 numbers.

Nothing is held: each read decodes just what it covers, a piece at a time. So whatever can page,
slice or stack a plain weight can do so with these.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeGuard

import torch

from snugfit.graph.costs import PIECE_BYTES
from snugfit.weights.storage import File, FileBytes

_WIDE = torch.float32
_DIRECT = (torch.float32, torch.bfloat16)
# They take up to 2 MiB as codes.
_NUMBERS_IN_A_PIECE = 2**21


class DecodedFile(File, ABC):
    """A matrix with so many `columns`, computed from the `parts`, of which the first is the bulk.

    `form` names how.
    """

    def __init__(self, form: str, parts: Sequence[FileBytes], rows: int, columns: int) -> None:
        self.title, self.form, self.parts = parts[0].file.title, form, parts
        self.rows, self.columns = rows, columns
        self.height = max(_NUMBERS_IN_A_PIECE // columns, 1)
        self.density = sum(part.stored_nbytes for part in parts) / (4 * rows * columns)

    @abstractmethod
    def decode(self, rows: slice, out: torch.Tensor) -> None:
        """Fills a contiguous matrix on the host, of float32 or bfloat16, with one piece or less."""

    def tensor(self, shape: Sequence[int]) -> FileBytes:
        return FileBytes(self, 0, _WIDE, tuple(shape))

    def read(self, offset_bytes: int, target: memoryview) -> None:
        if target:
            self.convert(offset_bytes, _WIDE, torch.frombuffer(target, dtype=_WIDE))

    def convert(self, offset_bytes: int, dtype: torch.dtype, out: torch.Tensor) -> None:
        if not (out.is_cpu and out.dtype in _DIRECT):
            super().convert(offset_bytes, dtype, out)
            return
        row, skipped = divmod(offset_bytes // _WIDE.itemsize, self.columns)
        while len(out):
            count = min(len(out) // self.columns, self.height - row % self.height)
            if count and not skipped:
                part = out[: count * self.columns]
                self.decode(slice(row, row + count), part.view(count, -1))
            else:
                count, part = 1, out[: self.columns - skipped]
                self.decode(slice(row, row + 1), whole := out.new_empty((1, self.columns)))
                part.copy_(whole[0, skipped : skipped + len(part)])
            row, skipped, out = row + count, 0, out[len(part) :]

    def prefetch(self, offset_bytes: int, nbytes: int) -> None:
        for part in self.parts:
            share = part.nbytes / (4 * self.rows * self.columns)
            start = part.offset_bytes + int(offset_bytes * share)
            part.file.prefetch(start, math.ceil(nbytes * share))


class ReorderedRows(DecodedFile):
    """Row `n` is the source's row `order[n]`. Each `period` rows come from as many neighbours."""

    def __init__(self, source: FileBytes, order: torch.Tensor, period: int) -> None:
        super().__init__("reordered rows", [source], len(order), math.prod(source.shape[1:]))
        self._order, self.height = order, period
        if torch.equal(order // period, torch.arange(len(order)) // period):
            self.height *= max(PIECE_BYTES // (2 * self.columns * period), 1)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        first, last = map(int, (wanted := self._order[rows]).aminmax())
        found = out.new_empty((last + 1 - first, self.columns))
        torch.index_select(
            self.parts[0][first : last + 1].read_into(found), 0, wanted - first, out=out
        )


class ReorderedColumns(DecodedFile):
    """Each row has the source's runs of `period` numbers in this `order`."""

    def __init__(self, source: FileBytes, order: torch.Tensor, period: int) -> None:
        super().__init__("reordered columns", [source], *source.shape)
        self._order, self._period = order, period
        self.height = max(PIECE_BYTES // (2 * self.columns), 1)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        runs = out.view(len(out), -1, self._period)
        found = self.parts[0][rows].read_into(torch.empty_like(runs))
        torch.index_select(found, 1, self._order, out=runs)


class InterleavedRows(DecodedFile):
    """A row of each of the sources, which are alike in shape, in turn."""

    def __init__(self, sources: Sequence[FileBytes]) -> None:
        rows, columns = sources[0].shape
        super().__init__("interleaved rows", sources, len(sources) * rows, columns)
        self.height = max(PIECE_BYTES // self.columns, 1)

    def decode(self, rows: slice, out: torch.Tensor) -> None:
        for start in range(min(count := len(self.parts), len(out))):
            first, number = divmod(rows.start + start, count)
            own = out[start::count]
            own.copy_(
                self.parts[number][first : first + len(own)].read_into(own.new_empty(own.shape))
            )


def is_decoded(stored: object) -> TypeGuard[FileBytes]:
    stretches = stored.stretches() if isinstance(stored, FileBytes) else ()
    return any(isinstance(stretch.file, DecodedFile) for stretch in stretches)
