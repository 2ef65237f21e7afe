"""Logs a run's metrics to TensorBoard, Weights & Biases or trackio, through their own libraries.

The metrics have the names that transformers' `Trainer` gives them. No tracker is imported unless it
is asked for, and one that fails is given up without harm to the run.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from typing import Any, ClassVar

from snugfit.errors import UsageError, needing
from snugfit.paths import TENSORBOARD
from snugfit.sizes import MIB
from snugfit.training.reporting import Reporter

_PROJECT, _STEP = "snugfit", "train/global_step"


@dataclass(frozen=True)
class TrackedRun:
    """A run that has taken `done` steps. Its `key` stays the same when it is resumed."""

    folder: Path
    key: str
    done: int
    settings: Mapping[str, Any]


class Tracker(ABC):
    """Once it has begun, it may take `growth_bytes` more than its import did."""

    package: ClassVar[str]
    growth_bytes: ClassVar[int]

    def __init__(self) -> None:
        with needing(self.package, f"The logs of --report-to {self.package}"):
            self.library: Any = import_module(self.package)

    @abstractmethod
    def begin(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def log(self, step: int, numbers: Mapping[str, float]) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...


class TensorBoard(Tracker):
    package, growth_bytes = "tensorboard", 2 * MIB

    def __init__(self) -> None:
        super().__init__()
        self._kind = import_module("torch.utils.tensorboard").SummaryWriter

    def begin(self, run: TrackedRun) -> None:
        # This hides what an interrupted command logged of steps that are now taken again.
        first = run.done + 1 if run.done else 0
        self._writer = self._kind(run.folder / TENSORBOARD, purge_step=first, flush_secs=10)

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        for name, number in numbers.items():
            self._writer.add_scalar(name, number, step)

    def finish(self) -> None:
        self._writer.close()


class WeightsAndBiases(Tracker):
    """Its own processes count towards a budget."""

    package, growth_bytes = "wandb", 48 * MIB

    def __init__(self) -> None:
        super().__init__()
        try:
            is_online = self.library.setup().settings.mode in ("online", "shared", "run")
            is_ready = not is_online or self.library.login(prompt=False)
        except self.library.Error as error:
            raise UsageError(f"--report-to wandb: {error}") from None
        if not is_ready:
            raise UsageError(
                "--report-to wandb needs a key. Run `wandb login`, or set WANDB_MODE=offline."
            )

    def begin(self, run: TrackedRun) -> None:
        settings = self.library.setup().settings
        self._run = self.library.init(
            project=settings.project or _PROJECT,
            name=settings.run_name or run.folder.resolve().name,
            id=settings.run_id or run.key,
            resume=None if settings.mode == "offline" else "allow",
            config=dict(run.settings),
            allow_val_change=True,
            settings=self.library.Settings(console="off", quiet=True),
        )
        # Its own count of steps cannot go back to a checkpoint's.
        self._run.define_metric("*", step_metric=_STEP)

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log({**numbers, _STEP: step})

    def finish(self) -> None:
        self._run.finish()


class Trackio(Tracker):
    package, growth_bytes = "trackio", 16 * MIB

    def begin(self, run: TrackedRun) -> None:
        self._run = self.library.init(
            project=os.environ.get("TRACKIO_PROJECT", _PROJECT),
            name=f"{run.folder.resolve().name}-{run.key[:4]}",
            config=dict(run.settings),
            resume="allow",
            embed=False,
        )

    def log(self, step: int, numbers: Mapping[str, float]) -> None:
        self._run.log(dict(numbers), step=step)

    def finish(self) -> None:
        self._run.finish()


_KINDS: dict[str, type[Tracker]] = {
    kind.package: kind for kind in (TensorBoard, WeightsAndBiases, Trackio)
}


class Trackers:
    """Make it before planning, so that a plan allows for their libraries."""

    def __init__(self, names: Sequence[str], reporter: Reporter) -> None:
        self._ready = [_KINDS[name]() for name in dict.fromkeys(names)]
        self._begun, self._reporter = list[Tracker](), reporter

    @contextmanager
    def at_their_largest(self) -> Iterator[None]:
        """Holds the memory that they will take, so that what is planned meanwhile leaves it."""
        ballast = b"\1" * sum(tracker.growth_bytes for tracker in self._ready)
        try:
            yield
        finally:
            del ballast

    def begin(self, run: TrackedRun) -> None:
        run = replace(run, settings=json.loads(json.dumps(run.settings, default=str)))
        self._begun, self._ready = self._ready, []
        with self._reporter.making_way():
            self._each(methodcaller("begin", run))

    def log(self, step: int, line: Mapping[str, Any]) -> None:
        """`line` has entries as `metrics.jsonl` does."""
        numbers = {
            f"eval/{name[5:]}" if name.startswith("eval_") else f"train/{name}": number
            for name, number in line.items()
            if name != "step" and number is not None
        }
        self._each(methodcaller("log", step, numbers))

    def finish(self) -> None:
        with self._reporter.making_way():
            self._each(methodcaller("finish"))
        self._begun = []

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for tracker in list(self._begun):
            try:
                call(tracker)
            except Exception as error:
                self._begun.remove(tracker)
                self._reporter.say(
                    f"Warning: {tracker.package} has failed ({error}), and gets nothing more. The "
                    "run goes on, and metrics.jsonl has all its metrics."
                )
