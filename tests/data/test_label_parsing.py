import pytest

from snugfit.data.column_detection import Columns
from snugfit.data.label_parsing import LabelForms, LabelKind, read_label
from snugfit.data.rows import RowError

COLUMNS, SEVERAL = Columns("text", None, "label"), LabelKind.CLASSES


def task_of(cells):
    forms = LabelForms()
    for cell in cells:
        forms.add(str(cell))
    return forms.kind()


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["a", "b"], LabelKind.CLASS),
        ([0, "1.0", 2.0], LabelKind.CLASS),
        ([0, "1.5"], LabelKind.NUMBER),
        ([0, 1, "n/a"], LabelKind.CLASS),
        (["1.2.1", "1.2.2", "1.3"], LabelKind.CLASS),
        *[([0.5, 1, odd], LabelKind.NUMBER) for odd in ("n/a", "NaN", "#DIV/0!")],
        *[([odd, odd], LabelKind.NUMBER) for odd in ("1,234.5", "$3.50", "(2.5)", "12.5 %")],
        ([["a"], []], SEVERAL),
        (["['a', 'b']", "[]"], SEVERAL),
    ],
)
def test_the_labels_show_the_task(cells, kind):
    assert task_of(cells) == task_of(cells[::-1]) == kind


def test_a_comma_between_digits_is_not_guessed():
    with pytest.raises(RowError, match="could be one number or two classes"):
        task_of(["1,5"])


@pytest.mark.parametrize(
    ("cell", "kind", "expected"),
    [
        *[(cell, SEVERAL, ("a", "b")) for cell in (["a", "b"], "a; b", '["a","b"]', "['a' 'b']")],
        *[(cell, SEVERAL, ("0", "2")) for cell in ([0, 2], "[1, 0, 1]", "[1. 0. 1.]")],
        ("", SEVERAL, ()),
        *[(cell, LabelKind.NUMBER, -1.5) for cell in (-1.5, " -1,5", "-15E-1", "\u22121.5")],
    ],
)
def test_a_label_reads_the_same_however_it_is_written(cell, kind, expected):
    assert read_label({"Label": cell}, COLUMNS, kind) == expected


def test_columns_of_zeros_and_ones_are_classes():
    row = {"a": "1", "b": 0.0, "c": "TRUE", "d": None}
    assert read_label(row, Columns("text", None, "a,b,c,d"), SEVERAL) == ("a", "c")


@pytest.mark.parametrize(
    ("cell", "kind", "message"),
    [
        ("1,234", LabelKind.NUMBER, r"could be 1234 or 1\.234"),
        *[(cell, LabelKind.NUMBER, "must be a plain number") for cell in ("5%", "nan", "1e99")],
        (["a"], LabelKind.CLASS, "use --task multi-label-classification"),
        ("[a, b", SEVERAL, "is not a list"),
    ],
)
def test_a_doubtful_label_is_refused(cell, kind, message):
    with pytest.raises(RowError, match=message):
        read_label({"label": cell}, COLUMNS, kind)
