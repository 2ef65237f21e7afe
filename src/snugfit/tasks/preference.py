"""The task of making a language model prefer some answers to others: by DPO, ORPO or KTO."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from snugfit.data import example_display, preference_examples, preference_rows
from snugfit.data.batches import IGNORED, Batch, Dataset
from snugfit.data.dataset_files import DataFiles
from snugfit.data.field_detection import has_verdict
from snugfit.data.preference_examples import PreferenceExamples, read_preferences
from snugfit.data.preference_rows import PreferenceFields
from snugfit.data.records import RecordStore
from snugfit.data.rows import RowError
from snugfit.device_and_budget import Say
from snugfit.errors import SnugfitError, UsageError
from snugfit.inference.forward_passes import Evaluates, Runner
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import export, loading, model_files
from snugfit.models.model_reference import ModelReference, resolve
from snugfit.options.inference import EvalOptions, InferenceOptions
from snugfit.options.model_and_data import CommonOptions
from snugfit.options.training import PREFERENCE_BETA, PreferenceLoss
from snugfit.sizes import some
from snugfit.tasks import end_to_end_check, held_out, preference_losses
from snugfit.tasks.answer_scoring import evaluator_for
from snugfit.tasks.base import (
    ExamplePreview,
    JobStart,
    Task,
    TaskData,
    TrainingRequest,
    Unpadded,
    in_precision,
)
from snugfit.tasks.chat_options import chat_for
from snugfit.tasks.generation import Generation
from snugfit.tasks.language_base import chat_and_tokenizer
from snugfit.tasks.language_data import evaluated_length, length_for, usage_of
from snugfit.tasks.preference_passes import PreferencePasses
from snugfit.tracing.model_call import LossFunction

_LORA_RATE, _FULL_RATE = 2e-5, 1e-6
_MOST_HELD_OUT = 200
# KTO's authors advise that the desirable answers weigh from 1 to this many times the others.
_MOST_DESIRABLE = 4 / 3


@dataclass(frozen=True, eq=False)
class Preference(Generation):
    """A result of this task is used as any other language model is.

    Attributes:
        origin: Names the reference, unless that is the adapter's base.
        balance: KTO's weights for a desirable answer and for an undesirable one.
        reference: The model that the run began with, once it is open. ORPO needs none.
        examples: Those that are trained on or evaluated, once their layout is settled.
        longest: The most tokens that are ever scored together.
        obstacle: Why the examples cannot lie end to end, if they cannot.
    """

    loss: PreferenceLoss = "dpo"
    beta: float = PREFERENCE_BETA
    origin: Mapping[str, Any] | None = None
    balance: tuple[float, float] = (1.0, 1.0)
    reference: Any = field(default=None, repr=False)
    examples: PreferenceExamples | None = None
    longest: int = 0
    typical_length: int = 1
    obstacle: str | None = None

    name, data_description, eval_unit = "preference", "rows with chosen and rejected", "example"
    holds_out = True
    options = Generation.options - {"answer_field", "messages_field", "text_field", "pack"} | {
        "loss",
        "beta",
    }

    @classmethod
    def recognises(cls, request: TrainingRequest) -> bool:
        options, config = request.options, request.config
        if not cls.suits(config):
            return False
        return bool(options.loss) or (bool(request.fields) and _is_for(request.files, options))

    @classmethod
    def of_use(cls, model: LoadedModel, options: InferenceOptions, own: Task) -> Task | None:
        """The data decides. Any language model's adapter has its base for a reference."""
        is_plain = type(own) is Generation and not model.usage.get("answer_field")
        is_adapter = is_plain and model.reference.adapter is not None
        if not (isinstance(options, EvalOptions) and (is_adapter or isinstance(own, cls))):
            return None
        data = DataFiles.at(options.data, options.reading, held_out=True)
        if not _is_for(data, options):
            return None if is_adapter else Generation()
        return cls("kto" if _fields_of(data, options).verdict else "dpo") if is_adapter else None

    @classmethod
    def from_usage(cls, usage: Mapping[str, Any]) -> Self:
        loss, beta = usage.get("loss", "dpo"), usage.get("beta", PREFERENCE_BETA)
        return cls(loss, beta, usage.get("reference"))

    def usage(self) -> dict[str, Any]:
        own = {"task": self.name, "loss": self.loss, "beta": self.beta}
        return own | ({"reference": self.origin} if self.origin else {})

    def usage_once_merged(self, base: model_files.Source) -> dict[str, Any]:
        if self.origin or self.loss == "orpo":
            return {}
        return {"reference": _named(resolve(base.name, base.revision))}

    @classmethod
    def learning_rates(cls, full: bool, width: int | None) -> tuple[float, float | None]:
        return _FULL_RATE if full else _LORA_RATE, None

    @classmethod
    def read(cls, request: TrainingRequest, say: Say) -> TaskData:
        options, source = request.options, request.reference.tokenizer
        task = cls(options.loss or "dpo", options.beta or PREFERENCE_BETA)
        if request.files is None:
            blank = PreferenceExamples(RecordStore(), is_paired=task.loss != "kto")
            return TaskData(task, blank, max_length=length_for(request, None))
        if _fields_of(request.files, options.suiting(request.files)).verdict and not options.loss:
            task = replace(task, loss="kto")
        chat = chat_for(options, request.reference, request.config)
        tokenizer = chat.installed_in(model_files.load_tokenizer(source))
        length = length_for(request, tokenizer)

        def read(data: DataFiles, limit: int | None) -> tuple[PreferenceExamples, str]:
            fields = task.suitable_fields(data, options)
            return read_preferences(data, fields, tokenizer, chat, length, limit)

        examples, held = held_out.read_both(options, read, say, _MOST_HELD_OUT)
        shown = (example_display.on_one_line(tokenizer, *answer) for answer in examples.item(0))
        return TaskData(
            replace(task, balance=_balance_for(examples, say)),
            examples,
            held,
            max_length=length,
            files=export.pack_tokenizer(tokenizer, source),
            usage=usage_of(request, examples, chat),
            sample="\n    and worse: ".join(shown),
        )

    def suitable_fields(self, data: DataFiles, options: CommonOptions) -> PreferenceFields:
        fields = _fields_of(data, options.suiting(data))
        if bool(fields.verdict) != (self.loss == "kto"):
            has, needs = "single answers with verdicts", "pairs of answers"
            has, needs = (has, needs) if fields.verdict else (needs, has)
            raise UsageError(
                f"{data.path} has {has}, and {self.loss.upper()} needs {needs}. Give such rows, "
                "or train with another --loss."
            )
        return fields

    def describe_head(self, data: TaskData) -> str:
        return f", by {self.loss.upper()} with a beta of {self.beta:g}"

    def started(self, data: TaskData, start: JobStart) -> TaskData:
        model, reference = start.runner.model, start.reference
        _stop_dropout(model)
        is_base = reference.adapter is None and hasattr(model, "peft_config")
        task = replace(self, origin=None if is_base or self.loss == "orpo" else _named(reference))
        task = task.with_reference(reference, start.runner, start.has_weights)
        parts = [part for part in (data.examples, data.held_out) if part is not None]
        task, (examples, *held) = task.arranged(
            parts, data.max_length or 0, start.runner, start.has_weights
        )
        return replace(data, task=task, examples=examples, held_out=next(iter(held), None))

    def with_reference(self, reference: ModelReference, runner: Runner, fetch: bool = True) -> Self:
        if self.loss == "orpo":
            return self
        model = loading.open_reference(reference, self.auto_class(), fetch=fetch)
        return replace(self, reference=model.to(runner.resources.device.place))

    def arranged(
        self, parts: Sequence[Any], max_length: int, runner: Runner, has_weights: bool = True
    ) -> tuple[Self, list[PreferenceExamples]]:
        """The task and the `parts` of the data, with their examples end to end if that can be."""
        text = parts[0].item(0)[0][0] if has_weights and len(parts[0]) else None
        obstacle = end_to_end_check.obstacle(runner.model, text) if runner.shares_traces else ""
        changes = {"scores_prompts": self.loss == "orpo", "is_end_to_end": obstacle is None}
        found = [replace(part, **changes) for part in parts]
        longest = max(int(part.lengths().max(initial=0)) for part in found) or max_length
        task = replace(
            self,
            examples=found[0],
            # KTO joins one example's prompt to another's answer.
            longest=min(2 * longest, max_length) if self.loss == "kto" else longest,
            typical_length=int(parts[0].lengths().mean()) if len(parts[0]) else max_length,
            obstacle=obstacle,
        )
        return task, found

    def forward_passes(self, runner: Runner) -> PreferencePasses:
        assert self.examples is not None
        return PreferencePasses(self, runner, self.examples)

    def unpadded(self, model: Any, data: TaskData, has_weights: bool) -> Unpadded | str:
        assert self.examples is not None
        return self.obstacle or _PairsEndToEnd(self.examples, self.loss_function("float32"))

    def loss_function(self, precision: str, smoothing: float | None = None) -> LossFunction:
        loss = partial(preference_losses.mean_loss, self.loss, self.beta, self.typical_length)
        return in_precision(precision, loss)

    def previews(self, examples: Dataset) -> Iterator[ExamplePreview]:
        assert isinstance(examples, PreferenceExamples)
        for row in range(len(examples)):
            item, is_good = examples.item(row), examples.is_desirable(row)
            names = (
                ("chosen", "rejected") if item[1:] else ["desirable" if is_good else "undesirable"]
            )
            record = {
                name: {
                    "input_ids": ids,
                    "labels": [n if m else IGNORED for n, m in zip(ids, marks, strict=True)],
                }
                for name, (ids, marks) in zip(names, item, strict=True)
            }
            every = [token for ids, _ in item for token in ids]
            yield ExamplePreview(every, None, sum(sum(marks) for _, marks in item), record)

    def preview_text(self, example: ExamplePreview, tokenizer: Any) -> str:
        show = super().preview_text
        return "\n".join(
            f"{name.capitalize()}:\n{show(ExamplePreview(*answer.values()), tokenizer)}"
            for name, answer in (example.record or {}).items()
        )

    def evaluator(self, model: LoadedModel, options: EvalOptions, say: Say) -> Evaluates:
        data = DataFiles.at(options.data, options.reading, held_out=True)
        chat, tokenizer = chat_and_tokenizer(model, options)
        fields = self.suitable_fields(data, options)
        length = evaluated_length(model, options, data, tokenizer)
        examples, summary = read_preferences(data, fields, tokenizer, chat, length, options.limit)
        say(f"Data: {summary}")
        del tokenizer
        runner = model.runner(self, examples.highest_id())
        task = self if self.loss == "orpo" else self.with_reference(self._origin(model), runner)
        task, (examples,) = task.arranged([examples], length, runner)
        return evaluator_for(task, model, examples, options, runner)

    def _origin(self, model: LoadedModel) -> ModelReference:
        if self.origin is None:
            return replace(model.reference, adapter=None, checkpoint=None)
        name, revision, step = map(self.origin.get, ("name", "revision", "step"))
        with suppress(SnugfitError):
            found = resolve(str(name), revision)
            model_files.load_config(found.whole)
            if found.manifest.step == step:
                return found
        raise UsageError(
            f"The rewards of {model.name} are measured against {name}, which it began from, and "
            "that is gone or has changed. Put it back, or add --answer-field chosen."
        )


@dataclass(frozen=True)
class _PairsEndToEnd:
    examples: PreferenceExamples
    loss: LossFunction
    shared_tokens: int = 0

    def batches(
        self, examples: Dataset, rows: Sequence[int], most_tokens: int, lengths: Sequence[int]
    ) -> list[Batch]:
        items, made = [*map(self.examples.item, rows)], []
        for row in preference_examples.in_rows(items, most_tokens):
            own = items[row.start : row.stop]
            size = sum(map(preference_examples.size_of, own))
            batch = self.examples.end_to_end(own, lengths if size <= max(lengths) else [size])
            made.append(batch | {"rows": torch.tensor(rows[row.start : row.stop])})
        return made

    def blank(self, length: int) -> Batch:
        return self.examples.end_to_end([], [length])


def _is_for(data: DataFiles | None, options: CommonOptions) -> bool:
    """Naming the field of the answers asks for plain training on those."""
    if data is None or options.answer_field or options.messages_field or options.text_field:
        return False
    fields = preference_rows.detect(data.usual_fields, options.prompt_field)
    if not (fields and fields.verdict):
        return bool(fields)
    with suppress(RowError):
        return any(has_verdict(row.fields) for row in data.head)
    return False


def _fields_of(data: DataFiles, options: CommonOptions) -> PreferenceFields:
    if fields := preference_rows.detect(data.usual_fields, options.prompt_field):
        return fields
    found = "is plain text" if data.is_text else f"has the fields {some([*data.usual_fields])}"
    raise UsageError(
        f"{data.path} {found}. Preferences need 'chosen' and 'rejected', or else a 'prompt', a "
        "'completion' and a 'label' that is true or false."
    )


def _balance_for(examples: PreferenceExamples, say: Say) -> tuple[float, float]:
    good = sum(map(examples.is_desirable, range(0 if examples.is_paired else len(examples))))
    bad = len(examples) - good
    if not (good and bad) or 1 <= good / bad <= _MOST_DESIRABLE:
        return 1.0, 1.0
    ratio = round(max(good, bad) / min(good, bad), 2)
    kind = "desirable" if good < bad else "undesirable"
    say(f"  There are fewer {kind} answers, so each weighs {ratio:g} times as much as another.")
    return (ratio, 1.0) if good < bad else (1.0, ratio)


def _named(reference: ModelReference) -> dict[str, Any]:
    source, path = reference.adapter or reference.whole, Path(reference.name)
    name = str(path.resolve()) if path.is_dir() else source.name
    return {"name": name, "revision": source.revision, "step": reference.manifest.step}


def _stop_dropout(model: Any) -> None:
    """Noise would count as a difference from the reference. --lora-dropout is as it was asked."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        elif type(getattr(module, "attention_dropout", None)) is float:
            module.attention_dropout = 0.0
