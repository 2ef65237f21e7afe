"""A row of data with the place that it came from, and the account of rows that were left out."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.sizes import MIB, counted

_T = TypeVar("_T")

LONGEST_ROW = 8 * MIB
"""In characters."""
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
    """`nbytes` is its part of the file. One that could not be read has its error for `content`."""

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


def _on_separators(row: Row) -> str:
    names = [] if isinstance(row.content, RowError) else list(row.content)
    is_joined = len(names) == 1 and not names[0].isidentifier()
    return " If that is several columns, give --separator." * is_joined


class PlaceCount:
    """How many rows, and where the first few were."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self.count, self._places = 0, list[Place]()
        for place in places:
            self.add(place)

    def add(self, place: Place) -> None:
        self.count += 1
        if len(self._places) < _PLACES_SHOWN:
            self._places.append(place)

    def places(self, named: Path) -> str:
        """A file is mentioned unless it is the one that was `named`."""
        texts, last = [], None
        for path, number, unit in self._places:
            file = f"{escaped(path.name)}, " * (path != named)
            texts.append(f"{file}{unit} {number}" if path != last else str(number))
            last = path
        return ", ".join(texts) + ", ..." * (self.count > len(texts))


class RowLog:
    """A bad row stops the command, unless it `skips` them."""

    def __init__(self, named: Path, skips: bool) -> None:
        self._named, self._skips = named, skips
        self.dropped, self._skipped, self._first_fault = PlaceCount(), PlaceCount(), ""
        self.unwanted = PlaceCount()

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
        """What the first row shows. If bad ones are skipped, it is the first that shows any."""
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
        text = ""
        unwanted_for = "no answer that is marked to be learned"
        for found, reason in ((self.dropped, dropped_for), (self.unwanted, unwanted_for)):
            if found.count:
                rows, places = counted(found.count, "row"), found.places(self._named)
                text += f"\n  Dropped {rows} with {reason}: {places}."
        if self._skipped.count:
            rows, places = (
                counted(self._skipped.count, "bad row"),
                self._skipped.places(self._named),
            )
            text += f"\n  Skipped {rows}: {places}. In the first, {self._first_fault}"
        return text
