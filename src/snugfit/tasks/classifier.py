"""What the tasks that put a head on a model share. By default an input has exactly one class."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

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
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import classifier_head
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.training import CLASSIFIER_EPOCHS, LABEL_SMOOTHING
from snugfit.paths import MANIFEST_NAME
from snugfit.sizes import counted, some
from snugfit.tasks.base import ExamplePreview, Task, TaskData, TrainingRequest, in_precision
from snugfit.tasks.classifier_inputs import InputReader, ReaderSetup, summary_of
from snugfit.tasks.labelled_data import read_labelled
from snugfit.tracing.model_call import LossFunction, default_loss

Ranking = list[tuple[str, float]]
"""Each label with its probability, from the likeliest, or else the one number."""

# The rates are for a transformer of this width. A wider one takes smaller steps.
_NARROW = 384
_FULL_RATE, _LORA_RATE, _HEAD_RATE = 2e-4, 1e-3, 1e-2
# Under batch norms a weight's size does not matter, so pretraining lets it grow.
_CONVOLUTION_RATE = 2e-3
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
class Classifier(Task):
    """A classifier of texts finds the end of each row by `pad_id`."""

    labels: tuple[str, ...] = ()
    pad_id: int | None = None

    label_kind: ClassVar[LabelKind] = LabelKind.CLASS
    problem_type: ClassVar[str] = "single_label_classification"
    label_smoothing: ClassVar[float | None] = LABEL_SMOOTHING
    epochs, eval_unit = CLASSIFIER_EPOCHS, "example"
    has_head = groups_by_length = True

    @classmethod
    @abstractmethod
    def reader(cls, setup: ReaderSetup) -> InputReader: ...

    @classmethod
    def of_model(cls, config: Any) -> Self | None:
        suffix = cls.model_class.removeprefix("AutoModel")
        if not any(name.endswith(suffix) for name in config.architectures or ()):
            return None
        labels = tuple(str(config.id2label[number]) for number in sorted(config.id2label))
        return cls(labels, getattr(config.get_text_config(), "pad_token_id", None))

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> Self:
        if not usage.get("labels"):
            raise UsageError(f"The result's {MANIFEST_NAME} has no labels. Export it again.")
        return cls(tuple(usage["labels"]), usage["pad_id"])

    def usage(self) -> dict[str, Any]:
        return {"task": self.name, "labels": list(self.labels), "pad_id": self.pad_id}

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        """A model with batch norms has no `width`."""
        scale = min(_NARROW / width, 1) if width else 1
        full_rate = _FULL_RATE * scale**2 if width else _CONVOLUTION_RATE
        rate = full_rate if full else _LORA_RATE * scale
        return float(f"{rate:.2g}"), float(f"{_HEAD_RATE * scale:.2g}")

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
        own, is_run = request.own_task, bool(request.reference.manifest.usage.get("labels"))
        own_labels = own.labels if isinstance(own, Classifier) else ()
        names = listed or (
            columns if len(columns) > 1 else labelled_examples.label_names(found, title)
        )
        # A run that is trained further keeps its classes, even if some have no new examples.
        is_known = set(names) <= set(own_labels) and (is_run or len(names) == len(own_labels))
        keeps_head = own.name == cls.name and is_known
        if request.reference.adapter and not keeps_head:
            raise UsageError(
                f"{request.options.model} is an adapter for other classes: {some(own_labels)}. For "
                "these, start from its base, or from `snugfit export --format merged`."
            )
        return cls(own_labels if keeps_head else tuple(names)), keeps_head

    def config_changes(self) -> dict[str, Any]:
        changes = {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": self.problem_type,
        }
        return changes if self.pad_id is None else changes | {"pad_token_id": self.pad_id}

    def start_head(self, model: Any, data: TaskData, has_weights: bool) -> None:
        if data.keeps_head:
            return
        classifier_head.renew_head(model)
        assert isinstance(data.examples, LabelledExamples)
        if has_weights and (offsets := self.first_scores(data.examples)) is not None:
            classifier_head.start_head(model, offsets, self.head_rate_scale)

    def first_scores(self, examples: LabelledExamples) -> torch.Tensor | None:
        """What a new head should give at first, where that would take many steps to learn."""
        return None

    def describe_head(self, data: TaskData) -> str:
        return f", with {'its own' if data.keeps_head else 'a new'} head for {self.head_purpose()}"

    def head_purpose(self) -> str:
        return f"{len(self.labels):,} classes"

    def peft_caveat(self) -> str:
        return (
            f"Plain PEFT opens it on a base with num_labels={len(self.labels)}, and the labels' "
            f"names are in {MANIFEST_NAME}. `snugfit export --format merged` makes a model "
            "that has them."
        )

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
        return in_precision(precision, _scores)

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

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluator:
        reader = self._reader_for(model, options, options.max_length)
        found = reader.read(given := reader.held_out_of(options.data))
        unlabelled_rows.leave_out_unless_listed(found, self.labels, options.data)
        say(f"Data: {summary_of(found, given, options.data)}")
        owner = f"the training of {model.name}"
        examples = labelled_examples.classified(found, self.labels, self.label_kind, owner)
        return model.evaluator(replace(self, pad_id=reader.pad_id), examples.spread(options.limit))

    def predict(self, model: LoadedModel, options: PredictOptions, say: Say) -> Iterator[Verdict]:
        reader = self._reader_for(model, options, None)
        inputs, shown = reader.to_classify(options, say)
        examples = LabelledExamples.unlabelled(inputs, self.labels, self.label_kind)
        evaluator = model.evaluator(replace(self, pad_id=reader.pad_id), examples)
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
            ReaderSetup(options, source, model.config, model.usage, length, budget_bytes)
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


def _scores(model: Any, batch: Batch) -> Any:
    return model(**{name: batch[name] for name in batch if name != "labels"}).logits.float()


def _loss(task: Classifier, smoothing: float, model: Any, batch: Batch) -> torch.Tensor:
    return task.loss(_scores(model, batch), batch["labels"], smoothing)
