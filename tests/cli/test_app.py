"""The command itself, in a process of its own."""

import os
import pty
import re
import signal
import subprocess
import sys
import termios

import pytest
import typer
from outside import run_measured
from runs import run, settings_in
from tiny_hub import save_model, sums, tiny_decoder, write_rows
from typer.testing import CliRunner

import snugfit
from snugfit import SnugfitError
from snugfit.cli import app
from snugfit.cli.flags import options_from
from snugfit.display import libraries
from snugfit.options.inference import PredictOptions
from snugfit.options.training import TrainOptions
from snugfit.tasks.registry import task_named

COMMAND = [sys.executable, "-m", "snugfit", "train"]
JOB = ["model", "sums.jsonl", "--out", "run"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    save_model(tmp_path / "model")
    write_rows(tmp_path / "sums.jsonl", sums())


def refusal(*arguments, **options):
    finished = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, **options)
    assert finished.returncode == 1
    assert finished.stderr.startswith("Error: ")
    assert "Traceback" not in finished.stderr
    return finished.stderr


def refusal_here(*arguments):
    """Without the seconds that a new process takes to import."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "quieten", lambda: None)
        error = CliRunner().invoke(app.app, ["train", *arguments]).exception
    assert isinstance(error, SnugfitError)
    return str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="the meter is tested on Linux")
@pytest.mark.parametrize(
    "options",
    [
        ["--eval", "sums.jsonl"],
        pytest.param(["--full", "--accumulate", "2"], marks=pytest.mark.slow),
    ],
)
def test_the_budget_that_a_refusal_names_holds_through_loading_training_and_saving(
    tmp_path, options
):
    save_model(tmp_path / "model", tiny_decoder(vocab_size=100_000).bfloat16())
    job = [*JOB, "--steps", "6", "--save-every", "3", *options]
    budget = re.search(r"Try --budget (\d+)MiB", refusal(*job, "--budget", "100MiB"))[1]
    assert not (tmp_path / "run").exists()

    finished = run_measured(*COMMAND[1:], *job, "--budget", f"{budget}MiB")

    assert (finished.returncode, finished.stderr) == (0, "")
    assert 0.9 * int(budget) < finished.peak_bytes / 2**20 <= int(budget)
    assert re.search(
        rf"step 6/6  loss [\d.]+  [\d.]+ s  \d+ tokens/s  \d+/{budget} MiB", finished.stdout
    )
    assert "\x1b" not in finished.stdout
    assert list((tmp_path / "run").glob("*model.safetensors"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["model", "absent.jsonl", "--out", "run"], "absent.jsonl does not exist"),
        (["./absent", *JOB[1:]], "folder absent does not exist"),
        ([*JOB, "--budget", "2gigs"], "unknown unit, 'gigs'"),
        ([*JOB[:3], "sums.jsonl/run"], "is a file, not a folder"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, arguments, message):
    assert message in refusal_here(*arguments)
    assert not (tmp_path / "run").exists()


def test_a_name_that_the_hub_does_not_have_gets_one_message(tmp_path):
    assert "Cannot open the configuration of nobody/absent" in refusal("nobody/absent", *JOB[1:])
    assert not (tmp_path / "run").exists()


def test_a_malformed_line_is_given_by_number(tmp_path):
    with (tmp_path / "sums.jsonl").open("a") as file:
        file.write("{oops}\n")
    assert "sums.jsonl, line 14" in refusal_here(*JOB)


def test_a_folder_that_holds_something_is_never_overwritten(tmp_path):
    before = {path: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    assert "already holds other files" in refusal(*JOB[:3], "model")
    assert {path: path.read_bytes() for path in (tmp_path / "model").iterdir()} == before


def test_another_programs_run_is_not_taken_for_one(tmp_path):
    (tmp_path / "run/checkpoints").mkdir(parents=True)
    (tmp_path / "run/run.json").write_text('{"theirs": 1}')
    assert "already holds other files" in refusal_here(*JOB)


def test_where_a_checkpoint_has_no_room_the_weights_alone_are_saved(tmp_path):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = refusal_here(*JOB, "--steps", "1", "--full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "run/checkpoints: File too large" in message
    assert [path.name for path in (tmp_path / "run").rglob("*.safetensors")] == [
        "model.safetensors"
    ]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_what_it_has(tmp_path, ending):
    with subprocess.Popen(
        [*COMMAND, *JOB, "--steps", "100000"],
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(ending, signal.SIG_DFL),
    ) as process:
        next(line for line in process.stdout if line.startswith("step"))
        process.send_signal(ending)
        assert "Saved the adapter" in process.stdout.read()
    assert process.returncode == 128 + ending
    assert (tmp_path / "run/adapter_model.safetensors").exists()
    assert list((tmp_path / "run/checkpoints").glob("step-*"))


def test_a_terminal_gets_a_progress_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    environment = os.environ | {"PYTHONUTF8": "1"}
    with subprocess.Popen(
        [*COMMAND, *JOB, "--steps", "3", "--eval", "sums.jsonl"], stdout=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        while b"from_pretrained" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"step 3/3  loss [\d.]+ \|█+\|", shown.decode(errors="ignore"))
    assert b"evaluating 13/13" in shown


def test_without_plotly_a_run_ends_well_and_says_why_it_has_no_report(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    _, said = run(settings_in(tmp_path)(steps=1))
    assert "no report. The report's charts need plotly, which is not installed." in said
    assert [*(tmp_path / "run").glob("*report*")] == []


def test_only_a_repeatable_flag_adds_up():
    train = typer.main.get_command(app.app).commands["train"]
    flags = ["--lora-targets=a", "--lora-targets=b, c", "--freeze=a,b", "--freeze=c"]
    context = train.make_context("train", flags)
    options = options_from(TrainOptions, context.params | {"context": context}, model="m")
    assert (options.lora_targets, options.freeze) == (("b", "c"), ("a", "b", "c"))
    repeatable = {parameter.name for parameter in train.params if parameter.multiple}
    assert repeatable == {"freeze", "omit", "template_option", "report_to"}


def test_an_option_of_another_task_is_refused_even_if_it_is_zero():
    task = task_named("generation")
    task.check_options(TrainOptions(model="m", holdout=0))
    with pytest.raises(snugfit.SnugfitError, match="--threshold has no meaning in generation"):
        task.check_options(PredictOptions(model="m", threshold=0))
