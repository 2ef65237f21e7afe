"""Damage, full disks, and which checkpoints stay."""

import json
import os
import resource
import shutil
import time
from pathlib import Path

import filelock
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import adamw, squared
from torch import nn

from snugfit import Checkpointer, CheckpointError, SnugfitError, SnugfitWarning
from snugfit.checkpoint import retention, save_load


class Job:
    """Two checkpoints, in each of which the bias is the step."""

    def __init__(self, folder, **options):
        self.folder, self.model = folder, nn.Linear(128, 128)
        self.optimizer = adamw(self.model.parameters())
        self.checkpoints = Checkpointer(folder, self.model, self.optimizer, **options)
        squared(self.model, torch.ones(128)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.first, self.last = self.save(1), self.save(2)
        nn.init.zeros_(self.model.bias)

    def save(self, step, **options):
        nn.init.constant_(self.model.bias, step)
        return self.checkpoints.save(step, **options)

    def restore(self, *step):
        restored = self.checkpoints.restore(*step)
        assert self.model.bias.unique().tolist() == [restored]
        return restored

    def names(self):
        return sorted(path.name for path in self.folder.iterdir() if path.name != ".lock")


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "checkpoints")


def zero_16_kib(path):
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(16 * 1024))


def rewrite(folder, change):
    """With a checksum that matches."""
    record = save_load.FORMAT.read(folder / "checkpoint.json")
    change(record)
    save_load.FORMAT.write(folder / "checkpoint.json", record)


def link_out(path):
    path.symlink_to(path.rename(path.parents[2] / path.name))


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


DAMAGE = {
    "weights.safetensors has 100 bytes": lambda c: os.truncate(c / "weights.safetensors", 100),
    "weights.safetensors does not match": lambda c: zero_16_kib(c / "weights.safetensors"),
    "optimizer.safetensors does not match": lambda c: zero_16_kib(c / "optimizer.safetensors"),
    "optimizer.safetensors is missing": lambda c: (c / "optimizer.safetensors").unlink(),
    "state.safetensors is a link": lambda c: link_out(c / "state.safetensors"),
    "checkpoint.json is missing": lambda c: (c / "checkpoint.json").unlink(),
    "checkpoint.json is not whole JSON": lambda c: os.truncate(c / "checkpoint.json", 50),
    "checkpoint.json does not match": lambda c: edit(
        c / "checkpoint.json", '"lr":0.01', '"lr":0.02'
    ),
    "not the record of a snugfit checkpoint": lambda c: (c / "checkpoint.json").write_text("{}"),
    r"lists the files .*\.\./x": lambda c: rewrite(c, lambda r: r["files"].update({"../x": {}})),
    "holds step 7": lambda c: rewrite(c, lambda r: r.update(step=7)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named_and_the_last_good_checkpoint_is_used(job, message):
    DAMAGE[message](job.last)
    with pytest.warns(SnugfitWarning, match=f"step-000002.*{message}.*Using step 1"):
        assert job.restore() == 1
    job.save(2)
    assert job.restore() == 2
    assert job.names() == ["set-aside-step-000002", "step-000001", "step-000002.1"]


def test_where_every_checkpoint_is_damaged_that_is_an_error(job):
    for path in (job.first, job.last):
        zero_16_kib(path / "weights.safetensors")
    with pytest.raises(CheckpointError, match=r"(?s)Every checkpoint.*step-000002.*step-000001"):
        job.restore()
    assert not job.model.bias.any()


def test_a_save_that_was_killed_is_named_and_cleared(job):
    job.last.rename(job.folder / ".saving-step-000002")
    with pytest.warns(SnugfitWarning, match="saving-step-000002 is a save that never finished"):
        assert job.restore() == 1
    job.save(3)
    assert job.names() == ["step-000001", "step-000003"]


def test_a_newer_format_is_not_passed_over(job):
    edit(job.last / "checkpoint.json", '"format_version":1,"files"', '"format_version":2,"files"')
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        job.restore()


def test_only_a_folder_where_nothing_was_saved_is_a_fresh_start(job, tmp_path):
    assert Checkpointer(tmp_path / "absent", job.model).restore() == 0
    assert not (tmp_path / "absent").exists()
    (tmp_path / "trainer/checkpoint-500").mkdir(parents=True)
    for folder, message in (
        (tmp_path / "trainer", "checkpoint-500 is not a snugfit checkpoint"),
        (job.last, "is one checkpoint"),
        (tmp_path, "The checkpoints are in"),
    ):
        with pytest.raises(CheckpointError, match=message):
            Checkpointer(folder, job.model).restore()


def test_a_full_disk_leaves_the_last_good_checkpoint_whole(tmp_path):
    job, limits = Job(tmp_path, keep=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(CheckpointError, match=r"Cannot write to .* Earlier checkpoints are"):
            job.save(3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (job.names(), job.restore()) == (["step-000002"], 2)


def test_all_is_on_the_disk_before_it_is_named_and_before_an_older_one_goes(tmp_path, monkeypatch):
    job, events, rename = Job(tmp_path / "c", keep=1), [], Path.rename
    name_of = lambda descriptor: Path(f"/proc/self/fd/{descriptor}").readlink().name  # noqa: E731
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(name_of(descriptor)))
    monkeypatch.setattr(Path, "rename", lambda a, b: events.append(f"to {b.name}") or rename(a, b))
    job.save(3)
    assert sorted(events[:3]) == sorted(save_load.FILE_NAMES)
    assert events[3:] == [
        *(
            ".checkpoint.json.partial",
            "to checkpoint.json",
            ".saving-step-000003",
            "to step-000003",
        ),
        *("c", "to .removing-step-000002"),
    ]


def test_a_checkpoint_that_another_program_holds_is_removed_later(tmp_path, monkeypatch):
    def refuse(folder):
        raise PermissionError(13, "Access is denied")

    job = Job(tmp_path / "c", keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(retention, "_remove", refuse)
        with pytest.warns(SnugfitWarning, match="000002 is kept for now: Access is denied"):
            job.save(3)
    job.save(4)
    assert job.names() == ["step-000004"]


def test_the_last_few_stay_and_so_does_the_best(tmp_path):
    job = Job(tmp_path, keep=2)
    for step, loss in ((3, 0.5), (4, torch.tensor(0.25)), (5, 0.3), (6, float("nan")), (7, None)):
        job.save(step, loss=loss)
    assert job.names() == ["step-000004", "step-000006", "step-000007"]
    assert (job.restore("best"), job.restore(6), job.restore()) == (4, 6, 7)
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 5\. Its steps are: 4, 6, 7"):
        job.restore(5)


def test_an_earlier_step_is_saved_only_after_going_back(job):
    with pytest.raises(CheckpointError, match="already holds step 2, which would hide step 1"):
        job.save(1)
    job.restore(1)
    job.save(1)
    assert job.names() == ["set-aside-step-000002", "step-000001.1"]


def test_folders_that_are_not_checkpoints_are_never_removed_or_counted(tmp_path):
    job = Job(tmp_path, keep=2)
    for name in ("step-1", "step-000003", "step-000009"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").touch()
    for step in (3, 4):
        job.save(step)
    assert job.names() == ["step-000003", "step-000003.1", "step-000004", "step-000009", "step-1"]


def test_a_step_that_is_saved_again_keeps_its_loss(tmp_path):
    job = Job(tmp_path, keep=1)
    for step, loss in ((3, 0.1), (3, None), (4, 0.5), (5, 0.6)):
        job.save(step, loss=loss)
    assert job.restore("best") == 3


def test_damage_to_the_best_is_named(job):
    best, _ = job.save(3, loss=0.1), job.save(4, loss=0.9)
    os.truncate(best / "checkpoint.json", 9)
    with pytest.warns(SnugfitWarning, match=r"step-000003.*Using step 4"):
        job.restore("best")


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_best_does_not_displace_the_next_best(tmp_path, message):
    job = Job(tmp_path / "checkpoints", keep=2)
    best, *_ = job.save(3, loss=0.5), job.save(4, loss=0.51), job.save(5, loss=0.9)
    DAMAGE[message](best)
    with pytest.warns(SnugfitWarning, match="is now set-aside-step-000003"):
        job.save(6, loss=1)
    job.save(7, loss=1)
    assert job.names() == ["set-aside-step-000003", "step-000004", "step-000006", "step-000007"]
    assert job.restore("best") == 4


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_checkpoints_do_not_count_among_the_latest(job, message):
    job.save(3)
    time.sleep(0.03)
    job.save(4)
    DAMAGE[message](job.folder / "step-000003")
    with pytest.warns(SnugfitWarning, match="is now set-aside-step-000003"):
        job.save(5)
    assert job.names() == ["set-aside-step-000003", "step-000002", "step-000004", "step-000005"]


def test_the_best_is_read_again_though_its_files_look_unchanged(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_settled_stamps", lambda _: [])
    job = Job(tmp_path, keep=2)
    best, *_ = job.save(3, loss=0.5), job.save(4, loss=0.51), job.save(5, loss=0.9)
    zero_16_kib(best / "weights.safetensors")
    with pytest.warns(SnugfitWarning, match="does not match its checksum"):
        job.save(6)
    assert job.restore("best") == 4


def test_a_save_does_not_read_all_that_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(retention, "_TICK_NS", 0)
    monkeypatch.setattr(retention, "_SLOW_TICK_NS", 0)
    job, read, names = Job(tmp_path, keep=5), save_load.read, []
    for step in range(3, 9):
        job.save(step, loss=step)
    monkeypatch.setattr(save_load, "read", lambda folder: names.append(folder.name) or read(folder))
    job.save(9, loss=9)
    assert names == ["step-000008", "step-000003"]


def test_pruning_leaves_what_the_user_put_in_a_checkpoint(tmp_path):
    job = Job(tmp_path, keep=2)
    (job.first / "notes.txt").write_text("mine")
    job.save(3)
    job.save(4)
    assert [path.name for path in job.first.iterdir()] == ["notes.txt"]


def test_a_save_never_destroys_what_it_does_not_know(job):
    with pytest.raises(CheckpointError, match="another model's"):
        Checkpointer(job.folder, nn.Linear(2, 2)).save(3)
    Checkpointer(job.folder, job.model).save(2)
    assert job.names() == ["set-aside-step-000002", "step-000001", "step-000002.1"]


def test_two_cannot_save_at_once(job):
    with filelock.FileLock(job.folder / ".lock"), pytest.raises(CheckpointError, match="Another"):
        job.save(3)


def places(item):
    if isinstance(item, dict | list):
        for key in list(item)[:8] if isinstance(item, dict) else range(min(len(item), 3)):
            yield item, key
            yield from places(item[key])


@pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
@settings(max_examples=100)
@given(st.data(), st.sampled_from([None, -1, 1e99, "x", [], {}, {"tensor": "999"}, {"eval": "1"}]))
def test_any_record_is_restored_or_refused_whole(tmp_path_factory, data, junk):
    job = Job(tmp_path_factory.mktemp("job"))
    shutil.rmtree(job.first)

    def spoil(record):
        spots = [spot for key in list(record)[2:] for spot in ((record, key), *places(record[key]))]
        holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        holder[key] = json.loads(json.dumps(junk))

    rewrite(job.last, spoil)
    try:
        assert job.restore() == 2
    except SnugfitError:
        assert not job.model.bias.any()
        assert len(job.optimizer.state) == 2
