"""Measures a model's loss and its task's metrics on held-out examples, within a budget."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product, zip_longest
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch

from snugfit.data import batches
from snugfit.data.batches import Batch, BatchOrder, Dataset
from snugfit.device_and_budget import Resources
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.names import METRIC_FORMATS
from snugfit.sizes import MIB
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import LossFunction

Progress = Callable[[int, int], None]

FREE_BYTES = 8 * MIB
"""The memory that making a batch may take, without the arena being released."""

# Each is a plan, which takes memory.
_LENGTHS_UNDER_A_BUDGET = 2


class BatchMetrics(NamedTuple):
    """A batch's mean loss, the `sums` that its metrics need, and its true and predicted classes."""

    loss: float
    sums: Sequence[float] = ()
    outcomes: Sequence[tuple[str, str]] = ()


class InferenceTask(Protocol):
    """The part of a task that inference needs. `tasks.base.Task` describes it."""

    has_tokens: ClassVar[bool]

    def auto_class(self) -> Any: ...

    def forward_passes(self, runner: Any) -> Any: ...

    def config_changes(self) -> dict[str, Any]: ...

    def eval_function(self, precision: str) -> LossFunction: ...

    def batch_metrics(self, output: torch.Tensor, batch: Batch) -> BatchMetrics: ...

    def metrics(self, means: Sequence[float]) -> dict[str, float]: ...

    def metrics_of_loss(self, loss: float) -> dict[str, float]: ...


@dataclass(frozen=True)
class Evaluation:
    """`loss` is the mean over all `label_count` labels, so it does not depend on the batches.

    `of_loss` are metrics that only restate it. `outcomes` counts each true and predicted class.
    """

    loss: float
    examples: int
    label_count: int
    metrics: Mapping[str, float]
    of_loss: Mapping[str, float] = field(default_factory=dict)
    outcomes: Mapping[tuple[str, str], int] = field(default_factory=dict)

    def summary(self) -> str:
        """The loss, and then each metric with its name."""
        metrics = {**self.of_loss, **self.metrics}.items()
        named = (METRIC_FORMATS.get(name, f"{name} {{:.4g}}").format(x) for name, x in metrics)
        return ", ".join([f"{self.loss:.4f}", *named])

    def confusions(self, most: int) -> list[dict[str, Any]]:
        """The commonest mistakes, each with all the `examples` of its true class."""
        sizes = Counter[str]()
        for (true, _), count in self.outcomes.items():
            sizes[true] += count
        wrong = sorted(
            (-count, *pair) for pair, count in self.outcomes.items() if pair[0] != pair[1]
        )
        return [
            {"true": true, "predicted": found, "count": -count, "examples": sizes[true]}
            for count, true, found in wrong[:most]
        ]


class Evaluator:
    """A batch has rows of like length, and as many as make `batch_tokens`, or else one.

    Workers take the rows in turn, and each gets the metrics of them all.
    """

    def __init__(
        self,
        model: Any,
        examples: Dataset,
        task: InferenceTask,
        precision: str,
        batch_tokens: int,
        resources: Resources,
        exact: bool = False,
        workers: Workers = ALONE,
    ) -> None:
        self._task, self._workers, self._examples = task, workers, examples
        fn = task.eval_function(precision)
        self._step = EvalStep(model, fn=fn, exact=exact, dynamic=False, **resources.limits())
        count, sizes = len(examples), examples.lengths()
        most = math.inf if resources.budget is None else _LENGTHS_UNDER_A_BUDGET
        order = BatchOrder(count, 1, 1, 0)
        lengths = batches.choose_lengths(sizes, order, count, int(sizes.max()), most)
        groups = np.searchsorted(lengths, sizes)
        is_own = np.arange(count) % workers.size == workers.rank
        self._own_count = int(is_own.sum())
        self._rows = {n: np.flatnonzero(is_own & (groups == i)) for i, n in enumerate(lengths)}
        self._heights = {
            length: max(min(batch_tokens // length, len(rows)), 1)
            for length, rows in self._rows.items()
        }

    def plan(self) -> None:
        """Raises `BudgetError` unless every batch fits."""
        for length, height in reversed(self._heights.items()):
            self._step.plan(self._examples.blank(height, length))

    def __call__(self, progress: Progress) -> Evaluation:
        parts = self._workers.run_on_all("evaluating", lambda: self._own_part(progress))
        total, labels, rows, *sums = added([part["sums"] for part in parts])
        outcomes = Counter[tuple[str, str]]()
        for part in parts:
            outcomes.update({(true, found): count for (true, found), count in part["outcomes"]})
        loss, metrics = total / labels, self._task.metrics([x / rows for x in sums])
        of_loss = self._task.metrics_of_loss(loss)
        return Evaluation(loss, int(rows), int(labels), metrics, of_loss, outcomes)

    def _own_part(self, progress: Progress) -> dict[str, Any]:
        sums, outcomes, done = list[float](), Counter[tuple[str, str]](), 0
        for rows, batch, output in self.results():
            count, found = batches.label_count(batch), self._task.batch_metrics(output, batch)
            sums = added([sums, [count * found.loss, count, len(rows), *found.sums]])
            outcomes.update(found.outcomes)
            done += len(rows)
            progress(len(self._examples) * done // self._own_count, len(self._examples))
        return {"sums": sums, "outcomes": [*outcomes.items()]}

    def results(self, window: int | None = None) -> Iterator[tuple[list[int], Batch, torch.Tensor]]:
        """Yields each batch's rows, the batch, and what the task's `eval_function` gave.

        Batches go by length within each `window` of so many rows, which by default is all of them.
        """
        count = len(self._examples)
        for first, (length, rows) in product(range(0, count, window or count), self._rows.items()):
            low, high = np.searchsorted(rows, [first, first + (window or count)])
            height = self._heights[length]
            for start in range(low, high, height):
                if self._examples.making_bytes > FREE_BYTES:
                    self._step.release()
                chosen = rows[start : min(start + height, high)].tolist()
                batch = self._examples.batch(chosen, height, [length])
                yield chosen, batch, self._step(batch).cpu()


def finite_or_none(metrics: Mapping[str, float]) -> dict[str, Any]:
    """JSON has no NaN and no infinity."""
    return {name: x if math.isfinite(x) else None for name, x in metrics.items()}


def added(rows: Sequence[Sequence[float]]) -> list[float]:
    return [sum(column) for column in zip_longest(*rows, fillvalue=0.0)]
