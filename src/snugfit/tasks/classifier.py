"""What the tasks that label a whole text or image share. By default it has exactly one class."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.nn import functional as F

from snugfit.data import labelled_examples, unlabelled_rows
from snugfit.data.batches import Batch, Dataset, label_count
from snugfit.data.example_display import CLOSING, OPENING
from snugfit.data.label_parsing import LabelKind
from snugfit.data.labelled_examples import LabelledExamples, LabelledRows
from snugfit.data.terminal_escaping import escaped
from snugfit.device_and_budget import Say
from snugfit.errors import UsageError
from snugfit.inference.evaluator import BatchMetrics, Evaluator
from snugfit.inference.forward_passes import Evaluates
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import classifier_head
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.training import LABEL_SMOOTHING
from snugfit.sizes import counted, some
from snugfit.tasks.base import ExamplePreview, Task, TaskData, TrainingRequest, in_precision
from snugfit.tasks.classifier_inputs import InputReader, ReaderSetup, summary_of
from snugfit.tasks.head_task import HeadTask
from snugfit.tasks.labelled_data import read_labelled
from snugfit.tracing.model_call import LossFunction, default_loss

Ranking = list[tuple[str, float]]
"""Each label with its probability, from the likeliest, or else the one number."""

# So many results of `predict` may wait for an earlier input's.
_WAITING_SCORES, _WAITING_ROWS, _LEAST_WAITING_ROWS = 2**19, 2048, 16


@dataclass
class Verdict:
    """One input's result, as the `cells` of a line and as the `fields` of a JSON record."""

    cells: list[str]
    fields: dict[str, Any]
    is_paragraph: bool = False

    def record(self) -> dict[str, Any]:
        return self.fields

    def pieces(self) -> Iterator[str]:
        yield "\t".join(map(escaped, self.cells))

    def remark(self) -> str:
        return ""


@dataclass(frozen=True)
class Classifier(HeadTask):
    label_kind: ClassVar[LabelKind] = LabelKind.CLASS
    label_smoothing: ClassVar[float | None] = LABEL_SMOOTHING
    eval_unit = "example"

    @classmethod
    @abstractmethod
    def reader(cls, setup: ReaderSetup) -> InputReader: ...

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        return read_labelled(cls, request, say)

    @classmethod
    def sample_labels(cls, own: Task) -> tuple[str, ...]:
        """The labels to plan with, where there is no data."""
        return own.labels if isinstance(own, cls) and own.name == cls.name else ("0", "1")

    @classmethod
    def listed_labels(
        cls, request: TrainingRequest, found: LabelledRows, is_stream: bool, title: Path
    ) -> tuple[str, ...]:
        """The classes that are settled without the data. Rows of other classes may be left out."""
        listed, resumed = request.options.labels, request.resumed_task
        # A head that has been trained cannot gain or lose a class.
        if isinstance(resumed, cls) and resumed.name == cls.name:
            others = [name for name in found.places if name not in resumed.labels]
            if is_stream or others in ([], [labelled_examples.UNLABELLED]):
                listed = listed or resumed.labels
                unlabelled_rows.leave_out_unless_listed(found, listed, title)
                others = [name for name in others if name in found.places]
            if is_stream and 0 < len(others) < len(found.places):
                rows = counted(sum(found.counts[name] for name in others), "row")
                found.ignore(
                    others,
                    f"\n  Dropped {rows} with a class that this run's head lacks: {some(others)}. "
                    "A new run, with another --out, can learn them.",
                )
        if listed:
            unlabelled_rows.leave_out_unless_listed(found, listed, title)
        else:
            unlabelled_rows.leave_out_if_rare(found, title)
        return listed

    @classmethod
    def for_data(
        cls,
        request: TrainingRequest,
        found: LabelledRows,
        listed: Sequence[str],
        columns: Sequence[str],
        title: Path,
    ) -> tuple["Classifier", bool]:
        """The task with the data's labels, and whether the model keeps its head."""
        names = listed or (
            columns if len(columns) > 1 else labelled_examples.label_names(found, title)
        )
        return cls.with_labels(request, names)

    def start_head(self, model: Any, data: TaskData, has_weights: bool) -> None:
        super().start_head(model, data, has_weights)
        if data.keeps_head or not (has_weights and isinstance(data.examples, LabelledExamples)):
            return
        if (offsets := self.first_scores(data.examples)) is not None:
            classifier_head.start_head(model, offsets, self.head_rate_scale)

    def first_scores(self, examples: LabelledExamples) -> torch.Tensor | None:
        """What a new head should give at first, where that would take many steps to learn."""
        return None

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        """Uses the model's own loss where that is the same as `loss`."""
        if self.label_kind is LabelKind.CLASS and not smoothing:
            return in_precision(precision, default_loss)
        return in_precision(precision, partial(_loss, self, smoothing or 0.0))

    def loss(
        self, scores: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0
    ) -> torch.Tensor:
        """The mean over the rows that have labels."""
        return F.cross_entropy(scores, labels, label_smoothing=smoothing)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, LabelledExamples)
        for row, target in enumerate(examples.classes):
            ids = examples.inputs_of(row).get("input_ids")
            yield ExamplePreview([] if ids is None else ids[0].tolist(), target.tolist())

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        given = tokenizer.decode(example.ids) if example.ids else "An image"
        return f"{given}\n{OPENING}{self.target_text(example.labels)}{CLOSING}"

    def target_text(self, target: Any) -> str:
        return str(self.labels[target])

    def eval_function(self, precision: str) -> LossFunction:
        return in_precision(precision, scores_of)

    def batch_metrics(self, output: torch.Tensor, batch: Batch) -> BatchMetrics:
        count = label_count(batch)
        return self.score_metrics(output[:count], batch["labels"][:count])

    def score_metrics(self, scores: torch.Tensor, labels: torch.Tensor) -> BatchMetrics:
        pairs = zip(labels.tolist(), scores.argmax(1).tolist(), strict=True)
        outcomes = [(self.labels[true], self.labels[found]) for true, found in pairs]
        right = (scores.argmax(1) == labels).sum().item()
        return BatchMetrics(self.loss(scores, labels).item(), [right], outcomes)

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        return {"accuracy": means[0]}

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        reader = self._reader_for(model, options, options.max_length)
        found = reader.read(given := reader.held_out_of(options.data))
        unlabelled_rows.leave_out_unless_listed(found, self.labels, options.data)
        say(f"Data: {summary_of(found, given, options.data)}")
        owner = f"the training of {model.name}"
        examples = labelled_examples.classified(found, self.labels, self.label_kind, owner)
        task, chosen = replace(self, pad_id=reader.pad_id), examples.spread(options.limit)
        return model.evaluator(task, chosen)

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Verdict]:
        reader = self._reader_for(model, options, None)
        inputs, shown = reader.to_classify(options, say)
        examples = LabelledExamples.unlabelled(inputs, self.labels, self.label_kind)
        evaluator = model.evaluator(replace(self, pad_id=reader.pad_id), examples)
        assert isinstance(evaluator, Evaluator)
        waiting, done = dict[int, torch.Tensor](), 0
        window = max(min(_WAITING_SCORES // len(self.labels), _WAITING_ROWS), _LEAST_WAITING_ROWS)
        for rows, _, scores in evaluator.results(window):
            if not scores.isfinite().all():
                raise UsageError(
                    "The scores are not finite. Check the model's weights and --precision."
                )
            waiting |= zip(rows, self.probabilities(scores), strict=False)
            # Batches go by length, and verdicts by their inputs' order.
            while done in waiting:
                pairs = zip(self.labels, waiting.pop(done).tolist(), strict=True)
                ranking = sorted(pairs, key=lambda pair: -pair[1])
                line, fields = self.verdict(ranking, options)
                top = ranking[: options.top_k or 0]
                cells = [f"{name} ({share:.1%})" for name, share in top] or [line]
                given, is_from_folder = shown[done]
                if is_from_folder:
                    cells.append(given)
                fields = {"input": given} | fields | ({"top": dict(top)} if top else {})
                yield Verdict(cells, fields)
                done += 1

    def probabilities(self, scores: torch.Tensor) -> torch.Tensor:
        return scores.softmax(1)

    def verdict(self, ranking: Ranking, options: PredictOptions) -> tuple[str, dict[str, Any]]:
        """The result for one input, as text and as the fields of a JSON record."""
        label, probability = ranking[0]
        return label, {"label": label, "probability": probability}

    def _reader_for(
        self, model: LoadedModel, options: InferenceOptions, max_length: int | None
    ) -> InputReader:
        length, budget_bytes = model.max_length(max_length), model.resources.on_host.budget_bytes
        source = model.reference.tokenizer
        return self.reader(
            ReaderSetup(
                options, source, model.config, model.usage, length, budget_bytes, options.image_size
            )
        )


def mean_of_labelled(errors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The rows that fill a short batch have NaN for their labels."""
    is_labelled = ~labels[:, 0].isnan()
    return (errors.mean(1) * is_labelled).sum() / is_labelled.sum()


def unsupported_scores(model: LoadedModel) -> UsageError:
    return UsageError(
        f"{model.name} gives scores of a kind that the command cannot try. Use the library from "
        "Python."
    )


def scores_of(model: Any, batch: Batch) -> Any:
    return model(**{name: batch[name] for name in batch if name != "labels"}).logits.float()


def _loss(task: Classifier, smoothing: float, model: Any, batch: Batch) -> torch.Tensor:
    return task.loss(scores_of(model, batch), batch["labels"], smoothing)
