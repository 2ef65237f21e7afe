"""The plans of one step, by shape of batch, each for as long as it fits."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from snugfit.compiler import shape_buckets
from snugfit.compiler.budget import MARGIN_BYTES
from snugfit.compiler.capture import can_update
from snugfit.compiler.compiled_step import CompiledStep
from snugfit.compiler.numerics import digest
from snugfit.compiler.planning import Planning
from snugfit.compiler.resources import Setting
from snugfit.compiler.shape_buckets import ShapeBucket
from snugfit.compiler.trace_cache import TraceCache, TraceEntry
from snugfit.eager.guard_failures import GuardFailure
from snugfit.errors import BudgetError, SnugfitWarning
from snugfit.garbage_collection import collector_paused
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.kernels.calls import Mispredicted
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.sizes import Limit, format_size
from snugfit.tracing.dynamic_shapes import DynamicShape
from snugfit.tracing.model_call import NO_AUTOCAST, LossFunction, autocasting
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import moved_to
from snugfit.tracing.tracer import Trace
from snugfit.weights import scratch

_T = TypeVar("_T")


@dataclass
class Prepared:
    """A batch and its tensors, a plan that fits now, and the memory that the step needs."""

    batch: Any
    inputs: list[torch.Tensor]
    sizes: Sizes
    meter: MemoryMeter
    budget: Limit | None
    planned: CompiledStep
    needed_bytes: int
    peak_bytes: int = 0

    def run(self, weight: float = 1.0) -> list[Any]:
        return self.planned.run(self.batch, self.inputs, self.sizes, weight)

    @contextmanager
    def metered(self) -> Iterator[None]:
        """The place to run it. Afterwards, `peak_bytes` is that of the process and its children."""
        others_bytes = self.meter.device.children_bytes()
        # The heap may keep freed scratch up to the plan's peak, but well short of it if it can.
        allowed_bytes = max(self.needed_bytes, self.planned.plan.peak_bytes - MARGIN_BYTES)
        if self.needed_bytes > self.planned.plan.peak_bytes - MARGIN_BYTES and self.budget != "min":
            # The process has grown into the plan's slack, and trimming for each kernel is slow.
            most_bytes = math.inf if self.budget is None else self.budget - MARGIN_BYTES
            allowed_bytes += int(max(min(most_bytes - allowed_bytes, MARGIN_BYTES), 0))
        self.meter.start(allowed_bytes - others_bytes - MARGIN_BYTES)
        with torch.no_grad(), autocasting(NO_AUTOCAST):
            yield
        self.peak_bytes = self.meter.peak_bytes() + others_bytes


class Repertoire:
    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, setting: Setting) -> None:
        self.setting, self._extra_reserve_bytes, self._generation = setting, 0, 0
        self._traces = TraceCache(model, loss_fn, setting)

    def attempt(self, batch: Any, update: bool, run: Callable[[Prepared], _T], dynamic: bool) -> _T:
        """Runs the batch, and starts again for as long as the model departs from its trace."""
        failed: list[TraceEntry] = []
        rewind = self.setting.collector.bookmark() if self.setting.collector else lambda: None
        while True:
            try:
                result = run(self.prepare(batch, update, failed=failed, dynamic=dynamic))
            except (GuardFailure, Mispredicted) as failure:
                failed.append(self._traces.entries[-1])
                self._traces.give_way(failure, failed)
                rewind()
            else:
                self._traces.after_step()
                return result

    def with_fallback(self, plan: Callable[[], _T]) -> _T:
        """Traces and plans again for as long as a kernel's trial contradicts the trace."""
        while True:
            try:
                return plan()
            except Mispredicted as error:
                self._traces.give_way(error, ())

    @collector_paused()
    def prepare(
        self,
        batch: Any,
        update: bool,
        settle: bool = True,
        failed: Sequence[TraceEntry] = (),
        dynamic: bool = False,
    ) -> Prepared:
        """With `settle`, the weights and the optimizer's state are then where the plan has them."""
        scratch.release()
        self._follow_numerics()
        arguments = (self._moved(batch), update, settle, failed, dynamic)
        return self.with_fallback(partial(self._prepared, *arguments))

    def _prepared(
        self, batch: Any, update: bool, settle: bool, failed: Sequence[TraceEntry], dynamic: bool
    ) -> Prepared:
        entry, inputs, varying = self._traces.entry_for(batch, failed, dynamic)
        updating, setting = update and self._is_updating(entry), self.setting
        if setting.forward_only:
            # Training may have paged more since, and that is to stay where it is.
            entry.planned = {k: p for k, p in entry.planned.items() if not p.would_page_in()}
        if varying:
            found = self._fitting_at_some_top(entry, updating, varying, settle)
        else:
            found = self._fitting(entry, updating, (), settle)
        sizes = varying.sizes if varying else {}
        return Prepared(batch, inputs, sizes, setting.meter, setting.budget, *found)

    def _fitting_at_some_top(
        self, entry: TraceEntry, updating: bool, varying: DynamicShape, settle: bool
    ) -> tuple[CompiledStep, int]:
        setting, numerics = self.setting, self.setting.current_numerics()
        tight, own = "min" in (setting.budget, setting.config.limit), tuple(varying.sizes.items())
        for top in shape_buckets.tops_for(entry.trace.symbolic, varying, numerics, tight):
            if top != own and (updating, top) in entry.refused:
                continue
            try:
                found = self._fitting(entry, updating, top, settle)
            except BudgetError:
                shape_buckets.drop_top(varying.pattern, top, numerics)
                if top == own:
                    raise
                entry.refused.add((updating, top))
            else:
                break
        shape_buckets.keep_top(varying.pattern, top, numerics)
        return found

    def _fitting(
        self, entry: TraceEntry, updating: bool, top: ShapeBucket, settle: bool
    ) -> tuple[CompiledStep, int]:
        """A plan, and the memory that it needs now."""
        key, budget = (updating, top), self.setting.budget
        for _ in range(2):
            if planned := entry.planned.get(key):
                needed_bytes = planned.peak_bytes_now()
                # What a GPU's allocator has cached is left out already.
                if needed_bytes > planned.plan.peak_bytes and self.setting.device.is_host:
                    self.setting.device.trim()
                    needed_bytes = planned.peak_bytes_now()
                if not isinstance(budget, int) or needed_bytes <= budget:
                    if settle:
                        self._settle(entry, planned)
                    return planned, needed_bytes
                del planned, entry.planned[key]
            # Paging may free less than it should, so a new plan is checked like an old one.
            entry.planned[key] = self._plan(entry, updating, top)
            if settle:
                self._settle(entry, entry.planned[key])
        return entry.planned[key], entry.planned[key].peak_bytes_now()

    @collector_paused()
    def trace_of(self, batch: Any) -> Trace:
        return self._traces.entry_for(self._moved(batch)).entry.trace

    def current_state(self) -> PythonState | None:
        return self._traces.current_state()

    def forget(self, batch: Any) -> None:
        self._traces.forget(self._moved(batch))

    def _moved(self, batch: Any) -> Any:
        return moved_to(self.setting.device.place, batch)

    def _is_updating(self, entry: TraceEntry) -> bool:
        """Whether the graph can make the update itself."""
        updater = self.setting.updater
        if updater is None or not can_update(entry.trace, updater):
            return False
        return all(parameter.grad is None for parameter in parameters_of(updater.optimizer))

    def check_peak(self, peak_bytes: int) -> None:
        budget = self.setting.budget
        if self.setting.host:
            self.setting.host.check()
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

    def _follow_numerics(self) -> None:
        if self._generation != self.setting.numerics.generation:
            self._generation = self.setting.numerics.generation
            self._forget_plans()

    def _plan(self, entry: TraceEntry, updating: bool, top: ShapeBucket) -> CompiledStep:
        """It rounds as earlier plans for such a batch did, if that fits."""
        numerics, key = self.setting.current_numerics(), digest((entry.key.shape, updating, *top))
        planned = None
        if key in numerics.tiles:
            with suppress(BudgetError):
                planned = self._plan_in_any_room(entry, updating, top, numerics.tiles[key])
            if planned is None:
                numerics.depart("the recorded plan no longer fits")
        planned = planned or self._plan_in_any_room(entry, updating, top, None)
        numerics.tiles[key] = planned.plan.recipe.tiles
        self._follow_numerics()
        return planned

    def _plan_in_any_room(
        self, entry: TraceEntry, updating: bool, top: ShapeBucket, tiles: int | None
    ) -> CompiledStep:
        def plan() -> CompiledStep:
            arguments = (entry.trace, updating, self.setting)
            planning = Planning(*arguments, self._extra_reserve_bytes, tiles, dict(top))
            planned = CompiledStep(*arguments, planning)
            notes = self._traces.notes_on(entry, top)
            planned.plan = replace(planned.plan, notes=(*planned.plan.notes, *notes))
            return planned

        try:
            return plan()
        except BudgetError:
            # The other plans take memory too, and can be made again.
            if not any(kept.planned for kept in self._traces.entries):
                raise
        self._traces.entries = [entry]
        entry.planned.clear()
        return plan()

    def _settle(self, entry: TraceEntry, planned: CompiledStep) -> None:
        if not planned.is_settled:
            for kept in self._traces.entries:
                plans = kept.planned.items()
                kept.planned = {key: p for key, p in plans if not p.keeps_any_paged_by(planned)}
        was_settled = planned.is_settled
        planned.settle()
        if not was_settled:
            # Trainable weights that were stored are plain tensors now, as the trace foresaw.
            entry.note_layouts()
