"""What a run tells of its progress to whoever shows it."""

from contextlib import AbstractContextManager
from typing import Protocol

from snugfit.training.metrics import Metrics


class Reporter(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self, metrics: Metrics, steps: int, budget_bytes: int | None) -> None: ...

    def evaluating(self, done: int, examples: int) -> None: ...

    def working(self, what: str, share: float | None) -> None:
        """With no `share` of it done, the work is of unknown length."""

    def making_way(self) -> AbstractContextManager[None]:
        """Surrounds another library's own output."""
