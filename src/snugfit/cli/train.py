"""`snugfit train`, alone or as one of torchrun's workers. Only the first shows the progress."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from snugfit.cli.flags import JobData, JobModel, flag, options_from, require_given, with_options
from snugfit.display import libraries, output
from snugfit.display.reporter import ConsoleReporter
from snugfit.errors import SnugfitError, WorkerError
from snugfit.options.training import TrainOptions

if TYPE_CHECKING:
    from snugfit.distributed.process_group import Workers


@with_options(TrainOptions, job_file=True)
def train(
    model: JobModel = None,
    data: JobData = None,
    out: Annotated[
        Path | None, flag("A new or empty folder, or that of a run to resume.", metavar="DIR")
    ] = None,
    **given: Any,
) -> None:
    """Fine-tune a model on text, images or speech. The same command resumes a run."""
    options = options_from(TrainOptions, given, model=model, data=data, out=out)
    require_given(given, {"argument 'DATA'": options.data, "option '--out'": options.out})
    options = options.with_local_data()
    from snugfit.training.run_folder import check_out

    # Only the first of torchrun's workers writes there.
    if os.environ.get("RANK", "0") == "0":
        assert options.out
        check_out(options.out, resumable=True)
        ConsoleReporter(sys.stdout).say("Loading PyTorch and transformers...")
    with libraries.checking(options), libraries.loading():
        from snugfit.commands import train as command
        from snugfit.distributed.torchrun import joined

    with (
        joined(options.worker_timeout, options.device != "cpu") as workers,
        _failing_together(workers),
    ):
        reporter = ConsoleReporter(sys.stdout if workers.is_leader else None)
        libraries.show_warnings(reporter.say)
        if not workers.is_leader:
            libraries.show_warnings(lambda text: output.say(f"Worker {workers.rank}: {text}"))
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
            output.say_aside(f"Error: {error}")
        with suppress(WorkerError):
            workers.gather("giving up", None)
        sys.exit(1)
