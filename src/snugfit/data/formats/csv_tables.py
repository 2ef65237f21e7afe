"""Reads CSV and TSV files as rows by column name."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path

from snugfit.data.formats import files, stray_quotes
from snugfit.data.formats.files import ReadOptions, Span
from snugfit.data.formats.table_header import HEAD_ROWS, Cells, Header, header_index, known_count
from snugfit.data.rows import LONGEST_ROW, TOO_LONG, Place, Row, RowError, UnusableRow
from snugfit.errors import UsageError
from snugfit.paths import stamp_of

_SEPARATORS = ",\t;|"

_Lines = Iterable[tuple[int, str]]
_MOST_NOTED = 1000


def is_tabbed(path: Path, reading: ReadOptions) -> bool:
    """Whether a text file is a spreadsheet's export."""
    head = [line.split("\t") for line in files.head_of(path, reading).split("\n")[:HEAD_ROWS]]
    return any(
        len(texts) > 1 and known_count(texts, reading) > (n > 0) for n, texts in enumerate(head)
    )


@lru_cache(maxsize=256)
def _has_even_tabs(path: Path, reading: ReadOptions, first_line: int, _stamp: object) -> bool:
    lines = islice(files.lines(path, reading), first_line - 1, None)
    counts = (line.count("\t") for _, line in lines if line.strip())
    first = next(counts, None)
    return all(count == first for count in counts)


class Table:
    """Reads a CSV or TSV file. `is_bare` means a TSV file in which each line is one row.

    Many TSV files use no quoting, so a stray quote in a bare file swallows no line. In other files,
    rows that stray quotes have swallowed are split apart where the evidence is clear.
    """

    def __init__(self, path: Path, reading: ReadOptions) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 2))
        self._path, self._reading = path, reading
        self._separator = reading.delimiter or max(_SEPARATORS, key=self._likelihood)
        head = self._head(self._separator)
        self.header = header = Header.of(path, head, reading, "line")
        self.is_bare = self._separator == "\t" and _has_even_tabs(
            path, reading, header.number, stamp_of(path)
        )
        self._parted, self._doubtful = set[Place](), set[Place]()
        self._is_read = self.is_bare

    def rows(self, span: Span | None = None) -> Iterator[Row]:
        lines = self._lines(span)
        found = map(self._bare, lines) if self.is_bare else self._without_strays(lines)
        advice = f"Put a cell that holds {self._separator!r} or a line break in quotes."
        yield from self.header.rows(self._path, found, "line", advice)
        self._is_read = self._is_read or span is None

    def stray_quote_places(self) -> tuple[list[Place], list[Place]]:
        """Return the places in the file of clearly stray quotes, and of doubtful ones."""
        if not self._is_read:
            for _ in self._without_strays(self._lines()):
                pass
            self._is_read = True
        return sorted(self._parted), sorted(self._doubtful)

    def _lines(self, span: Span | None = None) -> _Lines:
        lines = files.lines(self._path, self._reading, span)
        return (pair for pair in lines if pair[0] >= self.header.number)

    @cached_property
    def _columns(self) -> list[stray_quotes.Column]:
        found = islice(self._quoted(self._lines(), self._separator), 1, None)
        lines = (held[0][1] for _, held in found if len(held) == 1)
        rows = (stray_quotes.split(line, self._separator) for line in lines)
        return stray_quotes.columns_of(rows, len(self.header.names))

    def _without_strays(self, lines: _Lines) -> Iterator[Cells]:
        separator, width = self._separator, len(self.header.names)
        for cells, held in self._quoted(lines, separator):
            texts = [line for _, line in held if line.strip()] if len(held) > 1 else []
            if cells.fault or not stray_quotes.may_be_rows(texts, separator, width):
                yield cells
            elif stray_quotes.are_rows(texts, separator, self._columns):
                self._note(self._parted, cells)
                for number, line in held:
                    parts = [text.lstrip(" ") for text in stray_quotes.split(line, separator)]
                    yield Cells(number, parts, files.size_of(line))
            else:
                if not stray_quotes.is_prose(texts, separator):
                    self._note(self._doubtful, cells)
                yield cells

    def _note(self, places: set[Place], cells: Cells) -> None:
        if len(places) < _MOST_NOTED:
            places.add(Place(self._path, cells.number))

    def _head(self, separator: str) -> list[Cells]:
        """Parse the first lines one at a time, so that a stray quote in a title hides nothing."""
        lines = enumerate(files.head_of(self._path, self._reading).split("\n")[:HEAD_ROWS], start=1)
        return [
            Cells(number, texts, fault=files.fault_in(line, self._reading))
            for number, line in lines
            for texts in csv.reader([line], delimiter=separator, skipinitialspace=separator != "\t")
        ]

    def _likelihood(self, separator: str) -> tuple[int, int, int]:
        head = self._head(separator)
        texts = head[index := header_index(head, self._reading)].texts
        alike = sum(len(cells.texts) == len(texts) > 1 for cells in head[index:])
        return known_count(texts, self._reading), alike, len(texts)

    def _quoted(
        self, lines: _Lines, separator: str
    ) -> Iterator[tuple[Cells, list[tuple[int, str]]]]:
        """Yield each row with its lines, which are valid only until the next row is taken."""
        held: list[tuple[int, str]] = []
        length = 0

        def texts() -> Iterator[str]:
            nonlocal length
            for pair in lines:
                held.append(pair)
                length += len(pair[1])
                if length > LONGEST_ROW + 1 and len(held) > 1:
                    raise UsageError(
                        f"{self._path}, line {held[0][0]}: {TOO_LONG} Or is a quote left open?"
                    )
                # Each cell of a list takes more memory than its text.
                if pair[1].count(separator) > LONGEST_ROW // 16:
                    length += LONGEST_ROW
                yield "\n" if length > LONGEST_ROW + 1 else pair[1]

        reader = csv.reader(
            texts(), delimiter=separator, strict=True, skipinitialspace=separator != "\t"
        )
        while True:
            held.clear()
            length, cells, fault = 0, [], None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                fault = RowError(
                    f"this row cannot be read ({error}). Close each quote, and double a quote "
                    "that is inside a cell."
                )
                if len(held) > 1:
                    # Skipping these lines would lose good rows, uncounted.
                    raise UsageError(f"{self._path}, line {held[0][0]}: {fault}") from None
            source = "".join(line for _, line in held)
            fault = files.fault_in(source, self._reading) or fault
            if length > LONGEST_ROW + 1:
                fault = fault or UnusableRow("this row has too many cells. Cut it into several.")
            yield Cells(held[0][0], cells, files.size_of(source), fault), held

    def _bare(self, pair: tuple[int, str]) -> Cells:
        number, line = pair
        if fault := files.fault_in(line, self._reading):
            return Cells(number, [], len(line), fault)
        cells = line.rstrip("\n").split("\t")
        with suppress(csv.Error):
            if len(unquoted := next(csv.reader([line], delimiter="\t", strict=True))) == len(cells):
                cells = unquoted
        return Cells(number, cells, files.size_of(line))
