"""The job's optimizer and the schedule of its learning rate."""

import math
from dataclasses import dataclass, replace

import torch

from snugfit.training.settings import Schedule, Settings
from snugfit.transfer.strategy import Strategy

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
        """Of the full rate, at a step counted from 0. No step is wasted at a rate of 0."""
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


def make_optimizer(settings: Settings, strategy: Strategy, spread: float) -> torch.optim.AdamW:
    """The head's steps are in units of the `spread` of what it gives."""
    assert settings.lr is not None
    rates = (settings.lr, (settings.head_lr or settings.lr) * spread)
    return torch.optim.AdamW(strategy.parameter_groups(*rates, settings.weight_decay), settings.lr)


def make_scaler(settings: Settings) -> torch.amp.GradScaler | None:
    """Its state is plain numbers, so the kind of device that it is made for does not matter."""
    return torch.amp.GradScaler("cpu") if settings.precision == "float16" else None
