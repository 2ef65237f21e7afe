"""The protocol of a task: all that differs between training to write, to classify or to score."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
import transformers

from snugfit.data.batches import Batch, Dataset
from snugfit.data.dataset_files import DataFiles
from snugfit.data.streaming import Stream
from snugfit.device_and_budget import Resources, Say
from snugfit.errors import UsageError
from snugfit.inference.evaluator import BatchMetrics
from snugfit.inference.forward_passes import Evaluates, ForwardPasses, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import model_files
from snugfit.models.export import TokenizerFiles
from snugfit.models.model_reference import ModelReference
from snugfit.options.declaration import declarations, flag_of
from snugfit.options.inference import EvalOptions, InferenceOptions, PredictOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.options.training import FULL_RATE, LORA_RATE, TrainOptions
from snugfit.tracing.model_call import LossFunction, computing_in, default_loss


@dataclass(frozen=True)
class TrainingRequest:
    """What is known of a job before its data is read.

    Attributes:
        own_task: What the model does as it is.
        resumed_task: What the run in --out was training for, if that is recorded.
        resumed_length: The length at which that run cut its rows.
        needs_held_out: Whether an option calls for held-out data, whatever the task's default.
        resumed_evaluated: The number of examples that the run in `options.out` evaluates on.
    """

    options: TrainOptions
    reference: ModelReference
    config: Any
    resources: Resources
    own_task: "Task"
    resumed_task: "Task | None" = None
    resumed_length: int | None = None
    needs_held_out: bool = False
    resumed_evaluated: int | None = None

    @cached_property
    def all_files(self) -> list[DataFiles]:
        """Each source to train on, for a task whose data is rows or text."""
        return [DataFiles.at(path, self.options.reading) for path in self.options.sources]

    @property
    def files(self) -> DataFiles | None:
        """The first data to train on, by which the task is recognised."""
        return self.all_files[0] if self.options.data else None

    @property
    def fields(self) -> Mapping[str, Any]:
        """The fields that most rows have. Plain text, and a folder of images alone, have none."""
        with suppress(UsageError):
            return self.files.usual_fields if self.files else {}
        return {}


@dataclass(frozen=True)
class JobStart:
    """What is known of a job once its model is open. Unless it `has_weights`, it is only planned.

    `is_cached` says whether results of frozen layers are worth keeping for a later epoch.
    """

    options: TrainOptions
    reference: ModelReference
    runner: Runner
    has_weights: bool
    batch_size: int
    worker_count: int
    is_cached: bool
    say: Say


@dataclass(frozen=True)
class TaskData:
    """A job's data, as its task has read it.

    Attributes:
        task: The task, with all that the data has settled, such as a classifier's classes.
        examples: With a `stream`, only its first shard.
        max_length: The length at which rows were cut.
        files: The tokenizer or processor, to save with the result.
        usage: How the data was read, to save with the result.
        keeps_head: Whether the model's own head suits the data.
        special_tokens: The names of the tokenizer's added tokens.
        learned_ids: The tokens that the answers have. Of those, the `stops` end them.
        sample: The first example, as text.
        teacher_digest: That of the weights of a model whose outputs are learned.
    """

    task: "Task"
    examples: Dataset
    held_out: Dataset | None = None
    max_length: int | None = None
    files: TokenizerFiles = field(default_factory=dict)
    usage: Mapping[str, Any] = field(default_factory=dict)
    stream: Stream | None = None
    keeps_head: bool = True
    special_tokens: Mapping[int, str] = field(default_factory=dict)
    learned_ids: frozenset[int] = frozenset()
    stops: frozenset[int] = frozenset()
    sample: str = ""
    teacher_digest: str | None = None

    def digest(self) -> str:
        return self.examples.digest() + (self.stream.shards.digest if self.stream else "")


@dataclass(frozen=True)
class ExamplePreview:
    """`labels` are the tokens that are learned, or a classifier's target. An image has no `ids`."""

    ids: list[int]
    labels: Any
    learned_count: int = 0
    record: Mapping[str, Any] | None = None
    """What `preview --json` writes, where the `ids` and `labels` do not say all."""


class Answered(NamedTuple):
    prompt: str
    expected: str
    generated: str


class Prediction(Protocol):
    """One input's result. If it `is_paragraph`, an empty line sets it apart from the last."""

    is_paragraph: bool

    def record(self) -> dict[str, Any]: ...

    def pieces(self) -> Iterator[str]:
        """Yields the prediction's text as it is made."""

    def remark(self) -> str:
        """What to say of the prediction once its text is whole, if anything."""


@dataclass(frozen=True)
class Task(ABC):
    """A subclass is a kind of task, and an instance holds what a model or its data has settled.

    Attributes:
        name: The value of --task.
        model_class: The name of the `transformers` auto class that opens its models.
        pipeline_tag: What the hub calls the task, for a model card.
        options: The options that it accepts, of those declared `by_task`.
        batch_size: The default, as are `epochs` and `label_smoothing`. A task with several epochs
            is by default evaluated at most once in each.
        trains_in_full: Whether the default is to train the model's own weights.
        has_head: Whether it puts a head on the backbone, which is trained whole and may be new.
        has_tokens: Whether an example has a length, in tokens.
        groups_by_length: Whether a batch should have examples of like length.
        holds_out: Whether a part of the data is by default kept for evaluation.
        evaluation_cost: The time of evaluating an example, as a multiple of a forward pass's.
        length_unit: What an example's length counts.
        may_split: Whether a batch may run as micro-batches, or several batches as one.
        examples_at_once: The most that a CPU gains by computing together. A larger batch runs in
            pieces, which need less memory.
        eval_unit: What the loss is the mean over.
        calibration_limit: The most examples that --quantize calibrates on.
    """

    name: ClassVar[str]
    model_class: ClassVar[str]
    pipeline_tag: ClassVar[str | None] = None
    data_description: ClassVar[str] = "a data file"
    options: ClassVar[frozenset[str]] = frozenset()
    batch_size: ClassVar[int] = 4
    epochs: ClassVar[int] = 1
    label_smoothing: ClassVar[float | None] = None
    trains_in_full: ClassVar[bool] = False
    has_head: ClassVar[bool] = False
    has_tokens: ClassVar[bool] = True
    groups_by_length: ClassVar[bool] = False
    holds_out: ClassVar[bool] = False
    evaluation_cost: ClassVar[float] = 1.0
    length_unit: ClassVar[str] = "token"
    may_split: ClassVar[bool] = True
    examples_at_once: ClassVar[int | None] = None
    eval_unit: ClassVar[str] = "token"
    calibration_limit: ClassVar[int | None] = None

    # Recognising the task.

    @classmethod
    def title(cls) -> str:
        return cls.name.replace("-classification", " classification")

    @classmethod
    def auto_class(cls) -> Any:
        return getattr(transformers, cls.model_class)

    @classmethod
    def suits(cls, config: Any) -> bool:
        """Whether a model of this kind can be trained for the task."""
        return not config.is_encoder_decoder and model_files.has_class(config, cls.auto_class())

    @classmethod
    def can_train(cls, request: TrainingRequest) -> bool:
        """As `suits`, unless the task raises a more helpful error than the registry's."""
        return cls.suits(request.config)

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        """Whether a job with no --task is for this task. The registry asks each in its order."""
        return False

    @classmethod
    def of_model(cls, config: Any) -> "Task | None":
        """An instance of this task, if the model was saved for it."""
        return None

    @classmethod
    def of_use(cls, model: LoadedModel, options: InferenceOptions, own: "Task") -> "Task | None":
        """The task for `eval` or `predict`, if their inputs call for another than the `own`."""
        return None

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> "Task":
        return cls()

    def usage(self) -> dict[str, Any]:
        """What a result must record for `from_usage`."""
        return {"task": self.name}

    def usage_once_merged(self, base: model_files.Source) -> dict[str, Any]:
        """What a result must also record once its adapter is merged into the `base`."""
        return {}

    @classmethod
    def check_options(cls, options: CommonOptions) -> None:
        for name, default, declared in declarations(options):
            given = getattr(options, name)
            # --holdout 0 and --label-smoothing 0 ask for what any task does without them.
            is_given = given != default and not (given == 0 and isinstance(options, TrainOptions))
            if declared.by_task and is_given and name not in cls.options:
                advice = ", or name another --task" if isinstance(options, TrainOptions) else ""
                raise UsageError(
                    f"{flag_of(name)} has no meaning in {cls.title()}. Leave it out{advice}."
                )

    # Training.

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        """The default rate for the backbone, and for the head if that has its own."""
        return FULL_RATE if full else LORA_RATE, None

    @classmethod
    @abstractmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        """Reads and checks the data. With none, the examples are empty, and still give blanks."""

    def config_changes(self) -> dict[str, Any]:
        return {}

    @property
    def head_rate_scale(self) -> float:
        return 1.0

    def start_head(self, model: Any, data: TaskData, has_weights: bool) -> None:
        """Gives the model a new head, if it needs one."""
        return

    def frozen_modules(self, model: Any) -> tuple[str, ...]:
        """The names of the modules that even --full leaves alone."""
        return ()

    @property
    def adapts_towers(self) -> bool:
        """Whether an adapter goes on a language model's towers for pictures and sound too."""
        return False

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        """The data, and its task, with whatever they need of the open model."""
        return data

    def forward_passes(self, runner: Runner) -> ForwardPasses:
        return ForwardPasses(self, runner)

    def unpadded(self, model: Any, data: TaskData, has_weights: bool) -> "Unpadded | str | None":
        """How to lay the examples end to end, or why that cannot be done with this model."""
        return None

    def untrained_tokens(self, model: Any, data: TaskData) -> list[int]:
        """The tokens to learn that cannot be learned unless the model's output head is trained."""
        return []

    def describe_head(self, data: TaskData) -> str:
        return ""

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        return in_precision(precision, default_loss)

    def opener(self, folder: str, is_whole: bool) -> str | None:
        """The code that opens a result, if that is not transformers' or PEFT's auto class."""
        return None

    def peft_caveat(self) -> str:
        """Why plain PEFT does not simply open an adapter for this task, if it does not."""
        return ""

    # Previewing.

    @abstractmethod
    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]: ...

    @abstractmethod
    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str: ...

    def answers(
        self, model: LoadedModel, examples: Dataset, most_tokens: int
    ) -> Iterator[Answered]:
        """Generates an answer to each example's prompt."""
        raise UsageError(f"{model.name} is for {self.title()}, and writes no answers.")

    # Evaluating and predicting.

    def check_for_inference(self, model: LoadedModel) -> None:
        """Raises `UsageError` if `eval` and `predict` cannot run the model."""
        return

    def eval_function(self, precision: str) -> LossFunction:
        """What is computed of each batch, for `batch_metrics`."""
        return self.loss_function(precision)

    def batch_metrics(self, output: torch.Tensor, batch: Batch) -> BatchMetrics:
        return BatchMetrics(output.item())

    def metrics(self, means: Sequence[float]) -> dict[str, float]:
        """Computes the metrics from the batches' sums, each divided by the number of examples."""
        return {}

    def metrics_of_loss(self, loss: float) -> dict[str, float]:
        return {}

    @abstractmethod
    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        """Reads the data of `snugfit eval`, and plans its evaluation."""

    @abstractmethod
    def predict(
        self, model: LoadedModel, options: PredictOptions, say: Say
    ) -> Iterator[Prediction]:
        """Every input is checked, and the budget, before the first prediction."""


class Unpadded(Protocol):
    """Makes a task's batches with no padding, as rows of at most some number of tokens."""

    @property
    def shared_tokens(self) -> int:
        """How many first tokens all the examples have in common, which a row holds only once."""

    def batches(
        self, examples: Dataset, rows: Sequence[int], most_tokens: int, lengths: Sequence[int]
    ) -> list[Batch]:
        """Each batch is filled to the first of the `lengths` that holds it, if there is one."""

    def blank(self, length: int) -> Batch: ...

    def loss(self, model: Any, batch: Batch) -> Any: ...


def in_precision(precision: str, function: LossFunction) -> LossFunction:
    return function if precision == "float32" else partial(_autocast, precision, function)


def _autocast(precision: str, function: LossFunction, model: Any, batch: Batch) -> Any:
    with computing_in(precision, next(iter(batch.values())).device):
        return function(model, batch)
