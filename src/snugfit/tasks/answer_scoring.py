"""`eval --generate`: compares the answers that a model writes with the data's."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal

from snugfit import system
from snugfit.data.batches import Dataset
from snugfit.inference.evaluator import Evaluation, Progress
from snugfit.inference.forward_passes import Evaluates, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.options.inference import EvalOptions
from snugfit.tasks.base import Task

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?", re.ASCII)
_FEWEST_TOKENS = 16


def final_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(found[-1].replace(",", "")) if found else None


def answer_limit(examples: Dataset) -> int:
    """Room for an answer that is wordier than any of the data's."""
    if not hasattr(examples, "last_answer"):
        return _FEWEST_TOKENS
    answers = (examples.last_answer(row)[1] for row in range(len(examples)))
    return max(2 * max(map(len, answers)), _FEWEST_TOKENS)


def evaluator_for(
    task: Task,
    model: LoadedModel,
    examples: Dataset,
    options: EvalOptions,
    runner: Runner | None = None,
) -> Evaluates:
    """`runner` has the model, if that is open already."""
    if not options.generate:
        return model.evaluator(task, examples, runner)
    return _WithAnswers(task, model, examples, options.max_new_tokens or answer_limit(examples))


@dataclass(frozen=True)
class _WithAnswers:
    """Generation comes first, since it needs the most, and a refusal should not wait."""

    task: Task
    model: LoadedModel
    examples: Dataset
    most_tokens: int

    def plan(self) -> None:
        """Each of the two parts is planned as it starts, so that they never share the budget."""

    def __call__(self, progress: Progress) -> Evaluation:
        count, same, numbered, right = len(self.examples), 0, 0, 0
        answers = self.task.answers(self.model, self.examples, self.most_tokens)
        for done, (_, expected, generated) in enumerate(answers, start=1):
            same += expected.casefold().split() == generated.casefold().split()
            if (number := final_number(expected)) is not None:
                numbered, right = numbered + 1, right + (final_number(generated) == number)
            progress(done, count)
        system.trim_heap()
        scores = {"exact_match": same / count}
        if 2 * numbered > count:
            scores["final_number"] = right / numbered
        found = self.model.evaluator(self.task, self.examples)(progress)
        return replace(found, metrics={**found.metrics, **scores})
