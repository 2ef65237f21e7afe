"""`snugfit quantize`."""

import json
import sys
import time
from dataclasses import replace
from typing import Annotated, Any

import typer

from snugfit.cli.flags import Json, NewFolder, flag, options_from, with_options
from snugfit.data.hub_datasets import HELD_OUT, TRAINING
from snugfit.display import libraries, output
from snugfit.display.reporter import ConsoleReporter
from snugfit.options.inference import QuantizeOptions
from snugfit.sizes import format_size


@with_options(QuantizeOptions, without=("base", "precision", "skip_doctor"))
def quantize(
    model: Annotated[
        str, typer.Argument(help="A Hugging Face name, or a whole model's folder.", metavar="MODEL")
    ],
    out: NewFolder,
    every: Annotated[bool, flag("List every tensor, not each kind once.", "--all")] = False,
    as_json: Json = False,
    **given: Any,
) -> None:
    """Pack a model's weights into a few bits each. Every other command takes the result."""
    start = time.monotonic()
    options = options_from(QuantizeOptions, given, model=model, out=out)
    options = replace(
        options,
        data=options.data and options.local_data(options.data, None, TRAINING),
        eval=options.eval and options.local_data(options.eval, None, HELD_OUT),
    )
    from snugfit.training.run_folder import check_out

    check_out(out, resumable=False)
    with libraries.loading():
        from snugfit import system
        from snugfit.commands import quantize as command

    reporter = ConsoleReporter(sys.stderr if as_json else sys.stdout)
    libraries.show_warnings(reporter.say)
    report = command.quantize(options, reporter.say, reporter.working)
    peak_bytes = system.high_water_bytes()
    if as_json:
        output.show(json.dumps(report.to_dict() | {"peak_bytes": peak_bytes}))
        return
    output.show(
        f"{report.table(fold=not every)}\nWrote {out} in {time.monotonic() - start:.0f} s, at a "
        f"peak of {format_size(peak_bytes)}. Give it to any command as MODEL, or open it with\n"
        f"  snugfit.load({str(out)!r})"
    )
