"""`snugfit plan` and `snugfit summary`. Only what is measured needs a process of its own."""

import json
import sys

import pytest
import torch
import transformers
from outside import run_measured
from runs import prepare
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from typer.testing import CliRunner

import snugfit
from snugfit import BudgetError, SnugfitError
from snugfit.cli import app
from snugfit.display import libraries
from snugfit.options.training import TrainOptions
from snugfit.sizes import GIB, MIB
from snugfit.training.job_duration import steps_seconds

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(libraries, "quieten", lambda: None)
    write_rows(tmp_path / "sums.jsonl", sums())


def invoke(*arguments):
    return CliRunner().invoke(app.app, arguments, catch_exceptions=False).stdout


def measured(*arguments):
    finished = run_measured("-m", "snugfit", *arguments)
    assert finished.returncode == 0, finished.stderr
    return finished


@linux_only
@pytest.mark.slow
def test_the_minimum_that_plan_reports_runs_in_shorter_rows_at_the_predicted_peak(tmp_path):
    sizes = {"intermediate_size": 20_000, "num_hidden_layers": 3}
    save_model(tmp_path / "model", tiny_decoder(**sizes))
    job = ["model", "sums.jsonl", "--full", "--batch-size", "13", "--steps", "2"]
    minimum = json.loads(measured("plan", *job, "--json").stdout)["minimum_bytes"]
    forecast = json.loads(measured("plan", *job, "--json", "--budget", minimum).stdout)
    trained = measured("train", *job, "--out", "run", "--budget", minimum)
    assert 0.9 * minimum <= trained.peak_bytes <= minimum
    assert forecast["peak_bytes"] == pytest.approx(trained.peak_bytes, rel=0.05)
    assert forecast["micro_batches"] > 1
    assert forecast["written_bytes"] > 0
    assert "an update runs as rows of up to" in trained.stdout


@linux_only
@pytest.mark.slow
def test_a_summary_of_70_billion_parameters_needs_only_their_configuration(tmp_path):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    transformers.LlamaConfig(**sizes, **heads, dtype="bfloat16").save_pretrained(tmp_path / "large")
    finished = measured("summary", "large/config.json", "--json")
    summary = json.loads(finished.stdout)
    assert (summary["total_params"], summary["actual_bytes"]) == (68_976_648_192, 137_953_296_384)
    # Importing a build for CUDA takes that much more.
    assert finished.peak_bytes < (600 + 300 * bool(torch.version.cuda)) * MIB


def test_a_configuration_alone_is_planned_as_the_whole_model_is(tmp_path):
    save_model(tmp_path / "model", tiny_decoder(num_hidden_layers=3).bfloat16())
    whole = json.loads(invoke("plan", "model", "--json"))
    for path in (tmp_path / "model").iterdir():
        if path.name != "config.json":
            path.unlink()
    alone = json.loads(invoke("plan", "model", "--json"))
    assert alone["read_bytes"] == whole["read_bytes"] > 0
    assert alone["step_seconds"] == whole["step_seconds"]
    assert sum(alone["memory"].values()) == alone["peak_bytes"]
    budgets, seconds = zip(*(point.values() for point in alone["curve"]), strict=True)
    assert (sorted(budgets), sorted(seconds, reverse=True)) == (list(budgets), list(seconds))
    assert alone["job_seconds"] is None
    options = {other["option"] for other in alone["alternatives"]}
    assert options == {"--precision bfloat16", "--max-length 64"}


def test_a_plan_for_people_has_the_memory_a_chart_and_advice(tmp_path):
    save_model(tmp_path / "model")
    shown = invoke("plan", "model", "sums.jsonl", "--budget", str(64 * GIB), "--accumulate", "2")
    parts = ["activations and gradients", "The smallest budget is", "####", "--max-length 32"]
    parts += ["writes nothing", "2 steps will take"]
    assert [part for part in parts if part not in shown] == []


def test_a_plan_that_does_not_fit_is_shown_and_fails(tmp_path):
    save_model(tmp_path / "model")
    result = CliRunner().invoke(
        app.app, ["plan", "model", "--budget", "50MiB", "--exact", "--json"]
    )
    record = json.loads(result.stdout)
    assert isinstance(result.exception, BudgetError)
    assert (record["fits"], record["minimum_bytes"]) == (False, result.exception.minimum_bytes)


def test_a_summary_shows_an_adapter_and_a_batch(tmp_path):
    save_model(tmp_path / "model")
    shown = invoke(
        "summary", "model", "--lora", "2", "--lora-targets", "q_proj", "--batch-size", "3"
    )
    assert "192 are trainable" in shown
    assert "3x128x257" in shown
    with pytest.raises(SnugfitError, match="Use at most 128"):
        invoke("summary", "model", "--max-length", "129")


def test_a_jobs_time_follows_its_own_rows_and_not_the_longest(tmp_path):
    save_model(tmp_path / "model")
    short = [{"question": "1?", "answer": "2"}] * 199
    write_rows(tmp_path / "rows.jsonl", [*short, {"question": "1?", "answer": "2" * 90}])
    job = prepare(TrainOptions(model="model", data=tmp_path / "rows.jsonl", out=None), print)
    planner = snugfit.MemoryOptimizer(snugfit.MemoryOptimizationConfig(page=False))
    plan = planner.optimize(snugfit.capture(job.model, job.blank_batch(), job.loss_function())).plan
    assert 0.1 < steps_seconds(job, plan) / (job.steps * plan.step_seconds) < 0.8


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gpt_oss", {"num_local_experts": 4}, "its attention has a sink"),
        ("jetmoe", {"kv_channels": 12, "num_attention_heads": 4}, "The examples are padded"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*run eagerly")
def test_a_plan_knows_without_weights_what_is_padded_or_eager(tmp_path, kind, changes, reason):
    save_model(tmp_path / "model", tiny_decoder(kind, **changes))
    shown = invoke("plan", "model", "sums.jsonl")
    assert reason in shown
    assert "4 steps will take" in shown
