import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from tiny_classifiers import words, write_images, write_table

from snugfit import SnugfitError
from snugfit.data import hub_datasets
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats.files import ReadOptions


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))


def test_a_slip_in_a_path_is_not_taken_for_a_name():
    Path("data").mkdir()
    names = ["imdb", "openai/gsm8k", "a/b-v1.5", "data", "data/train", "rows.jsonl", "a/b/c"]
    assert [hub_datasets.is_name(Path(name)) for name in names] == [True] * 3 + [False] * 4


def test_a_split_is_fetched_into_a_folder_of_rows():
    Path("set").mkdir()
    write_table(Path("set/train.csv"), words(3)), write_table(Path("set/test.csv"), words(1))
    rows = DataFiles.at(
        hub_datasets.fetched("set", None, hub_datasets.HELD_OUT), ReadOptions()
    ).rows()
    assert [(*row.fields.values(),) for row in rows] == words(1)[1:]


def test_images_are_fetched_into_a_folder_for_each_class():
    photos, folder = (
        write_images(Path("set/train"), 2),
        hub_datasets.fetched("set", None, hub_datasets.TRAINING),
    )
    found, wanted = (
        {(p.parent.name, p.read_bytes()) for p in f.glob("*/*")} for f in (folder, photos)
    )
    assert found == wanted


def test_a_process_that_fetches_beside_another_takes_the_first_result(tmp_path, monkeypatch):
    def write(rows, folder):
        (folder / "rows.parquet").touch()
        shutil.copytree(folder, folder.with_name("set-train-0"))

    rows = SimpleNamespace(_fingerprint="0")
    monkeypatch.setitem(sys.modules, "datasets", Mock(load_dataset=Mock(return_value=rows)))
    monkeypatch.setattr(hub_datasets, "write_dataset", write)
    assert [hub_datasets._fetch("set", "", "train", tmp_path)] == list(tmp_path.iterdir())


def test_a_name_that_cannot_be_fetched_gives_one_message(capfd):
    with pytest.raises(SnugfitError, match="no/such is not a file, and cannot be fetched"):
        hub_datasets.fetched("no/such", None, hub_datasets.TRAINING)
    assert capfd.readouterr().err == ""
