"""The job's optimizer and the schedule of its learning rate."""

import math
from dataclasses import dataclass, replace

import torch

from snugfit.options.training import Schedule
from snugfit.training.job import Job

# Below this share of the full rate, a schedule has nothing left that is worth stretching.
_SPENT_SHARE = 0.1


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


def make_optimizer(job: Job) -> torch.optim.AdamW:
    lr, head_lr = job.hyperparameters.lr, job.hyperparameters.head_lr
    head_lr = (head_lr or lr) * job.task.head_rate_scale
    return torch.optim.AdamW(
        job.strategy.parameter_groups(lr, head_lr, job.options.weight_decay), lr
    )


def make_scaler(precision: str) -> torch.amp.GradScaler | None:
    """A scaler's state is plain numbers, so the device that it is made for does not matter."""
    return torch.amp.GradScaler("cpu") if precision == "float16" else None
