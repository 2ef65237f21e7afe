"""What a task runs outside its training step: evaluation, and any pass that a batch needs first."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from snugfit.compiler.numerics import Numerics
from snugfit.data.batches import Batch, Dataset
from snugfit.device_and_budget import Resources
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.inference.evaluator import Evaluation, Evaluator, InferenceTask, Progress
from snugfit.planner.plan import Plan
from snugfit.step.eval_step import CommandEvalStep
from snugfit.tracing.model_call import LossFunction

_LENGTHS_OF_ONE_TRACE, _LENGTHS_TRACED_APART = 8, 2


@dataclass(frozen=True)
class Runner:
    """A model, and how it is to be run."""

    model: Any
    precision: str
    resources: Resources
    exact: bool = False
    workers: Workers = ALONE

    @property
    def shares_traces(self) -> bool:
        return self.resources.device.is_host and not self.exact


class Evaluates(Protocol):
    def plan(self) -> None:
        """Raises `BudgetError` unless every batch fits."""

    def __call__(self, progress: Progress) -> Evaluation: ...


class LengthStep:
    """A forward pass for batches that differ only in their length, which is one of the `lengths`.

    It is in evaluation mode, unless it `keeps_mode`.
    """

    def __init__(
        self,
        runner: Runner,
        fn: LossFunction,
        blank: Callable[[int], Batch],
        longest: int,
        keeps_mode: bool = False,
    ) -> None:
        is_shared = runner.shares_traces
        count = _LENGTHS_OF_ONE_TRACE if is_shared else _LENGTHS_TRACED_APART
        self.lengths = sorted({max(-(-longest * n // count), 2) for n in range(1, count + 1)})
        self.step = CommandEvalStep(
            runner.model, fn=fn, exact=runner.exact, dynamic=is_shared, **runner.resources.limits()
        )
        self.step.keeps_mode, self._blank, self._is_shared = keeps_mode, blank, is_shared
        self._is_planned = False

    def plan(self) -> Plan:
        """The plan of the longest batch."""
        longest = self.lengths[-1]
        if self._is_shared and not (self._is_planned or self.step.numerics.shapes.seen):
            self.step.expect(self._blank(longest), self._blank(longest + 1))
        self._is_planned = True
        return self.step.plan(self._blank(longest))

    def __call__(self, batch: Batch) -> Any:
        if not self._is_planned:
            self.plan()
        return self.step(batch)


class ForwardPasses:
    """By default there is only evaluation. A subclass's state is saved with each checkpoint."""

    def __init__(self, task: InferenceTask, runner: Runner) -> None:
        self.task, self.runner = task, runner

    def evaluator(self, examples: Dataset, batch_tokens: int) -> Evaluates:
        runner = self.runner
        return Evaluator(
            runner.model,
            examples,
            self.task,
            runner.precision,
            batch_tokens,
            runner.resources,
            runner.exact,
            runner.workers,
        )

    def plan(self) -> None:
        """Plans the passes that training needs, or raises `BudgetError`."""

    def batches(
        self,
        update: Sequence[Sequence[int]],
        lengths: Sequence[int],
        usual: Callable[[], list[Batch | None]],
    ) -> list[Batch | None]:
        """This worker's batches for the rows of an `update`, given how they are `usual`ly made."""
        return usual()

    def seconds(self, update: Sequence[Sequence[int]], is_repeat: bool) -> float:
        """The time of an update's passes, which may be less in an epoch that `is_repeat`."""
        return 0.0

    @cached_property
    def training_steps(self) -> Mapping[str, CommandEvalStep]:
        """The steps whose rounding changes what is learned, by name."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {name: step.numerics.to_record() for name, step in self.training_steps.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name in state.keys() & self.training_steps.keys():
            self.training_steps[name].numerics.follow(Numerics.from_record(state[name]))
