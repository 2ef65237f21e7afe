"""The plans of one step, by shape of batch, each for as long as it fits."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from snugfit.eager.departures import Departure
from snugfit.errors import BudgetError, SnugfitWarning
from snugfit.runtime import system
from snugfit.runtime.meter import Meter
from snugfit.runtime.optimizers import parameters_of
from snugfit.sizes import Limit, format_size
from snugfit.step.budget import MARGIN_BYTES, collector_paused
from snugfit.step.capturing import can_update
from snugfit.step.choices import digest
from snugfit.step.planned_step import PlannedStep
from snugfit.step.planning import Planning
from snugfit.step.setting import Setting
from snugfit.step.traces import Entry, Traces
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.tracer import LossFunction, Trace
from snugfit.weights import scratch

_T = TypeVar("_T")


@dataclass
class Prepared:
    """A batch and its tensors, a plan that fits now, and the memory that the step needs."""

    batch: Any
    inputs: list[torch.Tensor]
    meter: Meter
    budget: Limit | None
    planned: PlannedStep
    needed_bytes: int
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
        self._traces = Traces(model, loss_fn, setting)

    def attempt(self, batch: Any, update: bool, run: Callable[[Prepared], _T]) -> _T:
        """Runs the batch, and starts again for as long as the model departs from its trace."""
        departed: list[Entry] = []
        rewind = self.setting.watch.bookmark() if self.setting.watch else lambda: None
        while True:
            try:
                result = run(self.prepare(batch, update, departed=departed))
            except Departure as departure:
                departed.append(self._traces.entries[-1])
                self._traces.give_way(departure, departed)
                rewind()
            else:
                self._traces.after_step()
                return result

    @collector_paused()
    def prepare(
        self, batch: Any, update: bool, settle: bool = True, departed: Sequence[Entry] = ()
    ) -> Prepared:
        """With `settle`, the weights and the optimizer's state are then where the plan has them."""
        scratch.release()
        self._follow_choices()
        entry, inputs = self._traces.entry_for(batch, departed)
        updating, budget = update and self._is_updating(entry), self.setting.budget
        prepared = partial(Prepared, batch, inputs, self.setting.meter, budget)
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
                    return prepared(planned, needed_bytes)
                del planned, entry.planned[updating]
            # Paging may free less than it should, so a new plan is checked like an old one.
            entry.planned[updating] = self._plan(entry, updating)
            if settle:
                self._settle(entry, entry.planned[updating])
        planned = entry.planned[updating]
        return prepared(planned, planned.peak_bytes_now())

    @collector_paused()
    def trace_of(self, batch: Any) -> Trace:
        return self._traces.entry_for(batch)[0].trace

    def current_state(self) -> PythonState | None:
        return self._traces.current_state()

    def forget(self, batch: Any) -> None:
        self._traces.forget(batch)

    def _is_updating(self, entry: Entry) -> bool:
        """Whether the graph can make the update itself."""
        updater = self.setting.updater
        if updater is None or not can_update(entry.trace, updater):
            return False
        return all(parameter.grad is None for parameter in parameters_of(updater.optimizer))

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
        for entry in self._traces.entries:
            entry.planned.clear()

    def _follow_choices(self) -> None:
        if self._generation != self.setting.choices.generation:
            self._generation = self.setting.choices.generation
            self._forget_plans()

    def _plan(self, entry: Entry, updating: bool) -> PlannedStep:
        """It rounds as earlier plans for such a batch did, if that fits."""
        choices, key = self.setting.current_choices(), digest((entry.key.shape, updating))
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

    def _plan_in_any_room(self, entry: Entry, updating: bool, tiles: int | None) -> PlannedStep:
        arguments = (entry.trace, updating, self.setting)
        try:
            return PlannedStep(*arguments, Planning(*arguments, self._extra_reserve_bytes, tiles))
        except BudgetError:
            # The other plans take memory too, and can be made again.
            if not any(kept.planned for kept in self._traces.entries):
                raise
        self._traces.entries = [entry]
        entry.planned.clear()
        return PlannedStep(*arguments, Planning(*arguments, self._extra_reserve_bytes, tiles))

    def _settle(self, entry: Entry, planned: PlannedStep) -> None:
        if not planned.is_settled:
            for kept in self._traces.entries:
                plans = kept.planned.items()
                kept.planned = {key: p for key, p in plans if not p.keeps_any_paged_by(planned)}
        was_settled = planned.is_settled
        planned.settle()
        if not was_settled:
            # Trainable weights that were stored are plain tensors now, as the trace foresaw.
            entry.note_layouts()
