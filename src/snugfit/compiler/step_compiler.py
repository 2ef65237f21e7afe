"""Finds or compiles the plan for each batch, and runs it. All of a step's retries are here."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch

from snugfit.compiler import shape_buckets, trial_room
from snugfit.compiler.budget import MARGIN_BYTES
from snugfit.compiler.capture import can_update
from snugfit.compiler.compiled_step import CompiledStep
from snugfit.compiler.context import StepContext
from snugfit.compiler.numerics import digest
from snugfit.compiler.pipeline import CompileRequest, compile_step
from snugfit.compiler.shape_buckets import ShapeBucket
from snugfit.compiler.trace_cache import TraceCache
from snugfit.compiler.trace_checker import TraceChecker
from snugfit.compiler.trace_entries import TraceEntry
from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.memory_limit import Shortage
from snugfit.errors import BudgetError, NonFiniteError, SnugfitWarning
from snugfit.garbage_collection import collector_paused
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.interrupts import uninterrupted
from snugfit.kernels.calls import Mispredicted
from snugfit.planner.plan import Plan
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.sizes import format_size
from snugfit.tracing.dynamic_shapes import DynamicShape, Outline, Pattern
from snugfit.tracing.held_output import drop_output, output_held
from snugfit.tracing.model_call import NO_AUTOCAST, LossFunction, autocasting
from snugfit.tracing.pytree import batch_tensors, moved_to
from snugfit.tracing.shadow.shadow_run import Divergence, ShadowRun
from snugfit.tracing.tracer import Trace, Unfinished
from snugfit.weights import scratch

_T = TypeVar("_T")


@dataclass(frozen=True)
class PreparedBatch:
    """A batch on its device, its tensors, a plan that fits now, and the memory that that needs."""

    batch: Any
    inputs: list[torch.Tensor]
    sizes: Sizes
    compiled: CompiledStep
    needed_bytes: int
    shadow: ShadowRun | None


class StepCompiler:
    """`peak_bytes` is that of the process and its children, during the last run, of `last_plan`.

    A batch that `is_whole` is no micro-batch, so its sizes may vary if the options allow that.
    """

    def __init__(self, model: torch.nn.Module, loss_fn: LossFunction, context: StepContext) -> None:
        self.context, self.peak_bytes = context, 0
        self.last_plan: Plan | None = None
        self._extra_reserve_bytes = self._generation = 0
        self._traces = TraceCache(model, loss_fn, context)
        self._checker = TraceChecker(self._traces, context)

    def prepare(
        self, batch: Any, update: bool, *, is_whole: bool = True, settle: bool = True
    ) -> PreparedBatch:
        """With `settle`, the weights and the optimizer's state are then where the plan has them."""
        with output_held(is_wanted=False):
            return self.retrying(partial(self._prepare, batch, update, is_whole, settle))

    @contextmanager
    def running(
        self, batch: Any, update: bool, weight: float = 1.0, is_whole: bool = True
    ) -> Iterator[tuple[CompiledStep, list[Any]]]:
        """Runs the batch, and gives its plan and its outputs. The body is metered as part of it."""
        context = self.context

        def attempt(failed: Sequence[TraceEntry]) -> tuple[CompiledStep, list[Any], ExitStack]:
            # Only for a whole batch may the graph make the update itself.
            ready = self._prepare(batch, update and is_whole, is_whole, True, failed, is_run=True)
            if context.exchange and update:
                context.exchange.expect(found.parameter for found in ready.compiled.trace.gradients)
            with _undone_on_failure(ready.shadow), ExitStack() as stack:
                if not context.options.forward_only:
                    stack.enter_context(uninterrupted())
                stack.enter_context(self._metered(ready))
                outputs = ready.compiled.run(
                    ready.batch, ready.inputs, ready.sizes, weight, ready.shadow
                )
                return ready.compiled, outputs, stack.pop_all()

        with output_held(is_wanted=True):
            compiled, outputs, stack = self.retrying(attempt)
        with stack:
            yield compiled, outputs
        self._traces.after_step()

    def retrying(self, attempt: Callable[[Sequence[TraceEntry]], _T]) -> _T:
        """Attempts again for as long as the code or a kernel contradicts a trace, or one stops.

        The attempt is given the traces that have failed so far.
        """
        failed: list[TraceEntry] = []
        collector = self.context.collector
        rewind = collector.bookmark() if collector else lambda: None
        self._traces.policy.probed.clear()
        while True:
            try:
                return attempt(failed)
            except (GuardFailure, Mispredicted) as failure:
                failed += self._traces.entries[-1:]
                self._traces.give_way(failure, failed)
            except Divergence as divergence:
                failed += self._traces.entries[-1:]
                self._checker.follow(divergence, failed)
            except Unfinished as unfinished:
                self._checker.probe(unfinished)
            except Shortage as shortage:
                self._make_room(shortage)
            rewind()
            drop_output()
            # A trace that has been dropped must not keep its plans' memory.
            failed = [entry for entry in failed if entry in self._traces.entries]

    def _make_room(self, shortage: Shortage) -> None:
        """Gives eager code more room in the next try, or raises `BudgetError`."""
        if shortage.is_in_step:
            lacking_bytes = max(shortage.guess_bytes - self.context.meter.ceiling_bytes, 0)
            self._extra_reserve_bytes += lacking_bytes + MARGIN_BYTES
        elif not trial_room.page_out(self._traces.job.model, self.context):
            raise trial_room.refusal(shortage, self.context) from None
        self._forget_plans()

    def check_peak(self, peak_bytes: int) -> None:
        """After a step that went over its budget, later plans keep more in reserve."""
        budget = self.context.options.budget
        if self.context.host:
            self.context.host.check()
        if isinstance(budget, int) and peak_bytes > budget:
            self._extra_reserve_bytes += peak_bytes - budget + MARGIN_BYTES
            self._forget_plans()
            warnings.warn(
                f"The step peaked at {format_size(peak_bytes)}, over the budget of "
                f"{format_size(budget)}. The next will be planned again, with "
                f"{format_size(self._extra_reserve_bytes)} more in reserve.",
                SnugfitWarning,
                stacklevel=4,
            )

    @collector_paused()
    def trace_of(self, batch: Any, dynamic: bool = False) -> Trace:
        def attempt(failed: Sequence[TraceEntry]) -> Trace:
            found = self._traces.entry_for(moved := self._moved(batch), failed, dynamic)
            self._checker.shadow_run(found, moved, is_run=False, is_whole=False)
            return found.entry.trace

        with output_held(is_wanted=False):
            return self.retrying(attempt)

    def expect(self, largest: Any, other: Any) -> None:
        """Says that batches will differ in the sizes that these do, up to the `largest`."""
        outlines = [Outline.of(batch_tensors(batch)) for batch in (largest, other)]
        shape_buckets.expect(outlines[0], outlines[1], self.context.current_numerics().shapes)

    @property
    def shares_traces(self) -> bool:
        """Whether the last batch's trace serves other shapes too."""
        return any(isinstance(entry.key.shape, Pattern) for entry in self._traces.entries[-1:])

    def revision(self) -> int:
        """It rises when the step has changed. Some changes show only once a batch is prepared."""
        return self._traces.revision()

    @property
    def has_shadow_runs(self) -> bool:
        return any(entry.trace.calls for entry in self._traces.entries)

    def forget(self, batch: Any) -> None:
        self._traces.forget(self._moved(batch))

    def _moved(self, batch: Any) -> Any:
        return moved_to(self.context.device.place, batch)

    @collector_paused()
    def _prepare(
        self,
        batch: Any,
        update: bool,
        is_whole: bool,
        settle: bool,
        failed: Sequence[TraceEntry],
        is_run: bool = False,
    ) -> PreparedBatch:
        scratch.release()
        self._follow_numerics()
        options, batch = self.context.options, self._moved(batch)
        found = self._traces.entry_for(batch, failed, options.dynamic and is_whole)
        entry, shape = found.entry, found.shape
        shadow = self._checker.shadow_run(found, batch, is_run, is_whole)
        updating = update and self._can_update(entry)
        if options.forward_only:
            # Training may have paged more since, and that is to stay where it is.
            entry.compiled = {k: c for k, c in entry.compiled.items() if not c.would_page_in()}
        with _undone_on_failure(shadow):
            if shape is None:
                fitting = self._fitting(entry, updating, (), settle)
            else:
                fitting = self._fitting_in_some_bucket(entry, updating, shape, settle)
        return PreparedBatch(batch, found.inputs, found.sizes, *fitting, shadow)

    def _can_update(self, entry: TraceEntry) -> bool:
        """Whether the graph can make the update itself."""
        updater = self.context.updater
        if updater is None or not can_update(entry.trace, updater):
            return False
        return all(parameter.grad is None for parameter in parameters_of(updater.optimizer))

    def _fitting_in_some_bucket(
        self, entry: TraceEntry, updating: bool, shape: DynamicShape, settle: bool
    ) -> tuple[CompiledStep, int]:
        numerics, own = self.context.current_numerics(), tuple(shape.sizes.items())
        history, is_tight = numerics.shapes, self.context.options.is_minimal
        for bucket in shape_buckets.buckets_for(entry.trace.symbolic, shape, history, is_tight):
            if bucket != own and (updating, bucket) in entry.refused:
                continue
            try:
                fitting = self._fitting(entry, updating, bucket, settle)
                break
            except BudgetError:
                if shape_buckets.drop_bucket(shape.pattern, bucket, history):
                    numerics.diverge("a recorded plan no longer fits")
                if bucket == own:
                    raise
                entry.refused.add((updating, bucket))
        shape_buckets.keep_bucket(shape.pattern, bucket, history)
        return fitting

    def _fitting(
        self, entry: TraceEntry, updating: bool, bucket: ShapeBucket, settle: bool
    ) -> tuple[CompiledStep, int]:
        """A plan that fits what the process holds now, and the memory that it needs."""
        key, budget, device = (updating, bucket), self.context.options.budget, self.context.device
        # Paging may free less than it should, so a new plan is checked like an old one.
        for _ in range(2):
            if compiled := entry.compiled.get(key):
                needed_bytes = compiled.peak_bytes_now()
                # What a GPU's allocator has cached is left out already.
                own_bytes = needed_bytes - compiled.spare_arena_bytes
                if own_bytes > compiled.plan.peak_bytes and device.shares_host_memory:
                    device.trim()
                    needed_bytes = compiled.peak_bytes_now()
                if not isinstance(budget, int) or needed_bytes <= budget:
                    if settle:
                        self._settle(entry, compiled)
                    return compiled, needed_bytes
                del compiled, entry.compiled[key]
            entry.compiled[key] = self._compile(entry, updating, bucket)
            if settle:
                self._settle(entry, entry.compiled[key])
        return entry.compiled[key], entry.compiled[key].peak_bytes_now()

    def _compile(self, entry: TraceEntry, updating: bool, bucket: ShapeBucket) -> CompiledStep:
        """Tries the tile size recorded for this shape, so that a resumed run is bit-identical.

        If that does not fit, it drops the other plans, which take memory too, and then the record.
        """
        numerics = self.context.current_numerics()
        key = digest((entry.key.shape, updating, *bucket))
        tiles, extra_bytes = numerics.tiles.get(key), self._extra_reserve_bytes
        request = CompileRequest(entry.trace, updating, dict(bucket), tiles, extra_bytes, key)
        while True:
            try:
                compiled = compile_step(request, self.context)
                break
            except BudgetError:
                if any(kept.compiled for kept in self._traces.entries):
                    self._traces.entries = [entry]
                    entry.compiled.clear()
                elif request.tiles is not None:
                    numerics.diverge("the recorded plan no longer fits")
                    request = replace(request, tiles=None)
                else:
                    raise
        notes = (*compiled.plan.notes, *self._traces.notes_on(entry, bucket))
        compiled.plan = replace(compiled.plan, notes=notes)
        self._follow_numerics()
        return compiled

    def _settle(self, entry: TraceEntry, compiled: CompiledStep) -> None:
        if not (was_settled := compiled.is_settled):
            for kept in self._traces.entries:
                plans = kept.compiled.items()
                kept.compiled = {k: c for k, c in plans if not c.keeps_any_paged_by(compiled)}
        compiled.settle()
        if not was_settled:
            # Trainable weights that were stored are plain tensors now, as the trace foresaw.
            entry.note_layouts()

    @contextmanager
    def _metered(self, ready: PreparedBatch) -> Iterator[None]:
        meter, budget = self.context.meter, self.context.options.budget
        others_bytes = meter.device.children_bytes()
        # The heap may keep freed scratch up to the plan's peak, but well short of it if it can.
        planned_bytes = ready.compiled.plan.peak_bytes - MARGIN_BYTES
        allowed_bytes = max(ready.needed_bytes, planned_bytes)
        if ready.needed_bytes > planned_bytes and budget != "min":
            # The process has grown into the plan's slack, and trimming for each kernel is slow.
            most_bytes = math.inf if budget is None else budget - MARGIN_BYTES
            allowed_bytes += int(max(min(most_bytes - allowed_bytes, MARGIN_BYTES), 0))
        meter.start(allowed_bytes - others_bytes - MARGIN_BYTES)
        with torch.no_grad(), autocasting(NO_AUTOCAST):
            yield
        self.peak_bytes, self.last_plan = meter.peak_bytes() + others_bytes, ready.compiled.plan

    def _forget_plans(self) -> None:
        for entry in self._traces.entries:
            entry.compiled.clear()

    def _follow_numerics(self) -> None:
        if self._generation != self.context.numerics.generation:
            self._generation = self.context.numerics.generation
            self._forget_plans()


@contextmanager
def _undone_on_failure(shadow: ShadowRun | None) -> Iterator[None]:
    """A batch that fails as it would in eager PyTorch has had its side effects."""
    try:
        yield
    except BaseException as error:
        if shadow:
            is_own = shadow.has_raised or isinstance(error, NonFiniteError)
            shadow.abandon() if is_own else shadow.undo()
        raise
