"""The command under torchrun, against the same command alone."""

import json
import re
import signal
from pathlib import Path

import pytest
from commands import invoke, workplace  # noqa: F401
from launching import LAUNCHER, torchrun
from outside import run_measured
from tiny_classifiers import save_encoder
from tiny_hub import save_model, sums, tiny_decoder, write_rows

# The second worker gets a signal after a step, unless it has been restarted.
SIGNALLED = """
import os, sys
from snugfit.cli import app
from snugfit.display import reporter
number, step = int(sys.argv.pop(1)), int(sys.argv.pop(1))
def progress(self, metrics, *rest):
    place = (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], metrics.step)
    if place == ("1", "0", step):
        os.kill(os.getpid(), number)
reporter.ConsoleReporter.progress = progress
app.main()
"""


def train_until(number, step, *arguments, **options):
    Path("signalled.py").write_text(SIGNALLED)
    return torchrun(2, "signalled.py", int(number), step, "train", *arguments, **options)


def lines_of(folder, name="metrics.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def assert_same_course(found, expected):
    for key in ("step", "loss", "tokens", "eval_loss", "eval_accuracy"):
        ours, theirs = ([line.get(key, 0) for line in lines_of(run)] for run in (found, expected))
        assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.fixture
def job(tmp_path):
    save_model(tmp_path / "model")
    write_rows(tmp_path / "sums.jsonl", sums())
    return ("model", "sums.jsonl", "--lr", "1e-2", "--batch-size", "3", "--lora", "2")


def test_a_killed_worker_is_restarted_and_the_run_is_that_of_one(job, tmp_path):
    """13 examples in threes: the second worker has one row of each batch, but none of the last."""
    job = (*job, "--steps", "12", "--accumulate", "2", "--save-every", "5")
    job = (*job, "--eval", "sums.jsonl", "--eval-every", "4")
    finished = train_until(signal.SIGKILL, 7, *job, "--out", "two", restarts=1)
    assert finished.returncode == 0, finished.stderr
    assert "Resuming two from step 5." in finished.stdout
    assert finished.stdout.count("Saved the adapter") == 1
    invoke("train", *job, "--out", "one")
    assert_same_course(tmp_path / "two", tmp_path / "one")
    assert "ok       step-000012" in invoke("verify", "two")


@pytest.mark.slow
def test_an_interrupted_pair_saves_and_one_goes_on_freezing_as_it_would_have(tmp_path):
    save_encoder(tmp_path / "still", hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    job = ("still", "words.csv", "--strategy", "auto", "--batch-size", "7", "--steps", "60")
    job = (*job, "--lr", "1e-4", "--head-lr", "1e-3")
    assert "Reached step 45 of 60" in train_until(signal.SIGINT, 45, *job, "--out", "two").stdout
    assert "the number of workers was 2, and is 1" in invoke("train", *job, "--out", "two")
    invoke("train", *job, "--out", "one")
    assert_same_course(tmp_path / "two", tmp_path / "one")
    ours, theirs = (
        [
            (x["step"], x["change"])
            for x in lines_of(tmp_path / run, "layers.jsonl")
            if "change" in x
        ]
        for run in ("two", "one")
    )
    assert ours == theirs
    assert ours[0][0] < 45


# Each worker puts its own word in place of "a|b".
APART = """
import os, sys
from snugfit.cli import app
for command in sys.argv[1:]:
    rank = int(os.environ["RANK"])
    sys.argv[1:] = [(word.split("|") * 2)[rank] for word in command.split()]
    os.environ["TORCHELASTIC_RESTART_COUNT"] = command
    try:
        app.main()
    except SystemExit as ending:
        assert ending.code == 1
"""


def test_workers_that_disagree_stop_at_the_start_and_name_the_difference(job, tmp_path):
    write_rows(tmp_path / "more.jsonl", sums(14))
    save_model(tmp_path / "wide", tiny_decoder(intermediate_size=40))
    faults = {
        "model sums.jsonl --out a --seed 1|2": "--seed is 1 on worker 0, and 2 on worker 1",
        "model sums.jsonl|more.jsonl --out b": "DATA is 13 examples",
        "model|wide sums.jsonl --out c": "intermediate_size is 32 on worker 0, and 40 on worker 1",
        "model sums.jsonl --out d|e": "Worker 1: e is not the folder that worker 0 writes to",
        "model sums.jsonl --out f --budget 4GiB|90MiB": "Worker 1: A budget of 90 MiB is too small",
    }
    (tmp_path / "apart.py").write_text(APART)
    finished = torchrun(2, "apart.py", *(f"train {command}" for command in faults))
    assert finished.returncode == 0, finished.stderr
    assert [finished.stderr.count(words) for words in faults.values()] == [1] * len(faults)
    assert "Traceback" not in finished.stderr
    assert not any((tmp_path / name).exists() for name in "abcdef")


def test_a_plan_for_workers_divides_the_batch_and_the_state_and_counts_the_link(job):
    def plan(*options):
        return json.loads(invoke("plan", *job[:2], "--full", "--json", *options))

    alone, fast = plan(), plan("--workers", "2")
    slow = plan("--workers", "2", "--bandwidth", "1Mbit")
    assert fast["memory"]["optimizer state"] == pytest.approx(
        alone["memory"]["optimizer state"] / 2, rel=0.05
    )
    assert alone["network_seconds"] == 0 < fast["network_seconds"]
    # At the least, half of the weights go each way, once as gradients and once updated.
    least = alone["memory"]["optimizer state"] / 2 / 125_000
    assert least < slow["network_seconds"] < min(2 * least, slow["step_seconds"])


@pytest.mark.slow
def test_workers_keep_to_the_smallest_budget_that_is_planned_for_them(job, tmp_path):
    save_model(tmp_path / "large", tiny_decoder(hidden_size=512, intermediate_size=4096))
    job = ("large", "sums.jsonl", "--full", "--steps", "3", "--batch-size", "2")
    planned = run_measured("-m", "snugfit", "plan", *job, "--workers", "2", "--json")
    budget_bytes = json.loads(planned.stdout)["minimum_bytes"]
    train = ("-m", "snugfit", "train", *job, "--out", "run", "--budget", budget_bytes)
    finished = run_measured(*LAUNCHER, "--nproc-per-node=2", *train)
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"optimizer state .* on disk", finished.stdout)
    # It is that of the larger worker.
    assert budget_bytes / 2 < finished.peak_bytes <= budget_bytes
