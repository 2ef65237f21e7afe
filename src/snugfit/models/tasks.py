"""What a model is for: to write text, to label or to score it, or to tell an image's class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from snugfit.models.model_files import has_class
from snugfit.names import TEXT_LABELLING, TaskName
from snugfit.weights.stored_weight import NEW_MARK

_SUFFIXES: dict[TaskName, str] = {
    "generation": "ForCausalLM",
    "sequence-to-sequence": "ForSeq2SeqLM",
    **dict.fromkeys(TEXT_LABELLING, "ForSequenceClassification"),
    "image-classification": "ForImageClassification",
}
_PROBLEMS: dict[TaskName, str] = {
    "multi-label-classification": "multi_label_classification",
    "regression": "regression",
}
_SPREAD = 0.02


@dataclass(frozen=True)
class Task:
    """A classifier of text finds the end of each row by `pad_id`.

    In regression the one label names the number, whose standard deviation is `spread`.
    """

    name: TaskName = "generation"
    labels: tuple[str, ...] = ()
    pad_id: int | None = None
    spread: float = 1.0

    @classmethod
    def of(cls, config: Any, usage: Mapping[str, Any]) -> "Task":
        """What a model does as it is. An adapter's base may do otherwise, so its seal says."""
        if usage.get("labels"):
            return cls(
                usage["task"], tuple(usage["labels"]), usage["pad_id"], usage.get("spread", 1)
            )
        for name in ("text-classification", "image-classification"):
            if any(kind.endswith(_SUFFIXES[name]) for kind in config.architectures or ()):
                labels = tuple(str(config.id2label[n]) for n in sorted(config.id2label))
                problem = "regression" if len(labels) == 1 else config.problem_type
                others = (task for task, known in _PROBLEMS.items() if known == problem)
                task = next(others, name) if name == "text-classification" else name
                return cls(task, labels, getattr(config.get_text_config(), "pad_token_id", None))
        return cls(
            "sequence-to-sequence" if can_do(config, "sequence-to-sequence") else "generation"
        )

    @property
    def class_name(self) -> str:
        return f"AutoModel{_SUFFIXES[self.name]}"

    @property
    def auto_class(self) -> Any:
        return getattr(transformers, self.class_name)

    def changes(self) -> dict[str, Any]:
        """To a model's configuration."""
        if not self.labels:
            return {}
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: number for number, label in enumerate(self.labels)},
            "problem_type": _PROBLEMS.get(self.name, "single_label_classification"),
        } | ({} if self.pad_id is None else {"pad_token_id": self.pad_id})

    def usage(self) -> dict[str, Any]:
        found = {"task": self.name, "labels": list(self.labels), "pad_id": self.pad_id}
        return (
            found | ({"spread": self.spread} if self.name == "regression" else {})
            if self.labels
            else {}
        )


def can_do(config: Any, name: TaskName) -> bool:
    is_whole = bool(config.is_encoder_decoder) == (name == "sequence-to-sequence")
    return is_whole and has_class(config, Task(name).auto_class)


def head_modules(model: Any) -> list[str]:
    """A classifier's own layers, and those of its backbone that are new, such as a pooler."""
    backbone = model.base_model
    inside = set() if backbone is model else set(backbone.parameters())
    return [
        name
        for name, module in model.named_modules()
        for own in [list(module.parameters(recurse=False))]
        if any((inside and p not in inside) or getattr(p, NEW_MARK, False) for p in own)
    ]


def renew_head(model: Any) -> None:
    """A head for as many other classes would load without complaint, but means something else.

    A pooler starts as the identity. Many were never trained, and then they blur what they pass on.
    """
    for name, module in model.named_modules():
        is_square = (
            isinstance(module, torch.nn.Linear) and module.in_features == module.out_features
        )
        if is_square and "pooler" in name.split("."):
            _renew(module, torch.eye(len(module.weight)))
    if (last := _last_layer(model)) and not getattr(last.weight, NEW_MARK, False):
        _renew(last, torch.randn(last.weight.shape) * _SPREAD)


def start_head(model: Any, offsets: torch.Tensor, scale: float) -> None:
    """A new head starts out giving about the `offsets`, give or take the `scale`."""
    if last := _last_layer(model):
        last.weight.detach().mul_(scale)
        if getattr(last, "bias", None) is not None:
            last.bias.detach().copy_(offsets)


def _last_layer(model: Any) -> Any:
    for module in map(model.get_submodule, reversed(head_modules(model))):
        weight = getattr(module, "weight", None)
        if weight is not None and weight.dim() > 1 and len(weight) == model.config.num_labels:
            return module
    return None


def _renew(module: torch.nn.Module, weight: torch.Tensor) -> None:
    for key, old in list(module.named_parameters(recurse=False)):
        fresh = weight.to(old.dtype) if key == "weight" else torch.zeros(old.shape, dtype=old.dtype)
        new = torch.nn.Parameter(fresh)
        setattr(new, NEW_MARK, True)
        setattr(module, key, new)
