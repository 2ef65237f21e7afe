"""Reads a data file of any kind as rows, from start to end or in pieces that come in any order."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from snugfit.data.formats import csv_tables, files, json_rows
from snugfit.data.formats.files import ReadOptions, Span
from snugfit.data.rows import Place, Row
from snugfit.errors import needing
from snugfit.sizes import KIB

TEXT, GOES_ON = "text", "goes on"
"""The fields of a row of plain text. `GOES_ON` says whether it continues the row before."""

_CHUNK_CHARACTERS = 32 * KIB
_LEAST_SPAN_BYTES, _MOST_SPANS = 32 * KIB, 2**14
# The compression ratio that is assumed for a file that does not store its original size.
_PACKING_RATIO = 4


class Pieces(NamedTuple):
    """The size of each piece, and a function that reads one. Pieces are too many to be objects."""

    sizes: Sequence[int]
    rows: Callable[[int], Iterator[Row]]


class FileReader:
    """`title` is the text above a table's header. Only line-based formats have spans."""

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        self.path, self._reading = path, reading
        self.kind, self.title = files.kind_of(path, reading), ""
        self._keeps_to_lines, self._has_quotes = True, False
        self.stray_quote_places: Callable[[], tuple[list[Place], list[Place]]] = lambda: ([], [])
        self.rows: Callable[..., Iterator[Row]] = partial(_chunks, path, reading)
        if self.kind == "table" or (self.kind == "text" and csv_tables.is_tabbed(path, reading)):
            table = csv_tables.Table(path, reading)
            self.kind, self.rows, self.title = "table", table.rows, table.header.title
            self._has_quotes, self.stray_quote_places = not table.is_bare, table.stray_quote_places
        elif self.kind == "json":
            self._keeps_to_lines = json_rows.has_a_row_a_line(path, reading)
            read = json_rows.line_rows if self._keeps_to_lines else json_rows.flowing_rows
            self.rows = partial(read, path, reading)
        elif self.kind == "excel":
            # These two libraries take memory that other files do not need.
            with needing("openpyxl", "Excel workbooks"):
                from snugfit.data.formats.excel import Sheet

            sheet = Sheet(path, reading)
            self.rows, self.title, self._keeps_to_lines = sheet.rows, sheet.header.title, False
        elif self.kind != "text":
            from snugfit.data.formats import parquet

            read_file = parquet.parquet_rows if self.kind == "parquet" else parquet.arrow_rows
            self.rows, self._keeps_to_lines = partial(read_file, path), False

    def nbytes(self) -> int:
        """Estimate the sum of the rows' `nbytes`. A workbook is small, and counts as nothing."""
        if self.kind == "parquet":
            return sum(self.pieces().sizes)
        stored_bytes = self.path.stat().st_size
        if self.kind in ("excel", "arrow"):
            return stored_bytes if self.kind == "arrow" else 0
        if unpacker := files.unpacker_of(self.path):
            with self.path.open("rb") as file:
                file.seek(-4, 2)
                is_gzip = unpacker.__module__ == "gzip"
                stated = int.from_bytes(file.read(4), "little") if is_gzip else 0
            # gzip stores only the last 32 bits of the size of its last part.
            is_right = stored_bytes < min(stated, 2**32 // _PACKING_RATIO)
            stored_bytes = stated if is_right else stored_bytes * _PACKING_RATIO
        return stored_bytes // self._newline_bytes()

    @property
    def has_spans(self) -> bool:
        is_plain = self._keeps_to_lines and not files.unpacker_of(self.path)
        return is_plain and self._newline_bytes() == 1

    def pieces(self) -> Pieces:
        if self.kind == "parquet":
            from snugfit.data.formats.parquet import group_sizes

            return Pieces(group_sizes(self.path), self.rows)
        if not self.has_spans:
            return Pieces([self.nbytes()], lambda _: self.rows())
        marks = array("q", chain.from_iterable(self._starts()))
        starts, lines = marks[::2], marks[1::2]
        return Pieces(
            array("q", (stop - start for start, stop in pairwise(starts))),
            lambda n: self.rows(Span(starts[n], starts[n + 1], lines[n])),
        )

    def _newline_bytes(self) -> int:
        encoding = files.encoding_of(self.path, self._reading)
        return len("\n\n".encode(encoding)) - len("\n".encode(encoding))

    def _starts(self) -> Iterator[tuple[int, int]]:
        """Yield the offsets and line numbers of some row starts, then the end, without parsing."""
        size = self.path.stat().st_size
        step = max(size // _MOST_SPANS, _LEAST_SPAN_BYTES)
        offset, line, quotes = 0, 1, 0
        yield offset, line
        with files.readable(self.path), self.path.open("rb") as file:
            while block := file.read(step):
                quotes += block.count(b'"') if self._has_quotes else 0
                line, offset = line + block.count(b"\n"), offset + len(block)
                end, back, later = len(block), 0, 0
                while (found := block.rfind(b"\n", 0, end)) >= 0:
                    later += block.count(b'"', found, end) if self._has_quotes else 0
                    if not (quotes - later) % 2:
                        yield offset - len(block) + found + 1, line - back
                        break
                    end, back = found, back + 1
        yield offset, line


def _chunks(path: Path, reading: ReadOptions, span: Span | None = None) -> Iterator[Row]:
    """Yield plain text in chunks that end between words, to bound the tokenizer's memory."""
    line, held, goes_on = span.line if span else 1, "", False
    with files.open_text(path, reading, span) as text:
        while held := held + text.read(_CHUNK_CHARACTERS - len(held)):
            end = len(held[: held.rfind(" ") + 1].rstrip()) if len(held) == _CHUNK_CHARACTERS else 0
            chunk, held = (held[:end], held[end:]) if end else (held, "")
            bad = []
            if files.fault_in(chunk, reading):
                parts = list(enumerate(chunk.split("\n"), start=line))
                bad = [(n, fault) for n, part in parts if (fault := files.fault_in(part, reading))]
                chunk = "\n".join(part for _, part in parts if not files.fault_in(part, reading))
            yield from (Row(Place(path, number), fault) for number, fault in bad)
            yield Row(Place(path, line), {TEXT: chunk, GOES_ON: goes_on}, files.size_of(chunk))
            line, goes_on = line + chunk.count("\n") + len(bad), True
