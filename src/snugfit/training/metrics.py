"""`metrics.jsonl` has a line for each step, once. `layers.jsonl` has one for some."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit import system
from snugfit.checkpoint import atomic_files, versioned_json

LAYERS_NAME = "layers.jsonl"


@dataclass(frozen=True)
class Metrics:
    """One step's line. A step that was evaluated also has `eval_loss`, and its task's metrics.

    `grad_norm` is from before clipping, and is not known without that.
    """

    step: int
    loss: float
    step_seconds: float
    peak_bytes: int
    learning_rate: float
    tokens: int
    examples: int
    grad_norm: float | None = None


class MetricsFile:
    def __init__(self, run: Path, name: str = "metrics.jsonl") -> None:
        self.path = run / name

    def lines(self) -> Iterator[dict[str, Any] | None]:
        """Yields None in place of a damaged line."""
        if not self.path.exists():
            return
        with versioned_json.reading(self.path), self.path.open("rb") as file:
            for text in file:
                try:
                    line = json.loads(text)
                except (ValueError, RecursionError):
                    line = None
                yield line if isinstance(line, dict) and type(line.get("step")) is int else None

    def append(self, line: Mapping[str, Any]) -> None:
        with atomic_files.writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def flush(self) -> None:
        with atomic_files.writing(self.path):
            self.path.touch()
            system.flush(self.path)

    def end_at(self, step: int, **additions: Any) -> int:
        """Drops later lines, and adds to that step's. Returns how many steps have no line."""
        count = last = 0
        with (
            atomic_files.writing(self.path),
            atomic_files.replacing(self.path) as partial,
            partial.open("w", encoding="utf-8") as file,
        ):
            for line in filter(None, self.lines()):
                if last < line["step"] <= step:
                    count, last = count + 1, line["step"]
                    file.write(json.dumps(line | additions if last == step else line) + "\n")
        return step - count

    def add_to(self, step: int, **additions: Any) -> None:
        """Adds to the line of the latest step, which may have none yet."""
        if any(line["step"] == step for line in filter(None, self.lines())):
            self.end_at(step, **additions)
        else:
            self.append({"step": step, **additions})

    def lacks_evaluation(self, step: int) -> bool:
        lines = filter(None, self.lines())
        return any(line["step"] == step and "eval_loss" not in line for line in lines)
