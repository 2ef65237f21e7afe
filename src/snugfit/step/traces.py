"""The traces of one step, by shape of batch, each for as long as it holds."""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.eager.departures import Departure
from snugfit.eager.fallback import Fallback
from snugfit.eager.stage import whole_of
from snugfit.eager.whole import size_of
from snugfit.errors import SnugfitWarning
from snugfit.runtime import system
from snugfit.runtime.optimizers import parameters_of
from snugfit.step.observing import observers_for, with_cached_prefix
from snugfit.step.planned_step import PlannedStep
from snugfit.step.setting import Setting
from snugfit.tracing.calling import autocast_type, kernel_switches
from snugfit.tracing.nests import Structure, flatten
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.refusals import Untraceable
from snugfit.tracing.tracer import Job, LossFunction, Trace
from snugfit.weights.stored_weight import StoredWeight

_SHAPES_KEPT = 16
_BRANCHES_KEPT = 4
_RETRACES_BEFORE_WARNING = 3


class Key(NamedTuple):
    """A step that runs eagerly as a whole takes any batch, so has no `structure` or `shape`."""

    structure: Structure | None
    shape: Hashable
    conditions: Hashable


@dataclass(eq=False)
class Entry:
    """A trace, and its plans by whether they update. Several with one key take other branches."""

    key: Key
    trace: Trace
    layouts: list[Hashable] = field(default_factory=list)
    planned: dict[bool, PlannedStep] = field(default_factory=dict)

    def note_layouts(self) -> None:
        self.layouts = _layouts_of(self.trace.tensors)

    def is_current(self) -> bool:
        return self.layouts == _layouts_of(self.trace.tensors)


class Traces:
    """`entries` end with the one used last."""

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, setting: Setting) -> None:
        self.entries: list[Entry] = []
        self._model, self._loss_fn, self._setting = model, loss_fn, setting
        self._fallback, self._generation = Fallback(setting.tape_folder), 0
        self._state: PythonState | None = None
        self._retraces: Counter[str] = Counter()
        self._said: set[str] = set()

    def current_state(self) -> PythonState | None:
        """The Python state that the traces hold for. If it has changed, they are all dropped."""
        if self._generation != self._fallback.generation:
            self._generation, self._state, self.entries = self._fallback.generation, None, []
        if self._state and (changed := self._state.first_change()):
            self._state, self.entries = None, []
            self._count_retrace(changed)
        return self._state

    def entry_for(
        self, batch: Any, departed: Sequence[Entry] = ()
    ) -> tuple[Entry, list[torch.Tensor]]:
        """The trace for this batch, made now if anything that it depends on has changed."""
        key, inputs = self._key(batch)
        self.current_state()
        alike = (e for e in reversed(self.entries) if e.key == key and e not in departed)
        entry = next(alike, None)
        if entry:
            self.entries.remove(entry)
        if entry is None or not entry.is_current() or _is_outgrown(entry, batch):
            del entry
            if any(e.key.structure != key.structure and e.key[1:] == key[1:] for e in self.entries):
                self._count_retrace("something in the batch that is not a tensor")
            traced = self._trace(batch)
            key, inputs = self._key(batch)
            entry = Entry(key, traced)
            entry.note_layouts()
        self.entries = [*self.entries, entry][-_SHAPES_KEPT:]
        return entry, inputs

    def forget(self, batch: Any) -> None:
        key = self._key(batch)[0]
        self.entries = [entry for entry in self.entries if entry.key != key]

    def give_way(self, departure: Departure, departed: Sequence[Entry]) -> None:
        """The batch has left each of these traces, and the last by `departure`."""
        if not departure.is_branch or len(departed) >= _BRANCHES_KEPT:
            self._fallback.give_way(departure)

    def after_step(self) -> None:
        self._fallback.after_step()

    def _key(self, batch: Any) -> tuple[Key, list[torch.Tensor]]:
        if updater := self._setting.updater:
            updater.refresh()
        conditions = (autocast_type(), kernel_switches(), updater and updater.fingerprint())
        if not self._fallback.is_whole:
            try:
                tensors, structure = flatten(batch, "batch")
            except Untraceable as error:
                self._fallback.give_way(error)
            else:
                inputs = list(tensors.values())
                return Key(structure, kinds_of(inputs), conditions), inputs
        return Key(None, None, (*conditions, self._model.training)), []

    def _trace(self, batch: Any) -> Trace:
        setting, updater = self._setting, self._setting.updater
        # As after a layer is frozen, the others may be out of date too, and take memory.
        self.entries = [entry for entry in self.entries if entry.is_current()]
        setting.arena.occupy(0)
        system.trim_heap()
        trained = parameters_of(updater.optimizer) if updater else None
        observers = observers_for(self._model, setting)
        job = Job(self._model, batch, self._loss_fn, trained, setting.forward_only, observers)
        traced = self._fallback.trace(job, self._state)
        if self._generation != self._fallback.generation or (
            self._state is not traced.state and self._state and self._state.first_change()
        ):
            self.entries = []
        self._state, self._generation = traced.state, self._fallback.generation
        notes = self._fallback.lasting_notes(traced)
        if not self._said.issuperset(notes):
            self._said.update(notes)
            warnings.warn(" ".join(notes), SnugfitWarning, stacklevel=2)
        return with_cached_prefix(traced, batch, setting)

    def _count_retrace(self, cause: str) -> None:
        self._retraces[cause] += 1
        if self._retraces[cause] == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"The step keeps being planned again, which is slow, because {cause} keeps "
                "changing. If the step uses it, make it a tensor in the batch.",
                SnugfitWarning,
                stacklevel=2,
            )


def _is_outgrown(entry: Entry, batch: Any) -> bool:
    whole = whole_of(entry.trace)
    return whole is not None and size_of(batch) > whole.size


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
            t.is_nested or t.shape,
            t.device,
            t.requires_grad,
            t.is_conj(),
            t.layout is torch.strided and not t.is_nested and t.stride(),
        )
        for t in tensors
    )
