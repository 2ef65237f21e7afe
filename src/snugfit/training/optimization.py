"""The job's optimizer and the schedule of its learning rate."""

import math
from functools import partial

import torch

from snugfit.training.settings import Schedule, Settings


def rate_share(index: int, steps: int, warmup_steps: int, schedule: Schedule) -> float:
    """The share of the full rate at a step, counted from 0. No step is wasted at a rate of 0."""
    if index < warmup_steps:
        return (index + 1) / (warmup_steps + 1)
    progress = (index - warmup_steps) / max(steps - warmup_steps, 1)
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0


def make_optimizer(
    model: torch.nn.Module, settings: Settings
) -> tuple[torch.optim.AdamW, torch.optim.lr_scheduler.LambdaLR]:
    """AdamW, with no weight decay on biases and norms."""
    assert settings.lr is not None
    assert settings.steps is not None
    assert settings.warmup_steps is not None
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=settings.lr)
    share = partial(
        rate_share,
        steps=settings.steps,
        warmup_steps=settings.warmup_steps,
        schedule=settings.schedule,
    )
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, share)
