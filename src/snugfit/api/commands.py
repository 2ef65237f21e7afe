"""`snugfit.train` and its kin. Each takes its command's options as keywords."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.api import rows
from snugfit.api.process import as_a_command, scratch_for_rows
from snugfit.api.rows import Data
from snugfit.data import hub_datasets
from snugfit.data.dataset_files import HELD_OUT_PARTS, TRAINING_PARTS
from snugfit.display.reporter import ConsoleReporter
from snugfit.errors import UsageError
from snugfit.options import spellings
from snugfit.options.building import options_for
from snugfit.options.export import ExportOptions
from snugfit.options.inference import ConversationOptions, EvalOptions, PredictOptions
from snugfit.options.training import TrainOptions
from snugfit.sizes import parse_rate

if TYPE_CHECKING:
    from snugfit.commands.export import ExportResult
    from snugfit.tasks.chat import Chat
    from snugfit.training.results import TrainResult

Name = str | os.PathLike[str]


def train(
    model: Name | None = None,
    data: Data | None = None,
    *,
    out: Name | None = None,
    config: Name | None = None,
    quiet: bool = False,
    **options: Any,
) -> "TrainResult":
    """Fine-tune a model, as `snugfit train` does. The same call resumes a run.

    Args:
        model: A hub name, or the folder of a model, an adapter or a run.
        data: A path, a data set's name, a list of rows, a `datasets` object or a DataFrame. A list
            of several of those is mixed. `eval` takes one of them too.
        out: A new or empty folder, or that of a run to resume.
        config: A job file or an earlier run, for the options that are not given here.
        quiet: Show nothing.
        options: The command's, with underscores. The budget is for the whole of this process.

    Example:
        run = snugfit.train("HuggingFaceTB/SmolLM2-135M-Instruct", rows, out="run", budget="2GiB")
    """
    with scratch_for_rows(options) as folder:
        chosen = _job("snugfit.train", folder, model, data, config, options | {"out": out})
        if chosen.data is None or chosen.out is None:
            raise UsageError(
                'snugfit.train needs data and a folder, as in (model, rows, out="run"). A run '
                "does not record rows that it was given in memory."
            )
        with as_a_command(chosen, quiet) as reporter:
            from snugfit.commands import train as command
            from snugfit.distributed.torchrun import joined

            with joined(chosen.worker_timeout, chosen.device != "cpu") as workers:
                shown = reporter if workers.is_leader else ConsoleReporter(None)
                return command.train(chosen, shown, workers).result()


def plan(
    model: Name | None = None,
    data: Data | None = None,
    *,
    config: Name | None = None,
    workers: int = 1,
    bandwidth: str = "1Gbit",
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Say what `train` would cost. Returns what `snugfit plan --json` writes, fit or not."""
    if type(workers) is not int or workers < 1:
        raise UsageError(f"workers must be a whole number from 1 up, not {workers!r}.")
    with scratch_for_rows(options) as folder:
        chosen = _job("snugfit.plan", folder, model, data, config, options)
        with as_a_command(chosen, quiet, computes=False) as reporter:
            from snugfit.commands import plan as command
            from snugfit.display import forecasts

            found = command.plan(
                chosen, reporter.say, command.Network(workers, parse_rate(bandwidth))
            )
            reporter.say(forecasts.as_text(found, chosen.verbose))
            return forecasts.as_record(found)


def evaluate(model: Name, data: Data, *, quiet: bool = False, **options: Any) -> dict[str, Any]:
    """Measure a model on data. Returns what `snugfit eval --json` writes: `loss` and the rest."""
    with scratch_for_rows(options) as folder:
        if rows.has_splits(data):
            data = _split(data, options.pop("split", None), HELD_OUT_PARTS)
        given = options | {"model": _named(model), "data": rows.as_path(data, folder / "data")}
        chosen = options_for(EvalOptions, given, "snugfit.evaluate")
        path = chosen.local_data(chosen.data, chosen.split, hub_datasets.HELD_OUT)
        with as_a_command(chosen, quiet) as reporter:
            from snugfit.commands import inference

            found = inference.evaluate(
                replace(chosen, data=path), reporter.say, reporter.evaluating
            )
            return found.record()


def predict(
    model: Name, inputs: Data | None = None, *, quiet: bool = False, **options: Any
) -> list[dict[str, Any]]:
    """Give each input's answer, label or the like, as `snugfit predict --json` writes them.

    `inputs` is a text or a path, a list of those, or rows as for `train`.
    """
    with scratch_for_rows(options) as folder:
        is_texts = isinstance(inputs, list | tuple) and all(map(rows.is_path, inputs))
        if inputs is None or rows.is_path(inputs) or is_texts:
            texts: Iterable[Any] = [inputs] if rows.is_path(inputs) else inputs or ()  # type: ignore[assignment]
            options["inputs"] = tuple(map(os.fspath, texts))
        else:
            options["file"] = rows.as_path(inputs, folder / "inputs")
        chosen = options_for(PredictOptions, options | {"model": _named(model)}, "snugfit.predict")
        if not (chosen.inputs or chosen.file):
            raise UsageError("There is nothing to answer. Give some inputs, or a file.")
        if "-" in chosen.inputs:
            raise UsageError('An input of "-" stands for the standard input. Give it in a row.')
        with as_a_command(chosen, quiet) as reporter:
            from snugfit.commands import inference

            reporter.working("Predicting")
            return [prediction.record() for prediction in inference.predict(chosen, reporter.say)]


def chat(model: Name, *, quiet: bool = False, **options: Any) -> "Chat":
    """Open a conversation, as `snugfit chat` does. Call the result with each message.

    Example:
        print(snugfit.chat("run", system="Be brief.")("What is 12 times 12?"))
    """
    chosen = options_for(ConversationOptions, options | {"model": _named(model)}, "snugfit.chat")
    with as_a_command(chosen, quiet) as reporter:
        from snugfit.commands import inference

        return inference.chat(chosen, reporter.say)


def export(run: Name, *, quiet: bool = False, **options: Any) -> "ExportResult":
    """Write a result to the folder `out`, or `push` it to the hub, as `snugfit export` does."""
    chosen = options_for(ExportOptions, options | {"model": _named(run)}, "snugfit.export")
    with as_a_command(None, quiet) as reporter:
        from snugfit.commands import export as command

        return command.export(chosen, reporter.say)


def _named(model: object) -> Any:
    if model is not None and not rows.is_path(model):
        raise UsageError(
            f"The model must be a name or a folder, and not a {type(model).__name__}. Save it with "
            "save_pretrained, or train it as it is with snugfit.TrainStep or snugfit.set_budget."
        )
    return model


def _split(data: Any, asked: str | None, usual: Iterable[str]) -> Any:
    if (found := rows.split_of(data, [asked] if asked else usual)) is None:
        raise UsageError(f"The data's splits are {', '.join(data)}. Give one, as in data[NAME].")
    return found


def _job(
    where: str,
    folder: Path,
    model: object,
    data: Any,
    config: Name | None,
    given: Mapping[str, Any],
) -> TrainOptions:
    """The job's options, with the data that was given in memory written to the folder."""
    given = {spellings.meant(name, ["eval"]) or name: value for name, value in given.items()}
    data = given.pop("train_dataset", None) if data is None else data
    sources = [] if data is None else rows.sources_in(data)
    if any(map(rows.has_splits, sources)):
        split, held = given.pop("split", None), given.pop("eval_split", None)
        if held or not ({"eval", "holdout"} & given.keys() or sources[1:]):
            first = next(filter(rows.has_splits, sources))
            given["eval"] = (
                _split(first, held, ()) if held else rows.split_of(first, HELD_OUT_PARTS)
            )
        sources = [_split(s, split, TRAINING_PARTS) if rows.has_splits(s) else s for s in sources]
    in_memory = {"data"} if not all(map(rows.is_path, sources)) else set()
    if given.get("eval") is not None and not rows.is_path(given["eval"]):
        given["eval"] = rows.as_path(given["eval"], folder / "eval")
        in_memory.add("eval")
    names = [f"data-{number}" for number in range(1, len(sources) + 1)] if sources[1:] else ["data"]
    paths = [rows.as_path(own, folder / name) for own, name in zip(sources, names, strict=False)]
    given |= {"model": _named(model), "data": paths or None}
    chosen = options_for(TrainOptions, given, where, config).with_local_data()
    # Those files will be gone, so the run's record does not offer them as a job file's.
    lasting = {name: value for name, value in chosen.given().items() if name not in in_memory}
    return replace(chosen, as_given=lasting)
