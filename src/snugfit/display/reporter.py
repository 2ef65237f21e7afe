"""Shows a job's progress: a live bar on a terminal or in a notebook, and plain lines elsewhere."""

import time
from collections import deque
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, TextIO

from snugfit.display import output
from snugfit.sizes import MIB, format_size, format_wait

if TYPE_CHECKING:
    from snugfit.training.metrics import Metrics

_LINES_KEPT = 20
_LONGEST_SILENCE_SECONDS = 30
# The time that is left goes by so many of the latest steps, with all that came between them.
_STEPS_TIMED = 200


class ConsoleReporter:
    """With no `stream`, it shows nothing."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream, self._said_at = stream, time.monotonic()
        self._ends = deque[float](maxlen=_STEPS_TIMED)

    def say(self, text: str) -> None:
        """A message that ends in dots announces a wait, so a spinner takes its place if it can."""
        self._said_at = time.monotonic()
        if not (self._stream is None or (text.endswith("...") and self._show(text[:-3]))):
            # A reader that has gone, such as `head`, is no reason to lose a run.
            with suppress(OSError):
                output.say(text, self._stream)

    def progress(self, metrics: "Metrics", steps: int, budget_bytes: int | None) -> None:
        memory = format_size(metrics.peak_bytes)
        if budget_bytes:
            memory = f"{-(-metrics.peak_bytes // MIB)}/{format_size(budget_bytes)}"
        count, unit = (metrics.tokens, "tokens") if metrics.tokens else (metrics.examples, "images")
        start = f"step {metrics.step:>{len(str(steps))}}/{steps}  loss {metrics.loss:.4f}"
        speed = f"{metrics.step_seconds:.2f} s  {count / metrics.step_seconds:.0f} {unit}/s"
        left = self._time_left(steps - metrics.step)
        is_notable = metrics.step in (1, steps) or not metrics.step % -(-steps // _LINES_KEPT)
        if not self._show(f"{start}{left}", metrics.step / steps) or is_notable:
            self.say(f"{start}  {speed}  {memory}{left}")

    def evaluating(self, done: int, examples: int) -> None:
        self._now_and_then(f"evaluating {done}/{examples}", done / max(examples, 1))

    def working(self, what: str, share: float | None = None) -> None:
        if share is None:
            self._show(what)
        else:
            self._now_and_then(f"{what} {share:.0%}", share)

    def making_way(self) -> AbstractContextManager[None]:
        return output.without_status()

    def _time_left(self, steps: int) -> str:
        """The first step's own time would mislead, for it makes the optimizer's state."""
        self._ends.append(time.monotonic())
        if not steps or len(self._ends) < 2:
            return ""
        each = (self._ends[-1] - self._ends[0]) / (len(self._ends) - 1)
        return f"  {format_wait(each * steps)} left"

    def _now_and_then(self, line: str, share: float) -> None:
        is_due = time.monotonic() - self._said_at > _LONGEST_SILENCE_SECONDS
        if not self._show(line, share) and is_due and share < 1:
            self.say(line)

    def _show(self, label: str, share: float | None = None) -> bool:
        """Returns whether those who read the stream can see it."""
        if self._stream is None:
            return True
        output.show_status(label, share)
        return output.is_watched(self._stream)
