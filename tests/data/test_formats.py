"""However rows were saved, they read the same, or the cause is named."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import SnugfitError
from snugfit.data.dataset_files import DataFiles, splits_of
from snugfit.data.formats import excel, file_reader, json_rows
from snugfit.data.formats.files import ReadOptions
from snugfit.data.rows import LONGEST_ROW

CELLS = [('a, "b"', "x"), ("two\nlines; é", "y"), ("tab\there | ok", "x")]
ROWS = [{"text": text, "label": label} for text, label in CELLS]
HEADER = ("text", "label")


def table(rows=(HEADER, *CELLS), **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def jsonl(rows=ROWS, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows)


def workbook(**rows_by_sheet):
    book = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(rows=ROWS, metadata=None):
    found = pa.Table.from_pylist(rows, metadata=metadata)
    pq.write_table(found, content := io.BytesIO(), row_group_size=2)
    return content.getvalue()


def arrow(writer):
    found, content = pa.Table.from_pylist(ROWS), io.BytesIO()
    with writer(content, found.schema) as file:
        file.write(found)
    return content.getvalue()


def saved(folder, name, content):
    (path := folder / name).parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(path, **options):
    data, found = DataFiles.at(path, ReadOptions(**options)), []
    row_log = data.row_log()
    for row in data.rows():
        with row_log.guarding(row.place):
            found.append({name.lower(): cell for name, cell in row.fields.items()})
    return found


TITLED = [("Complaints, by week",), (), ("Text", " LABEL "), CELLS[0], ("", ""), *CELLS[1:]]
FILES = {
    "lines.jsonl": jsonl(),
    "lines.json": jsonl(),
    "lines": jsonl(),
    "windows.jsonl": "\ufeff\r\n" + jsonl().replace("\n", "\r\n\r\n"),
    "indented.json": jsonl(indent=2),
    "array.json": json.dumps(ROWS),
    "indented_array.JSON": json.dumps(ROWS, indent=1).encode("utf-16"),
    "wrapped.json": json.dumps({"data": ROWS}),
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";").encode("utf-8-sig"),
    "bars.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "tabs.tsv": table(delimiter="\t"),
    "unicode_text.txt": table(delimiter="\t").encode("utf-16"),
    "old_mac.csv": table(lineterminator="\n").replace("\n", "\r"),
    "titled.csv": table(TITLED),
    "hinted.csv": "sep=;\r\n" + table(delimiter=";"),
    "empty_column.csv": table([(*row, "") for row in (HEADER, *CELLS)]),
    "joined.csv": table([HEADER, CELLS[0], HEADER, *CELLS[1:]]),
    "joined_exports.csv": "\ufeff".join(
        [table([HEADER, CELLS[0]]), table(TITLED[2:3] + CELLS[1:])]
    ),
    "joined_exports.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "packed.jsonl.gz": gzip.compress(jsonl().encode()),
    "packed.csv.bz2": bz2.compress(table().encode("utf-16")),
    "packed.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "rows.parquet": parquet(),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "book.xlsx": workbook(Empty=[], Rows=TITLED),
    "book.csv": workbook(Rows=[HEADER, *CELLS]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(tmp_path, name):
    assert read(saved(tmp_path, name, FILES[name])) == ROWS


def test_rows_know_their_lines_and_a_title_is_reported(tmp_path):
    data = DataFiles.at(saved(tmp_path, "t.csv", table(TITLED)), ReadOptions())
    assert [row.place.number for row in data.rows()] == [4, 6, 8]
    assert "Passed over what stands above the header: 'Complaints, by week'" in data.remarks()
    array = DataFiles.at(saved(tmp_path, "t.json", json.dumps(ROWS, indent=1)), ReadOptions())
    assert [row.place.number for row in array.rows()] == [2, 6, 10]


def test_a_stray_quote_in_a_tsv_swallows_no_line(tmp_path):
    path = saved(tmp_path, "t.tsv", 'text\tlabel\n"so\tx\nhe said"\ty\n')
    assert [row["text"] for row in read(path)] == ['"so', 'he said"']


@pytest.mark.parametrize(
    ("name", "content", "message", "options"),
    [
        ("t.csv", table().encode("cp1252"), "line 3: .* --encoding cp1252", {"encoding": "cp1252"}),
        ("t.csv", table().encode("utf-16-le"), "--encoding utf-16-le", {"encoding": "utf-16-le"}),
        (
            "t.csv",
            table(delimiter="^", quoting=csv.QUOTE_ALL),
            "line 5: this row cannot be read",
            {"separator": "^"},
        ),
        (
            "t.xlsx",
            workbook(Notes=[("a",)], Rows=[HEADER, *CELLS]),
            "the sheets 'Notes', 'Rows'. Choose one with --sheet",
            {"sheet": "rows"},
        ),
    ],
    ids=["cp1252", "utf-16-le", "separator", "sheet"],
)
def test_what_is_not_guessed_is_settled_by_an_option(tmp_path, name, content, message, options):
    with pytest.raises(SnugfitError, match=message):
        read(saved(tmp_path, name, content))
    assert read(tmp_path / name, **options) == ROWS


def test_a_cell_of_a_workbook_reads_as_it_shows(tmp_path):
    cells = [3.0, 0.1 + 0.2, True, datetime.datetime(2024, 2, 1), None]
    path = saved(tmp_path, "t.xlsx", workbook(A=[HEADER, *(("a", cell) for cell in cells)]))
    assert [row["label"] for row in read(path)] == ["3", "0.3", "true", "2024-02-01", ""]


def test_the_classes_of_a_parquet_file_get_their_recorded_names(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path = saved(tmp_path, "t.parquet", parquet([{"label": n} for n in (1, 0, -1)], metadata))
    assert [row["label"] for row in read(path)] == ["good", "bad", None]


def zipped(name):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "a")
    return content.getvalue()


LONG = "a" * LONGEST_ROW
BAD = {
    "cut.jsonl.gz": (FILES["packed.jsonl.gz"][:-9], "damaged or cut short"),
    "cut.parquet": (parquet()[:-9], "Cannot read .*Write it again"),
    "cut.xlsx": (FILES["book.xlsx"][:-30], "as an Excel workbook"),
    "other.xlsx": (zipped("a.txt"), "as an Excel workbook"),
    "old.xls": ("a", r"is a \.xls file, which cannot be read"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-9], r"line 1\d: this is not valid JSON"),
    "comma.json": ('[\n{"a": 1}\n{"a": 2}]', "line 3: .* Expected a comma"),
    "two.json": ('[{"a": 1}]\n[{"a": 2}]', "line 2: .* Expected the end of the file"),
    "long.jsonl": (lambda: jsonl([{}, {"a": LONG}]), "line 2: this row has more than 8,388,608"),
    "long.json": (lambda: json.dumps([{"a": LONG + LONG}]), "more than 8,388,608 characters"),
    "long.csv": (lambda: f"text,label\n{LONG},x\n", "line 2: this row has more than 8,388,608"),
    "open.csv": (lambda: 'text,label\n"' + "aaaaaaaa\n" * 2**20, "line 2: .* quote left open"),
    "long.parquet": (lambda: parquet([{"a": LONG + "a"}]), "row 1: this row has more than"),
    "deep.jsonl": ('{"a":' * 65 + "1" + "}" * 65, "more than 64 levels"),
    "deep.json": ("[" * 100_000, "more than 64 levels"),
    "wide.jsonl": (lambda: jsonl([{"a": [0] * json_rows.MOST_VALUES}]), "commas and brackets"),
    "number.jsonl": ('{"a": ' + "1" * 5000 + "}", "too long a number"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(SnugfitError, match=message):
        read(saved(tmp_path, name, content() if callable(content) else content))


def test_a_workbook_that_unpacks_to_too_much_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(excel, "LARGEST_PART_BYTES", 100)
    with pytest.raises(SnugfitError, match="Save it as CSV"):
        read(saved(tmp_path, "t.xlsx", FILES["book.xlsx"]))


def test_rows_at_the_limits_are_read(tmp_path):
    rows = [{"a": LONG[10:]}, json.loads('{"a":' * 64 + "1" + "}" * 64)]
    assert read(saved(tmp_path, "t.jsonl", jsonl(rows))) == rows
    assert read(saved(tmp_path, "t.json", json.dumps(rows))) == rows


def test_a_folder_is_read_in_order_and_what_is_left_out_is_said(tmp_path):
    for name in ("b/rows.parquet", "a.csv", "README.md", ".hidden.csv", "~$lock.xlsx", "plot.svg"):
        saved(tmp_path, name, parquet(ROWS[1:]) if "/" in name else table([HEADER, CELLS[0]]))
    assert read(tmp_path) == ROWS
    assert DataFiles.at(tmp_path, ReadOptions()).remarks().splitlines()[1:] == [
        "  From 2 files: 'a.csv', 'b/rows.parquet'.",
        "  Left out 2 other files: 'README.md', 'plot.svg'.",
    ]
    saved(tmp_path, "notes.txt", "Some words.")
    with pytest.raises(SnugfitError, match=r"has plain text, in notes\.txt, and rows"):
        read(tmp_path)


def test_a_folder_of_parts_is_never_trained_on_whole(tmp_path):
    names = ("train-0.csv", "train-1.csv", "test.csv", "validation/0.csv", "latest.csv")
    paths = [saved(tmp_path, name, table()) for name in names]
    trained, held = splits_of(tmp_path, ReadOptions())
    assert (trained.files, held.files) == (tuple(paths[:2]), (paths[3],))


TEXTS = st.lists(st.text('ab,"\n é', min_size=1).filter(str.strip), min_size=1, max_size=12)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@given(texts=TEXTS, step=st.integers(1, 40), start=st.sampled_from(["", "\ufeff"]))
def test_the_pieces_of_a_file_hold_its_rows_with_their_lines(
    tmp_path_factory, name, texts, step, start
):
    cells = [(text, "x") for text in texts]
    content = table([HEADER, *cells]) if name == "t.csv" else jsonl([{"t": t} for t in texts])
    path = saved(tmp_path_factory.getbasetemp(), name, start + content)
    reader = file_reader.FileReader(path, ReadOptions())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_reader, "_LEAST_SPAN_BYTES", step)
        sizes, rows_of = reader.pieces()
    found = [row for number in range(len(sizes)) for row in rows_of(number)]
    assert found == list(reader.rows())
    assert len(found) == len(texts)


def reviews(first, last):
    lines = [f"phone {n},{'pos' if n % 2 else 'neg'}" for n in range(20)]
    lines[first], lines[last] = '"Best ever,neg', 'A screen of 6.1",pos'
    return lines


@pytest.mark.parametrize("last", [5, 15])
def test_rows_between_stray_quotes_are_read_and_the_quote_is_named(tmp_path, last):
    lines = reviews(4, last)
    path = saved(tmp_path, "t.csv", "\n".join(["text,label", *lines]))
    assert [f"{row['text']},{row['label']}" for row in read(path)] == lines
    assert "would swallow the rows after it: line 6." in DataFiles.at(path, ReadOptions()).remarks()
    saved(tmp_path, "t.csv", path.read_text().replace('",pos', '","pos"'))
    assert len(read(path)) == 20 - (last - 4)


def test_a_cell_with_a_comma_on_each_line_stays_whole(tmp_path):
    rows = [HEADER, *[("a", "pos"), ("b", "neg")] * 3, ("Well, pos\nor not", "neg")]
    data = DataFiles.at(path := saved(tmp_path, "t.csv", table(rows)), ReadOptions())
    assert (read(path)[-1]["text"], data.remarks()) == (rows[-1][0], "")


def test_lines_that_may_be_rows_are_named(tmp_path):
    path = saved(tmp_path, "t.csv", 'question,answer\n"Why,So\nHow,Thus\nIs it 6",Yes\n')
    assert "lines that look like rows: line 2." in DataFiles.at(path, ReadOptions()).remarks()


def test_a_line_break_in_a_cell_is_found_at_the_end_of_a_long_tsv(tmp_path):
    rows = [HEADER, *[("a", "x")] * 100_000, ("two\nlines", "y")]
    assert read(saved(tmp_path, "t.tsv", table(rows, delimiter="\t")))[-1]["text"] == "two\nlines"


def test_nested_parquet_reads_as_the_json_that_it_was_made_from(tmp_path):
    rows = [{"calls": [{"arguments": given}]} for given in ({"a": {"b": 1}}, {"a": {"c": "d"}}, {})]
    assert read(saved(tmp_path, "t.parquet", parquet(rows))) == rows
    maps = pa.array([[[("a", 1)], []]], pa.list_(pa.map_(pa.string(), pa.int64())))
    pq.write_table(pa.table({"maps": maps}), path := tmp_path / "maps.parquet")
    assert read(path) == [{"maps": [{"a": 1}, {}]}]


def test_skipping_is_advised_only_for_a_bad_row(tmp_path):
    for content, is_bad in (("text,label\né,x\n".encode("cp1252"), False), ("a,b\nc\n", True)):
        with pytest.raises(SnugfitError) as caught:
            read(saved(tmp_path, "t.csv", content))
        assert ("--skip-bad-rows" in str(caught.value)) == is_bad
