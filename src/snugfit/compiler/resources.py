"""What all the plans of one `TrainStep` or `EvalStep` share."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from snugfit.compiler.budget import available_budget
from snugfit.compiler.host_memory import HostMemory
from snugfit.compiler.numerics import WORKERS, Numerics
from snugfit.devices.interface import Device
from snugfit.distributed.gradient_exchange import GradientExchange
from snugfit.distributed.process_group import Workers
from snugfit.distributed.sharding import ParameterShards
from snugfit.errors import UsageError
from snugfit.planner.config import LEVERS, MemoryOptimizationConfig
from snugfit.planner.memory_optimizer import checked_config
from snugfit.runtime.arena import Arena, shared_arena
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.optimizers.loss_scaling import scale_for
from snugfit.runtime.optimizers.updater import Updater
from snugfit.runtime.pager import Pager
from snugfit.runtime.side_effects import new_gradient
from snugfit.sizes import Limit, format_size, parse_size
from snugfit.transfer.statistics_collector import StatisticsCollector
from snugfit.version import VERSION
from snugfit.weights.scratch import release as release_paged


@dataclass(frozen=True)
class Setting:
    """A step that is only forecast has `forecast_bytes`: what timing its kernels may take.

    One that `keeps_gradients` never pages them. `between_bytes` are needed between two steps, once
    the arena has been released. One among workers has `shares`, and unless it is only forecast, an
    `exchange`. One on a GPU has the `host`'s memory too.
    """

    updater: Updater | None
    clip_norm: float | None
    budget: Limit | None
    config: MemoryOptimizationConfig
    arena: Arena
    meter: MemoryMeter
    pager: Pager
    forecast_bytes: int | None = None
    forward_only: bool = False
    collector: StatisticsCollector | None = None
    cache_prefix: bool = False
    keeps_gradients: bool = False
    between_bytes: int = 0
    shares: ParameterShards | None = None
    exchange: GradientExchange | None = None
    host: HostMemory | None = None
    numerics: Numerics = field(default_factory=Numerics)

    @property
    def device(self) -> Device:
        return self.arena.device

    @property
    def chooses_kernels(self) -> bool:
        """The other kernels are all the CPU's."""
        return self.config.choose_kernels and self.device.is_host

    def current_numerics(self) -> Numerics:
        threads = {"the number of threads": str(torch.get_num_threads())}
        self.numerics.require(self._conditions | threads)
        return self.numerics

    @cached_property
    def _conditions(self) -> dict[str, str]:
        conditions = {
            **self.device.conditions(),
            "PyTorch": str(torch.__version__),
            "snugfit": VERSION,
        }
        if self.config.tile or self.config.choose_kernels:
            conditions["the budget"] = _limit_name(self.budget)
            conditions["max_memory_usage"] = _limit_name(self.config.limit)
        if self.shares:
            conditions[WORKERS] = str(self.shares.size)
        off = [lever for lever in LEVERS if not getattr(self.config, lever)]
        conditions["what is switched off"] = ", ".join(off) or "nothing"
        return conditions

    def available_budget(self) -> int:
        """Workers on one machine, which torchrun counts, have equal parts of what is free."""
        is_shared = self.exchange and self.device.is_host
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_shared else 1
        return available_budget(self.device, sharers)

    def tape_folder(self) -> Path | None:
        """Where what eager code saves for its backward pass may wait."""
        return self.pager.folder if self.config.page and self.pager.space_bytes() else None

    def release(self) -> None:
        with self.arena.lock:
            self.arena.occupy(0)
            self.arena.drop_graphs()
            release_paged()
            self.device.trim()


def _limit_name(limit: Limit | None) -> str:
    return format_size(limit) if isinstance(limit, int) else limit or "not set"


def _host_memory(device: Device, budget: int | str | None) -> HostMemory | None:
    if not device.is_host:
        return HostMemory(device, None if budget is None else parse_size(budget))
    if budget is not None:
        raise UsageError(
            "A host budget is for a model on a GPU. This one is on the CPU, where the budget is "
            "already the host's. Leave it out."
        )
    return None


def make_setting(
    device: Device,
    optimizer: torch.optim.Optimizer | None,
    *,
    budget: int | str | None,
    clip_norm: float | None,
    exact: bool,
    config: MemoryOptimizationConfig | None = None,
    scratch: str | os.PathLike[str] | None = None,
    collector: StatisticsCollector | None = None,
    cache_prefix: bool = False,
    shares: ParameterShards | None = None,
    workers: Workers | None = None,
    host_budget: int | str | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Setting:
    config = checked_config(config)
    if exact:
        config = replace(config, tile=False, fuse=False, choose_kernels=False)
    options = (config.choose_kernels, config.tile, collector, shares.owns if shares else None)
    scale = scale_for(scaler, optimizer)
    updater = Updater(optimizer, *options, scale) if optimizer else None
    if scale and updater and updater.needs_closure:
        raise UsageError(f"{type(optimizer).__name__} cannot be used with a scaler. Leave it out.")
    if scale and clip_norm is None:
        # An overflow shows in the norm, so no weight may change until that is known.
        clip_norm = math.inf
    limit = None if budget is None else parse_size(budget)
    host, arena = _host_memory(device, host_budget), shared_arena(device)
    meter, pager, exchange = MemoryMeter(device, arena.graphs), Pager(scratch, updater, arena), None
    if shares and workers:
        make = partial(new_gradient, pager.gradient_rooms, meter)
        exchange = GradientExchange(workers, shares, make, workers.carrier_for(device.place))
    setting = Setting(updater, clip_norm, limit, config, arena, meter, pager, host=host)
    return replace(
        setting, collector=collector, cache_prefix=cache_prefix, shares=shares, exchange=exchange
    )
