"""What all the plans of one `TrainStep` share."""

import os
from dataclasses import dataclass, replace

import torch

from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.optimizer import checked_config
from snugfit.runtime.arena import Arena, shared_arena
from snugfit.runtime.meter import Meter
from snugfit.runtime.optimizers import Updater
from snugfit.runtime.pager import Pager
from snugfit.sizes import Limit, parse_size


@dataclass(frozen=True)
class Setting:
    """A step that is only forecast has `forecast_bytes`: what timing its kernels may take."""

    updater: Updater | None
    clip_norm: float | None
    budget: Limit | None
    config: MemoryOptimizationConfig
    arena: Arena
    meter: Meter
    pager: Pager
    forecast_bytes: int | None = None


def make_setting(
    optimizer: torch.optim.Optimizer | None,
    *,
    budget: int | str | None,
    clip_norm: float | None,
    exact: bool,
    config: MemoryOptimizationConfig | None = None,
    scratch: str | os.PathLike[str] | None = None,
) -> Setting:
    config = checked_config(config)
    if exact:
        config = replace(config, tile=False, choose_kernels=False)
    updater = Updater(optimizer, config.choose_kernels, config.tile) if optimizer else None
    limit = None if budget is None else parse_size(budget)
    pager = Pager(scratch, updater)
    return Setting(updater, clip_norm, limit, config, shared_arena(), Meter(), pager)
