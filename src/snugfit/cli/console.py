"""Shows a job's progress: a live bar on a terminal, and plain lines anywhere else."""

import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from snugfit.sizes import MIB, format_size

if TYPE_CHECKING:
    from snugfit.training.loop import Metrics

_LINES_KEPT_ON_A_TERMINAL = 20


class ConsoleReporter:
    def __init__(self) -> None:
        self._console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        # A reader that has gone, such as `head` or a closed terminal, is no reason to lose a run.
        with suppress(OSError):
            if self._bar:
                self._console.print(text)
            else:
                print(text, flush=True)

    def progress(self, metrics: "Metrics", steps: int, budget_bytes: int | None) -> None:
        memory = format_size(metrics.peak_bytes)
        if budget_bytes:
            memory = f"{-(-metrics.peak_bytes // MIB)}/{format_size(budget_bytes)}"
        line = (
            f"step {metrics.step:>{len(str(steps))}}/{steps}  loss {metrics.loss:.4f}  "
            f"{metrics.step_seconds:.2f} s  {metrics.tokens / metrics.step_seconds:.0f} tokens/s  "
            f"{memory}"
        )
        if not sys.stdout.isatty():
            self.say(line)
            return
        if self._bar is None:
            columns = TextColumn("{task.description}"), BarColumn(None), TimeRemainingColumn()
            self._bar = Progress(
                *columns, console=self._console, auto_refresh=False, transient=True
            )
            self._bar.add_task(line, total=steps)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0], description=line, completed=metrics.step, refresh=True
        )
        if metrics.step in (1, steps) or not metrics.step % -(-steps // _LINES_KEPT_ON_A_TERMINAL):
            self.say(line)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None
