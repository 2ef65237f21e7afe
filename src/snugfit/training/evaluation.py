"""A model's loss on held-out examples, and how often a classifier is right, within a budget."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data import batches
from snugfit.data.batches import Batch, BatchOrder
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.labelled_examples import LabelledExamples
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.models.tasks import Task
from snugfit.names import FIGURES
from snugfit.sizes import MIB
from snugfit.step.eval_step import EvalStep
from snugfit.training import losses

Progress = Callable[[int, int], None]

FREE_BYTES = 8 * MIB
"""What making a batch may take without the arena being released."""

_SUMS = 6
# Each is a plan, which takes memory.
_LENGTHS_UNDER_A_BUDGET = 2


@dataclass(frozen=True)
class Evaluation:
    """`loss` is the mean over all the labelled `tokens`, so it does not depend on the batches.

    For a classifier it is over the examples, and `outcomes` counts each true and predicted class.
    `figures` are the task's other measures.
    """

    loss: float
    examples: int
    tokens: int
    outcomes: Mapping[tuple[str, str], int] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)

    def quality(self) -> str:
        figures = self.figures or {"perplexity": self.perplexity}
        return ", ".join(FIGURES[name].format(figure) for name, figure in figures.items())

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

    Workers take the rows in turn, and each gets the figures for them all.
    """

    def __init__(
        self,
        model: Any,
        examples: CausalExamples | LabelledExamples,
        task: Task,
        precision: str,
        batch_tokens: int,
        budget: str | None,
        scratch: Path | None,
        exact: bool = False,
        workers: Workers = ALONE,
        host_budget: str | None = None,
    ) -> None:
        self._task, self._workers = task, workers
        self._examples, count, sizes = examples, len(examples), examples.lengths()
        fn = (
            losses.scores_in(precision)
            if isinstance(examples, LabelledExamples)
            else losses.loss_in(precision, task)
        )
        self._step = EvalStep(
            model,
            budget=budget,
            fn=fn,
            exact=exact,
            scratch=scratch,
            dynamic=False,
            host_budget=host_budget,
        )
        most = math.inf if budget is None else _LENGTHS_UNDER_A_BUDGET
        lengths = batches.choose_lengths(
            sizes, BatchOrder(count, 1, 1, 0), count, int(sizes.max()), most
        )
        groups, is_own = (
            np.searchsorted(lengths, sizes),
            np.arange(count) % workers.size == workers.rank,
        )
        self._own_count = int(is_own.sum())
        self._rows = {
            n: np.flatnonzero(is_own & (groups == i)).tolist() for i, n in enumerate(lengths)
        }
        self._heights = {
            length: max(min(batch_tokens // length, len(rows)), 1)
            for length, rows in self._rows.items()
        }

    def plan(self) -> None:
        """Raises `BudgetError` unless every batch fits."""
        for length, height in reversed(self._heights.items()):
            self._step.plan(self._examples.blank(height, length))

    def __call__(self, progress: Progress) -> Evaluation:
        parts = self._workers.each("evaluating", lambda: self._own_part(progress))
        total, tokens, done = (
            sum(part[name] for part in parts) for name in ("loss", "tokens", "rows")
        )
        sums = torch.tensor([part["sums"] for part in parts], dtype=torch.float64).sum(0)
        outcomes = Counter[tuple[str, str]]()
        for part in parts:
            outcomes.update({(true, found): count for (true, found), count in part["outcomes"]})
        return Evaluation(total / tokens, done, tokens, outcomes, _figures(self._task, sums / done))

    def _own_part(self, progress: Progress) -> dict[str, Any]:
        examples, outcomes = self._examples, Counter[tuple[str, str]]()
        total, tokens, done, sums = 0.0, 0, 0, torch.zeros(_SUMS, dtype=torch.float64)
        for rows, batch, result in self.results():
            count = batches.label_count(batch)
            if isinstance(examples, LabelledExamples):
                scores, labels = result[:count], batch["labels"][:count]
                result = losses.compare(self._task, scores, labels)
                sums += _sums(self._task, scores, labels)
                if not labels.is_floating_point():
                    pairs = zip(labels.tolist(), scores.argmax(1).tolist(), strict=True)
                    outcomes.update((examples.names[a], examples.names[b]) for a, b in pairs)
            total, tokens, done = total + count * result.item(), tokens + count, done + len(rows)
            progress(len(examples) * done // self._own_count, len(examples))
        totals = {"loss": total, "tokens": tokens, "rows": done}
        return totals | {"sums": sums.tolist(), "outcomes": [*outcomes.items()]}

    def results(self) -> Iterator[tuple[list[int], Batch, torch.Tensor]]:
        """Each batch's rows, itself, and its loss or else its scores."""
        for length, rows in self._rows.items():
            height = self._heights[length]
            for start in range(0, len(rows), height):
                if self._examples.making_bytes > FREE_BYTES:
                    self._step.release()
                batch = self._examples.batch(
                    chosen := rows[start : start + height], height, [length]
                )
                yield chosen, batch, self._step(batch).cpu()


def _sums(task: Task, scores: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Of x, y, their squares, their product and their agreement, where x is what was predicted."""
    if not labels.is_floating_point():
        scores, labels = scores.argmax(1, keepdim=True), labels[:, None]
    x, y = (
        (scores > 0 if task.name == "multi-label-classification" else scores).double(),
        labels.double(),
    )
    return torch.stack([part.sum() for part in (x, y, x * x, y * y, x * y, (x == y).all(1))])


def _figures(task: Task, means: torch.Tensor) -> dict[str, float]:
    x, y, xx, yy, xy, agreement = means.tolist()
    if task.name == "regression":
        spreads = math.sqrt(max((xx - x * x) * (yy - y * y), 0))
        error = math.sqrt(max(xx - 2 * xy + yy, 0))
        return {"rmse": error, "correlation": (xy - x * y) / spreads if spreads else 0.0}
    if task.name == "multi-label-classification":
        return {"f1": 2 * xy / (x + y) if x + y else 1.0, "accuracy": agreement}
    return {"accuracy": agreement} if task.labels else {}
