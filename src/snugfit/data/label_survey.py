"""Scans all the labels of a data set, so that no detection depends on the order of its rows."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.data.column_detection import Columns
from snugfit.data.dataset_files import DataFiles, until_changed
from snugfit.data.label_parsing import LabelForms
from snugfit.data.rows import Place, Row, RowError, plain
from snugfit.data.total_rows import TotalRowFinder


@dataclass(frozen=True)
class LabelSurvey:
    """`forms` counts every label, except those of the `totals` and of rows with no text."""

    forms: LabelForms
    totals: tuple[Place, ...]
    doubtful_totals: tuple[Place, ...]

    def examples_among(self, rows: Iterable[Row]) -> Iterator[Row]:
        totals = set(self.totals)
        return (row for row in rows if row.place not in totals)


@until_changed
def survey_of(data: DataFiles, columns: Columns) -> LabelSurvey:
    forms, found, doubtful = LabelForms(), list[Place](), list[Place]()
    label_name, text_names = columns.labels[0], {columns.text, columns.pair}
    for reader in data.readers:
        totals, last, shares_lines = TotalRowFinder(), None, False
        for row in reader.rows():
            shares_lines, last = shares_lines or row.place == last, row.place
            if not isinstance(row.content, RowError):
                label, others, has_text = _cells(row.content, label_name, text_names)
                forms.add(label, has_text)
                totals.add(row.place, label, others, has_text)
        totals.close()
        # In a JSON array on one line, a place does not tell one row from another.
        if not shares_lines:
            for entry in totals.found:
                forms.add(entry.label, -entry.has_text)
            found += sorted(entry.place for entry in totals.found)
            doubtful += totals.doubtful
    return LabelSurvey(forms, tuple(found), tuple(doubtful))


def _cells(
    row: Mapping[str, Any], label_name: str, text_names: Container[str | None]
) -> tuple[str, list[str], bool]:
    """Return the label, the other cells that are strings, and whether the row has a text."""
    label, others, has_text = "", [], False
    for name, cell in row.items():
        text = "" if cell is None else str(cell).strip()
        if (key := plain(name)) == label_name:
            label = text
        elif text:
            has_text = has_text or key in text_names
            if isinstance(cell, str):
                others.append(text)
    return label, others, has_text
