"""The job's optimizer and the schedule of its learning rate."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from snugfit.options.training import OptimizerName, Schedule
from snugfit.runtime.optimizers.adam_8bit import AdamW8bit
from snugfit.runtime.optimizers.muon import MuonWithAdamW
from snugfit.runtime.optimizers.rule import ParameterGroup
from snugfit.training.job import Job
from snugfit.transfer.layers import find_layers

# Below this share of the full rate, a schedule has nothing left that is worth stretching.
_SPENT_SHARE = 0.1
_SGD_MOMENTUM, _LEAST_ADAFACTOR_ROOT = 0.9, 1e-15


@dataclass(frozen=True)
class Rates:
    """The decay has got as far as `progress`, of 1, by step `start`, and ends with the `steps`."""

    schedule: Schedule
    steps: int
    warmup_steps: int
    start: int = 0
    progress: float = 0.0

    def share(self, index: int) -> float:
        """The share of the full rate at a step, counted from 0. No step has a rate of 0."""
        if index < self.warmup_steps:
            return (index + 1) / (self.warmup_steps + 1)
        progress = self._progress_at(index)
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.schedule == "linear" else 1.0

    def stretched(self, done: int, steps: int) -> "Rates":
        """The rate falls on from where it is. A spent one goes back to the longer schedule's."""
        if done <= self.warmup_steps or self.share(done) < _SPENT_SHARE:
            return Rates(self.schedule, steps, self.warmup_steps)
        return replace(self, steps=steps, start=done, progress=self._progress_at(done))

    def _progress_at(self, index: int) -> float:
        first = max(self.start, self.warmup_steps)
        return self.progress + (1 - self.progress) * (index - first) / max(self.steps - first, 1)


def make_optimizer(job: Job) -> torch.optim.Optimizer:
    lr, head_lr = job.hyperparameters.lr, job.hyperparameters.head_lr
    head_lr = (head_lr or lr) * job.task.head_rate_scale
    groups = job.strategy.parameter_groups(lr, head_lr, job.options.weight_decay)
    return optimizer_named(job.options.optimizer, job.model, groups, lr)


def optimizer_named(
    name: OptimizerName, model: Any, groups: list[ParameterGroup], lr: float
) -> torch.optim.Optimizer:
    """All but SGD take the learning rates that AdamW does."""
    if name == "adafactor":
        # Its steps are relative to a weight's size only above 1, or LoRA's zeros would not move.
        return torch.optim.Adafactor(groups, lr, eps=(_LEAST_ADAFACTOR_ROOT, 1.0))
    if name == "muon":
        hidden = _hidden_matrices(model)
        divided = (
            group | {"params": [p for p in group["params"] if (p in hidden) == muon], "muon": muon}
            for group in groups
            for muon in (True, False)
        )
        return MuonWithAdamW([group for group in divided if group["params"]], lr)
    if name == "sgd":
        return torch.optim.SGD(groups, lr, momentum=_SGD_MOMENTUM)
    return AdamW8bit(groups, lr) if name == "adamw-8bit" else torch.optim.AdamW(groups, lr)


def _hidden_matrices(model: Any) -> set[torch.nn.Parameter]:
    """Those in the repeated blocks. Muon does not suit embeddings, or a head."""
    modules = list(model.modules())
    tables = {p for m in modules if isinstance(m, torch.nn.Embedding) for p in m.parameters()}
    in_blocks = (p for layer in find_layers(model) if layer.is_block for p in layer.parameters)
    return {p for p in in_blocks if p.dim() == 2 and min(p.shape) > 1} - tables


def make_scaler(precision: str) -> torch.amp.GradScaler | None:
    """A scaler's state is plain numbers, so the device that it is made for does not matter."""
    return torch.amp.GradScaler("cpu") if precision == "float16" else None
