"""Each tracker's own library, with no network, and then its own reader."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from runs import run, settings_in
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import snugfit
from snugfit.training import trackers

LOGGING = """
import json, sys, wandb, trackio
from pathlib import Path
from trackio.sqlite_storage import SQLiteStorage
from snugfit.display.reporter import ConsoleReporter
from snugfit.training.trackers import TrackedRun, Trackers

summaries, finish = [], wandb.Run.finish
def noted(run):
    summaries.append((run.id, run.name, dict(run.summary), run.config["lr"]))
    finish(run)
wandb.Run.finish = noted
for done in (0, 2):
    both = Trackers(["wandb", "trackio"], ConsoleReporter(sys.stdout))
    both.begin(TrackedRun(Path("mine"), "abcdef12", done, {"lr": 0.5}))
    for step in (done + 1, done + 2):
        both.log(step, {"step": step, "loss": 1 / step, "grad_norm": None, "eval_loss": step})
    both.finish()
print(json.dumps([summaries, SQLiteStorage.get_logs("snugfit", "mine-abcd")]))
"""


@pytest.fixture
def job(tmp_path):
    return settings_in(tmp_path)(steps=4, holdout=0.2, eval_every=2, report_to=("tensorboard",))


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "TRACKIO_DIR", "HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def test_tensorboard_has_each_step_once_across_a_resume(job):
    run(replace(job, max_minutes=1e-9))
    metrics, _ = run(job)
    events = EventAccumulator(str(job.out / "tensorboard")).Reload()
    for name in ("loss", "grad_norm", "learning_rate"):
        found = {event.step: event.value for event in events.Scalars(f"train/{name}")}
        assert found == pytest.approx({line["step"]: line[name] for line in metrics})
    assert [event.step for event in events.Scalars("eval/loss")] == [0, 2, 4]


def test_wandb_and_trackio_go_on_with_the_same_run(offline):
    finished = subprocess.run([sys.executable, "-c", LOGGING], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    summaries, logs = json.loads(finished.stdout.splitlines()[-1])
    assert [(key, name, lr) for key, name, _, lr in summaries] == [("abcdef12", "mine", 0.5)] * 2
    wanted = {"train/loss": 0.25, "eval/loss": 4, "train/global_step": 4}
    assert wanted.items() <= summaries[-1][2].items()
    assert [(line["step"], line["eval/loss"]) for line in logs] == [(n, n) for n in (1, 2, 3, 4)]


def test_no_tracker_is_touched_unless_it_is_asked_for(job, monkeypatch):
    for name in ("wandb", "trackio", "tensorboard"):
        monkeypatch.setitem(sys.modules, name, None)
    run(replace(job, report_to=(), steps=1))
    with pytest.raises(snugfit.SnugfitError, match=r"not installed. Run `pip install wandb`"):
        run(replace(job, report_to=("wandb",)))


def test_a_tracker_that_fails_is_given_up_and_the_run_goes_on(job, monkeypatch):
    monkeypatch.setattr(trackers.TensorBoard, "begin", lambda *_: 1 / 0)
    metrics, said = run(job)
    assert (len(metrics), said.count("tensorboard has failed (division by zero)")) == (4, 1)
