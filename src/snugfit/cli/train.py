"""`snugfit train`, alone or as one of torchrun's workers. Only the first shows the progress."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from snugfit.cli import libraries
from snugfit.cli.doctor import checking_the_machine
from snugfit.cli.flags import Data, Model, flag, options_from, with_options
from snugfit.errors import SnugfitError, WorkerError
from snugfit.options.training import TrainOptions

if TYPE_CHECKING:
    from snugfit.distributed.process_group import Workers


@with_options(TrainOptions)
def train(
    model: Model,
    data: Data,
    out: Annotated[Path, flag("A new or empty folder, or that of a run to resume.", metavar="DIR")],
    **given: Any,
) -> None:
    """Fine-tune a model on text, images or speech. The same command resumes a run."""
    options = options_from(TrainOptions, given, model=model, data=data, out=out).with_local_data()
    from snugfit.training.run_folder import check_out

    # Only the first of torchrun's workers writes there.
    if os.environ.get("RANK", "0") == "0":
        check_out(out, resumable=True)
        libraries.say("Loading PyTorch and transformers...")
    with checking_the_machine(options), libraries.loading():
        from snugfit.cli.console import reporting
        from snugfit.commands import train as command
        from snugfit.distributed.torchrun import joined

    with (
        joined(options.worker_timeout, options.device != "cpu") as workers,
        _failing_together(workers),
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        reporting(sys.stdout if workers.is_leader else nowhere) as reporter,
    ):
        if not workers.is_leader:
            libraries.show_warnings(lambda text: libraries.say(f"Worker {workers.rank}: {text}"))
        command.train(options, reporter, workers)


@contextmanager
def _failing_together(workers: "Workers") -> Iterator[None]:
    try:
        yield
    except SnugfitError as error:
        if not workers.have_failed or workers.is_alone:
            raise
        # Once for each machine, and before torchrun learns that a worker has ended.
        if os.environ.get("LOCAL_RANK", "0") == "0":
            libraries.say_aside(f"Error: {error}")
        with suppress(WorkerError):
            workers.gather("giving up", None)
        sys.exit(1)
