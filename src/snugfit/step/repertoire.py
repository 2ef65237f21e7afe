"""The traces and plans of one `TrainStep`, by shape of batch, each for as long as it holds."""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.errors import BudgetError, SnugfitWarning
from snugfit.runtime import system
from snugfit.runtime.optimizers import parameters_of
from snugfit.step.budget import collector_paused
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
    layouts: list[Hashable]
    planned: dict[bool, PlannedStep] = field(default_factory=dict)


class Prepared(NamedTuple):
    """A plan that fits now, the batch's tensors, and the memory that the step needs."""

    planned: PlannedStep
    inputs: list[torch.Tensor]
    needed_bytes: int


class Repertoire:
    """`extra_reserve_bytes` goes into the plans that are made from now on."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, setting: Setting) -> None:
        self.setting, self.extra_reserve_bytes = setting, 0
        self._model, self._loss_fn = model, loss_fn
        self._entries: dict[Hashable, _Entry] = {}
        self._state: PythonState | None = None
        self._retraces: Counter[str] = Counter()

    @collector_paused()
    def prepare(self, batch: Any, update: bool, settle: bool = True) -> Prepared:
        """With `settle`, the weights and the optimizer's state are then where the plan has them."""
        scratch.release()
        entry, inputs = self._entry_for(batch)
        updating, budget = self.is_updating(update), self.setting.budget
        for _ in range(2):
            if planned := entry.planned.get(updating):
                if (needed_bytes := planned.peak_bytes_now()) > planned.plan.peak_bytes:
                    system.trim_heap()
                    needed_bytes = planned.peak_bytes_now()
                if not isinstance(budget, int) or needed_bytes <= budget:
                    if settle:
                        self._settle(entry, planned)
                    return Prepared(planned, inputs, needed_bytes)
                del planned, entry.planned[updating]
            # Paging may free less than it should, so a new plan is checked like an old one.
            entry.planned[updating] = self._plan(entry, updating)
            if settle:
                self._settle(entry, entry.planned[updating])
        return Prepared(entry.planned[updating], inputs, entry.planned[updating].peak_bytes_now())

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

    def forget_plans(self) -> None:
        for entry in self._entries.values():
            entry.planned.clear()

    def _plan(self, entry: _Entry, updating: bool) -> PlannedStep:
        arguments = (entry.trace, updating, self.setting)
        try:
            return PlannedStep(*arguments, Planning(*arguments, self.extra_reserve_bytes))
        except BudgetError:
            # The other plans take memory too, and can be made again.
            if not any(kept.planned for kept in self._entries.values()):
                raise
        self._entries = {key: kept for key, kept in self._entries.items() if kept is entry}
        entry.planned.clear()
        return PlannedStep(*arguments, Planning(*arguments, self.extra_reserve_bytes))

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
        if entry is None or entry.layouts != _layouts_of(entry.trace.tensors):
            if any(k[0] != key[0] and k[1:] == key[1:] for k in self._entries):  # type: ignore[index]
                self._count_retrace("something in the batch that is not a tensor")
            self.setting.arena.occupy(0)
            system.trim_heap()
            trained = parameters_of(updater.optimizer) if updater else None
            traced = trace(self._model, batch, self._loss_fn, trained=trained, state=self._state)
            if traced.state is not self._state:
                self._state = traced.state
                self._entries.clear()
            entry = _Entry(traced, _layouts_of(traced.tensors))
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
