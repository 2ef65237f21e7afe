"""`snugfit eval`, `predict` and `chat`, which run a model for the task that it has."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from snugfit.device_and_budget import Say, configure_process, resources_for
from snugfit.errors import UsageError
from snugfit.inference.evaluator import Evaluation, Progress, finite_or_none
from snugfit.inference.loaded_model import LoadedModel
from snugfit.models import model_files
from snugfit.models.model_reference import resolve
from snugfit.options.inference import (
    ConversationOptions,
    EvalOptions,
    InferenceOptions,
    PredictOptions,
)
from snugfit.tasks.base import Prediction, Task
from snugfit.tasks.chat import Chat
from snugfit.tasks.language_base import LanguageModelling
from snugfit.tasks.registry import task_to_run


class EvalResult(NamedTuple):
    """`unit` is what the loss is the mean over."""

    evaluation: Evaluation
    unit: str
    peak_bytes: int

    def record(self) -> dict[str, Any]:
        found = self.evaluation
        record = finite_or_none({"loss": found.loss, **found.of_loss, **found.metrics})
        record |= {"examples": found.examples, "peak_bytes": self.peak_bytes}
        if self.unit == "token":
            record["tokens"] = found.label_count
        if found.outcomes:
            record["confusions"] = found.confusions(len(found.outcomes))
        return record


def evaluate(options: EvalOptions, say: Say, progress: Progress) -> EvalResult:
    task, model = _load(options, say)
    evaluation = task.evaluator(model, options, say)(progress)
    return EvalResult(evaluation, task.eval_unit, model.resources.device.high_water_bytes())


def predict(options: PredictOptions, say: Say) -> Iterator[Prediction]:
    task, model = _load(options, say)
    return task.predict(model, options, say)


def chat(options: ConversationOptions, say: Say) -> Chat:
    task, model = _load(options, say)
    if not isinstance(task, LanguageModelling):
        raise UsageError(
            f"{options.model} is for {task.title()}, and cannot chat. Use `snugfit predict`."
        )
    return Chat(task, model, options, say)


def _load(options: InferenceOptions, say: Say) -> tuple[Task, LoadedModel]:
    """A run is given the precision that it was trained in."""
    resources = resources_for(options, say)
    configure_process(options)
    reference = resolve(options.model, options.revision, best=options.best, base=options.base)
    config, manifest = model_files.load_config(reference.whole), reference.manifest
    asked = options.precision or manifest.usage.get("precision", "float32")
    model = LoadedModel(
        options.model, reference, config, resources, resources.precision_for(asked, say)
    )
    task = task_to_run(model, options)
    task.check_for_inference(model)
    task.check_options(options)
    if manifest.step is not None:
        say(f"Model: step {manifest.step:,} of {options.model}.")
    return task, model
