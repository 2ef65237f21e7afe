"""Finds the rows in which a spreadsheet sums up the others, in one pass and bounded memory.

A name alone never makes a total, since "Average" and "Total waste" are reviews too. The row's
number must be the sum or the mean of the others, or it must end the file with a label like no
other.
"""

import math
import re
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.data.rows import Place

_SUMS = r"total|totals|subtotal|sum|summe|gesamt|totale|totaal|somme|suma|合计|合計|总计"
_MEANS = r"average|avg|mean|overall|mittelwert|durchschnitt|moyenne|promedio|平均"
_OTHERS = r"count|median|min|max|minimum|maximum|std|stdev"
_NAME = re.compile(
    rf"\W*(grand |sub\W)?({_SUMS}|{_MEANS}|{_OTHERS})\W*(\(.*\)|\d[\d,.]* \w+)?\W*", re.IGNORECASE
)
_SUM_WORD, _MEAN_WORD = (re.compile(rf"\b({words})\b", re.IGNORECASE) for words in (_SUMS, _MEANS))
_WORD, _WORDS = re.compile("[a-z]+"), frozenset(f"{_SUMS}|{_MEANS}|{_OTHERS}".split("|"))
_NUMBER = re.compile(
    r"[$€£]? ?(?P<whole>[-+]?(?:\d{1,3}(?:[, ]\d{3})+(?=\.)|\d{1,18}))(?:[.,](?P<part>\d{1,20}))?"
)
_LONGEST_NAME, _LONGEST_LABEL, _FOOTER_ROWS, _MOST_LABELS = 40, 100, 6, 1000
_FEWEST_NAMED, _FEWEST_UNNAMED = 3, 10


class RowSummary(NamedTuple):
    """`unit` is the value of the number's last digit. `name` is a cell that may name a total."""

    place: Place
    label: str
    number: float | None
    unit: float
    name: str
    has_text: bool


@dataclass
class _Sum:
    count: int = 0
    total: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    unit: float = 1.0

    def add(self, number: float, unit: float) -> None:
        self.count += 1
        self.total += number
        self.unit = min(self.unit, unit)
        self.least, self.most = min(self.least, number), max(self.most, number)

    def tolerance(self, unit: float) -> float:
        """A sheet sums its numbers before it rounds them for the file."""
        rounding = math.sqrt(self.count) * self.unit if self.unit < 1 else 0
        return unit / 2 + rounding + 1e-9 * abs(self.total)

    def is_sum(self, number: float, unit: float) -> bool:
        return self.count > 1 and abs(number - self.total) <= self.tolerance(unit)

    def is_mean(self, number: float, unit: float) -> bool:
        return self.count > 1 and abs(number - self.total / self.count) <= unit * 0.51

    def spans(self, number: float) -> bool:
        return self.least <= number <= self.most


class TotalRowFinder:
    """Finds the totals of one file. Rows that are only `doubtful` still count as examples."""

    def __init__(self) -> None:
        self.found, self.doubtful = list[RowSummary](), list[Place]()
        self._all, self._group, self._labels = _Sum(), _Sum(), Counter[str]()
        self._footer, self._largest = deque[RowSummary](), list[RowSummary]()

    def add(self, place: Place, label: str, others: Sequence[str], has_text: bool) -> None:
        """`others` are the row's other cells."""
        names = (text for text in others if len(text) <= _LONGEST_NAME and _may_name(text))
        number, unit = _parsed(label)
        entry = RowSummary(place, label[:_LONGEST_LABEL], number, unit, next(names, ""), has_text)
        if entry.name and self._sums_up(entry):
            self.found.append(entry)
            self._group = _Sum()
        elif entry.name:
            # Only the end of the file shows whether this row is in a footer.
            self._footer.append(entry)
            if len(self._footer) > _FOOTER_ROWS:
                self._count(self._footer.popleft())
        else:
            while self._footer:
                self._count(self._footer.popleft())
            self._count(entry)

    def close(self) -> None:
        self._find_largest()
        has_total = bool(self.found)
        for entry in self._footer:
            if self._is_footer(entry, has_total):
                self.found.append(entry)
            elif _NAME.fullmatch(entry.name) and entry.number is not None:
                self.doubtful.append(entry.place)

    def _count(self, entry: RowSummary) -> None:
        if entry.label in self._labels or len(self._labels) < _MOST_LABELS:
            self._labels[entry.label] += 1
        if entry.number is None:
            return
        self._all.add(entry.number, entry.unit)
        self._group.add(entry.number, entry.unit)
        if len(self._largest) < 2 or _size(entry) > _size(self._largest[1]):
            self._largest = sorted([*self._largest, entry], key=_size, reverse=True)[:2]

    def _is_usual(self, entry: RowSummary) -> bool:
        """Whether the label recurs as a class or a rating does, and not just by chance."""
        count = self._labels[entry.label]
        return count > 0 and (entry.number is None or 50 * count >= self._all.count)

    def _sums_up(self, entry: RowSummary) -> bool:
        if entry.number is None or self._is_usual(entry):
            return False
        is_plain = bool(_NAME.fullmatch(entry.name))
        for above in (self._all, self._group):
            # Examples such as "Total Recall" may wait in the footer.
            whole = replace(above)
            for waiting in self._footer:
                if waiting.number is not None:
                    whole.add(waiting.number, waiting.unit)
            is_clear = is_plain or (whole.count >= _FEWEST_NAMED and not whole.spans(entry.number))
            if is_clear and whole.is_sum(entry.number, entry.unit):
                while self._footer:
                    self._count(self._footer.popleft())
                return True
            if is_clear and above.is_sum(entry.number, entry.unit):
                return True
        return False

    def _find_largest(self) -> None:
        """Find a total anywhere in the file, in any language: it is half of the column's sum."""
        if len(self._largest) < 2:
            return
        largest, second = self._largest
        assert largest.number is not None
        rest = _Sum(self._all.count - 1, self._all.total - largest.number, unit=self._all.unit)
        fewest = _FEWEST_NAMED if largest.name else _FEWEST_UNNAMED
        stands_out = rest.count >= fewest and _size(largest) > 2 * _size(second)
        if stands_out and rest.is_sum(largest.number, largest.unit):
            self.found.append(largest)
            self._all.count, self._all.total = rest.count, rest.total

    def _is_footer(self, entry: RowSummary, has_total: bool) -> bool:
        is_plain = bool(_NAME.fullmatch(entry.name))
        if entry.number is None:
            is_figure = not entry.label or bool(re.fullmatch(r"[\W\d]+|\d+ \w+", entry.label))
            return is_plain and is_figure and not self._is_usual(entry)
        if is_plain and has_total:
            return True
        if self._is_usual(entry):
            return False
        if _MEAN_WORD.search(entry.name):
            return self._all.is_mean(entry.number, entry.unit)
        is_sum = is_plain and bool(_SUM_WORD.search(entry.name))
        is_count = is_plain and entry.number == self._labels.total()
        is_far = _size(entry) > 2 * max(map(_size, self._largest), default=0)
        return (is_sum or is_count) and is_far


def _may_name(text: str) -> bool:
    # Most rows have none of the words, and one search of a set shows that soonest.
    if text.isascii() and _WORDS.isdisjoint(_WORD.findall(text.lower())):
        return False
    return bool(_SUM_WORD.search(text) or _MEAN_WORD.search(text) or _NAME.fullmatch(text))


def _size(entry: RowSummary) -> float:
    return abs(entry.number or 0)


def _parsed(label: str) -> tuple[float | None, float]:
    if not (match := _NUMBER.fullmatch(label)):
        return None, 1
    part = match["part"] or ""
    return float(f"{re.sub('[, ]', '', match['whole'])}.{part}"), 10.0 ** -len(part)
