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
    AnswerField,
    Json,
    LabelField,
    Model,
    PairField,
    PromptField,
    TextField,
    option,
    trial_settings,
    with_options_of,
)
from snugfit.data.files import check_data
from snugfit.errors import UsageError
from snugfit.sizes import counted, format_size
from snugfit.training import settings as defaults

if TYPE_CHECKING:
    from snugfit.training.classifying import Verdict
    from snugfit.training.evaluation import Evaluation

_CONFUSIONS_SHOWN = 3


@with_options_of(trial_settings)
def evaluate(
    model: Model,
    data: Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")],
    as_json: Json = False,
    max_length: Annotated[
        int | None,
        option(
            "Longer rows are cut to this many tokens.",
            default=f"the run's, or {defaults.MAX_LENGTH}",
            least=2,
        ),
    ] = None,
    limit: Annotated[
        int | None, option("Use only so many examples.", default="all", least=1)
    ] = None,
    prompt_field: PromptField = None,
    answer_field: AnswerField = None,
    text_field: TextField = None,
    pair_field: PairField = None,
    label_field: LabelField = None,
    **options: Any,
) -> None:
    """Measure a model's loss, and its perplexity or accuracy."""
    trial = trial_settings(model, **options)
    check_data(data)

    libraries.quieten()
    from snugfit.cli.console import ConsoleReporter
    from snugfit.data.columns import Columns
    from snugfit.runtime import system
    from snugfit.training import classifying, trials

    with closing(ConsoleReporter(sys.stderr if as_json else sys.stdout)) as reporter:
        libraries.show_warnings(reporter.say)
        subject, shown = trials.Subject.of(trial, reporter.say), (reporter.say, reporter.evaluating)
        if subject.task.labels:
            _refuse_unsuited(True, prompt_field=prompt_field, answer_field=answer_field)
            columns = Columns(text_field, pair_field, label_field)
            found = classifying.evaluate(subject, data, max_length, limit, columns, *shown)
        else:
            _refuse_unsuited(
                False, text_field=text_field, pair_field=pair_field, label_field=label_field
            )
            fields = prompt_field, answer_field
            found = trials.evaluate(subject, data, max_length, limit, fields, *shown)
    _show_evaluation(found, system.high_water_bytes(), as_json)
    if not math.isfinite(found.loss):
        raise UsageError(f"The loss is {found.loss}. Check the model's weights and --precision.")


def _show_evaluation(found: "Evaluation", peak_bytes: int, as_json: bool) -> None:
    classifies = found.accuracy is not None
    if as_json:
        record: dict[str, Any] = {"loss": found.loss}
        record |= {"accuracy": found.accuracy} if classifies else {"perplexity": found.perplexity}
        record = {name: x if math.isfinite(x) else None for name, x in record.items()}
        record |= {"examples": found.examples, "peak_bytes": peak_bytes}
        confusions = found.confusions(len(found.outcomes))
        record |= {"confusions": confusions} if classifies else {"tokens": found.tokens}
        print(json.dumps(record))
        return
    print(
        f"Loss {found.loss:.4f}, {found.quality()}, over "
        f"{counted(found.tokens, 'example' if classifies else 'token')}, at a peak of "
        f"{format_size(peak_bytes)}."
    )
    for mistake in found.confusions(_CONFUSIONS_SHOWN):
        print("  {count} of {examples} {true!r} were taken for {predicted!r}.".format(**mistake))


def _refuse_unsuited(classifies: bool, **options: object) -> None:
    if given := [name for name, setting in options.items() if setting is not None]:
        kind = "classifies" if classifies else "writes text"
        raise UsageError(f"This model {kind}, so it takes no --{given[0].replace('_', '-')}.")


def _show_verdict(verdict: "Verdict", as_json: bool, with_shares: bool) -> None:
    (label, share), *_ = verdict.ranking
    if as_json:
        record = {"input": verdict.given, "label": label, "probability": share}
        line = json.dumps(record | ({"top": dict(verdict.ranking)} if with_shares else {}))
    elif with_shares:
        line = "\t".join(f"{name} ({part:.1%})" for name, part in verdict.ranking)
    else:
        line = label
    print(line, *[verdict.given] * (verdict.is_found and not as_json), sep="\t", flush=True)


@with_options_of(trial_settings)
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
    prompt_field: PromptField = None,
    pair: Annotated[
        str | None, option("The second text, for a classifier of pairs.", metavar="TEXT")
    ] = None,
    text_field: TextField = None,
    pair_field: PairField = None,
    **options: Any,
) -> None:
    """Give each input's label, or generate an answer to it."""
    from snugfit.data.prompts import is_piped

    trial = trial_settings(model, **options)
    if not (0 < top_p <= 1 and math.isfinite(temperature) and (seed or 0) < 2**63):
        raise UsageError(
            "--top-p must be above 0 and at most 1, --temperature finite, and --seed below 2^63."
        )
    if not (inputs or file or is_piped()):
        raise UsageError("There is nothing to answer. Give a prompt, or --file, or pipe some in.")

    libraries.quieten()
    from snugfit.data.columns import Columns
    from snugfit.models.generation import Sampling
    from snugfit.training import classifying, trials

    libraries.show_warnings(libraries.say_aside)
    subject = trials.Subject.of(trial, libraries.say_aside)
    if subject.task.labels:
        given = {"temperature": temperature or None, "system": system, "chat": chat}
        _refuse_unsuited(True, **given, prompt_field=prompt_field)
        asked = (inputs or [], file, pair, Columns(text_field, pair_field), top_k or 1)
        for verdict in classifying.classify(subject, *asked, libraries.say_aside):
            _show_verdict(verdict, as_json, top_k is not None)
        return
    _refuse_unsuited(False, pair=pair, text_field=text_field, pair_field=pair_field)
    if not temperature and (top_k or top_p < 1):
        libraries.say_aside("Warning: --top-k and --top-p have no effect without a --temperature.")
    request = trials.Request(
        inputs or [],
        file,
        prompt_field,
        max_new_tokens,
        Sampling(temperature, top_k, top_p),
        seed,
        system,
        chat,
    )
    for number, (prompt, answer) in enumerate(trials.predict(subject, request)):
        if as_json:
            record = {"input": prompt.text, "output": "".join(answer)}
            print(
                json.dumps(record | {"tokens": answer.token_count, "cut": answer.is_cut}),
                flush=True,
            )
            continue
        print(end="\n" * bool(number))
        for piece in answer:
            print(piece, end="", flush=True)
        print(flush=True)
        if answer.is_cut:
            limit = (
                "--max-new-tokens" if answer.token_count == max_new_tokens else "the model's limit"
            )
            libraries.say_aside(
                f"[Cut short at {counted(answer.token_count, 'token')}, by {limit}.]"
            )
