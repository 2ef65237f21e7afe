"""The `snugfit` command. It imports PyTorch only once its arguments have been checked."""

import errno
import io
import os
import signal
import sys
from typing import Annotated, Any

import typer

from snugfit.cli import (
    chat,
    doctor,
    export_report_verify,
    inference,
    plan,
    preview,
    quantize,
    summary,
    train,
)
from snugfit.cli.flags import InSections
from snugfit.data.terminal_escaping import escaped
from snugfit.display import output
from snugfit.errors import SnugfitError
from snugfit.interrupts import TERMINATIONS
from snugfit.version import VERSION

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
        print(f"snugfit {VERSION}")
        raise typer.Exit


@app.callback()
def _snugfit(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Fine-tune a model inside the memory that you name."""


for _name, _command in {
    "train": train.train,
    "plan": plan.plan,
    "summary": summary.summary,
    "preview": preview.preview,
    "eval": inference.evaluate,
    "predict": inference.predict,
    "chat": chat.chat,
    "quantize": quantize.quantize,
    "export": export_report_verify.export,
    "report": export_report_verify.report,
    "verify": export_report_verify.verify,
    "doctor": doctor.doctor,
}.items():
    app.command(_name, cls=InSections)(_command)


def _run(arguments: list[str]) -> None:
    if len(arguments) == 2 and arguments[1] in _HELP_FLAGS:
        # Reading the group's own options would import Typer's validators, and double the wait.
        group: Any = typer.main.get_command(app)
        if command := group.commands.get(arguments[0]):
            command.main(arguments[1:], f"snugfit {command.name}", **group.context_settings)
    if not {*arguments} & {*_HELP_FLAGS, "--version"}:
        from snugfit import system

        system.restart_for_heap()
    app(arguments, prog_name="snugfit")


def _set_up_output() -> None:
    """A file or a pipe gets UTF-8, so no answer loses a letter. A terminal shows what it can."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            is_chosen = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=None if is_chosen else "utf-8", errors="replace")


def main() -> None:
    # As for Ctrl-C, the step ends and what has been trained is saved.
    for ending in TERMINATIONS:
        if signal.getsignal(ending) is not signal.SIG_IGN:
            signal.signal(ending, lambda number, _frame: sys.exit(128 + number))
    _set_up_output()
    try:
        _run(sys.argv[1:])
    except SnugfitError as error:
        sys.exit(output.wrapped(escaped(f"Error: {error}", keep="\n"), sys.stderr))
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":
            raise
        sys.exit(
            "Error: the GPU has run out of memory. Another program may be using it, and its driver "
            "takes some beside the budget. Give a --budget under what nvidia-smi shows as free."
        )
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        sys.exit(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}.")
