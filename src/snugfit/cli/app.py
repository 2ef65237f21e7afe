"""The `snugfit` command. It imports PyTorch only once its arguments have been checked."""

import os
import signal
import sys
import warnings
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit import __version__
from snugfit.data.files import check_file
from snugfit.errors import SnugfitError, SnugfitWarning
from snugfit.step.signals import TERMINATIONS
from snugfit.training import settings as defaults
from snugfit.training.run_folder import check_free
from snugfit.training.settings import Precision, Schedule, Settings

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _option(text: str, *names: str, default: object = None, metavar: str | None = None) -> Any:
    """`default` describes one that depends on the job."""
    shown = f"{text}  [default: {default}]" if default else text
    return typer.Option(*names, help=shown, metavar=metavar)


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
def train(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, or a model's folder.", metavar="MODEL")
    ],
    data: Annotated[
        Path,
        typer.Argument(
            help="Plain text, or JSONL with text, messages, or a prompt and an answer.",
            metavar="DATA",
        ),
    ],
    out: Annotated[Path, _option("A new or empty folder for the result.", metavar="DIR")],
    budget: Annotated[
        str | None,
        _option(
            "The most memory that the process may use: 1280MiB, 2GB or min.",
            default="what is available",
            metavar="SIZE",
        ),
    ] = None,
    lora: Annotated[
        int | None,
        _option("Train a LoRA adapter of this rank.", default=defaults.LORA_RANK, metavar="RANK"),
    ] = None,
    full: Annotated[bool, _option("Train every weight instead.", "--full")] = False,
    lora_alpha: Annotated[float | None, _option("LoRA's alpha.", default="twice the rank")] = None,
    lora_dropout: Annotated[float, _option("LoRA's dropout.")] = Settings.lora_dropout,
    lora_targets: Annotated[
        str | None,
        _option(
            "The layers to adapt, such as q_proj,v_proj.", default="all-linear", metavar="NAMES"
        ),
    ] = None,
    batch_size: Annotated[int, _option("Examples in a batch.")] = Settings.batch_size,
    accumulate: Annotated[
        int, _option("Batches in an update.", "--accumulate", "--gradient-accumulation-steps")
    ] = Settings.accumulate,
    max_length: Annotated[
        int | None, _option("Longer rows are cut to this many tokens.", default=defaults.MAX_LENGTH)
    ] = None,
    steps: Annotated[int | None, _option("Train for this many updates.")] = None,
    epochs: Annotated[
        float | None, _option("Or for this many passes over the data.", default=1)
    ] = None,
    max_minutes: Annotated[float | None, _option("Stop and save after this long.")] = None,
    lr: Annotated[
        float | None,
        _option(
            "The peak learning rate.",
            "--lr",
            "--learning-rate",
            default=f"{defaults.LORA_RATE:g}, or {defaults.FULL_RATE:g} with --full",
        ),
    ] = None,
    warmup_steps: Annotated[
        int | None,
        _option("Steps over which the rate rises.", default=f"{defaults.WARMUP_SHARE:.0%} of them"),
    ] = None,
    schedule: Annotated[Schedule, _option("How the rate then falls.")] = Settings.schedule,
    weight_decay: Annotated[
        float, _option("AdamW's decay, on matrices only.")
    ] = Settings.weight_decay,
    clip_norm: Annotated[
        float,
        _option("Clip gradients to this norm; 0 for never.", "--clip-norm", "--max-grad-norm"),
    ] = Settings.clip_norm,
    seed: Annotated[int, _option("For the shuffle, the adapter and dropout.")] = Settings.seed,
    precision: Annotated[
        Precision, _option("bfloat16 is autocast: trained weights stay float32.")
    ] = Settings.precision,
    exact: Annotated[
        bool, _option("Match eager PyTorch bit for bit, in more time and memory.", "--exact")
    ] = False,
    threads: Annotated[
        int | None, _option("Processor threads.", default="one for each core")
    ] = None,
    revision: Annotated[
        str | None, _option("The model's branch, tag or commit on the hub.")
    ] = None,
    prompt_field: Annotated[
        str | None, _option("The field that holds prompts.", default="detected", metavar="NAME")
    ] = None,
    answer_field: Annotated[
        str | None, _option("The field that holds answers.", default="detected", metavar="NAME")
    ] = None,
) -> None:
    """Fine-tune a causal language model, and save a result that PEFT or transformers opens."""
    given = dict(locals())
    names = (name.strip() for name in (lora_targets or "").split(","))
    given["lora_targets"] = tuple(name for name in names if name not in ("", "all-linear"))
    settings = Settings(**given)
    check_file(data)
    check_free(out)

    _quieten_libraries()
    from snugfit.cli.console import ConsoleReporter
    from snugfit.training import loop

    with closing(ConsoleReporter()) as reporter:
        warnings.showwarning = lambda message, *_args, **_kwargs: reporter.say(
            f"Warning: {message}"
        )
        loop.train(settings, reporter)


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
    try:
        app(prog_name="snugfit")
    except SnugfitError as error:
        sys.exit(f"Error: {error}")
