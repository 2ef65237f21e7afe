"""`snugfit preview`."""

import json
from typing import Annotated, Any

from snugfit.cli.flags import (
    JobData,
    JobModel,
    UnusedOut,
    flag,
    options_from,
    require_given,
    with_options,
)
from snugfit.data.example_display import LEGEND
from snugfit.data.terminal_escaping import escaped
from snugfit.display import libraries, output
from snugfit.options.training import TrainOptions
from snugfit.sizes import counted


@with_options(TrainOptions, job_file=True)
def preview(
    model: JobModel = None,
    data: JobData = None,
    as_json: Annotated[
        bool, flag("Write a line for every example, with its input_ids and labels.", "--json")
    ] = False,
    rows: Annotated[int, flag("The number of examples to show as text.", least=0)] = 3,
    out: UnusedOut = None,
    **given: Any,
) -> None:
    """Show examples as the model will see them, and what it learns. It takes train's options."""
    options = options_from(TrainOptions, given, model=model, data=data, out=out)
    require_given(given, {"argument 'DATA'": options.data})
    options = options.with_local_data()
    say = output.say_aside if as_json else output.say
    with libraries.loading(say):
        from snugfit.commands import preview as command

    count = tokens = learned = 0
    for count, (example, as_text) in enumerate(command.preview(options, say), 1):
        tokens, learned = tokens + len(example.ids), learned + example.learned_count
        if as_json:
            inputs = {"input_ids": example.ids} if example.ids else {}
            output.show(json.dumps(example.record or inputs | {"labels": example.labels}))
        elif count <= rows:
            output.show(f"\nExample {count} ({LEGEND}):")
            output.show(escaped(as_text(), keep="\n\t"))
    totals = f", with {counted(tokens, 'token')} of input" if tokens else ""
    totals += f"; {learned:,} learned" if learned else ""
    say(f"\nIn all: {counted(count, 'example')}{totals}.")
