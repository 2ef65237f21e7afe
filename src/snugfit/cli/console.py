"""Shows a job's progress: a live bar on a terminal, and plain lines anywhere else."""

import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from snugfit.cli.libraries import show_warnings
from snugfit.data.terminal_escaping import escaped
from snugfit.sizes import MIB, format_size

if TYPE_CHECKING:
    from snugfit.training.metrics import Metrics

_LINES_KEPT = 20
_BAR_STEPS = 1000
_LONGEST_SILENCE_SECONDS = 30


class ConsoleReporter:
    def __init__(self, stream: TextIO) -> None:
        self._stream, self._said_at = stream, time.monotonic()
        self._console = Console(
            file=stream, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._bar: Progress | None = None

    def say(self, text: str) -> None:
        self._said_at, text = time.monotonic(), escaped(text, keep="\n")
        # A reader that has gone, such as `head` or a closed terminal, is no reason to lose a run.
        with suppress(OSError):
            if self._bar:
                self._console.print(text)
            else:
                print(text, file=self._stream, flush=True)

    def progress(self, metrics: "Metrics", steps: int, budget_bytes: int | None) -> None:
        memory = format_size(metrics.peak_bytes)
        if budget_bytes:
            memory = f"{-(-metrics.peak_bytes // MIB)}/{format_size(budget_bytes)}"
        count, unit = (metrics.tokens, "tokens") if metrics.tokens else (metrics.examples, "images")
        line = (
            f"step {metrics.step:>{len(str(steps))}}/{steps}  loss {metrics.loss:.4f}  "
            f"{metrics.step_seconds:.2f} s  {count / metrics.step_seconds:.0f} {unit}/s  "
            f"{memory}"
        )
        is_notable = metrics.step in (1, steps) or not metrics.step % -(-steps // _LINES_KEPT)
        if not self._show_bar(line, metrics.step, steps) or is_notable:
            self.say(line)

    def evaluating(self, done: int, examples: int) -> None:
        self._now_and_then(f"evaluating {done}/{examples}", done, examples)

    def working(self, what: str, share: float) -> None:
        self._now_and_then(f"{what} {share:.0%}", round(share * _BAR_STEPS), _BAR_STEPS)

    def _now_and_then(self, line: str, done: int, total: int) -> None:
        is_due = time.monotonic() - self._said_at > _LONGEST_SILENCE_SECONDS
        if not self._show_bar(line, done, total) and is_due and done < total:
            self.say(line)

    def _show_bar(self, line: str, done: int, total: int) -> bool:
        """Returns False where there is no terminal to show the bar on."""
        if not self._stream.isatty():
            return False
        with suppress(OSError):
            if self._bar is None:
                columns = TextColumn("{task.description}"), BarColumn(None), TimeRemainingColumn()
                self._bar = Progress(
                    *columns, console=self._console, auto_refresh=False, transient=True
                )
                self._bar.add_task(line, total=total)
                self._bar.start()
            (task,) = self._bar.tasks
            if task.total != total or done < task.completed:
                # It has gone from training to evaluating, or back, so its speed is another.
                self._bar.reset(task.id, total=total, completed=done)
            self._bar.update(task.id, description=line, completed=done, refresh=True)
        return True

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None


def reporting(stream: TextIO) -> closing[ConsoleReporter]:
    """A reporter that also shows warnings, so that they do not break its bar."""
    reporter = ConsoleReporter(stream)
    show_warnings(reporter.say)
    return closing(reporter)
