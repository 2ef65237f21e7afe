"""The options and the resources that all the plans of one step share."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import torch

from snugfit import native
from snugfit.compiler.budget import available_budget
from snugfit.compiler.host_memory import HostMemory
from snugfit.compiler.numerics import WORKERS, Numerics
from snugfit.compiler.options import StepOptions
from snugfit.devices.interface import Device
from snugfit.distributed.gradient_exchange import GradientExchange
from snugfit.distributed.process_group import Workers
from snugfit.distributed.sharding import ParameterShards
from snugfit.errors import UsageError
from snugfit.planner.config import LEVERS
from snugfit.runtime.arena import Arena, shared_arena
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.optimizers.loss_scaling import scale_for
from snugfit.runtime.optimizers.updater import Updater
from snugfit.runtime.pager import Pager
from snugfit.runtime.side_effects import new_gradient
from snugfit.sizes import Limit, format_size
from snugfit.transfer.statistics_collector import StatisticsCollector
from snugfit.version import VERSION
from snugfit.weights.scratch import release as release_paged


@dataclass(frozen=True)
class StepContext:
    """Workers have `shards`, and an `exchange` unless they are forecast. A GPU has a `host`."""

    options: StepOptions
    arena: Arena
    meter: MemoryMeter
    pager: Pager
    updater: Updater | None
    collector: StatisticsCollector | None
    shards: ParameterShards | None
    exchange: GradientExchange | None
    host: HostMemory | None
    numerics: Numerics = field(default_factory=Numerics)

    @property
    def device(self) -> Device:
        return self.arena.device

    @property
    def chooses_kernels(self) -> bool:
        """Only the CPU has alternative kernels."""
        return self.options.config.choose_kernels and self.device.is_host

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
        if self.device.is_host:
            conditions["the compiled kernels"] = "built" if native.instruction_sets() else "absent"
        if self.options.config.tile or self.options.config.choose_kernels:
            conditions["the budget"] = _limit_name(self.options.budget)
            conditions["max_memory_usage"] = _limit_name(self.options.config.limit)
        if self.shards:
            conditions[WORKERS] = str(self.shards.size)
        off = [lever for lever in LEVERS if not getattr(self.options.config, lever)]
        conditions["what is switched off"] = ", ".join(off) or "nothing"
        return conditions

    def available_budget(self) -> int:
        """Workers on one machine, which torchrun counts, have equal parts of what is free."""
        is_shared = self.exchange and self.device.shares_host_memory
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if is_shared else 1
        return available_budget(self.device, sharers)

    def budget_bytes(self) -> int:
        """The budget if it is a number, and otherwise what is available."""
        budget = self.options.budget
        return budget if isinstance(budget, int) else self.available_budget()

    def tape_folder(self) -> Path | None:
        """Where what eager code saves for its backward pass may wait."""
        return self.pager.folder if self.options.config.page and self.pager.space_bytes() else None

    def release(self) -> None:
        with self.arena.lock:
            self.arena.occupy(0)
            self.arena.drop_graphs()
            release_paged()
            self.device.trim()


def _limit_name(limit: Limit | None) -> str:
    return format_size(limit) if isinstance(limit, int) else limit or "not set"


def make_context(
    device: Device,
    options: StepOptions,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    scaler: torch.amp.GradScaler | None = None,
    collector: StatisticsCollector | None = None,
    shards: ParameterShards | None = None,
    workers: Workers | None = None,
) -> StepContext:
    if device.shares_host_memory and options.host_budget is not None:
        raise UsageError(
            "A host budget is for a model on a GPU with memory of its own. Here the budget is "
            "already the host's. Leave it out."
        )
    config = replace(options.config, pool=options.config.pool and device.has_arena)
    if options.exact:
        # These levers change the rounding.
        config = replace(config, tile=False, fuse=False, choose_kernels=False)
    scale, updater = scale_for(scaler, optimizer), None
    if optimizer:
        owns = shards.owns if shards else None
        updater = Updater(optimizer, config.choose_kernels, config.tile, collector, owns, scale)
    if scale and updater and updater.needs_closure:
        raise UsageError(f"{type(optimizer).__name__} cannot be used with a scaler. Leave it out.")
    # An overflow shows in the norm, so no weight may change until that is known.
    clip_norm = math.inf if scale and options.clip_norm is None else options.clip_norm
    arena = shared_arena(device)
    meter, pager = MemoryMeter(device, arena.graphs), Pager(options.scratch, updater, arena)
    exchange = None
    if shards and workers:
        make = partial(new_gradient, pager.gradient_rooms, meter)
        exchange = GradientExchange(workers, shards, make, workers.carrier_for(device.place))
    host_budget = options.host_budget if device.can_pin else "min"
    host = None if device.is_host else HostMemory(device, host_budget)
    options = replace(options, config=config, clip_norm=clip_norm)
    return StepContext(options, arena, meter, pager, updater, collector, shards, exchange, host)
