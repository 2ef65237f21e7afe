"""What the tasks that put a head on a model share: its labels, its start and its rates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from snugfit.errors import UsageError
from snugfit.models import classifier_head
from snugfit.options.training import CLASSIFIER_EPOCHS
from snugfit.paths import MANIFEST_NAME
from snugfit.sizes import some
from snugfit.tasks.base import Task, TaskData, TrainingRequest

# The rates are for a transformer of this width. A wider one takes smaller steps.
_NARROW = 384
_FULL_RATE, _LORA_RATE, _HEAD_RATE = 2e-4, 1e-3, 1e-2
# Under batch norms a weight's size does not matter, so pretraining lets it grow.
_CONVOLUTION_RATE = 2e-3


@dataclass(frozen=True)
class HeadTask(Task):
    """A model of texts finds the end of each row by `pad_id`."""

    labels: tuple[str, ...] = ()
    pad_id: int | None = None

    problem_type: ClassVar[str] = "single_label_classification"
    epochs = CLASSIFIER_EPOCHS
    has_head = groups_by_length = holds_out = True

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
    def with_labels(cls, request: TrainingRequest, names: Sequence[str]) -> tuple[Self, bool]:
        """The task for data that has these labels, and whether the model keeps its head."""
        own, is_run = request.own_task, bool(request.reference.manifest.usage.get("labels"))
        own_labels = own.labels if isinstance(own, HeadTask) else ()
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
        if not data.keeps_head:
            classifier_head.renew_head(model)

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
