"""Tells a cell that holds line breaks from rows that two stray quotes have swallowed.

Both are valid CSV, so the evidence is in the lines: swallowed ones have as many cells as the
header, and hold what the file's other rows hold in the same column.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

_NUMBER = re.compile(r" ?[-+]?(0|[1-9]\d*)([.,]\d+)?")
_MOST_VALUES, _LONGEST_VALUE = 1000, 100
_LEAST_WHOLE_SHARE = 0.8


@dataclass
class Column:
    """The values that a column has in the rows that take one line."""

    count: int = 0
    is_numeric: bool = True
    values: set[str] = field(default_factory=set)

    def add(self, text: str) -> None:
        if not text.strip():
            return
        self.count += 1
        self.is_numeric = self.is_numeric and bool(_NUMBER.fullmatch(text))
        if len(self.values) < _MOST_VALUES:
            self.values.add(text[:_LONGEST_VALUE])

    def explains(self, texts: Sequence[str]) -> bool:
        """Whether the texts are this column's classes, or numbers as all of its cells are."""
        has_classes = 2 * len(self.values) <= self.count
        if has_classes and 2 * sum(text in self.values for text in texts) > len(texts):
            return True
        # Two lines may be one text with a number such as 1,500 at its line break.
        is_told = self.is_numeric and self.count > 0 and len(texts) > 2
        return is_told and all(map(_NUMBER.fullmatch, texts))


def split(line: str, separator: str) -> list[str]:
    """Split a line at every separator, ignoring quotes."""
    return line.rstrip("\n").split(separator)


def columns_of(rows: Iterable[Sequence[str]], width: int) -> list[Column]:
    columns = [Column() for _ in range(width)]
    for texts in rows:
        if len(texts) == width:
            for column, text in zip(columns, texts, strict=True):
                column.add(text)
    return columns


def may_be_rows(lines: Sequence[str], separator: str, width: int) -> bool:
    """Judge by shape alone. Two stray quotes are the only quotes in the lines they swallow."""
    if width < 2 or len(lines) < 2 or sum(line.count('"') for line in lines) != 2:
        return False
    whole_count = sum(line.count(separator) == width - 1 for line in lines)
    return whole_count >= _LEAST_WHOLE_SHARE * len(lines)


def are_rows(lines: Sequence[str], separator: str, columns: Sequence[Column]) -> bool:
    if any(line.count(separator) != len(columns) - 1 for line in lines):
        return False
    cells = zip(*(split(line, separator) for line in lines), strict=True)
    return any(map(Column.explains, columns, cells))


def is_prose(lines: Sequence[str], separator: str) -> bool:
    """A few lines of prose often have a comma each, but a space follows it."""
    return len(lines) < 5 and any(f"{separator} " in line for line in lines[:-1])
