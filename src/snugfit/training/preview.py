"""A job's examples as its model will see them. No weight is fetched."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from snugfit.data import example_display
from snugfit.data.batches import IGNORED
from snugfit.data.causal_examples import CausalExamples
from snugfit.data.seq2seq_examples import Seq2SeqExamples
from snugfit.models import model_files
from snugfit.models.tasks import Task
from snugfit.training.material import Say
from snugfit.training.preparing import read_job
from snugfit.training.settings import Settings
from snugfit.training.streams import Dataset


@dataclass(frozen=True)
class Example:
    """`labels` are the tokens that are learned, or a classifier's target. An image has no `ids`."""

    ids: list[int]
    labels: Any
    task: Task
    tokenizer: Any

    @property
    def learned_count(self) -> int:
        return 0 if self.task.labels else sum(label != IGNORED for label in self.labels)

    def record(self) -> dict[str, Any]:
        return ({"input_ids": self.ids} if self.ids else {}) | {"labels": self.labels}

    def text(self) -> str:
        if self.task.name == "generation":
            return example_display.marked(
                self.tokenizer, self.ids, [n != IGNORED for n in self.labels]
            )
        given = self.tokenizer.decode(self.ids) if self.ids else "An image"
        return f"{given}\n{example_display.OPENING}{self._target()}{example_display.CLOSING}"

    def _target(self) -> str:
        names = self.task.labels
        if not names:
            return str(self.tokenizer.decode(self.labels))
        if self.task.name == "regression":
            return f"{self.labels[0]:g}"
        if isinstance(self.labels, list):
            return ", ".join(name for name, has in zip(names, self.labels, strict=True) if has)
        return str(names[self.labels])


def examples_of(settings: Settings, say: Say) -> Iterator[Example]:
    """In the data's order, unless it is streamed. Packed ones come singly."""
    settings, reference, material, _ = read_job(settings, say, None)
    has_text = material.task.name != "image-classification"
    tokenizer = model_files.load_tokenizer(reference.tokenizer) if has_text else None
    later = material.stream.later(lambda: None, say) if material.stream else ()
    for shard in chain([material.examples], later):
        for ids, labels in _pairs(shard):
            yield Example(ids, labels, material.task, tokenizer)


def _pairs(examples: Dataset) -> Iterator[tuple[list[int], Any]]:
    if isinstance(examples, Seq2SeqExamples):
        for row in range(len(examples)):
            yield examples.parts(row)
    elif isinstance(examples, CausalExamples):
        for row in range(len(examples.tokens)):
            ids, labelled = examples.tokens[row]
            labels = [n if mark else IGNORED for n, mark in zip(ids, labelled, strict=True)]
            # Nothing comes before the first token, so it is never predicted.
            yield ids, [IGNORED, *labels[1:]]
    else:
        for row, target in enumerate(examples.classes):
            given = examples.inputs_of(row).get("input_ids")
            yield [] if given is None else given[0].tolist(), target.tolist()
