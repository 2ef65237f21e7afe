"""--config, and the spellings that other tools use."""

import json
from pathlib import Path

import pytest
from commands import invoke, workplace  # noqa: F401
from typer.testing import CliRunner

from snugfit import SnugfitError
from snugfit.cli import app
from snugfit.options import spellings
from snugfit.options.building import options_for
from snugfit.options.declaration import declarations
from snugfit.options.inference import PredictOptions
from snugfit.options.training import TrainOptions

FIXTURES = Path(__file__).parents[1] / "fixtures"
JOB = """
model_name_or_path: encoder   # as TRL has it
data: [a.csv, b.csv]
learning-rate: 2e-4
steps: 010
labels: [no, 1.10, "a, b"]
lora_targets: query,value
template_option: {enable_thinking: false}
use_dora: yes
max_length:
"""


def read(text, encoding="utf-8", name="job.yaml", **given):
    Path(name).write_text(text, encoding=encoding)
    return options_for(TrainOptions, given, "the test", name)


@pytest.fixture
def typed(monkeypatch):
    """Gives the options that `train` makes of its arguments."""

    def options(*arguments):
        def stop(self):
            raise LookupError(self)

        monkeypatch.setattr(TrainOptions, "with_local_data", stop)
        with pytest.raises(LookupError) as caught:
            invoke("train", *arguments)
        return caught.value.args[0]

    return options


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_mean_what_they_would_as_flags(encoding):
    assert read(JOB.replace("\n", "\r\n"), encoding) == TrainOptions(
        model="encoder",
        data=Path("a.csv"),
        more_data=(Path("b.csv"),),
        lr=2e-4,
        steps=10,
        labels=("no", "1.10", "a, b"),
        lora_targets=("query", "value"),
        template_option=("enable_thinking=false",),
        dora=True,
    )


def test_flags_go_on_top_even_at_their_defaults_and_replace_their_rivals(typed):
    read("model: m\ndata: d\nout: o\nseed: 3\nsteps: 5\nlora: 4\ncache: false\nlr: 1")
    found = typed("--config", "job.yaml", "other", "--seed", "0", "--epochs", "2", "--full")
    paths = {"data": Path("d"), "out": Path("o")}
    assert found == TrainOptions(model="other", epochs=2, full=True, cache=False, lr=1, **paths)


def test_the_flags_of_trl_are_understood_and_values_are_left_alone(typed):
    found = typed(
        *("--dataset_name", "d", "--model_name_or_path=m", "--output_dir=o", "--lora_r", "4"),
        *("--num_train_epochs", "2", "--use_dora", "True", "--packing", "false", "--max_steps=-1"),
        *("--lora_target_modules", "a", "b", "--report_to", "none"),
        *("--optim", "adamw_8bit", "--text_field", "--lora_r"),
    )
    options = {"epochs": 2, "dora": True, "lora": 4, "optimizer": "adamw-8bit"}
    options["lora_targets"] = ("a", "b")
    assert found == TrainOptions(
        model="m", data=Path("d"), out=Path("o"), text_field="--lora_r", **options
    )
    result = CliRunner().invoke(app.app, ["train", "m", "d", "--gradient_checkpointing"])
    assert (result.exit_code, "whatever it must to fit. Give --budget" in result.output) == (
        2,
        True,
    )


@pytest.mark.parametrize("flags", [["--no-dora"], ["--dora=no"], ["--dora", "false"]])
def test_a_switch_in_the_file_can_be_turned_off(typed, flags):
    assert read("model: m\ndata: d\nout: o\ndora: true").dora
    assert not typed("--config", "job.yaml", *flags).dora


def test_a_stray_word_is_not_fetched_as_a_data_set():
    with pytest.raises(SnugfitError, match=r"value does not exist.*commas and no spaces"):
        invoke("preview", "encoder", "words.csv", "--lora-targets", "query", "value")


def test_every_synonym_is_of_an_option():
    names = {name for kind in (TrainOptions, PredictOptions) for name, _, _ in declarations(kind)}
    assert {*spellings.SYNONYMS.values()} <= {*names, "model", "data", "out"}
    assert names.isdisjoint(spellings.SYNONYMS)


def test_a_runs_own_options_make_the_same_run_again():
    invoke("train", "encoder", "words.csv", "--out", "run", "--epochs", "1", "--freeze", "layer.0")
    invoke("train", "--config", "run", "--out", "again")
    files = (Path(name, "adapter_model.safetensors") for name in ("run", "again"))
    assert len({*map(Path.read_bytes, files)}) == 1
    assert options_for(TrainOptions, {}, "", "run/run.json").steps is None


@pytest.mark.parametrize(
    "run", ["run-format-1", "checkpoint-format-1/run", "classifier-format-1/run"]
)
def test_a_run_of_the_release_gives_its_settings(run):
    settings = json.loads((FIXTURES / run / "run.json").read_text())["settings"]
    found = options_for(TrainOptions, {}, "", FIXTURES / run)
    assert (found.model, found.lr, found.steps) == tuple(
        map(settings.get, ("model", "lr", "steps"))
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "lerning_rate: 1",
            "job.yaml: there is no option 'lerning_rate'. Did you mean 'learning_rate'",
        ),
        ("bugdet: 1GiB", "Did you mean 'budget'"),
        ("load_in_4bit: true", "Give --quantize 4"),
        ("lr: 1\nlr: 2", "gives 'lr' twice"),
        ("lr: 1\nlearning_rate: 2", "gives 'lr' twice, once as 'learning_rate'"),
        ("lr: fast", "job.yaml: lr must be a number, not 'fast'"),
        ("steps: 1.5", "steps must be a whole number"),
        ("lr: [1]", "must be a number, not a list"),
        ("full: maybe", "must be true or false"),
        ("optimizer: lion", "must be one of adamw, adamw-8bit"),
        ("lr: 1\n\tsteps: 2", "Cannot read job.yaml, line 2"),
        ("- lr", "must have an option on each line"),
        ("", "must have an option on each line"),
        ("lr: 1", "No model is given"),
        ("model: m\nlr: -1", "--lr must be above 0"),
        ("model: !!python/object/apply:os.getcwd []", "model must be text"),
    ],
)
def test_a_fault_in_the_file_is_named(text, message):
    with pytest.raises(SnugfitError, match=message):
        read(text)


def test_what_neither_the_file_nor_the_flags_give_is_missing():
    Path("job.json").write_text('{"model": "encoder", "data": "words.csv"}')
    result = CliRunner().invoke(app.app, ["train", "--config", "job.json"])
    assert (result.exit_code, "Missing option '--out'" in result.output) == (2, True)
