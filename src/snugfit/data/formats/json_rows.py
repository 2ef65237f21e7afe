"""Reads JSON a row at a time: an object on each line, an array of them, or one after another."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from snugfit.data.formats import files
from snugfit.data.formats.files import ReadOptions, Span
from snugfit.data.rows import LONGEST_ROW, TOO_LONG, Place, Row, RowError, UnusableRow
from snugfit.errors import UsageError
from snugfit.sizes import KIB

DEEPEST = 64
# Parsed, a value can take twenty times the memory of its text.
MOST_VALUES = 500_000

_TOO_DEEP = f"this JSON is nested too deeply: more than {DEEPEST} levels."
_TOO_MANY = f"this row has more than {MOST_VALUES:,} commas and brackets. Cut it into several."
_ARRAY = re.compile(
    r'\s*(?P<wrapped>\{\s*"(?:data|rows|items|examples|records|train)"\s*:\s*(?=\[\s*\{))?\['
)
_SPACE = re.compile(r"\s*")
_READ_CHARACTERS = 64 * KIB


def has_a_row_a_line(path: Path, reading: ReadOptions) -> bool:
    head = files.head_of(path, reading)
    return not _ARRAY.match(head) and head.lstrip().partition("\n")[0].strip() != "{"


def line_rows(path: Path, reading: ReadOptions, span: Span | None = None) -> Iterator[Row]:
    for number, line in files.lines(path, reading, span):
        if line.strip():
            content = files.fault_in(line, reading) or _parsed(line)
            yield Row(Place(path, number), content, files.size_of(line))


def _parsed(line: str) -> Any:
    if _has_too_many(line):
        return UnusableRow(_TOO_MANY)
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        return RowError(f"{_problem(error)} Each line must be one JSON object.")
    return _checked(found, line)


def _has_too_many(text: str) -> bool:
    return len(text) > MOST_VALUES and sum(map(text.count, ",[{")) > MOST_VALUES


def _problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return _TOO_DEEP if isinstance(error, RecursionError) else "this JSON has too long a number."


def _checked(found: Any, text: str) -> Any:
    if not isinstance(found, dict):
        kind = "array" if isinstance(found, list) else "value"
        return RowError(f"this is a JSON {kind}. Each row must be an object.")
    level: list[Any] = [found] if text.count("[") + text.count("{") > DEEPEST else []
    for _ in range(DEEPEST):
        parts = (held.values() if isinstance(held, dict) else held for held in level)
        if not (level := [x for part in parts for x in part if isinstance(x, dict | list)]):
            return found
    return UnusableRow(_TOO_DEEP)


def flowing_rows(path: Path, reading: ReadOptions) -> Iterator[Row]:
    """Yield rows that may span lines. No row can be recovered after a syntax error."""
    with files.open_text(path, reading) as text:
        cursor = _Cursor(path, text)
        cursor.peek()
        if array := _ARRAY.match(cursor.held):
            cursor.take(array.end())
        while cursor.peek() != ("]" if array else ""):
            place = cursor.place
            found, source = cursor.value()
            found = {"text": found} if isinstance(found, str) else found
            content = files.fault_in(source, reading) or _checked(found, source)
            yield Row(place, content, files.size_of(source))
            if array and cursor.peek() != "]":
                cursor.expect(",", "a comma, or the ] that ends the array")
        if array:
            cursor.take(1)
            if array["wrapped"]:
                cursor.expect("}", "the } that ends the file. Keep only the array of rows")
        cursor.expect("", "the end of the file. Give one array, or an object on each line")


class _Cursor:
    def __init__(self, path: Path, text: IO[str]) -> None:
        self.held, self.place = "", Place(path, 1)
        self._text, self._at, self._decoder = text, 0, json.JSONDecoder()

    def peek(self) -> str:
        """Return the next character that is not a space, or "" at the end of the file."""
        while True:
            space = _SPACE.match(self.held, self._at)
            self.take(len(space[0]) if space else 0)
            if self._at < len(self.held) or not self._read():
                return self.held[self._at : self._at + 1]

    def take(self, count: int) -> str:
        taken, self._at = self.held[self._at : self._at + count], self._at + count
        if "\n" in taken:
            self.place = self.place._replace(number=self.place.number + taken.count("\n"))
        return taken

    def expect(self, mark: str, what: str) -> None:
        if self.peek() != mark:
            raise UsageError(f"{self.place}: this is not valid JSON. Expected {what}.")
        self.take(len(mark))

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                found, end = self._decoder.raw_decode(self.held, self._at)
                return found, self.take(end - self._at)
            except (ValueError, RecursionError) as error:
                at = getattr(error, "pos", self._at)
                # A value that is merely cut off fails at the very end, or in an open string.
                may_go_on = at > len(self.held) - 16 or "Unterminated" in str(error)
                if len(self.held) - self._at > LONGEST_ROW:
                    raise UsageError(f"{self.place}: {TOO_LONG}") from None
                if not (may_go_on and self._read()):
                    self.take(at - self._at)
                    problem = re.sub(r" at column \d+", "", _problem(error))
                    raise UsageError(f"{self.place}: {problem}") from None
            if _has_too_many(self.held):
                raise UsageError(f"{self.place}: {_TOO_MANY}")

    def _read(self) -> bool:
        rest = self.held[self._at :]
        wanted = max(min(len(rest), LONGEST_ROW - len(rest)), _READ_CHARACTERS)
        if more := self._text.read(wanted):
            self.held, self._at = rest + more, 0
        return bool(more)
