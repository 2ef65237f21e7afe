"""Parses a text's label: a class, any number of classes, or a number."""

import ast
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from snugfit.data.column_detection import Columns, cell_of
from snugfit.data.rows import Place, Row, RowError, UnusableRow, as_text
from snugfit.errors import UsageError

Label = str | tuple[str, ...] | float

_YES, _NO = ("1", "true", "yes", "x"), ("0", "false", "no", "")
_NO_NUMBER = ("nan", "n/a", "na", "null", "none", "-", "?", "inf", "-inf")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_NUMERIC = re.compile(r"\W{0,3}\d+([,.\s]\d{3})*([.,]\d+)?\W{0,3}")
_WITH_A_COMMA = re.compile(r"[-+]?\d+,\d+")
_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
_SHEET_ERRORS = ("#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!")
_LONGEST_LIST, _LONGEST_NUMBER = 10_000, 100


class LabelKind(Enum):
    CLASS = auto()
    CLASSES = auto()
    NUMBER = auto()


class LabelForms:
    """Counts the labels that are written in each form, whatever their order."""

    def __init__(self) -> None:
        self._counts, self._with_comma = Counter[str](), ""

    def add(self, text: str, count: int = 1) -> None:
        if not text:
            return
        is_list = text.startswith("[") and text.endswith("]")
        self._counts[form := "list" if is_list else _form_of(text[:_LONGEST_NUMBER])] += count
        if form == "comma":
            self._with_comma = self._with_comma or text

    def kind(self) -> LabelKind:
        """The majority decides, so that an oddly written label is refused with its line number."""
        counts = self._counts
        if 2 * counts["list"] > counts.total():
            return LabelKind.CLASSES
        if 2 * (counts["name"] + counts["list"]) > counts.total():
            return LabelKind.CLASS
        if counts["comma"]:
            raise UnusableRow(
                f"a label such as {self._with_comma!r} could be one number or two classes. Say "
                "which, with --task regression or --task multi-label-classification."
            )
        return LabelKind.NUMBER if counts["fraction"] else LabelKind.CLASS


@lru_cache(maxsize=1024)
def _form_of(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text):
        return "fraction" if float(text) % 1 else "whole"
    if not _NUMERIC.fullmatch(text):
        return "name"
    if _WITH_A_COMMA.fullmatch(text):
        return "comma"
    return "fraction" if re.search(r"\d[.,]\d", text) else "whole"


def read_label(row: Mapping[str, Any], columns: Columns, kind: LabelKind) -> Label:
    names = columns.labels
    if len(names) > 1:
        if kind is not LabelKind.CLASSES:
            raise UnusableRow("several columns of labels need --task multi-label-classification.")
        return tuple(name for name in names if _is_set(cell_of(row, name), name))
    cell = cell_of(row, names[0])
    if kind is LabelKind.CLASSES:
        return _classes(cell, names[0])
    if isinstance(cell, list):
        raise UnusableRow(
            f"{names[0]!r} is a list. For several labels, use --task multi-label-classification."
        )
    if not (label := _name(cell, names[0])):
        raise RowError(f"it has no label in {names[0]!r}. Give it one, or remove the row.")
    return _number(label, names[0]) if kind is LabelKind.NUMBER else label


class DecimalMarks:
    """Checks a numeric column, since `1.250` is 1250 to those who write a decimal comma."""

    def __init__(self, column: str) -> None:
        self._column, self._has_decimal_point = column, False
        self._with_comma = ""
        self._doubtful: tuple[Place, str] | None = None

    def note(self, row: Row) -> None:
        cell = cell_of(row.fields, self._column)
        text = cell.strip() if isinstance(cell, str) else ""
        if _WITH_A_COMMA.fullmatch(text):
            self._with_comma = self._with_comma or text
        elif _LIKE_THOUSANDS.fullmatch(text):
            self._doubtful = self._doubtful or (row.place, text)
        elif "." in text:
            self._has_decimal_point = True
        if self._with_comma and self._doubtful:
            place, pointed = self._doubtful
            raise UsageError(
                f"{place}: {self._column!r} is {pointed}, which could be "
                f"{pointed.replace('.', '')}, since another is {self._with_comma}. Write numbers "
                "with one kind of decimal mark, and no other mark."
            )

    def remarks(self) -> str:
        if self._has_decimal_point or not self._doubtful:
            return ""
        place, text = self._doubtful
        return (
            f"\n  Warning: {text} ({place}) and its like are read with a decimal point. If the "
            "points mark thousands, remove them."
        )


def _name(cell: Any, column: str) -> str:
    if cell is None or isinstance(cell, bool):
        return "" if cell is None else str(cell).lower()
    label = as_text(cell, repr(column)).strip()
    if label in _SHEET_ERRORS:
        raise RowError(f"{column!r} is {label}, a spreadsheet's error. Mend the formula.")
    # A spreadsheet may write 3 as 3.0, and true as TRUE.
    return label.lower() if label in ("TRUE", "FALSE") else re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def _is_set(cell: Any, column: str) -> bool:
    if (text := _name(cell, column).lower()) not in (*_YES, *_NO):
        raise RowError(f"{column!r} must be 0 or 1, but it is {text[:40]!r}.")
    return text in _YES


def _classes(cell: Any, column: str) -> tuple[str, ...]:
    """A list of three or more zeros and ones has a place for each class."""
    if not isinstance(cell, list):
        text = _name(cell, column)
        cell = _listed(text, column) if text.startswith("[") else re.split("[,;|]", text)
    names = [name for part in cell if (name := _name(part, column))]
    if len(names) > 2 and {*names} <= {"0", "1"}:
        return tuple(str(place) for place, name in enumerate(names) if name == "1")
    if len({*names}) < len(names):
        raise RowError(f"{column!r} lists a class twice. List each once, by its name or number.")
    return tuple(names)


def _listed(text: str, column: str) -> list[Any]:
    """Parse a list as JSON, pandas or NumPy writes one."""
    try:
        spaced = re.sub(r"(?<=['\d.])\s+(?=['\d])", ",", text) if "," not in text else text
        if len(text) < _LONGEST_LIST and isinstance(found := ast.literal_eval(spaced), list):
            return found
    except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
        pass
    raise RowError(f'{column!r} is not a list such as ["a", "b"] or a;b.')


def _number(text: str, column: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UnusableRow(
            f"{column!r} is {text}, which could be {text.replace(',', '')} or "
            f"{text.replace(',', '.')}. Write numbers with a decimal point, and no other mark."
        )
    written = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    written = written.replace(",", ".") if _WITH_A_COMMA.fullmatch(written) else written
    if not _NUMBER.fullmatch(written) or not abs(number := float(written)) < math.ldexp(1, 60):
        is_missing = text.lower() in _NO_NUMBER
        raise (RowError if is_missing else UnusableRow)(
            f"{column!r} must be a plain number, such as 3.5, but it is {text[:40]!r}. If these "
            "are classes, give --task text-classification."
        )
    return number
