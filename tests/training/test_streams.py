"""Data that is read a shard at a time, made to seem large."""

import gzip
import json
import os
import signal
from collections import Counter
from dataclasses import replace

import pytest
from runs import prepare, run, settings_in
from tiny_classifiers import save_encoder, words, write_table
from tiny_hub import sums, write_rows

from snugfit import SnugfitError
from snugfit.data import stream_shards
from snugfit.data.dataset_files import DataFiles
from snugfit.data.formats import file_reader
from snugfit.data.formats.files import ReadOptions
from snugfit.tasks import labelled_data


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    for name, nbytes in (("WHOLE_BYTES", 300), ("SHARD_BYTES", 300), ("_PIECE_BYTES", 40)):
        monkeypatch.setattr(stream_shards, name, nbytes)
    monkeypatch.setattr(file_reader, "_LEAST_SPAN_BYTES", 40)


@pytest.mark.parametrize("is_spooled", [True, False])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.jsonl.gz"])
def test_shards_hold_every_row_once_and_are_mixed_where_they_can_be(
    tmp_path, monkeypatch, name, is_spooled
):
    monkeypatch.setattr(stream_shards, "SPOOLED_BYTES", 10**6 * is_spooled)
    rows = [{"n": n} for n in range(200)]
    content = write_rows(path := tmp_path / name, rows).read_bytes()
    content = json.dumps(rows).encode() if name.endswith("json") else content
    path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    parts = stream_shards.Shards(DataFiles.at(path, ReadOptions()), seed=0)
    found = [[row.fields["n"] for row in shard] for shard in parts]
    assert sorted(n for shard in found for n in shard) == list(range(200))
    assert len(found) > 4
    assert parts.is_mixed == (max(found[0]) > 100) == (is_spooled or name == "rows.jsonl")


def test_an_epoch_sees_every_example_once(tmp_path):
    job = prepare(settings_in(tmp_path)(steps=99, batch_size=1), print)
    updates = job.updates(0, lambda: None, print)
    seen = Counter(tuple(shard.tokens[row][0]) for shard, ((row,),) in updates)
    assert len(job.examples) < len(seen) == len(sums())
    assert set(seen.values()) == {99 // 13, 99 // 13 + 1}


@pytest.mark.parametrize("pack", [False, True])
def test_a_stream_resumes_bit_for_bit(tmp_path, pack):
    def interrupt(metrics, *_):
        if metrics.step == 5:
            signal.raise_signal(signal.SIGINT)

    settings = settings_in(tmp_path)
    whole, broken = (settings(steps=9, batch_size=2, pack=pack, out=tmp_path / n) for n in "ab")
    expected, said = run(whole)
    assert "The rest is read as training reaches it" in said
    with pytest.raises(KeyboardInterrupt):
        run(broken, progress=interrupt)
    assert [line["loss"] for line in run(broken)[0]] == [line["loss"] for line in expected]
    write_rows(whole.data, [*sums()[:-1], sums()[-1] | {"answer": "It is 42!!!!!!!!!!!!"}])
    with pytest.raises(SnugfitError, match=r"DATA: .* gives other tokens"):
        run(settings(steps=10, batch_size=2, pack=pack, out=whole.out))


def test_a_bad_row_in_a_later_shard_stops_the_run_and_it_can_go_on(tmp_path):
    settings = settings_in(tmp_path)
    write_rows(settings().data, [*sums(20), {"question": "?"}])
    with pytest.raises(SnugfitError, match="line 21: it has no field 'answer'"):
        run(settings(epochs=2, max_length=64))
    assert (settings().out / "adapter_model.safetensors").exists()
    _, said = run(settings(epochs=2, max_length=64, skip_bad_rows=True))
    assert "Skipped 1 bad row: line 21" in said


def classifying(folder, rows):
    data = write_table(folder / "words.csv", rows)
    given = {"model": str(save_encoder(folder / "encoder")), "data": data, "epochs": 1.5}
    return settings_in(folder)(**given)


def test_a_class_that_the_first_shard_lacks_is_found_before_training(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_shards, "SPOOLED_BYTES", 0)
    settings = classifying(tmp_path, [*words(60), ("dd", "dd")])
    assert prepare(settings, print).data.task.labels == ("aa", "bb", "cc", "dd")
    with pytest.raises(SnugfitError, match="line 182: the label 'dd' was never seen in --labels"):
        prepare(replace(settings, labels=("aa", "bb", "cc")), print)


def test_a_run_whose_head_lacks_a_late_class_goes_on_without_it(tmp_path, monkeypatch):
    def first_shard_alone(reader, data, parts, _settings):
        return reader.read_rows(data, next(iter(parts)))

    settings = classifying(tmp_path, [*words(60), ("dd", "dd")])
    with monkeypatch.context() as patch:
        patch.setattr(labelled_data, "_first_shard", first_shard_alone)
        with pytest.raises(SnugfitError, match="the label 'dd'"):
            run(settings)
    _, said = run(settings)
    assert "Dropped 1 row with a class that this run's head lacks: 'dd'" in said
    assert "Resuming" in said


def test_no_later_shard_has_a_copy_of_a_held_out_text(tmp_path):
    def texts(examples):
        return {tuple(examples.inputs_of(n)["input_ids"][0].tolist()) for n in range(len(examples))}

    data = prepare(classifying(tmp_path, words(8) + words(8)[1:] * 7), print).data
    trained = [data.examples, *data.stream.later(lambda: None, print)]
    assert len(data.held_out)
    assert all(texts(shard).isdisjoint(texts(data.held_out)) for shard in trained)


@pytest.mark.parametrize("how", ["replaced", "appended", "rewritten", "emptied", "removed"])
def test_data_that_changes_stops_the_run_until_it_is_put_back(tmp_path, how):
    settings = settings_in(tmp_path)(steps=7, batch_size=2)
    path, before, times = settings.data, settings.data.read_bytes(), settings.data.stat()
    other = before.replace(b"is", b"IS")

    def change(metrics, *_):
        if metrics.step > 1:
            return
        if how in ("replaced", "removed"):
            path.unlink()
        if how != "removed":
            path.write_bytes({"appended": before * 2, "emptied": b""}.get(how, other))
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    with pytest.raises(SnugfitError, match=r"sums\.jsonl has changed .* Put it back"):
        run(settings, change)
    path.write_bytes(before)
    resumed, said = run(settings, lambda *_: path.touch())
    expected, _ = run(replace(settings, out=tmp_path / "unbroken"))
    assert "Resuming" in said
    assert [line["loss"] for line in resumed] == [line["loss"] for line in expected]
