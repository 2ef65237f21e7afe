"""A model's loss on held-out examples, and a classifier's accuracy, within a budget."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.data import batches
from snugfit.data.batches import Batch, Order
from snugfit.data.classes import Classified
from snugfit.data.examples import Examples
from snugfit.step.eval_step import EvalStep
from snugfit.training import losses

Progress = Callable[[int, int], None]

# Each is a plan, which takes memory.
_LENGTHS_UNDER_A_BUDGET = 2


@dataclass(frozen=True)
class Evaluation:
    """`loss` is the mean over all the labelled `tokens`, so it does not depend on the batches.

    For a classifier it is over the examples, and `outcomes` counts each true and predicted class.
    """

    loss: float
    examples: int
    tokens: int
    outcomes: Mapping[tuple[str, str], int] = field(default_factory=dict)

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)

    @property
    def accuracy(self) -> float | None:
        right = sum(count for (true, found), count in self.outcomes.items() if true == found)
        return right / self.examples if self.outcomes else None

    def quality(self) -> str:
        if self.accuracy is None:
            return f"perplexity {self.perplexity:.2f}"
        return f"accuracy {self.accuracy:.2%}"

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
    """A batch has rows of like length, and as many as make `batch_tokens`, or else one."""

    def __init__(
        self,
        model: Any,
        examples: Examples | Classified,
        precision: str,
        batch_tokens: int,
        budget: str | None,
        scratch: Path | None,
        exact: bool = False,
    ) -> None:
        self._examples, count, sizes = examples, len(examples), examples.lengths()
        fn = (
            losses.scores_in(precision)
            if isinstance(examples, Classified)
            else losses.loss_in(precision)
        )
        self._step = EvalStep(
            model, budget=budget, fn=fn, exact=exact, scratch=scratch, dynamic=False
        )
        most = math.inf if budget is None else _LENGTHS_UNDER_A_BUDGET
        lengths = batches.choose_lengths(
            sizes, Order(count, 1, 1, 0), count, int(sizes.max()), most
        )
        groups = np.searchsorted(lengths, sizes)
        self._rows = {n: np.flatnonzero(groups == i).tolist() for i, n in enumerate(lengths)}
        self._heights = {
            length: max(min(batch_tokens // length, len(rows)), 1)
            for length, rows in self._rows.items()
        }

    def plan(self) -> None:
        """Raises `BudgetError` unless every batch fits."""
        for length, height in reversed(self._heights.items()):
            self._step.plan(self._examples.blank(height, length))

    def __call__(self, progress: Progress) -> Evaluation:
        examples, outcomes = self._examples, Counter[tuple[str, str]]()
        total, tokens, done = 0.0, 0, 0
        for rows, batch, result in self.results():
            count = batches.label_count(batch)
            if isinstance(examples, Classified):
                scores, labels = result[:count], batch["labels"][:count]
                result = torch.nn.functional.cross_entropy(scores, labels)
                pairs = zip(labels.tolist(), scores.argmax(1).tolist(), strict=True)
                outcomes.update((examples.names[a], examples.names[b]) for a, b in pairs)
            total, tokens, done = total + count * result.item(), tokens + count, done + len(rows)
            progress(done, len(examples))
        return Evaluation(total / tokens, done, tokens, outcomes)

    def results(self) -> Iterator[tuple[list[int], Batch, torch.Tensor]]:
        """Each batch's rows, itself, and its loss or else its scores."""
        for length, rows in self._rows.items():
            height = self._heights[length]
            for start in range(0, len(rows), height):
                if self._examples.needs_room:
                    self._step.release()
                batch = self._examples.batch(
                    chosen := rows[start : start + height], height, [length]
                )
                yield chosen, batch, self._step(batch)
