"""Reads a sheet of an Excel workbook, each cell as the text that it would be in a CSV file."""

import datetime
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from snugfit.data.formats.files import ACCEPTED, ReadOptions
from snugfit.data.formats.table_header import HEAD_ROWS, Cells, Header, filled
from snugfit.data.rows import Row, plain
from snugfit.errors import SnugfitError, UsageError
from snugfit.sizes import MIB, format_size, some

# A workbook's strings are in one shared table, which is loaded whole.
LARGEST_PART_BYTES = 128 * MIB


class Sheet:
    def __init__(self, path: Path, reading: ReadOptions) -> None:
        self._path = path
        with self._book() as book:
            heads = {s.title: list(islice(_cells(s), HEAD_ROWS)) for s in book.worksheets}
            visible = [s.title for s in book.worksheets if s.sheet_state == "visible"]
        names = [name for name in visible if any(filled(cells.texts) for cells in heads[name])]
        if reading.sheet:
            names = [name for name in heads if plain(name) == plain(reading.sheet)]
            if not names:
                raise UsageError(f"{path} has no sheet {reading.sheet!r}, but {some([*heads])}.")
        if len(names) > 1:
            raise UsageError(f"{path} has the sheets {some(names)}. Choose one with --sheet.")
        if not names:
            raise UsageError(f"{path} is empty. Check the path, or fill it.")
        self._name, self.header = names[0], Header.of(path, heads[names[0]], reading, "row")

    def rows(self) -> Iterator[Row]:
        with self._book() as book:
            found = _cells(book[self._name], len(self.header.names))
            yield from self.header.rows(self._path, found, "row", "Name each column, or clear it.")

    @contextmanager
    def _book(self) -> Iterator[Any]:
        try:
            with self._path.open("rb") as file:
                self._require_small(file)
                with warnings.catch_warnings(action="ignore"):
                    book = openpyxl.load_workbook(file, read_only=True, data_only=True)
                with closing(book):
                    yield book
        except SnugfitError:
            raise
        except Exception as error:
            # A damaged workbook gives errors of every kind.
            raise UsageError(
                f"Cannot read {self._path} as an Excel workbook: {error}. {ACCEPTED}"
            ) from None

    def _require_small(self, file: Any) -> None:
        for part in zipfile.ZipFile(file).infolist():
            if part.filename.endswith(".xml") and part.file_size > LARGEST_PART_BYTES:
                raise UsageError(
                    f"{self._path} unpacks to more than {format_size(LARGEST_PART_BYTES)}. "
                    "Save it as CSV, which may be of any size."
                )


def _cells(sheet: Any, width: int = 0) -> Iterator[Cells]:
    # Some programs store wrong dimensions, which would lose rows.
    sheet.reset_dimensions()
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        texts = [*map(_as_text, values), *[""] * (width - len(values))]
        yield Cells(number, texts, sum(map(len, texts)))


def _as_text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float):
        # A spreadsheet keeps fifteen digits.
        return f"{value:.15g}"
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n").replace("\r\n", "\n")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
