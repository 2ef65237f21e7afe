"""What a command that trains gives back, read from the run's own records."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snugfit.errors import DamageError
from snugfit.paths import DETAILS_NAME
from snugfit.training.metrics import MetricsFile
from snugfit.training.run_report import DETAILS


@dataclass(frozen=True)
class TrainResult:
    """A run as `snugfit.train` left it. Give it, or its `out`, to any other command as the model.

    Attributes:
        step: That of the result. With early stopping it is the best, and may not be the last.
        loss: That step's training loss.
        metrics: Its held-out figures, such as `loss` and `accuracy`, if it was evaluated.
        start: The same figures from before training.
        seconds: The time of this command's steps, with their evaluations.
        peak_bytes: This command's peak, in the memory that the budget is for.
        history: Every step's line of `metrics.jsonl`.
    """

    out: Path
    step: int
    loss: float | None
    metrics: Mapping[str, float]
    start: Mapping[str, float]
    seconds: float
    peak_bytes: int
    history: list[dict[str, Any]] = field(repr=False)

    def __fspath__(self) -> str:
        return str(self.out)


@dataclass(frozen=True)
class RunOutcome:
    """All of a result that only the loop knows. The rest may be long, and is read on request."""

    out: Path
    step: int
    seconds: float
    peak_bytes: int

    def result(self) -> TrainResult:
        history, start = [*filter(None, MetricsFile(self.out).lines())], {}
        with suppress(DamageError):
            start = DETAILS.read(self.out / DETAILS_NAME).get("start", {})
        line = next((line for line in history if line["step"] == self.step), {})
        return TrainResult(
            **vars(self),
            loss=line.get("loss"),
            metrics=_held_out(line),
            start=_held_out(start),
            history=history,
        )


def _held_out(line: Mapping[str, Any]) -> dict[str, float]:
    return {name.removeprefix("eval_"): line[name] for name in line if name.startswith("eval_")}
