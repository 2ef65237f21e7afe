"""The loss of a language model on held-out examples, within a budget."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.data import batches
from snugfit.data.batches import Batch, Order
from snugfit.data.examples import Examples
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.tracer import LossFunction

Progress = Callable[[int, int], None]

# Each is a plan, which takes memory.
_LENGTHS_UNDER_A_BUDGET = 2


@dataclass(frozen=True)
class Evaluation:
    """`loss` is the mean over all the labelled `tokens`, so it does not depend on the batches."""

    loss: float
    examples: int
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 709 else math.exp(self.loss)


class Evaluator:
    """A batch has rows of like length, and as many as make `batch_tokens`, or else one."""

    def __init__(
        self,
        model: Any,
        examples: Examples,
        loss_fn: LossFunction,
        batch_tokens: int,
        budget: str | None,
        scratch: Path | None,
        exact: bool = False,
    ) -> None:
        self._examples, count, sizes = examples, len(examples), examples.lengths()
        self._step = EvalStep(model, budget=budget, fn=loss_fn, exact=exact, scratch=scratch)
        most = math.inf if budget is None else _LENGTHS_UNDER_A_BUDGET
        lengths = batches.choose_lengths(
            examples, Order(count, 1, 1, 0), count, int(sizes.max()), most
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
            self._step.plan(batches.blank_batch(height, length))

    def __call__(self, progress: Progress) -> Evaluation:
        total, tokens, done = 0.0, 0, 0
        for batch, rows in self._batches():
            count = batches.label_count(batch)
            total, tokens, done = (
                total + count * self._step(batch).item(),
                tokens + count,
                done + rows,
            )
            progress(done, len(self._examples))
        return Evaluation(total / tokens, done, tokens)

    def _batches(self) -> Iterator[tuple[Batch, int]]:
        for length, rows in self._rows.items():
            height = self._heights[length]
            for start in range(0, len(rows), height):
                chosen = rows[start : start + height]
                yield batches.make_batch(self._examples, chosen, height, [length]), len(chosen)
