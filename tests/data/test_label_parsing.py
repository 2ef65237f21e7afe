import pytest

from snugfit.data.column_detection import Columns
from snugfit.data.label_parsing import LabelForms, read_label
from snugfit.data.rows import RowError

COLUMNS, SEVERAL = Columns("text", None, "label"), "multi-label-classification"


def task_of(cells):
    forms = LabelForms()
    for cell in cells:
        forms.add(str(cell))
    return forms.task()


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (["a", "b"], "text-classification"),
        ([0, "1.0", 2.0], "text-classification"),
        ([0, "1.5"], "regression"),
        ([0, 1, "n/a"], "text-classification"),
        (["1.2.1", "1.2.2", "1.3"], "text-classification"),
        *[([0.5, 1, odd], "regression") for odd in ("n/a", "NaN", "#DIV/0!")],
        *[([odd, odd], "regression") for odd in ("1,234.5", "$3.50", "(2.5)", "12.5 %")],
        ([["a"], []], SEVERAL),
        (["['a', 'b']", "[]"], SEVERAL),
    ],
)
def test_the_labels_show_the_task(cells, task):
    assert task_of(cells) == task_of(cells[::-1]) == task


def test_a_comma_between_digits_is_not_guessed():
    with pytest.raises(RowError, match="could be one number or two classes"):
        task_of(["1,5"])


@pytest.mark.parametrize(
    ("cell", "task", "expected"),
    [
        *[(cell, SEVERAL, ("a", "b")) for cell in (["a", "b"], "a; b", '["a","b"]', "['a' 'b']")],
        *[(cell, SEVERAL, ("0", "2")) for cell in ([0, 2], "[1, 0, 1]", "[1. 0. 1.]")],
        ("", SEVERAL, ()),
        *[(cell, "regression", -1.5) for cell in (-1.5, " -1,5", "-15E-1", "\u22121.5")],
    ],
)
def test_a_label_reads_the_same_however_it_is_written(cell, task, expected):
    assert read_label({"Label": cell}, COLUMNS, task) == expected


def test_columns_of_zeros_and_ones_are_classes():
    row = {"a": "1", "b": 0.0, "c": "TRUE", "d": None}
    assert read_label(row, Columns("text", None, "a,b,c,d"), SEVERAL) == ("a", "c")


@pytest.mark.parametrize(
    ("cell", "task", "message"),
    [
        ("1,234", "regression", r"could be 1234 or 1\.234"),
        *[(cell, "regression", "must be a plain number") for cell in ("5%", "nan", "1e99")],
        (["a"], "text-classification", "use --task multi-label-classification"),
        ("[a, b", SEVERAL, "is not a list"),
    ],
)
def test_a_doubtful_label_is_refused(cell, task, message):
    with pytest.raises(RowError, match=message):
        read_label({"label": cell}, COLUMNS, task)
