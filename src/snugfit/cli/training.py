"""`snugfit train`, alone or as one of torchrun's workers. Only the first shows the progress."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path

from snugfit.cli import libraries
from snugfit.cli.console import ConsoleReporter
from snugfit.distributed.process_group import Workers
from snugfit.distributed.torchrun import joined
from snugfit.errors import SnugfitError, WorkerError
from snugfit.training import loop
from snugfit.training.settings import Settings


def train(settings: Settings) -> None:
    with joined(settings.worker_timeout, settings.device != "cpu") as workers:
        try:
            _take_part(settings, workers)
        except SnugfitError as error:
            if not workers.have_failed or workers.is_alone:
                raise
            # Once for each machine, and before torchrun learns that a worker has ended.
            if os.environ.get("LOCAL_RANK", "0") == "0":
                libraries.say_aside(f"Error: {error}")
            with suppress(WorkerError):
                workers.gather("giving up", None)
            sys.exit(1)


def _take_part(settings: Settings, workers: Workers) -> None:
    with (
        Path(os.devnull).open("w", encoding="utf-8") as nowhere,
        closing(ConsoleReporter(sys.stdout if workers.is_leader else nowhere)) as reporter,
    ):
        if workers.is_leader:
            libraries.show_warnings(reporter.say)
        else:
            libraries.show_warnings(lambda text: libraries.say(f"Worker {workers.rank}: {text}"))
        loop.train(settings, reporter, workers)
