"""The `snugfit` command. It imports PyTorch only once its arguments have been checked."""

import errno
import io
import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit import __version__
from snugfit.cli import libraries, previewing, quantizing, results, trials
from snugfit.cli.options import (
    DATA_HELP,
    Json,
    Model,
    Revision,
    TrustRemoteCode,
    UnusedOut,
    job_settings,
    layer_names,
    opening_options,
    option,
    with_options_of,
)
from snugfit.cli.sections import InSections
from snugfit.data.terminal_escaping import escaped
from snugfit.errors import BudgetError, SnugfitError, UsageError
from snugfit.interrupts import TERMINATIONS
from snugfit.sizes import MIB, format_size, parse_rate
from snugfit.training import settings as defaults

_HELP_FLAGS = ["-h", "--help"]

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": _HELP_FLAGS, "max_content_width": 100},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"snugfit {__version__}")
        raise typer.Exit


@app.callback()
def _snugfit(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Fine-tune a model inside the memory that you name."""


@app.command(cls=InSections)
@with_options_of(opening_options, job_settings)
def train(
    model: Model,
    data: Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")],
    out: Annotated[
        Path, option("A new or empty folder, or that of a run to resume.", metavar="DIR")
    ],
    **options: Any,
) -> None:
    """Fine-tune a model to write, to classify or to score. The same command resumes a run."""
    settings = job_settings(model, data, out, **options)
    from snugfit.training.run_folder import check_out

    # Only the first of torchrun's workers writes there.
    if os.environ.get("RANK", "0") == "0":
        check_out(out, resumable=True)

    with libraries.loading():
        from snugfit.cli import training

    training.train(settings)


@app.command(cls=InSections)
@with_options_of(opening_options, job_settings)
def plan(
    model: Model,
    data: Annotated[
        Path | None,
        typer.Argument(
            help=f"{DATA_HELP} Without it, rows are --max-length long.", metavar="[DATA]"
        ),
    ] = None,
    as_json: Json = False,
    workers: Annotated[
        int, option("Plan for one of so many, as under torchrun.", metavar="N", least=1)
    ] = 1,
    bandwidth: Annotated[
        str | None,
        option("Of each worker's link.", default=defaults.BANDWIDTH, metavar="RATE"),
    ] = None,
    out: UnusedOut = None,
    **options: Any,
) -> None:
    """Say what train would cost in memory, time and disk. It needs only the model's config.json."""
    settings = job_settings(_folder_of(model), data, out, **options)
    if bandwidth and workers == 1:
        raise UsageError("--bandwidth is for the link between workers. Add --workers N.")
    bytes_per_second = parse_rate(bandwidth or defaults.BANDWIDTH)

    with libraries.loading():
        from snugfit.cli import forecasts
        from snugfit.training.forecast import Network, forecast

    say = libraries.say_aside if as_json else libraries.say
    libraries.show_warnings(say)
    found = forecast(settings, say, Network(workers, bytes_per_second))
    print(json.dumps(forecasts.as_record(found), indent=2) if as_json else forecasts.as_text(found))
    if not found.fits:
        raise BudgetError(
            f"This job needs at least {format_size(found.minimum_bytes)}, which is more than "
            f"{'the budget' if settings.budget else 'is available'}. "
            f"Try --budget {found.minimum_bytes // MIB}MiB, or smaller batches.",
            found.minimum_bytes,
        )


@app.command()
def summary(
    model: Model,
    as_json: Json = False,
    lora: Annotated[
        int | None, option("Show it with a LoRA adapter of this rank.", metavar="RANK", least=1)
    ] = None,
    lora_targets: Annotated[
        str | None, option("The layers to adapt.", default="all-linear", metavar="NAMES")
    ] = None,
    batch_size: Annotated[
        int | None, option("Also show what a batch of this many examples costs.", least=1)
    ] = None,
    max_length: Annotated[
        int | None, option("The tokens in each example.", default=defaults.MAX_LENGTH, least=1)
    ] = None,
    depth: Annotated[
        int | None, option("Show the tree to this depth.", default="all", least=0)
    ] = None,
    revision: Revision = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Show a model's layers, parameters and bytes. It needs only the model's config.json."""
    with libraries.loading():
        from snugfit.models import meta_model
        from snugfit.models.model_files import TRUSTS_REMOTE_CODE, Source
        from snugfit.summary.model_summary import ModelSummary

    libraries.show_warnings(libraries.say_aside)
    TRUSTS_REMOTE_CODE.set(trust_remote_code)
    targets = layer_names(lora_targets)
    rank = lora or (defaults.LORA_RANK if lora_targets else None)
    opened = meta_model.open_to_inspect(Source(_folder_of(model), revision), rank, targets)
    batch = None
    if batch_size or max_length:
        batch = meta_model.sample_batch(opened, batch_size or 1, max_length, defaults.MAX_LENGTH)
    found = ModelSummary.from_module(opened, batch)
    print(json.dumps(found.to_dict()) if as_json else found.table(depth))


app.command(cls=InSections)(previewing.preview)
app.command("eval")(trials.evaluate)
for _command in (
    trials.predict,
    quantizing.quantize,
    results.export,
    results.report,
    results.verify,
):
    app.command()(_command)


def _folder_of(model: str) -> str:
    """A model may be named by its config.json."""
    path = Path(model)
    return str(path.parent.absolute()) if path.name == "config.json" and path.is_file() else model


def _run(arguments: list[str]) -> None:
    if len(arguments) == 2 and arguments[1] in _HELP_FLAGS:
        # Reading the group's own options would import Typer's validators, and double the wait.
        group: Any = typer.main.get_command(app)
        if command := group.commands.get(arguments[0]):
            command.main(arguments[1:], f"snugfit {command.name}", **group.context_settings)
    app(arguments, prog_name="snugfit")


def main() -> None:
    # As for Ctrl-C, the step ends and what has been trained is saved.
    for ending in TERMINATIONS:
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    # The tree's lines become question marks where the terminal has none.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        _run(sys.argv[1:])
    except SnugfitError as error:
        sys.exit(escaped(f"Error: {error}", keep="\n"))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        sys.exit(
            "Error: the GPU has run out of memory. Another program may be using it, and CUDA "
            "takes some beside the budget. Give a --budget under what nvidia-smi shows as free."
        )
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        sys.exit(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}.")
