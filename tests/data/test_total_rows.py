import random

import openpyxl
import pytest
from tiny_classifiers import write_table

from snugfit.data.column_detection import Columns
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats.files import ReadOptions
from snugfit.data.label_parsing import LabelKind
from snugfit.data.label_survey import survey_of

PICK = random.Random(0)
PRICES = [(f"item {n}", round(PICK.uniform(5, 15), 2)) for n in range(100)]
STARS = [(f"review {n}", 1 + n % 5) for n in range(100)]
NAMES = [(f"review {n}", "ab"[n % 2]) for n in range(100)]


def total(rows):
    return round(sum(number for _, number in rows), 2)


def surveyed(path, rows):
    rows = [("text", "label"), *rows]
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path)
    else:
        write_table(path, rows)
    return survey_of(DataFiles.at(path, ReadOptions()), Columns("text", None, "label"))


SUM, HALVES = total(PRICES), (PRICES[:50], PRICES[50:])
WITH_TOTALS = {
    **{
        name: ([*PRICES, (name, SUM)], [102])
        for name in ("Total", "Total (100 items)", "SUM:", "", "Yhteensä", "Total of all items")
    },
    "formatted": ([*PRICES, ("Total", f"${SUM:,.2f}")], [102]),
    "stale": ([*PRICES, ("Grand total", SUM + 40)], [102]),
    "average": ([*PRICES, ("Average", round(SUM / 100, 2))], [102]),
    "footer": ([*PRICES, ("Sum", SUM), ("Mean", SUM / 100), ("Max", 15)], [102, 103, 104]),
    "first": ([("Total", SUM), *PRICES], [2]),
    "after a like name": ([*PRICES, ("Total Recall", 7), ("Total", SUM + 7)], [103]),
    "subtotals": (
        [*(row for half in HALVES for row in (*half, ("A Total", total(half)))), ("Total", SUM)],
        [52, 103, 104],
    ),
    "classes": ([*NAMES, ("Total", 100)], [102]),
    "no label": ([*NAMES, ("Total", "")], [102]),
}


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("name", WITH_TOTALS)
def test_a_total_is_found(tmp_path, name, suffix):
    rows, lines = WITH_TOTALS[name]
    assert [place.number for place in surveyed(tmp_path / f"t.{suffix}", rows).totals] == lines


@pytest.mark.parametrize(
    "rows",
    [
        [*STARS, ("Average", 3)],
        [*STARS, ("Total waste", 1), ("Total", 5)],
        [*NAMES, ("Total", "a")],
        [*NAMES, ("Mean", "rude")],
        [*PRICES, ("Total", 7.25)],
        [*PRICES, ("Total Recall", 400)],
        [("a", 1), ("b", 2), ("c", 3), ("d", 6)],
    ],
)
def test_an_example_is_not_taken_for_a_total(tmp_path, rows):
    assert surveyed(tmp_path / "t.csv", rows).totals == ()


def test_an_average_does_not_turn_classes_into_amounts(tmp_path):
    found = surveyed(tmp_path / "t.csv", [*STARS, ("a", 5), ("Average", 3.02)])
    assert (len(found.totals), found.forms.kind()) == (1, LabelKind.CLASS)
    unnamed = surveyed(tmp_path / "u.csv", [*STARS, ("", 3.02)])
    assert unnamed.forms.kind() == LabelKind.CLASS
