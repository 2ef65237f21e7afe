"""`snugfit preview`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli import libraries
from snugfit.cli.options import (
    DATA_HELP,
    Model,
    UnusedOut,
    job_settings,
    opening_options,
    option,
    with_options_of,
)
from snugfit.data.example_display import LEGEND
from snugfit.data.terminal_escaping import escaped
from snugfit.sizes import counted


@with_options_of(opening_options, job_settings)
def preview(
    model: Model,
    data: Annotated[Path, typer.Argument(help=DATA_HELP, metavar="DATA")],
    as_json: Annotated[
        bool, option("Write a line for every example, with its input_ids and labels.", "--json")
    ] = False,
    rows: Annotated[int, option("The examples to show as text.", least=0)] = 3,
    out: UnusedOut = None,
    **options: Any,
) -> None:
    """Show examples as the model will see them, and what it learns. It takes train's options."""
    settings = job_settings(model, data, out, **options)

    with libraries.loading():
        from snugfit.training.preview import examples_of

    say = libraries.say_aside if as_json else libraries.say
    libraries.show_warnings(say)
    count = tokens = learned = 0
    for count, example in enumerate(examples_of(settings, say), 1):
        tokens, learned = tokens + len(example.ids), learned + example.learned_count
        if as_json:
            print(json.dumps(example.record()))
        elif count <= rows:
            print(f"\nExample {count} ({LEGEND}):")
            print(escaped(example.text(), keep="\n\t"))
    totals = f", with {counted(tokens, 'token')} of input" * bool(tokens)
    say(f"\nIn all: {counted(count, 'example')}{totals}{f'; {learned:,} learned' * bool(learned)}.")
