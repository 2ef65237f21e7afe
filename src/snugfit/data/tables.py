"""Reads CSV and TSV files as rows by column name."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from snugfit.data import files
from snugfit.data.files import Reading, Span
from snugfit.data.headers import HEAD_ROWS, Cells, Header, header_index, known_count
from snugfit.data.rows import LONGEST_ROW, TOO_LONG, Row, RowError
from snugfit.errors import UsageError

_SEPARATORS = ",\t;|"
_LINES_CHECKED = 100_000

_Lines = Iterable[tuple[int, str]]


def is_tabbed(path: Path, reading: Reading) -> bool:
    """Whether a text file is a spreadsheet's export."""
    head = [line.split("\t") for line in files.head_of(path, reading).split("\n")[:HEAD_ROWS]]
    return any(
        len(texts) > 1 and known_count(texts, reading) > (n > 0) for n, texts in enumerate(head)
    )


class Table:
    """Many TSV files use no quoting. A stray quote in one that `is_bare` swallows no line."""

    def __init__(self, path: Path, reading: Reading) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW + 2))
        self._path, self._reading = path, reading
        self._separator = reading.delimiter or max(_SEPARATORS, key=self._likelihood)
        head = self._head(self._separator)
        self.header = header = Header.of(path, head, reading, "line")
        lines = islice(files.lines(path, reading), header.number - 1, _LINES_CHECKED)
        self.is_bare = self._separator == "\t" and (
            len({line.count("\t") for _, line in lines if line.strip()}) == 1
        )

    def rows(self, span: Span | None = None) -> Iterator[Row]:
        lines = files.lines(self._path, self._reading, span)
        lines = (pair for pair in lines if pair[0] >= self.header.number)
        found = map(self._bare, lines) if self.is_bare else self._quoted(lines, self._separator)
        advice = f"Put a cell that holds {self._separator!r} or a line break in quotes."
        return self.header.rows(self._path, found, "line", advice)

    def _head(self, separator: str) -> list[Cells]:
        """A line at a time, so that a stray quote in a title hides nothing."""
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

    def _quoted(self, lines: _Lines, separator: str) -> Iterator[Cells]:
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
                # Each cell of a list takes more room than its text.
                is_wide = pair[1].count(separator) > LONGEST_ROW // 16
                length += is_wide * LONGEST_ROW
                yield "\n" if length > LONGEST_ROW + 1 else pair[1]

        reader = csv.reader(
            texts(), delimiter=separator, strict=True, skipinitialspace=separator != "\t"
        )
        while True:
            held.clear()
            length, fault = 0, None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                cells, fault = (
                    [],
                    RowError(
                        f"this row cannot be read ({error}). Close each quote, and double a quote "
                        "that is inside a cell."
                    ),
                )
                if len(held) > 1:
                    # Skipping it would lose good rows, uncounted.
                    raise UsageError(f"{self._path}, line {held[0][0]}: {fault}") from None
            source = "".join(line for _, line in held)
            fault = files.fault_in(source, self._reading) or fault
            if length > LONGEST_ROW + 1:
                fault = fault or RowError("this row has too many cells.")
            yield Cells(held[0][0], cells, files.size_of(source), fault)

    def _bare(self, pair: tuple[int, str]) -> Cells:
        number, line = pair
        if fault := files.fault_in(line, self._reading):
            return Cells(number, [], len(line), fault)
        cells = line.rstrip("\n").split("\t")
        with suppress(csv.Error):
            if len(unquoted := next(csv.reader([line], delimiter="\t", strict=True))) == len(cells):
                cells = unquoted
        return Cells(number, cells, files.size_of(line))
