"""The traces and plans of one step, by shape of batch, each for as long as it holds."""

import math
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import BudgetError, SnugfitWarning
from snugfit.runtime import system
from snugfit.runtime.meter import Meter
from snugfit.runtime.optimizers import parameters_of
from snugfit.sizes import Limit, format_size
from snugfit.step.budget import MARGIN_BYTES, collector_paused
from snugfit.step.choices import digest
from snugfit.step.observing import observers_for, with_cached_prefix
from snugfit.step.planned_step import PlannedStep
from snugfit.step.planning import Planning
from snugfit.step.setting import Setting
from snugfit.tracing.nests import flatten
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.tracer import LossFunction, Trace, trace
from snugfit.weights import scratch
from snugfit.weights.stored_weight import StoredWeight

_SHAPES_KEPT = 16
_RETRACES_BEFORE_WARNING = 3


@dataclass
class _Entry:
    trace: Trace
    shape: Hashable
    layouts: list[Hashable]
    planned: dict[bool, PlannedStep] = field(default_factory=dict)

    def is_current(self) -> bool:
        return self.layouts == _layouts_of(self.trace.tensors)


@dataclass
class Prepared:
    """A plan that fits now, the batch's tensors, and the memory that the step needs."""

    planned: PlannedStep
    inputs: list[torch.Tensor]
    needed_bytes: int
    meter: Meter
    budget: Limit | None
    peak_bytes: int = 0

    @contextmanager
    def metered(self) -> Iterator[None]:
        """The place to run it. Afterwards, `peak_bytes` is that of the process and its children."""
        others_bytes = system.children_bytes()
        # The heap may keep freed scratch up to the plan's peak, but well short of it if it can.
        allowed_bytes = max(self.needed_bytes, self.planned.plan.peak_bytes - MARGIN_BYTES)
        if self.needed_bytes > self.planned.plan.peak_bytes - MARGIN_BYTES and self.budget != "min":
            # The process has grown into the plan's slack, and trimming for each kernel is slow.
            most_bytes = math.inf if self.budget is None else self.budget - MARGIN_BYTES
            allowed_bytes += int(max(min(most_bytes - allowed_bytes, MARGIN_BYTES), 0))
        self.meter.start(allowed_bytes - others_bytes - MARGIN_BYTES)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield
        self.peak_bytes = self.meter.peak_bytes() + others_bytes


class Repertoire:
    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, setting: Setting) -> None:
        self.setting, self._extra_reserve_bytes, self._generation = setting, 0, 0
        self._model, self._loss_fn = model, loss_fn
        self._entries: dict[Hashable, _Entry] = {}
        self._state: PythonState | None = None
        self._retraces: Counter[str] = Counter()

    @collector_paused()
    def prepare(self, batch: Any, update: bool, settle: bool = True) -> Prepared:
        """With `settle`, the weights and the optimizer's state are then where the plan has them."""
        scratch.release()
        self._follow_choices()
        entry, inputs = self._entry_for(batch)
        updating, budget = self.is_updating(update), self.setting.budget
        if self.setting.forward_only:
            # Training may have paged more since, and that is to stay where it is.
            entry.planned = {k: p for k, p in entry.planned.items() if not p.would_page_in()}
        for _ in range(2):
            if planned := entry.planned.get(updating):
                if (needed_bytes := planned.peak_bytes_now()) > planned.plan.peak_bytes:
                    system.trim_heap()
                    needed_bytes = planned.peak_bytes_now()
                if not isinstance(budget, int) or needed_bytes <= budget:
                    if settle:
                        self._settle(entry, planned)
                    return Prepared(planned, inputs, needed_bytes, self.setting.meter, budget)
                del planned, entry.planned[updating]
            # Paging may free less than it should, so a new plan is checked like an old one.
            entry.planned[updating] = self._plan(entry, updating)
            if settle:
                self._settle(entry, entry.planned[updating])
        planned = entry.planned[updating]
        return Prepared(planned, inputs, planned.peak_bytes_now(), self.setting.meter, budget)

    @collector_paused()
    def trace_of(self, batch: Any) -> Trace:
        return self._entry_for(batch)[0].trace

    def current_state(self) -> PythonState | None:
        """The Python state that the traces hold for. If it has changed, they are all dropped."""
        if self._state and (changed := self._state.first_change()):
            self._state = None
            self._entries.clear()
            self._count_retrace(changed)
        return self._state

    def is_updating(self, update: bool) -> bool:
        """Whether the graph can make the update itself."""
        updater = self.setting.updater
        if not update or updater is None or updater.obstacle:
            return False
        return all(parameter.grad is None for parameter in parameters_of(updater.optimizer))

    def forget(self, batch: Any) -> None:
        self._entries.pop(self._key(batch)[0], None)

    def check_peak(self, peak_bytes: int) -> None:
        budget = self.setting.budget
        if isinstance(budget, int) and peak_bytes > budget:
            self._extra_reserve_bytes += peak_bytes - budget + MARGIN_BYTES
            self._forget_plans()
            warnings.warn(
                f"The step peaked at {format_size(peak_bytes)}, over the budget of "
                f"{format_size(budget)}. The next will be planned again, with "
                f"{format_size(self._extra_reserve_bytes)} more in reserve.",
                SnugfitWarning,
                stacklevel=3,
            )

    def _forget_plans(self) -> None:
        for entry in self._entries.values():
            entry.planned.clear()

    def _follow_choices(self) -> None:
        if self._generation != self.setting.choices.generation:
            self._generation = self.setting.choices.generation
            self._forget_plans()

    def _plan(self, entry: _Entry, updating: bool) -> PlannedStep:
        """It rounds as earlier plans for such a batch did, if that fits."""
        choices, key = self.setting.current_choices(), digest((entry.shape, updating))
        planned = None
        if key in choices.tiles:
            with suppress(BudgetError):
                planned = self._plan_in_any_room(entry, updating, choices.tiles[key])
            if planned is None:
                choices.depart("the recorded plan no longer fits")
        planned = planned or self._plan_in_any_room(entry, updating, None)
        choices.tiles[key] = planned.plan.recipe.tiles
        self._follow_choices()
        return planned

    def _plan_in_any_room(self, entry: _Entry, updating: bool, tiles: int | None) -> PlannedStep:
        arguments = (entry.trace, updating, self.setting)
        try:
            return PlannedStep(*arguments, Planning(*arguments, self._extra_reserve_bytes, tiles))
        except BudgetError:
            # The other plans take memory too, and can be made again.
            if not any(kept.planned for kept in self._entries.values()):
                raise
        self._entries = {key: kept for key, kept in self._entries.items() if kept is entry}
        entry.planned.clear()
        return PlannedStep(*arguments, Planning(*arguments, self._extra_reserve_bytes, tiles))

    def _settle(self, entry: _Entry, planned: PlannedStep) -> None:
        if not planned.is_settled:
            for kept in self._entries.values():
                plans = kept.planned.items()
                kept.planned = {key: p for key, p in plans if not p.keeps_any_paged_by(planned)}
        was_settled = planned.is_settled
        planned.settle()
        if not was_settled:
            # Trainable weights that were stored are plain tensors now, as the trace foresaw.
            entry.layouts = _layouts_of(entry.trace.tensors)

    def _key(self, batch: Any) -> tuple[tuple[Hashable, ...], list[torch.Tensor]]:
        tensors, structure = flatten(batch, "batch")
        inputs, updater = list(tensors.values()), self.setting.updater
        if updater:
            updater.refresh()
        key = (structure, kinds_of(inputs), _ambient_modes(), updater and updater.fingerprint())
        return key, inputs

    def _entry_for(self, batch: Any) -> tuple[_Entry, list[torch.Tensor]]:
        """The trace for this batch, made now if anything that it depends on has changed."""
        (key, inputs), updater = self._key(batch), self.setting.updater
        self.current_state()
        entry = self._entries.pop(key, None)
        if entry is None or not entry.is_current():
            if any(k[0] != key[0] and k[1:] == key[1:] for k in self._entries):  # type: ignore[index]
                self._count_retrace("something in the batch that is not a tensor")
            # As after a layer is frozen, the others may be out of date too, and take memory.
            self._entries = {k: kept for k, kept in self._entries.items() if kept.is_current()}
            self.setting.arena.occupy(0)
            system.trim_heap()
            trained = parameters_of(updater.optimizer) if updater else None
            traced = trace(
                self._model,
                batch,
                self._loss_fn,
                trained=trained,
                state=self._state,
                forward_only=self.setting.forward_only,
                observers=observers_for(self._model, self.setting),
            )
            traced = with_cached_prefix(traced, batch, self.setting)
            if traced.state is not self._state:
                self._state = traced.state
                self._entries.clear()
            entry = _Entry(traced, key[1], _layouts_of(traced.tensors))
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
                stacklevel=7,
            )


def _layouts_of(tensors: Sequence[torch.Tensor]) -> list[Hashable]:
    """All that a trace takes for granted about the real tensors that it used."""
    sharing: dict[int, int] = {}
    return [
        (
            (tensor.weight, id(tensor.weight.stored))
            if isinstance(tensor, StoredWeight)
            else sharing.setdefault(id(tensor.untyped_storage()), index),
            (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_cpu),
            tensor.requires_grad,
            private_torch.has_gradient_hooks(tensor),
        )
        for index, tensor in enumerate(tensors)
    ]


def kinds_of(tensors: Sequence[torch.Tensor]) -> Hashable:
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
