"""Lists the tasks, and finds the one that a model or a job is for. It imports them on first use."""

import pkgutil
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from snugfit.errors import UsageError

if TYPE_CHECKING:
    from snugfit.inference.loaded_model import LoadedModel
    from snugfit.options.inference import InferenceOptions
    from snugfit.tasks.base import Task, TrainingRequest

TASKS = {
    "speech-recognition": "snugfit.tasks.speech.recognition:SpeechRecognition",
    "vision-language": "snugfit.tasks.vision_language:VisionLanguage",
    "image-classification": "snugfit.tasks.image_classification:ImageClassification",
    "sequence-to-sequence": "snugfit.tasks.seq2seq:Seq2Seq",
    "preference": "snugfit.tasks.preference:Preference",
    "token-classification": "snugfit.tasks.token_classification:TokenClassification",
    "embedding": "snugfit.tasks.embedding:Embedding",
    "reranking": "snugfit.tasks.reranking:Reranking",
    "generation": "snugfit.tasks.generation:Generation",
    "regression": "snugfit.tasks.regression:Regression",
    "multi-label-classification": "snugfit.tasks.multi_label:MultiLabelClassification",
    "text-classification": "snugfit.tasks.text_classification:TextClassification",
}
"""A job with no --task is for the first of these that recognises it."""

_DEFAULT = "generation"
_WITH_TEACHER = "snugfit.tasks.distillation:Distillation"


def task_named(name: str) -> "type[Task]":
    if name not in TASKS:
        raise UsageError(f"There is no task {name!r}. Use one of {', '.join(TASKS)}.")
    found: type[Task] = pkgutil.resolve_name(TASKS[name])
    return found


def _kinds() -> "Iterator[type[Task]]":
    return map(task_named, TASKS)


def recorded_task(usage: Mapping[str, Any]) -> "Task | None":
    """The task that a result's manifest names. Language models name none."""
    return task_named(usage["task"]).from_usage(usage) if usage.get("task") else None


def task_of(config: Any, usage: Mapping[str, Any]) -> "Task":
    """What a model does as it is. An adapter's base may do otherwise, so its manifest says."""
    saved_for = filter(None, (kind.of_model(config) for kind in _kinds()))
    return recorded_task(usage) or next(saved_for, None) or task_named(_DEFAULT).from_usage(usage)


def task_to_run(model: "LoadedModel", options: "InferenceOptions") -> "Task":
    """What `eval` and `predict` do. A model may be used for more than it was trained for."""
    own = task_of(model.config, model.usage)
    return next(filter(None, (kind.of_use(model, options, own) for kind in _kinds())), own)


def choose_task(request: "TrainingRequest") -> "type[Task]":
    options, config, own = request.options, request.config, request.own_task
    if options.task:
        kind = task_named(options.task)
    elif resumed := request.resumed_task:
        kind = task_named(resumed.name)
    else:
        kind = next(kind for kind in _kinds() if kind.recognises(request))
    if not kind.can_train(request):
        opening = f"{options.model} is a {config.model_type} model"
        if (other := next((k for k in _kinds() if k.suits(config)), None)) is None:
            raise UsageError(
                f"{opening}, for which the command has no task. Use the library from Python."
            )
        advice = "Leave out --task" if options.task else f"Give it {other.data_description}"
        raise UsageError(
            f"{opening}, so it cannot do {kind.title()}. {advice}, or choose another model."
        )
    is_writer = kind.model_class == own.model_class == "AutoModelForCausalLM"
    if request.reference.adapter and kind.name != own.name and not is_writer:
        raise UsageError(
            f"{options.model} is an adapter for {own.title()}. For another task, first make a "
            "whole model of it with `snugfit export --format merged`."
        )
    if options.teacher and kind.name == _DEFAULT:
        kind = pkgutil.resolve_name(_WITH_TEACHER)
    return kind
