"""`snugfit plan`."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from snugfit.cli.flags import (
    DATA_HELP,
    JobModel,
    Json,
    UnusedOut,
    flag,
    model_folder,
    options_from,
    with_options,
)
from snugfit.display import forecasts, libraries, output
from snugfit.display.reporter import ConsoleReporter
from snugfit.errors import BudgetError, UsageError
from snugfit.options.declaration import Section
from snugfit.options.training import TrainOptions
from snugfit.sizes import format_size, parse_rate

_BANDWIDTH = "1Gbit"


@with_options(TrainOptions, job_file=True)
def plan(
    model: JobModel = None,
    data: Annotated[
        list[Path] | None,
        typer.Argument(
            help=f"{DATA_HELP} Without it, rows are --max-length long.", metavar="[DATA]..."
        ),
    ] = None,
    as_json: Json = False,
    workers: Annotated[
        int,
        flag(
            "Plan for one of so many workers, as under torchrun.",
            section=Section.MACHINE,
            metavar="N",
            least=1,
        ),
    ] = 1,
    bandwidth: Annotated[
        str | None,
        flag(
            "The speed of each worker's link.",
            shown=_BANDWIDTH,
            section=Section.MACHINE,
            metavar="RATE",
        ),
    ] = None,
    out: UnusedOut = None,
    **given: Any,
) -> None:
    """Say what train would cost in memory, time and disk. It needs only the model's config.json."""
    options = options_from(
        TrainOptions, given, model=model and model_folder(model), data=data, out=out
    )
    options = options.with_local_data()
    if bandwidth and workers == 1:
        raise UsageError("--bandwidth is for the link between workers. Add --workers N.")
    bytes_per_second = parse_rate(bandwidth or _BANDWIDTH)

    say = ConsoleReporter(sys.stderr if as_json else sys.stdout).say
    start = time.monotonic()
    with libraries.loading(say):
        from snugfit.commands import plan as command

    network = command.Network(workers, bytes_per_second)
    found = command.plan(options, say, network, time.monotonic() - start)
    if as_json:
        output.show(json.dumps(forecasts.as_record(found), indent=2))
    else:
        output.say(forecasts.as_text(found, options.verbose))
    if not found.fits:
        raise BudgetError(
            f"This job needs at least {format_size(found.minimum_bytes)}, which is more than "
            f"{'the budget' if options.budget else 'is available'}. {found.advice}",
            found.minimum_bytes,
        )
