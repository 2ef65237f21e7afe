"""Defines a row of data with its place in a file, and reports the rows that were left out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.sizes import MIB, counted, some

_T = TypeVar("_T")

LONGEST_ROW = 8 * MIB
"""The limit on a row's length, in characters."""
TOO_LONG = f"this row has more than {LONGEST_ROW:,} characters. Cut it into several."
_PLACES_SHOWN = 5
_SKIP_ADVICE = " --skip-bad-rows leaves such rows out."


class RowError(Exception):
    """What is wrong with a row. The reader adds the file and the line."""


class UnusableRow(RowError):
    """A valid row that this model or these options cannot take. The message has the remedy."""


class Place(NamedTuple):
    path: Path
    number: int
    unit: str = "line"

    def __str__(self) -> str:
        return f"{escaped(self.path)}, {self.unit} {self.number}"


class Row(NamedTuple):
    """`nbytes` is the row's size in its file. An unreadable row has its error as `content`."""

    place: Place
    content: Mapping[str, Any] | RowError
    nbytes: int = 0

    @property
    def fields(self) -> Mapping[str, Any]:
        if isinstance(self.content, RowError):
            raise self.content
        return self.content


def plain(name: str) -> str:
    return name.strip().lower()


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def as_text(content: Any, what: str) -> str:
    if type(content) is int or (type(content) is float and math.isfinite(content)):
        return str(content)
    if not isinstance(content, str):
        kinds = {type(None): "null", float: str(content), dict: "an object", bytes: "binary"}
        found = kinds.get(type(content), f"a {type(content).__name__}")
        raise RowError(f"{what} must be text, but it is {found}.")
    if not is_unicode(content):
        raise RowError(f"{what} holds half of a Unicode pair. Mend or remove the \\u escape.")
    return content


def remark_on(sentence: str, noun: str, items: Sequence[object]) -> str:
    """Return a line that counts the items at the `{}` of `sentence` and names a few, if any."""
    start = sentence.format(counted(len(items), noun))
    return f"\n  {start}: {some([*map(str, items)])}." if items else ""


def _on_separators(row: Row) -> str:
    names = [] if isinstance(row.content, RowError) else list(row.content)
    is_joined = len(names) == 1 and not names[0].isidentifier()
    return " If that is several columns, give --separator." if is_joined else ""


class PlaceCount:
    """Counts rows, and keeps the places of the first few."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self.count, self._places = 0, list[Place]()
        for place in places:
            self.add(place)

    def add(self, place: Place) -> None:
        self.count += 1
        if len(self._places) < _PLACES_SHOWN:
            self._places.append(place)

    def extend(self, other: "PlaceCount") -> None:
        self.count += other.count
        self._places = [*self._places, *other._places][:_PLACES_SHOWN]  # noqa: SLF001

    def places(self, named: Path) -> str:
        """List the places. A file is mentioned unless it is the one that the user `named`."""
        texts, last = [], None
        for path, number, unit in self._places:
            file = f"{escaped(path.name)}, " if path != named else ""
            texts.append(f"{file}{unit} {number}" if path != last else str(number))
            last = path
        return ", ".join([*texts, "..."] if self.count > len(texts) else texts)

    def dropped_remark(self, reason: str, named: Path) -> str:
        rows = counted(self.count, "row")
        return f"\n  Dropped {rows} with {reason}: {self.places(named)}." if self.count else ""


class RowLog:
    """Notes the rows that are left out. A bad row raises `UsageError` unless `skips` is set."""

    def __init__(self, named: Path, skips: bool) -> None:
        self._named, self._skips = named, skips
        self.dropped, self.unwanted, self._skipped = PlaceCount(), PlaceCount(), PlaceCount()
        self._first_fault = ""

    @contextmanager
    def guarding(self, place: Place) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            if not self._skips:
                advice = "" if isinstance(error, UnusableRow) else _SKIP_ADVICE
                raise UsageError(f"{place}: {error}{advice}") from None
            self._skipped.add(place)
            self._first_fault = self._first_fault or str(error)

    def detected(self, head: Iterable[Row], detect: Callable[[Mapping[str, Any]], _T]) -> _T:
        """Apply `detect` to the first row or, if bad rows are skipped, to the first that works."""
        fault = f"{self._named} has a header and no rows. Check the path, or fill it."
        for number, row in enumerate(head):
            try:
                return detect(row.fields)
            except RowError as error:
                fault = fault if number else f"{row.place}: {error}{_on_separators(row)}"
            if not self._skips:
                break
        raise UsageError(fault)

    def remarks(self, dropped_for: str) -> str:
        named, skipped = self._named, self._skipped
        text = self.dropped.dropped_remark(dropped_for, named)
        text += self.unwanted.dropped_remark("no answer that is marked to be learned", named)
        if skipped.count:
            rows, places = counted(skipped.count, "bad row"), skipped.places(named)
            text += f"\n  Skipped {rows}: {places}. In the first, {self._first_fault}"
        return text
