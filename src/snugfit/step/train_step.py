"""One training step, planned as a whole and run inside a memory budget."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from snugfit.errors import BudgetError, NonFiniteError, SnugfitWarning, UsageError
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.optimizer import checked_config
from snugfit.planner.plan import Plan
from snugfit.runtime import system
from snugfit.runtime.arena import shared_arena
from snugfit.runtime.effects import clip_factor
from snugfit.runtime.meter import Meter
from snugfit.runtime.optimizers import Updater, parameters_of
from snugfit.sizes import format_size, parse_size
from snugfit.step.budget import COMFORT_BYTES, MARGIN_BYTES, collector_paused
from snugfit.step.capturing import check_arguments
from snugfit.step.planned_step import PlannedStep, Setting, layouts_of
from snugfit.step.signals import uninterrupted
from snugfit.tracing.nests import flatten, unflatten
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.tracer import LossFunction, Trace, default_loss, trace

_SHAPES_KEPT = 16
_RETRACES_BEFORE_WARNING = 3


@dataclass
class _Entry:
    trace: Trace
    layouts: list[Hashable]
    planned: dict[bool, PlannedStep] = field(default_factory=dict)


class TrainStep:
    """Forward, loss, backward, clipping and update, as one call that stays within `budget`.

    Args:
        model: Any module. Between steps it is an ordinary model.
        optimizer: With one, a step updates the weights and leaves no gradients. With none, it
            adds to `.grad`, as `backward()` does.
        budget: The peak resident memory of the whole process: bytes, a size such as "1GiB", or
            "min". By default, what the machine or the container has available.
        loss_fn: `loss_fn(model, batch)` returns the loss, or `(loss, extras)`. By default it is
            `model(**batch).loss`.
        clip_norm: Clip the gradients by their global norm, as `clip_grad_norm_` does.
        exact: Give eager PyTorch's results bit for bit, and so use no tiles or other kernels.
        config: The planner's switches.

    Attributes:
        extras: What `loss_fn` last returned beside the loss, detached.
        peak_bytes: The measured peak of the process during the last step.

    Example:
        step = snugfit.TrainStep(model, optimizer, budget="1GiB")
        for batch in loader:
            loss = step(batch)
            scheduler.step()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        budget: int | str | None = None,
        loss_fn: LossFunction | None = None,
        clip_norm: float | None = None,
        exact: bool = False,
        config: MemoryOptimizationConfig | None = None,
    ) -> None:
        check_arguments(model, optimizer, loss_fn, clip_norm)
        config = checked_config(config)
        if exact:
            config = replace(config, tile=False, choose_kernels=False)
        self.extras: Any = None
        self.peak_bytes = 0
        self._model, self._loss_fn = model, loss_fn or default_loss
        self._setting = Setting(
            updater=Updater(optimizer, fuse=config.choose_kernels) if optimizer else None,
            clip_norm=clip_norm,
            budget=None if budget is None else parse_size(budget),
            config=config,
            arena=shared_arena(),
            meter=Meter(),
        )
        self._entries: dict[Hashable, _Entry] = {}
        self._state: PythonState | None = None
        self._retraces: Counter[str] = Counter()
        self._extra_reserve_bytes = 0

    def __call__(self, batch: Any, *, update: bool = True, weight: float = 1.0) -> torch.Tensor:
        """Take a step, and return the detached loss.

        The gradient is multiplied by `weight`. With `update=False` it is only added to `.grad`,
        and the next update includes it.
        """
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UsageError(f"weight must be a finite number, not {weight!r}.")
        setting = self._setting
        with setting.arena.lock:
            planned, inputs, needed_bytes = self._prepare(batch, update)
            inputs.append(torch.tensor(weight, dtype=torch.float64))
            others_bytes = system.children_bytes()
            # The heap may keep freed scratch up to the plan's peak, but well short of it if it can.
            allowed_bytes = max(needed_bytes, planned.plan.peak_bytes - MARGIN_BYTES)
            setting.meter.start(allowed_bytes - others_bytes - MARGIN_BYTES)
            with uninterrupted(), torch.no_grad(), torch.autocast("cpu", enabled=False):
                with system.steady_heap():
                    loss, *extras = planned.run(inputs)
                    setting.meter.read()
                if update and setting.updater and not planned.updating:
                    self._update_from_gradients(setting.updater, planned)
                self.extras = unflatten(planned.trace.extras, extras)
            self.peak_bytes = setting.meter.peak_bytes() + others_bytes
            self._check_peak()
        return loss

    def plan(self, batch: Any, *, update: bool = True) -> Plan:
        """The plan that a step on this batch would follow. It changes nothing.

        Raises `BudgetError`, with the smallest budget that works, if there is none.
        """
        with self._setting.arena.lock:
            return self._prepare(batch, update)[0].plan

    def release(self) -> None:
        """Give the arena back until the next step, to make room for evaluating or saving."""
        with self._setting.arena.lock:
            self._setting.arena.occupy(0)
            system.trim_heap()

    @collector_paused()
    def _prepare(self, batch: Any, update: bool) -> tuple[PlannedStep, list[torch.Tensor], int]:
        """A plan that fits now, the batch's tensors, and the memory that the step needs."""
        setting, updater = self._setting, self._setting.updater
        if updater:
            updater.refresh()
        entry, inputs = self._entry_for(batch)
        updating = bool(
            update
            and updater
            and not updater.obstacle
            and all(p.grad is None for p in parameters_of(updater.optimizer))
        )
        if planned := entry.planned.get(updating):
            if (needed_bytes := planned.peak_bytes_now()) > planned.plan.peak_bytes:
                system.trim_heap()
                needed_bytes = planned.peak_bytes_now()
            if not isinstance(setting.budget, int) or needed_bytes <= setting.budget:
                return planned, inputs, needed_bytes
            del planned, entry.planned[updating]
        try:
            planned = PlannedStep(entry.trace, updating, setting, self._extra_reserve_bytes)
        except BudgetError:
            # The other plans take memory too, and can be made again.
            if not entry.planned and len(self._entries) == 1:
                raise
            self._entries = {key: kept for key, kept in self._entries.items() if kept is entry}
            entry.planned.clear()
            planned = PlannedStep(entry.trace, updating, setting, self._extra_reserve_bytes)
        entry.planned[updating] = planned
        return planned, inputs, planned.peak_bytes_now()

    def _entry_for(self, batch: Any) -> tuple[_Entry, list[torch.Tensor]]:
        """The trace for this batch, made now if anything that it depends on has changed."""
        tensors, structure = flatten(batch, "batch")
        inputs, updater = list(tensors.values()), self._setting.updater
        key = (structure, _kinds_of(inputs), _ambient_modes(), updater and updater.fingerprint())
        if self._state and (changed := self._state.first_change()):
            self._state = None
            self._entries.clear()
            self._count_retrace(changed)
        entry = self._entries.pop(key, None)
        if entry is None or entry.layouts != layouts_of(entry.trace.tensors):
            if any(k[0] != structure and k[1:] == key[1:] for k in self._entries):  # type: ignore[index]
                self._count_retrace("something in the batch that is not a tensor")
            self.release()
            trained = parameters_of(updater.optimizer) if updater else None
            traced = trace(self._model, batch, self._loss_fn, trained=trained, state=self._state)
            if traced.state is not self._state:
                self._state = traced.state
                self._entries.clear()
            entry = _Entry(traced, layouts_of(traced.tensors))
        self._entries[key] = entry
        if len(self._entries) > _SHAPES_KEPT:
            del self._entries[next(iter(self._entries))]
        return entry, inputs

    def _count_retrace(self, cause: str) -> None:
        self._retraces[cause] += 1
        if self._retraces[cause] == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"The step keeps being planned again, which is slow, because {cause} keeps "
                "changing. If the step uses it, make it a tensor in the batch.",
                SnugfitWarning,
                stacklevel=5,
            )

    def _update_from_gradients(self, updater: Updater, planned: PlannedStep) -> None:
        setting = self._setting
        ranks = {id(p): rank for rank, p in enumerate(self._model.parameters())}
        held = [(p, p.grad) for p in parameters_of(updater.optimizer) if p.grad is not None]
        held.sort(key=lambda pair: ranks.get(id(pair[0]), len(ranks)))
        if setting.clip_norm is not None:
            try:
                factor = clip_factor([gradient for _, gradient in held], setting.clip_norm)
            except NonFiniteError:
                updater.optimizer.zero_grad()
                raise
            for _, gradient in held:
                gradient.mul_(factor)
        coming_bytes = updater.missing_bytes(p for p, _ in held) + planned.closing_bytes()
        if updater.obstacle:
            # Nothing guards the allocator inside another's code.
            coming_bytes += COMFORT_BYTES
        if setting.meter.read() + coming_bytes > setting.meter.ceiling_bytes:
            self.release()
        if updater.obstacle:
            updater.optimizer.step()
        else:
            for parameter, gradient in held:
                setting.meter.make_room(updater.scratch_bytes(parameter))
                updater.update(parameter, gradient, setting.meter.make_room)
        updater.optimizer.zero_grad()

    def _check_peak(self) -> None:
        budget = self._setting.budget
        if isinstance(budget, int) and self.peak_bytes > budget:
            self._extra_reserve_bytes += self.peak_bytes - budget + MARGIN_BYTES
            for entry in self._entries.values():
                entry.planned.clear()
            warnings.warn(
                f"The step peaked at {format_size(self.peak_bytes)}, over the budget of "
                f"{format_size(budget)}. The next will be planned again, with "
                f"{format_size(self._extra_reserve_bytes)} more in reserve.",
                SnugfitWarning,
                stacklevel=3,
            )


def _kinds_of(tensors: Sequence[torch.Tensor]) -> Hashable:
    return tuple(
        (
            t.dtype,
            t.shape,
            t.device,
            t.requires_grad,
            t.is_conj(),
            t.layout is torch.strided and t.stride(),
        )
        for t in tensors
    )


def _ambient_modes() -> Hashable:
    """The global switches that decide which operations PyTorch dispatches."""
    return (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.get_default_dtype(),
        torch.backends.mkldnn.enabled,
        torch.backends.cuda.flash_sdp_enabled(),
    )
