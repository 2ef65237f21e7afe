"""Reads CSV and TSV files as rows by column name."""

import csv
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from snugfit.data import files
from snugfit.errors import UsageError
from snugfit.sizes import MIB

_SEPARATORS = ",\t;|"
_LONGEST_CELL = 16 * MIB


def rows_of(path: Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    """Each row of a table or of a JSONL file, with the number of its first line."""
    return _table_rows(path) if files.is_table(path) else files.records(path)


def _table_rows(path: Path) -> Generator[tuple[int, dict[str, Any]], None, None]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with closing(line for _, line in files.lines(path) if line.strip()) as filled:
        header = next(filled, "")
    separator = max(_SEPARATORS, key=lambda mark: len(next(csv.reader([header], delimiter=mark))))
    is_bare = separator == "\t" and _has_a_row_a_line(path, header.count("\t"))
    names: list[str] = []
    for number, cells in _bare_cells(path) if is_bare else _quoted_cells(path, separator):
        if not any(cell.strip() for cell in cells):
            continue
        if not names:
            names = _header(path, cells)
        elif len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
            advice = f"Put a cell that holds {separator!r} or a line break in quotes."
            if len(names) == 1:
                advice = f"If {names[0]!r} is a title, remove it: the header must come first."
            raise UsageError(
                f"{path}, line {number}: this row has {len(cells)} cells, and the header names "
                f"{len(names)}. {advice}"
            )
        else:
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _header(path: Path, cells: list[str]) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    counts = Counter(name.lower() for name in names if name)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UsageError(f"{path} has two columns called {twice[0]!r}. Rename one of them.")
    return names


def _quoted_cells(path: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
    texts = (line for _, line in files.lines(path))
    reader = csv.reader(texts, delimiter=separator, strict=True, skipinitialspace=separator != "\t")
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {number}: this row cannot be read ({error}). Close each quote, and "
            "double a quote that is inside a cell."
        ) from None


def _has_a_row_a_line(path: Path, tabs: int) -> bool:
    """Many TSV files use no quoting, so a stray quote in them must not swallow the next lines."""
    with closing(line for _, line in files.lines(path) if line.strip()) as filled:
        return all(line.count("\t") == tabs for line in filled)


def _bare_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in files.lines(path):
        cells = line.rstrip("\n").split("\t")
        with suppress(csv.Error):
            if len(unquoted := next(csv.reader([line], delimiter="\t", strict=True))) == len(cells):
                cells = unquoted
        yield number, cells
