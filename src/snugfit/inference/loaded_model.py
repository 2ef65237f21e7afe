"""A model that `eval` or `predict` is to run. Its weights are opened only once the data is read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit import system
from snugfit.data.batches import Dataset
from snugfit.device_and_budget import Resources, refusing
from snugfit.inference.evaluator import InferenceTask
from snugfit.inference.forward_passes import Evaluates, Runner
from snugfit.models import loading, model_files
from snugfit.models.model_reference import ModelReference
from snugfit.options.model_and_data import fitted_length

_TOKENS_IN_A_BATCH, _IMAGES_IN_A_BATCH = 1024, 8


@dataclass(frozen=True)
class LoadedModel:
    """`name` is as the user gave it. A run's rows are cut as they were in training."""

    name: str
    reference: ModelReference
    config: Any
    resources: Resources
    precision: str

    @property
    def usage(self) -> Mapping[str, Any]:
        return self.reference.manifest.usage

    def max_length(self, asked: int | None) -> int:
        longest = model_files.longest_input(self.config)
        return fitted_length(asked or self.usage.get("max_length"), longest, self.name)

    def open(self, task: InferenceTask, highest_id: int) -> Any:
        model = loading.open_reference(self.reference, task.auto_class(), **task.config_changes())
        loading.require_whole(model, self.reference)
        loading.require_known_ids(model, highest_id, self.name)
        return model.to(self.resources.device.place)

    def runner(self, task: InferenceTask, highest_id: int) -> Runner:
        system.trim_heap()
        return Runner(self.open(task, highest_id), self.precision, self.resources)

    def evaluator(
        self, task: InferenceTask, examples: Dataset, runner: Runner | None = None
    ) -> Evaluates:
        """Opens the model and plans its evaluation. Under a budget, batches are half as large."""
        passes = task.forward_passes(runner or self.runner(task, examples.highest_id()))
        size = _TOKENS_IN_A_BATCH if task.has_tokens else _IMAGES_IN_A_BATCH
        tokens = size if self.resources.budget is None else size // 2
        evaluator: Evaluates = passes.evaluator(examples, tokens)
        with refusing(self.resources, "--max-length" if task.has_tokens else "model"):
            evaluator.plan()
            # Later plans make the process larger, and the earlier ones must still fit.
            evaluator.plan()
        return evaluator
