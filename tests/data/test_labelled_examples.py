from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tiny_classifiers import write_table
from tiny_hub import byte_tokenizer

from snugfit import SnugfitError
from snugfit.data import labelled_examples
from snugfit.data.batches import BatchOrder, group_by_length, split_batch
from snugfit.data.column_detection import Columns, detect_columns
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats.files import ReadOptions
from snugfit.data.image_inputs import ImageInputs
from snugfit.data.label_parsing import LabelKind
from snugfit.data.text_inputs import TextInputs, read_labelled_texts

TOKENIZER = byte_tokenizer()


def read(path, max_length=99):
    data, kind = DataFiles.at(path, ReadOptions()), LabelKind.CLASS
    columns = data.row_log().detected(data.head, lambda row: detect_columns(row, Columns()))
    tools = (TextInputs(0, False), TOKENIZER, max_length)
    found = read_labelled_texts(data, data.rows(), columns, kind, *tools)
    return found, labelled_examples.classified(
        found, labelled_examples.label_names(found, path), kind, "it"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\na,x\nb,c,y\n", "line 3: this row has 3 cells, and the header names 2"),
        ('text,label\n"a,x\nb,y\n', "line 2: this row cannot be read"),
        ("text,label\na,x\nb,\n", "line 3: it has no label in 'label'"),
        ("text,Text\na,b\n", "two columns called 'text'"),
        ("text^label\na^x\n", "If that is several columns, give --separator"),
        ("text,label\n", "has a header and no rows"),
        ("good film,pos\nbad film,neg\n", "must have a line that names its columns"),
        ("text,label\n" + "".join(f"a,{n}.5\n" for n in range(60)), "so these are not classes"),
    ],
)
def test_a_bad_table_is_named_by_its_line(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(SnugfitError, match=message):
        read(path)


@pytest.mark.parametrize(
    ("names", "asked", "expected"),
    [
        (["id", "Review", "stars"], {}, ("review", None, "stars")),
        (["sentence1", "sentence2", "label", "idx"], {}, ("sentence1", "sentence2", "label")),
        (["a", "b", "label"], {"text": "B", "pair": "a"}, ("b", "a", "label")),
        (["tweet", "label", "label_text"], {"label": "label_text"}, ("tweet", None, "label_text")),
    ],
)
def test_columns_are_recognised(names, asked, expected):
    assert detect_columns(dict.fromkeys(names), Columns(**asked)) == Columns(*expected)


def test_rows_are_cut_padded_and_filled_and_empty_ones_are_reported(tmp_path):
    rows = [("text", "label"), ("abcdef", "10"), (" ", "2"), ("ab", "2"), ("abc", "2")]
    found, examples = read(write_table(tmp_path / "t.csv", rows), max_length=4)
    assert "1 row cut short at 4.\n  Dropped 1 row with no text: line 3." in found.remarks
    batch = examples.batch([1, 0], 3, [2, 5])
    assert examples.names == ["2", "10"]
    assert batch["attention_mask"].sum(1).tolist() == [2, 4, 2]
    assert batch["labels"].tolist() == [0, 1, -100]
    pieces, weights = zip(*split_batch(examples.batch([0, 1, 2], 3, [4]), 2), strict=True)
    assert weights == (2 / 3, 1 / 3)
    assert pieces[1]["attention_mask"][:, 0].tolist() == [1, 1]


def remarks_on_numbers(path, *numbers, last_text="b"):
    rows = [*(("b", number) for number in numbers[:-1]), (last_text, numbers[-1])]
    data = DataFiles.at(write_table(path, ["an", *rows]), ReadOptions())
    tools = (Columns("a", None, "n"), LabelKind.NUMBER, TextInputs(0, False), TOKENIZER, 9)
    return read_labelled_texts(data, data.rows(), *tools).remarks


def test_a_total_is_left_out_and_a_doubtful_one_pointed_out(tmp_path):
    remarks = remarks_on_numbers(tmp_path / "t.csv", 1, 2, 3, last_text="Total:")
    assert "2 tokens" in remarks
    assert "Dropped 1 row with a total or an average of the others: line 4." in remarks
    remarks = remarks_on_numbers(tmp_path / "t.csv", 1, 1, last_text="Total:")
    assert "line 3 looks like a total" in remarks


def test_a_point_that_may_mark_thousands_is_never_taken_in_silence(tmp_path):
    path = tmp_path / "t.csv"
    assert "line 3) and its like are read with a decimal" in remarks_on_numbers(path, 9, "1.250")
    assert "Warning" not in remarks_on_numbers(path, "1.250", "0.500")
    with pytest.raises(SnugfitError, match=r"line 2: 'n' is 12\.000, which could be 12000, since"):
        remarks_on_numbers(path, "12.000", "3,5")


def test_a_spreadsheets_error_is_no_class(tmp_path):
    with pytest.raises(SnugfitError, match="line 3: 'label' is #N/A, a spreadsheet's error"):
        read(write_table(tmp_path / "t.csv", [("text", "label"), "ab", ("c", "#N/A")]))


def test_labels_that_may_be_slips_are_pointed_out(tmp_path):
    labels = ["3", "3.0", "Spam", "Spam", "spam.", "spam.", "Total"]
    found, examples = read(
        write_table(tmp_path / "t.csv", [("text", "label"), *zip("abcdefg", labels, strict=True)])
    )
    assert examples.names == ["3", "Spam", "spam.", "Total"]
    assert labelled_examples.label_warnings(found).splitlines()[1:] == [
        "  These labels look alike, and are different classes: 'Spam', 'spam.'.",
        "  These classes have one example each: 'Total'.",
    ]


@given(st.lists(st.integers(1, 40), min_size=2, max_size=6), st.sampled_from([0.1, 0.5, 0.9]))
def test_the_held_out_part_has_its_share_of_each_class_and_never_all(sizes, share):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    whole = labelled_examples.LabelledExamples(
        None, np.arange(len(labels)), labels, "abcdef"[: len(sizes)], ""
    )
    rest, held = whole.divided(share, 0)
    assert sorted([*rest.rows, *held.rows]) == whole.rows.tolist()
    counts = Counter(labels[held.rows].tolist())
    assert all(
        abs(counts[n] - share * size) <= 1 and counts[n] < size for n, size in enumerate(sizes)
    )


@given(st.lists(st.integers(1, 500), min_size=1, max_size=60), st.integers(1, 3))
def test_an_example_is_padded_alike_in_every_epoch_and_seen_once(sizes, accumulate):
    lengths = np.repeat(sizes, 9)
    groups = group_by_length(lengths, 8, 500)
    order = BatchOrder(len(lengths), 8, accumulate, 0, list(groups.values()))
    padded = {row: length for length, rows in groups.items() for row in rows}
    assert len(groups) <= 4
    assert all(padded[row] >= length for row, length in enumerate(lengths))
    second = order.updates(2 * order.steps_per_epoch, order.steps_per_epoch)
    batches = [rows for update in second for rows in update]
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(len({padded[row] for row in rows}) == 1 and 4 <= len(rows) <= 8 for rows in batches)


def test_an_image_gives_the_same_pixels_however_it_was_saved(tmp_path):
    grey = np.repeat(np.array([[0, 255]], dtype=np.uint8), 8, 1).repeat(16, 0)
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = np.stack([0 * grey, 255 - grey], 2)
    Image.fromarray(grey).convert("RGB").save(tmp_path / "0.png")
    Image.fromarray(grey).save(tmp_path / "1.bmp")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "2.png")
    Image.fromarray(clear).save(tmp_path / "3.png")
    Image.fromarray(np.rot90(grey)).save(tmp_path / "4.png", exif=exif)
    images = ImageInputs(transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}))
    for path in sorted(tmp_path.iterdir()):
        images.add(path)
    first, *others = images.tensors(range(5), 1)["pixel_values"]
    assert first[:, 0, [0, -1]].tolist() == [[-1, 1]] * 3
    assert [torch.equal(first, other) for other in others] == [True] * 4


def test_a_text_cut_before_it_is_tokenized_counts_as_cut():
    texts = TextInputs(0, False)
    texts.add(["a" + " " * 999 + "b"], lambda text, **_: {"input_ids": [1] * len(text.split())}, 4)
    assert (texts.lengths().tolist(), texts.cut_count) == ([1], 1)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2)), min_size=2, max_size=200))
def test_copies_stay_on_one_side_and_every_class_is_trained_on(pairs):
    keys, labels = np.array(pairs).T
    whole = labelled_examples.LabelledExamples(None, np.arange(len(labels)), labels, "abc", "")
    rest, held = whole.divided(0.3, 0, keys)
    assert sorted([*rest.rows, *held.rows]) == whole.rows.tolist()
    assert not {*keys[rest.rows]} & {*keys[held.rows]}
    assert {*rest.classes} == {*labels}
    apart = whole.divided(0.3, 0, whole.rows)
    assert apart[1].rows.tolist() == whole.divided(0.3, 0)[1].rows.tolist()
