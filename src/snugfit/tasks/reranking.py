"""The task of scoring how well a passage answers a query, with a model that reads both at once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional as F

from snugfit.data import retrieval_rows
from snugfit.data.batches import Dataset
from snugfit.data.dataset_files import DataFiles
from snugfit.data.ranked_examples import RankedExamples, read_ranked
from snugfit.device_and_budget import Say
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.errors import UsageError
from snugfit.inference import ranking
from snugfit.inference.evaluator import Evaluation, Evaluator, Progress, added
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, model_files
from snugfit.options.inference import EvalOptions, InferenceOptions
from snugfit.options.model_and_data import fitted_length
from snugfit.options.training import FULL_RATE, LORA_RATE
from snugfit.tasks import held_out
from snugfit.tasks.base import ExamplePreview, Task, TaskData, TrainingRequest
from snugfit.tasks.classifier import mean_of_labelled
from snugfit.tasks.classifier_inputs import pad_id_for
from snugfit.tasks.regression import Regression

_LABELS = ("relevance",)


@dataclass(frozen=True)
class Reranking(Regression):
    """The loss is the binary cross-entropy, so a score is a probability."""

    name, epochs = "reranking", 1
    pipeline_tag = "text-ranking"
    data_description = "rows with query, passage and label"

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        options, own = request.options, request.own_task
        if isinstance(own, cls):
            return True
        if options.fields or options.columns.names or not cls.suits(request.config):
            return False
        is_judged = retrieval_rows.has_scores(request.fields) or isinstance(own, Regression)
        return is_judged and retrieval_rows.has_usual_names(request.fields)

    @classmethod
    def of_model(cls, config: Any) -> Self | None:
        return None

    @classmethod
    def of_use(cls, model: LoadedModel, options: InferenceOptions, own: Task) -> Task | None:
        """A cross-encoder's configuration is that of any model that gives one number."""
        if type(own) is not Regression or model.usage or not isinstance(options, EvalOptions):
            return None
        data = DataFiles.at(options.data, options.reading, held_out=True)
        return (
            cls(own.labels, own.pad_id)
            if retrieval_rows.has_usual_names(data.usual_fields)
            else None
        )

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        """A reranker that is trained further forgets at a classifier's rates."""
        return FULL_RATE if full else LORA_RATE, None

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source, own = request.options, request.reference.tokenizer, request.own_task
        if options.data is None:
            return super().read(request, say)
        longest = model_files.longest_input(request.config)
        length = fitted_length(options.max_length, longest, options.model)
        tokenizer = model_files.load_tokenizer(source)
        pad_id = pad_id_for(request.config, request.reference.manifest.usage, tokenizer)

        def read(data: DataFiles, limit: int | None) -> tuple[RankedExamples, str]:
            return read_ranked(
                options.suiting(data).columns, tokenizer, pad_id, length, data, limit
            )

        examples, held = held_out.read_both(options, read, say)
        if examples.lowest == examples.highest:
            raise UsageError(
                f"All the passages of {options.data} are equally relevant. Add negatives, or a "
                "label for each, or train with --task embedding."
            )
        keeps_head = isinstance(own, Regression) and len(own.labels) == 1
        fields = {"text_field": examples.fields.query, "pair_field": examples.fields.document}
        return TaskData(
            cls(own.labels if isinstance(own, Regression) and keeps_head else _LABELS, pad_id),
            examples,
            held,
            max_length=length,
            files=export.pack_tokenizer(tokenizer, source),
            usage={"layout": "text pairs", **fields},
            keeps_head=keeps_head,
        )

    def config_changes(self) -> dict[str, Any]:
        """transformers has no problem type for one probability."""
        return {k: v for k, v in super().config_changes().items() if k != "problem_type"}

    def head_purpose(self) -> str:
        return "relevance"

    def opener(self, folder: str, is_whole: bool) -> str | None:
        return f"sentence_transformers.CrossEncoder({folder!r})" if is_whole else None

    def loss(
        self, scores: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        errors = F.binary_cross_entropy_with_logits(scores, labels.nan_to_num(), reduction="none")
        return mean_of_labelled(errors, labels)

    def probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.sigmoid()

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, RankedExamples)
        for row in range(len(examples)):
            yield ExamplePreview(examples[row]["ids"], [examples.relevance(row)])

    def forward_passes(self, runner: Runner) -> ForwardPasses:
        return _RerankingPasses(self, runner)

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        tokenizer = model_files.load_tokenizer(model.reference.tokenizer)
        pad_id = pad_id_for(model.config, model.usage, tokenizer)
        data = DataFiles.at(options.data, options.reading, held_out=True)
        length = model.max_length(options.max_length)
        examples, summary = read_ranked(
            options.columns, tokenizer, pad_id, length, data, options.limit
        )
        say(f"Data: {summary}")
        return model.evaluator(replace(self, pad_id=pad_id), examples)


class _RerankingPasses(ForwardPasses):
    def evaluator(self, examples: Dataset, batch_tokens: int) -> Evaluates:
        if not isinstance(examples, RankedExamples):
            return super().evaluator(examples, batch_tokens)
        alone = ForwardPasses(self.task, replace(self.runner, workers=ALONE))
        scorer = alone.evaluator(examples, batch_tokens)
        assert isinstance(scorer, Evaluator)
        return _RankingEvaluator(scorer, examples, self.runner.workers)


@dataclass(frozen=True)
class _RankingEvaluator:
    """A query's passages are ranked among themselves, if some are more relevant than others."""

    scorer: Evaluator
    examples: RankedExamples
    workers: Workers

    def plan(self) -> None:
        self.scorer.plan()

    def __call__(self, progress: Progress) -> Evaluation:
        loss, metrics = self.workers.run_on_leader(partial(self._measured, progress))
        return Evaluation(loss, len(self.examples), len(self.examples), metrics)

    def _measured(self, progress: Progress) -> tuple[float, Mapping[str, float]]:
        scores, gains, done = torch.zeros(len(self.examples)), torch.zeros(len(self.examples)), 0
        for rows, batch, output in self.scorer.results():
            scores[rows], gains[rows] = output[: len(rows), 0], batch["labels"][: len(rows), 0]
            progress(done := done + len(rows), len(scores))
        loss = F.binary_cross_entropy_with_logits(scores, gains).item()
        keys = self.examples.group_keys()
        # Of two passages with the same score, the less relevant counts as first.
        order = np.lexsort((gains.numpy(), -scores.numpy(), keys))
        queries = np.split(gains.numpy()[order], np.flatnonzero(np.diff(keys[order])) + 1)
        ranked: list[Sequence[float]] = [own.tolist() for own in queries if np.ptp(own)]
        if not ranked:
            return loss, {"accuracy": ((scores > 0) == (gains > 0.5)).float().mean().item()}
        totals = added([ranking.ranking_scores(own, [*filter(None, own)]) for own in ranked])
        return loss, {
            n: total / len(ranked) for n, total in zip(ranking.NAMES, totals, strict=True)
        }
