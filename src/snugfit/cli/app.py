"""The `snugfit` command. It imports PyTorch only once its arguments have been checked."""

import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit import __version__
from snugfit.cli.options import job_settings, layer_names, option, with_job_options
from snugfit.data.files import check_file
from snugfit.errors import BudgetError, SnugfitError, SnugfitWarning
from snugfit.sizes import MIB, format_size
from snugfit.step.signals import TERMINATIONS
from snugfit.training import settings as defaults
from snugfit.training.run_folder import check_free

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


_DATA_HELP = "Plain text, or JSONL with text, messages, or a prompt and an answer."
_Model = Annotated[
    str, typer.Argument(help="A Hugging Face name, or a model's folder.", metavar="MODEL")
]
_Json = Annotated[bool, option("Write JSON instead.", "--json")]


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


@app.command()
@with_job_options
def train(
    model: _Model,
    data: Annotated[Path, typer.Argument(help=_DATA_HELP, metavar="DATA")],
    out: Annotated[Path, option("A new or empty folder for the result.", metavar="DIR")],
    **options: Any,
) -> None:
    """Fine-tune a causal language model, and save a result that PEFT or transformers opens."""
    settings = job_settings(model, data, out, **options)
    check_file(data)
    check_free(out)

    _quieten_libraries()
    from snugfit.cli.console import ConsoleReporter
    from snugfit.training import loop

    with closing(ConsoleReporter()) as reporter:
        _show_warnings(reporter.say)
        loop.train(settings, reporter)


@app.command()
@with_job_options
def plan(
    model: _Model,
    data: Annotated[
        Path | None,
        typer.Argument(
            help=f"{_DATA_HELP} Without it, rows are --max-length long.", metavar="[DATA]"
        ),
    ] = None,
    as_json: _Json = False,
    out: Annotated[Path | None, option("Accepted as train's, and not used.", metavar="DIR")] = None,
    **options: Any,
) -> None:
    """Say what train would cost in memory, time and disk. It needs only the model's config.json."""
    settings = job_settings(_folder_of(model), data, out, **options)
    if data:
        check_file(data)

    _quieten_libraries()
    from snugfit.cli import forecasts
    from snugfit.training.forecast import forecast

    say = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    _show_warnings(say)
    found = forecast(settings, say)
    print(json.dumps(forecasts.as_record(found), indent=2) if as_json else forecasts.as_text(found))
    if not found.fits:
        raise BudgetError(
            f"This job needs at least {format_size(found.minimum_bytes)}, which is more than "
            f"{'the budget' if settings.budget else 'is available'}. "
            f"Try --budget {found.minimum_bytes // MIB}MiB, or a smaller --max-length.",
            found.minimum_bytes,
        )


@app.command()
def summary(
    model: _Model,
    as_json: _Json = False,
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
    revision: Annotated[str | None, option("The model's branch, tag or commit on the hub.")] = None,
) -> None:
    """Show a model's layers, parameters and bytes. It needs only the model's config.json."""
    _quieten_libraries()
    from snugfit.models import inspection
    from snugfit.models.sources import Source
    from snugfit.summary.model_summary import ModelSummary

    _show_warnings(partial(print, file=sys.stderr))
    targets = layer_names(lora_targets)
    rank = lora or (defaults.LORA_RANK if lora_targets else None)
    opened = inspection.open_to_inspect(Source(_folder_of(model), revision), rank, targets)
    batch = None
    if batch_size or max_length:
        batch = inspection.sample_batch(opened, batch_size or 1, max_length, defaults.MAX_LENGTH)
    found = ModelSummary.from_module(opened, batch)
    print(json.dumps(found.to_dict()) if as_json else found.table(depth))


def _folder_of(model: str) -> str:
    """A model may be named by its config.json."""
    path = Path(model)
    return str(path.parent.absolute()) if path.name == "config.json" and path.is_file() else model


def _show_warnings(say: Callable[[str], None]) -> None:
    warnings.showwarning = lambda message, *_args, **_kwargs: say(f"Warning: {message}")


def _quieten_libraries() -> None:
    """Their notices are for programmers. Downloads still show their progress on a terminal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    warnings.simplefilter("ignore")
    warnings.simplefilter("always", SnugfitWarning)
    from huggingface_hub.utils import enable_progress_bars  # type: ignore[attr-defined]
    from transformers.utils import logging

    logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()


def main() -> None:
    # As for Ctrl-C, the step ends and what has been trained is saved.
    for ending in TERMINATIONS:
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    # The tree's lines become question marks where the terminal has none.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app(prog_name="snugfit")
    except SnugfitError as error:
        sys.exit(f"Error: {error}")
