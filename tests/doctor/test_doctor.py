"""`snugfit doctor`, and the check before the first job on a machine that is untested."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import invoke, workplace  # noqa: F401
from typer.testing import CliRunner

from snugfit import SnugfitError, system
from snugfit.cli import app
from snugfit.doctor import checks, command_check
from snugfit.doctor.checks import CheckResult, Diagnosis, Setting

JOB = ("train", "encoder", "words.csv", "--steps", "1", "--out", "run")
# Each is a fault in the process that takes the doctor's step.
FAULTS = {
    "wrong kernels": "native.run = lambda *given: given[1] == 3 or run(*given)",
    "a crash": "native.run = lambda *given: os.abort()",
    "no trimming": "system.trim_heap = lambda: None",
    "no discarding": "system.discard_pages = lambda *_: None",
}


def with_fault(name, monkeypatch):
    code = f"import os, runpy; from snugfit import native, system; run = native.run; {FAULTS[name]}"
    code += "\nrunpy.run_module('snugfit.doctor.step_check', run_name='__main__')"
    monkeypatch.setattr(checks, "python", lambda _, *given: [sys.executable, "-c", code, *given])


@pytest.fixture
def asked(monkeypatch):
    """The settings that are checked on an untested machine, where `passes` decides."""

    class Asked(list):
        passes, is_of_budget = staticmethod(lambda setting: True), False

    def check_step(setting):
        found.append(setting)
        check = CheckResult("a step", found.passes(setting), "it is a test", found.is_of_budget)
        return Diagnosis([check], {"device": "CPU", "precision": "bfloat16"})

    found = Asked()
    monkeypatch.setattr(system, "IS_TESTED", False)
    monkeypatch.setattr(checks, "check_step", check_step)
    return found


@pytest.mark.slow
def test_this_machine_passes_and_no_path_of_the_users_is_shown(tmp_path):
    command = [sys.executable, "-m", "snugfit", "doctor", "--json", "--scratch", tmp_path / "own"]
    Path("torch.py").write_text("raise SystemExit('a file of the user')")
    said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = json.loads(said)
    assert (found["ok"], len(found["checks"]), found["machine"]["device"]) == (True, 8, "CPU")
    assert "bit for bit" in found["checks"][-1]["detail"]
    assert "/" not in "".join(found["machine"].values())
    assert not [*(tmp_path / "own").iterdir()]


def test_wrong_results_stop_a_job_and_a_setting_that_passed_is_named(monkeypatch):
    with_fault("wrong kernels", monkeypatch)
    monkeypatch.setattr(system, "IS_TESTED", False)
    with pytest.raises(SnugfitError, match=r"(?s)not started.*gradients' error.*with --exact"):
        invoke(*JOB)
    assert not Path("run").exists()


def test_a_crash_is_a_result(monkeypatch):
    with_fault("a crash", monkeypatch)
    diagnosis = checks.check_step(Setting())
    assert [check.detail for check in diagnosis.failures()] == ["it ended with status -6"]
    assert diagnosis.facts["device"] == "CPU"


@pytest.mark.parametrize("fault", ["no trimming", "no discarding"])
def test_memory_that_is_never_given_back_fails_only_a_job_with_a_budget(fault, monkeypatch):
    with_fault(fault, monkeypatch)
    diagnosis = checks.check_step(Setting())
    assert diagnosis.failures()
    assert not diagnosis.failures(has_budget=False)


def test_a_device_that_is_missing_is_refused_in_the_usual_words():
    with pytest.raises(SnugfitError, match=r"--device mps: PyTorch .* finds no Apple GPU"):
        invoke("doctor", "--device", "mps")


def test_a_pass_is_remembered_until_the_machine_changes(asked, monkeypatch):
    invoke(*JOB)
    invoke("eval", "run", "words.csv", "--budget", "8GiB")
    assert len(asked) == 1
    monkeypatch.setattr(system, "cpu_name", lambda: "another")
    invoke("predict", "run", "aa")
    assert len(asked) == 2


def test_a_tested_machine_is_not_checked_and_nor_is_any_if_the_user_says(asked, monkeypatch):
    invoke(*JOB, "--skip-doctor")
    monkeypatch.setattr(system, "IS_TESTED", True)
    invoke("eval", "run", "words.csv")
    assert not asked


def test_the_setting_that_is_named_lets_the_job_run(asked):
    asked.passes = lambda setting: setting.precision == "float32"
    for _ in range(2):
        with pytest.raises(SnugfitError, match=r"It passes with --precision float32\. Please"):
            invoke(*JOB)
    assert "Saved" in invoke(*JOB, "--precision", "float32")


def test_a_budget_that_cannot_be_kept_stops_only_a_job_that_has_one(asked, monkeypatch):
    asked.passes, asked.is_of_budget = lambda setting: not setting.keeps_preloads, True
    with pytest.raises(SnugfitError, match="It passes with no --budget"):
        invoke(*JOB, "--budget", "8GiB")
    assert "Saved" in invoke(*JOB)
    monkeypatch.setenv("LD_PRELOAD", "own.so")
    with pytest.raises(SnugfitError, match="It passes with LD_PRELOAD unset"):
        invoke(*JOB, "--budget", "8GiB")


def test_a_failure_is_the_doctors_verdict_and_its_status(asked, monkeypatch):
    failed = CheckResult("resuming", False, "another result")
    monkeypatch.setattr(command_check, "check_command", lambda *_: [failed])
    result = CliRunner().invoke(app.app, ["doctor"])
    assert result.exit_code == 1
    assert "FAILED resuming: another result\n\nThis machine FAILS" in result.stdout
