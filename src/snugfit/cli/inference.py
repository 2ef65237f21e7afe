"""`snugfit eval` and `snugfit predict`."""

import json
import math
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from snugfit.cli.flags import Data, Json, Model, flag, options_from, with_options
from snugfit.data import hub_datasets
from snugfit.display import libraries, output
from snugfit.display.reporter import ConsoleReporter
from snugfit.errors import UsageError
from snugfit.options.inference import EvalOptions, PredictOptions
from snugfit.sizes import counted, format_size

if TYPE_CHECKING:
    from snugfit.commands.inference import EvalResult

_CONFUSIONS_SHOWN = 3


@with_options(EvalOptions)
def evaluate(model: Model, data: Data, as_json: Json = False, **given: Any) -> None:
    """Measure a model's loss, and its perplexity, accuracy or the like."""
    options = options_from(EvalOptions, given, model=model, data=data)
    options = replace(options, data=options.local_data(data, options.split, hub_datasets.HELD_OUT))
    with libraries.checking(options), libraries.loading():
        from snugfit.commands import inference

    reporter = ConsoleReporter(sys.stderr if as_json else sys.stdout)
    libraries.show_warnings(reporter.say)
    result = inference.evaluate(options, reporter.say, reporter.evaluating)
    if as_json:
        output.show(json.dumps(result.record()))
    else:
        output.say(_as_text(result))
    if not math.isfinite(loss := result.evaluation.loss):
        raise UsageError(f"The loss is {loss}. Check the model's weights and --precision.")


def _as_text(result: "EvalResult") -> str:
    found = result.evaluation
    form = "\n  {count} of {examples} {true!r} were taken for {predicted!r}."
    return (
        f"Loss {found.summary()}, over {counted(found.label_count, result.unit)}, at a peak of "
        f"{format_size(result.peak_bytes)}."
    ) + "".join(form.format(**mistake) for mistake in found.confusions(_CONFUSIONS_SHOWN))


@with_options(PredictOptions, without=("dataset_config",))
def predict(
    model: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Prompts, texts, or images, clips and folders of them. - is all of the standard "
            "input; with none, each of its lines is one.",
            metavar="[INPUT]...",
        ),
    ] = None,
    as_json: Annotated[bool, flag("Write a line of JSON for each answer.", "--json")] = False,
    **given: Any,
) -> None:
    """Give each input's answer, label, transcript, vector or the like."""
    from snugfit.data.predict_inputs import is_piped

    options = options_from(PredictOptions, given, model=model, inputs=tuple(inputs or ()))
    if not (inputs or options.file or is_piped()):
        raise UsageError("There is nothing to answer. Give a prompt, or --file, or pipe some in.")
    with libraries.checking(options), libraries.loading(output.say_aside):
        from snugfit.commands import inference

    output.show_status("Predicting")
    for number, prediction in enumerate(inference.predict(options, output.say_aside)):
        if as_json:
            output.show(json.dumps(prediction.record()))
            continue
        if number and prediction.is_paragraph:
            output.show("")
        output.stream_text(prediction.pieces(), wraps=prediction.is_paragraph)
        if remark := prediction.remark():
            output.say_aside(remark)
