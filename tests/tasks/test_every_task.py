"""What the command gives to every task: a plan, a budget, a quantized base and several workers."""

import json
from pathlib import Path

import pytest
from commands import invoke, workplace  # noqa: F401
from following import evaluated
from launching import torchrun
from tiny_jobs import JOBS

from snugfit import BudgetError

pytestmark = pytest.mark.filterwarnings("ignore::snugfit.SnugfitWarning")
SHORT = ("--steps", "3", "--batch-size", "4", "--lr", "3e-3", "--precision", "float32")


@pytest.fixture(params=JOBS)
def job(request, workplace):  # noqa: F811
    return (*request.param(), *SHORT)


def lines_of(run):
    return [*map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())]


@pytest.mark.slow
def test_a_plan_needs_no_weights(job):
    for folder in ("model", "teacher"):
        Path(folder, "model.safetensors").unlink(missing_ok=True)
    found = json.loads(invoke("plan", *job, "--json"))
    assert found["fits"]
    assert found["job_seconds"] > found["step_seconds"] > 0


def test_too_small_a_budget_is_refused_and_leaves_nothing(job):
    with pytest.raises(BudgetError, match=r"(?s)A budget of 64 MiB .*Try --budget"):
        invoke("train", *job, "--budget", "64MiB", "--out", "run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_run_on_a_quantized_base_is_evaluated_and_merged(job):
    invoke("train", *job, "--quantize", "8", "--holdout", "0", "--eval", job[1], "--out", "run")
    loss = lines_of("run")[-1]["eval_loss"]
    assert evaluated("run", job[1])["loss"] == pytest.approx(loss, abs=1e-4)
    invoke("export", "run", "--format", "merged", "--out", "merged")
    assert evaluated("merged", job[1])["loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.slow
def test_two_workers_have_the_losses_of_one(job):
    arguments = ("train", *job, "--holdout", "0", "--eval", job[1])
    finished = torchrun(2, "-m", "snugfit", *arguments, "--out", "two")
    assert finished.returncode == 0, finished.stderr
    invoke(*arguments, "--out", "one")
    one, two = (
        [*(line["loss"] for line in lines), lines[-1]["eval_loss"]]
        for lines in map(lines_of, ("one", "two"))
    )
    assert two == pytest.approx(one, abs=1e-4)
