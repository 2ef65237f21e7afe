"""Scores answers outside the step: by the reference, for KTO's divergence, and to evaluate.

The reference is the model that the run began with. It is opened again on the same files, so its
weights take no memory. An example's scores by it are computed when first needed, and then kept.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch

from snugfit.data import preference_examples
from snugfit.data.batches import Batch
from snugfit.data.causal_examples import split_at_answer
from snugfit.data.preference_examples import Item, PreferenceExamples
from snugfit.inference.evaluator import Evaluation, Progress, added
from snugfit.inference.forward_passes import ForwardPasses, LengthStep, Runner
from snugfit.step.eval_step import CommandEvalStep
from snugfit.tasks.base import in_precision
from snugfit.tasks.preference_losses import answer_sums, losses_and_rewards

if TYPE_CHECKING:
    from snugfit.tasks.preference import Preference

_ROW_TOKENS, _EVALUATED_AT_ONCE = 1024, 32


class Scorer:
    """Gives the `answer_sums` of items that are laid out as these examples are."""

    def __init__(self, runner: Runner, task: "Preference", examples: PreferenceExamples) -> None:
        self._examples, longest = examples, task.longest
        if examples.is_end_to_end:
            longest = max(longest, min(_ROW_TOKENS, int(examples.lengths().sum())))
        fn = in_precision(runner.precision, partial(answer_sums, task.typical_length))
        self.step = LengthStep(runner, fn, lambda length: self._batch([], [length]), longest)

    def __call__(self, items: Sequence[Item]) -> torch.Tensor:
        lengths, parts = self.step.lengths, [torch.zeros(0, 6)]
        for row in preference_examples.in_rows(items, lengths[-1] * self._examples.is_end_to_end):
            batch = self._batch(items[row.start : row.stop], lengths)
            parts.append(self.step(batch)[: len(row)].cpu())
        return torch.cat(parts)

    def seconds(self, tokens: int) -> float:
        return self._seconds_for_a_token * tokens

    @cached_property
    def _seconds_for_a_token(self) -> float:
        return self.step.plan().step_seconds / self.step.lengths[-1]

    def _batch(self, items: Sequence[Item], lengths: Sequence[int]) -> Batch:
        if self._examples.is_end_to_end:
            return self._examples.end_to_end(items, lengths)
        return self._examples.padded(items, 1, lengths)


class ReferenceScores:
    def __init__(self, scorer: Scorer | None, examples: PreferenceExamples) -> None:
        self._scorer, self._examples = scorer, examples
        self.known = torch.full((len(examples), 2), torch.nan if scorer else 0.0)

    def __getitem__(self, rows: list[int]) -> torch.Tensor:
        missing = [row for row in rows if self.known[row, 0].isnan()]
        if missing and self._scorer:
            self.known[missing] = self._scorer([*map(self._examples.item, missing)])[:, :2]
        return self.known[rows]


class PreferencePasses(ForwardPasses):
    def __init__(self, task: "Preference", runner: Runner, examples: PreferenceExamples) -> None:
        super().__init__(task, runner)
        self._task, self._examples = task, examples
        self.policy = Scorer(runner, task, examples)
        self.reference = task.reference and Scorer(
            replace(runner, model=task.reference), task, examples
        )
        self._scores = ReferenceScores(self.reference, examples)

    def evaluator(self, examples: Any, batch_tokens: int) -> "_RewardEvaluator":
        return _RewardEvaluator(self._task, self, examples)

    @cached_property
    def _used_in_training(self) -> dict[str, Scorer]:
        found = {"reference": self.reference} if self.reference else {}
        return found | ({"policy": self.policy} if self._task.loss == "kto" else {})

    @cached_property
    def training_steps(self) -> Mapping[str, CommandEvalStep]:
        return {name: scorer.step.step for name, scorer in self._used_in_training.items()}

    def plan(self) -> None:
        for scorer in self._used_in_training.values():
            scorer.step.plan()

    def seconds(self, update: Sequence[Sequence[int]], is_repeat: bool) -> float:
        passes = (not is_repeat) + 2 * (self._task.loss == "kto")
        tokens = sum(int(self._examples.lengths()[list(rows)].sum()) for rows in update)
        return self.reference.seconds(passes * tokens) if self.reference else 0

    def batches(
        self,
        update: Sequence[Sequence[int]],
        lengths: Sequence[int],
        usual: Callable[[], list[Batch | None]],
    ) -> list[Batch | None]:
        """What a batch's examples have in common is found first, so that it may then be split."""
        weights, offsets = dict[int, float](), dict[int, float]()
        for rows in update:
            weights |= zip(rows, _weights(self._task, self._examples, rows), strict=True)
            offsets |= dict.fromkeys(rows, self._divergence(rows))
        batches = usual()
        for batch in filter(None, batches):
            own = batch.pop("rows").tolist()
            batch["reference"][: len(own)] = self._scores[own]
            batch["weights"][: len(own)] = torch.tensor([weights[row] for row in own])
            batch["offsets"][: len(own)] = torch.tensor([offsets[row] for row in own])
        return batches

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"scores": self._scores.known}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._scores.known = state["scores"].clone()

    def _divergence(self, rows: Sequence[int]) -> float:
        """KTO estimates how far the model is from the reference on prompts with others' answers."""
        if self._task.loss != "kto" or len(rows) < 2:
            return 0.0
        workers, longest = self.runner.workers, self._task.longest

        def mismatched(place: int) -> Item:
            prompt, _ = split_at_answer(*self._examples.item(rows[place])[0])
            _, answer = split_at_answer(*self._examples.item(rows[place - 1])[0])
            return [
                ((prompt + answer)[:longest], ([0] * len(prompt) + [1] * len(answer))[:longest])
            ]

        def own_total() -> float:
            assert self.reference
            items = [*map(mismatched, range(workers.rank, len(rows), workers.size))]
            return (self.policy(items) - self.reference(items))[:, 0].sum().item()

        return max(sum(workers.run_on_all("scoring answers", own_total)) / len(rows), 0.0)


def _weights(task: "Preference", examples: PreferenceExamples, rows: Sequence[int]) -> list[float]:
    if task.loss == "orpo":
        return [len(rows) / sum(len(examples.item(row)[0][0]) - 1 for row in rows)] * len(rows)
    good, bad = task.balance
    return [good if examples.is_desirable(row) else -bad for row in rows]


class _RewardEvaluator:
    """KTO's loss is measured with no divergence, so that it does not depend on the batches."""

    def __init__(
        self, task: "Preference", passes: PreferencePasses, examples: PreferenceExamples
    ) -> None:
        self._examples, self._workers = examples, passes.runner.workers
        self._task, self._policy, self._reference = task, passes.policy, passes.reference
        self._scores = ReferenceScores(self._reference, examples)

    def plan(self) -> None:
        for scorer in filter(None, (self._policy, self._reference)):
            scorer.step.plan()

    def __call__(self, progress: Progress) -> Evaluation:
        sums = added(self._workers.run_on_all("evaluating", partial(self._own_sums, progress)))
        count, (loss, right, good, bad, goods, bads) = len(self._examples), sums
        margin = good / max(goods, 1) - bad / max(bads, 1)
        metrics = {"reward_accuracy": right / count, "reward_margin": margin}
        return Evaluation(loss / count, count, count, metrics)

    def _own_sums(self, progress: Progress) -> list[float]:
        examples, task, totals = self._examples, self._task, list[float]()
        own = range(self._workers.rank, len(examples), self._workers.size)
        for start in range(0, len(own), _EVALUATED_AT_ONCE):
            rows = list(own[start : start + _EVALUATED_AT_ONCE])
            sums = self._policy([*map(examples.item, rows)])
            weights = torch.tensor([_weights(task, examples, [row])[0] for row in rows])
            terms = {"reference": self._scores[rows], "weights": weights, "offsets": weights * 0}
            losses, rewards = losses_and_rewards(task.loss, task.beta, sums, terms)
            if examples.is_paired:
                good, bad = rewards.unbind(1)
                leads = good - bad
            else:
                good, bad = rewards[weights > 0, 0], rewards[weights < 0, 0]
                leads = rewards[:, 0] * weights.sign()
            # Before training there are only ties, up to rounding, and each counts as a half.
            right = (leads.round(decimals=4).sign() + 1) / 2
            found = (part.sum().item() for part in (losses, right, good, bad))
            totals = added([totals, [*found, len(good), len(bad)]])
            progress(rows[-1] + 1, len(examples))
        return totals
