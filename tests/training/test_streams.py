"""Data that is read a shard at a time, made to seem large."""

import gzip
import json
import signal
from collections import Counter

import pytest
from runs import run, settings_in
from tiny_classifiers import save_encoder, words, write_table
from tiny_hub import sums, write_rows

from snugfit import SnugfitError
from snugfit.data import readers, shards
from snugfit.data.files import Reading
from snugfit.data.sources import Data
from snugfit.training.preparing import prepare


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    for name, nbytes in (("WHOLE_BYTES", 300), ("SHARD_BYTES", 300), ("_PIECE_BYTES", 40)):
        monkeypatch.setattr(shards, name, nbytes)
    monkeypatch.setattr(readers, "_LEAST_SPAN_BYTES", 40)


@pytest.mark.parametrize("is_surveyed", [True, False])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.jsonl.gz"])
def test_shards_hold_every_row_once_and_are_mixed_where_they_can_be(
    tmp_path, monkeypatch, name, is_surveyed
):
    monkeypatch.setattr(shards, "SURVEYED_BYTES", 10**6 * is_surveyed)
    rows = [{"n": n} for n in range(200)]
    content = write_rows(path := tmp_path / name, rows).read_bytes()
    content = json.dumps(rows).encode() if name.endswith("json") else content
    path.write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    parts = shards.Shards(Data.at(path, Reading()), seed=0)
    found = [[row.fields["n"] for row in shard] for shard in parts]
    assert sorted(n for shard in found for n in shard) == list(range(200))
    assert len(found) > 4
    assert parts.is_mixed == (max(found[0]) > 100) == (is_surveyed or name == "rows.jsonl")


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
        run(settings(epochs=2))
    assert (settings().out / "adapter_model.safetensors").exists()
    _, said = run(settings(epochs=2, skip_bad_rows=True))
    assert "Skipped 1 bad row: line 21" in said


def test_a_class_that_the_first_shard_lacks_is_found_or_else_named(tmp_path, monkeypatch):
    data = write_table(tmp_path / "words.csv", [*words(60), ("dd", "dd")])
    given = {"model": str(save_encoder(tmp_path / "encoder")), "data": data, "epochs": 1.5}
    settings = settings_in(tmp_path)
    assert prepare(settings(**given), print).material.task.labels == ("aa", "bb", "cc", "dd")
    monkeypatch.setattr(shards, "SURVEYED_BYTES", 0)
    with pytest.raises(SnugfitError, match=r"line 182: the label 'dd' .*--labels can list them"):
        run(settings(**given))
    _, said = run(settings(**given, labels=("dd", "cc", "bb", "aa"), out=tmp_path / "listed"))
    assert "Saved the adapter" in said
