"""The commands that try a model: eval and predict."""

import json
import math
import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli import libraries
from snugfit.cli.options import (
    DATA_HELP,
    DatasetConfig,
    Json,
    Model,
    located,
    opening_options,
    option,
    trial_settings,
    with_options_of,
)
from snugfit.data import hub_datasets
from snugfit.data.dataset_files import check_data
from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.names import TaskName, spoken
from snugfit.sizes import counted, format_size
from snugfit.training import settings as defaults

if TYPE_CHECKING:
    from snugfit.training.classifying import Verdict
    from snugfit.training.evaluation import Evaluation

_CONFUSIONS_SHOWN, _THRESHOLD = 3, 0.5


@with_options_of(opening_options, trial_settings)
def evaluate(
    model: Model,
    data: Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")],
    as_json: Json = False,
    max_length: Annotated[
        int | None,
        option(
            "Longer rows are cut to this many tokens.",
            default="the run's, or as for train",
            least=2,
        ),
    ] = None,
    limit: Annotated[
        int | None, option("Use only so many examples.", default="all", least=1)
    ] = None,
    dataset_config: DatasetConfig = None,
    split: Annotated[
        str | None, option("The data set's part.", default="validation or test", metavar="NAME")
    ] = None,
    **options: Any,
) -> None:
    """Measure a model's loss, and its perplexity, accuracy or error."""
    trial = trial_settings(model, **options)
    check_data(data := located(data, dataset_config, split, hub_datasets.HELD_OUT), trial.reading)

    with libraries.loading():
        from snugfit.cli.console import ConsoleReporter
        from snugfit.training import classifying, trials

    with closing(ConsoleReporter(sys.stderr if as_json else sys.stdout)) as reporter:
        libraries.show_warnings(reporter.say)
        subject, shown = trials.Subject.of(trial, reporter.say), (reporter.say, reporter.evaluating)
        measure = classifying.evaluate if subject.task.labels else trials.evaluate
        found = measure(subject, data, max_length, limit, *shown)
    _show_evaluation(found, subject.device.high_water_bytes(), as_json)
    if not math.isfinite(found.loss):
        raise UsageError(f"The loss is {found.loss}. Check the model's weights and --precision.")


def _show_evaluation(found: "Evaluation", peak_bytes: int, as_json: bool) -> None:
    classifies = bool(found.figures)
    if as_json:
        figures = {"loss": found.loss, **(found.figures or {"perplexity": found.perplexity})}
        record: dict[str, Any] = {k: x if math.isfinite(x) else None for k, x in figures.items()}
        record |= {"examples": found.examples, "peak_bytes": peak_bytes}
        record |= {} if classifies else {"tokens": found.tokens}
        record |= {"confusions": found.confusions(len(found.outcomes))} if found.outcomes else {}
        print(json.dumps(record))
        return
    print(
        f"Loss {found.loss:.4f}, {found.quality()}, over "
        f"{counted(found.tokens, 'example' if classifies else 'token')}, at a peak of "
        f"{format_size(peak_bytes)}."
    )
    for mistake in found.confusions(_CONFUSIONS_SHOWN):
        print("  {count} of {examples} {true!r} were taken for {predicted!r}.".format(**mistake))


def _refuse_unsuited(task: TaskName, **options: object) -> None:
    if given := [name for name, setting in options.items() if setting is not None]:
        option_name = given[0].replace("_", "-")
        raise UsageError(f"This model is for {spoken(task)}, so it takes no --{option_name}.")


def _show_verdict(
    verdict: "Verdict", task: TaskName, as_json: bool, top_k: int | None, threshold: float
) -> None:
    (line, share), top = verdict.ranking[0], verdict.ranking[: top_k or 0]
    record: dict[str, Any] = {"label": line, "probability": share}
    if task == "regression":
        line, record = f"{share:.6g}", {"value": share}
    elif task == "multi-label-classification":
        chosen = {name: part for name, part in verdict.ranking if part >= threshold}
        line, record = ", ".join(chosen), {"labels": [*chosen], "probabilities": [*chosen.values()]}
    if as_json:
        record = {"input": verdict.given} | record | ({"top": dict(top)} if top else {})
        print(json.dumps(record), flush=True)
        return
    cells = [f"{name} ({part:.1%})" for name, part in top] or [line]
    if verdict.is_found:
        cells.append(str(verdict.given))
    print(*map(escaped, cells), sep="\t", flush=True)


@with_options_of(opening_options, trial_settings)
def predict(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Prompts, texts, or images and folders of them. - is all of the standard input; "
            "with none, each of its lines is one.",
            metavar="[INPUT]...",
        ),
    ] = None,
    file: Annotated[
        Path | None, option("An input on each line, or rows as for train.", metavar="FILE")
    ] = None,
    as_json: Annotated[bool, option("Write a line of JSON for each answer.", "--json")] = False,
    max_new_tokens: Annotated[
        int, option("The longest answer.", "--max-new-tokens", "--max-tokens", least=1)
    ] = defaults.NEW_TOKENS,
    temperature: Annotated[float, option("0 takes the likeliest token.", least=0)] = 0.0,
    top_p: Annotated[float, option("Sample from the likeliest, up to this share.")] = 1.0,
    top_k: Annotated[
        int | None, option("Sample from so many tokens, or show so many labels.", least=1)
    ] = None,
    seed: Annotated[int | None, option("For sampling.", default="random", least=0)] = None,
    system: Annotated[str | None, option("A system prompt.", metavar="TEXT")] = None,
    chat: Annotated[
        bool | None,
        option(
            "Use the chat template, or continue the text.", "--chat/--raw", default="as trained"
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        option("For several labels: the least probability of each.", default=_THRESHOLD),
    ] = None,
    pair: Annotated[
        str | None, option("The second text, for a classifier of pairs.", metavar="TEXT")
    ] = None,
    **options: Any,
) -> None:
    """Give each input's label or number, or generate an answer to it."""
    from snugfit.data.prompts import is_piped

    trial = trial_settings(model, **options)
    if not (0 < top_p <= 1 and math.isfinite(temperature) and (seed or 0) < 2**63):
        raise UsageError(
            "--top-p must be above 0 and at most 1, --temperature finite, and --seed below 2^63."
        )
    if threshold is not None and not 0 <= threshold <= 1:
        raise UsageError(f"--threshold must be from 0 to 1, not {threshold}.")
    if not (inputs or file or is_piped()):
        raise UsageError("There is nothing to answer. Give a prompt, or --file, or pipe some in.")

    with libraries.loading():
        from snugfit.models.generation.causal import Sampling
        from snugfit.training import classifying, trials

    libraries.show_warnings(libraries.say_aside)
    subject = trials.Subject.of(trial, libraries.say_aside)
    task, least = subject.task.name, _THRESHOLD if threshold is None else threshold
    _refuse_unsuited(
        task,
        threshold=None if task == "multi-label-classification" else threshold,
        top_k=top_k if task == "regression" else None,
        chat=None if task == "generation" else chat,
    )
    if subject.task.labels:
        _refuse_unsuited(task, temperature=temperature or None, system=system)
        for verdict in classifying.classify(subject, inputs or [], file, pair, libraries.say_aside):
            _show_verdict(verdict, task, as_json, top_k, least)
        return
    _refuse_unsuited(task, pair=pair)
    if not temperature and (top_k or top_p < 1):
        libraries.say_aside("Warning: --top-k and --top-p have no effect without a --temperature.")
    request = trials.Request(
        inputs or [],
        file,
        max_new_tokens,
        Sampling(temperature, top_k, top_p),
        seed,
        system,
        chat,
    )
    for number, (prompt, answer) in enumerate(
        trials.predict(subject, request, libraries.say_aside)
    ):
        if as_json:
            record = {"input": prompt.text, "output": "".join(answer)}
            print(
                json.dumps(record | {"tokens": answer.token_count, "cut": answer.is_cut}),
                flush=True,
            )
            continue
        print(end="\n" * bool(number))
        for piece in answer:
            shown = escaped(piece, keep="\n\t") if sys.stdout.isatty() else piece
            print(shown, end="", flush=True)
        print(flush=True)
        if answer.is_cut:
            limit = (
                "--max-new-tokens" if answer.token_count == max_new_tokens else "the model's limit"
            )
            libraries.say_aside(
                f"[Cut short at {counted(answer.token_count, 'token')}, by {limit}.]"
            )
