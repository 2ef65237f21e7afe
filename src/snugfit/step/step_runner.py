"""Takes a training step: the micro-batches' forward and backward passes, and then the update."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snugfit.compiler.context import make_context
from snugfit.compiler.label_count import example_count, warn_of_ignored_labels
from snugfit.compiler.options import StepOptions
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.devices.registry import device_of
from snugfit.distributed.process_group import ALONE, Workers
from snugfit.distributed.sharding import shards_of
from snugfit.errors import BudgetError, NonFiniteError, UsageError
from snugfit.interrupts import uninterrupted
from snugfit.planner.plan import Plan
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.runtime.snapshot import Snapshot
from snugfit.step.checkpoint_link import attach
from snugfit.step.data_parallel import DataParallel
from snugfit.step.micro_batches import MicroBatch, MicroBatcher, Split, joined_extras
from snugfit.step.update_from_grad import GradUpdate
from snugfit.tracing.model_call import LossFunction
from snugfit.transfer.monitor import LayerMonitor, require_no_hooks, take_over


class StepRunner:
    """The engine of `TrainStep`, which describes the arguments and attributes."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None,
        loss_fn: LossFunction,
        options: StepOptions,
        *,
        split: Split | None = None,
        monitor: LayerMonitor | None = None,
        workers: Workers = ALONE,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.extras: Any = None
        self.peak_bytes, self.skipped = 0, False
        self._model = model
        self._hooks = None if monitor is None else take_over(monitor, model, optimizer)
        shards = None
        if optimizer and not workers.is_alone:
            shards = shards_of(optimizer, workers.rank, workers.size)
        self.context = context = make_context(
            device_of(model),
            options,
            optimizer,
            scaler=scaler,
            collector=self._hooks.collector if self._hooks else None,
            shards=shards,
            workers=workers,
        )
        self.grad_update = GradUpdate(model, context)
        self._parallel = (
            None if workers.is_alone else DataParallel(model, self.grad_update, workers)
        )
        attach(model, context)
        self.compiler = StepCompiler(model, loss_fn, context)
        self._batcher = MicroBatcher(self.compiler, None if options.exact else split)

    @property
    def last_plan(self) -> Plan | None:
        return self.compiler.last_plan

    def plan(self, batch: Any, update: bool) -> Plan:
        require_no_hooks(self._model)
        with self.context.arena.lock:
            self.follow_workers()
            return self._batcher.plan(batch, update)

    def follow_workers(self) -> None:
        """Shares the trained weights among the workers, which the `compiler` needs to know."""
        if self._parallel:
            self._parallel.follow()

    def step(
        self, batch: Any, update: bool, weight: float, count: float | None = None
    ) -> torch.Tensor:
        updater = self.context.updater
        with self.context.arena.lock, self._monitored(update):
            self.peak_bytes = 0
            if scale := updater and updater.scale:
                scale.begin()
                weight *= scale.value
            if self._parallel:
                loss = self._step_with_workers(self._parallel, batch, update, weight, count)
            elif updater and updater.needs_closure:
                loss = self._step_by_closure(updater.optimizer, batch, update, weight)
            else:
                loss = self._run_batch(batch, update, weight)
            if scale and update:
                self.skipped = scale.has_overflowed
                scale.end_update()
            self.compiler.check_peak(self.peak_bytes)
        return loss

    def accumulate(self, batch: Any, weight: float) -> torch.Tensor:
        """Only adds to `.grad`, for a loop that does the rest of a step itself."""
        with self.context.arena.lock:
            self.peak_bytes = 0
            loss = self._run_batch(batch, False, weight)
            self.compiler.check_peak(self.peak_bytes)
        return loss

    def _run_batch(self, batch: Any, update: bool, weight: float) -> torch.Tensor:
        """Divides the batch as such a batch was divided before, for as long as that fits."""
        losses: list[torch.Tensor] = []
        if known := self._batcher.known_split(batch, update):
            try:
                return self._run_micro_batches(known, update, weight, losses)
            except BudgetError:
                if losses or not self._batcher.can_split:
                    raise
        return self._run_micro_batches(self._batcher.split(batch, update), update, weight, losses)

    def _run_micro_batches(
        self,
        micro_batches: list[MicroBatch],
        update: bool,
        weight: float,
        losses: list[torch.Tensor],
    ) -> torch.Tensor:
        """Adds each micro-batch's loss to `losses`. A failure drops the gradients made so far."""
        if micro_batches[0].is_whole:
            return self._run(micro_batches[0], update, weight)
        snapshot, extras = Snapshot(parameters=self._model.parameters()), []
        with uninterrupted():
            try:
                for number, micro_batch in enumerate(micro_batches, start=1):
                    is_last = number == len(micro_batches)
                    loss = self._run(micro_batch, update and is_last, weight)
                    losses.append(micro_batch.weight * loss)
                    extras.append(self.extras)
            except Exception:
                snapshot.restore()
                raise
        self.extras = joined_extras(extras, [micro_batch.weight for micro_batch in micro_batches])
        return torch.stack(losses).sum(0)

    def _run(self, micro_batch: MicroBatch, update: bool, weight: float) -> torch.Tensor:
        batch, share, is_whole = micro_batch
        running = self.compiler.running(batch, update, weight * share, is_whole)
        with running as (compiled, (loss, self.extras)):
            # Among workers, the graph only sends the gradients.
            if self.context.updater and (self._parallel or not compiled.updating):
                self.grad_update.scratch_bytes = compiled.closing_bytes
                if update and not self._parallel:
                    self.grad_update.apply()
                    self.context.updater.optimizer.zero_grad()
        self.peak_bytes = max(self.peak_bytes, self.compiler.peak_bytes)
        result: torch.Tensor = loss
        return result

    def _step_with_workers(
        self, parallel: DataParallel, batch: Any, update: bool, weight: float, count: float | None
    ) -> torch.Tensor:
        share = parallel.weigh(
            lambda: self._label_count(batch, update) if count is None else count, update
        )

        def own_loss() -> float:
            if share:
                return share * self._run_batch(batch, update, weight * share).item()
            self.extras = None
            self.context.release()
            self.context.meter.start(0)
            return 0.0

        with uninterrupted():
            loss, reports = parallel.run(own_loss, update)
            if update:
                self.peak_bytes = max(self.peak_bytes, parallel.update(reports))
        return torch.tensor(loss, device=self.context.device.place)

    def _label_count(self, batch: Any, update: bool) -> float:
        """What the batch's loss is the mean over."""
        if not (examples := example_count(batch)):
            return 0
        total = 0.0
        for micro_batch, _, is_whole in self._batcher.split(batch, update):
            ready = self.compiler.prepare(micro_batch, update and is_whole, is_whole=is_whole)
            if (counter := ready.compiled.label_counter) is None:
                warn_of_ignored_labels(batch)
                return examples
            total += float(counter.compute(ready.inputs, ready.sizes)[0])
        return total

    def _step_by_closure(
        self, optimizer: torch.optim.Optimizer, batch: Any, update: bool, weight: float
    ) -> torch.Tensor:
        """Steps an optimizer such as L-BFGS, and returns the loss before the step."""
        if not update:
            raise UsageError(
                f"{type(optimizer).__name__} takes the gradients afresh during its step, so they "
                "cannot be accumulated. Leave update=False out, or pass split."
            )
        losses: list[torch.Tensor] = []
        collector, clip_norm = self.context.collector, self.context.options.clip_norm

        def closure() -> Any:
            optimizer.zero_grad()
            losses.append(self._run_batch(batch, False, weight))
            if collector and len(losses) == 1:
                collector.see_held_gradients()
                collector.copy_weights()
            if clip_norm is not None:
                torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), clip_norm)
            return losses[-1] * weight

        with uninterrupted():
            optimizer.step(closure)
            optimizer.zero_grad()
        return losses[0]

    @contextmanager
    def _monitored(self, update: bool) -> Iterator[None]:
        require_no_hooks(self._model)
        if self._hooks is None:
            yield
            return
        collector = self._hooks.collector
        try:
            yield
        except Exception as error:
            origin = collector.first_fault()
            collector.forget_step()
            if origin and isinstance(error, NonFiniteError):
                raise NonFiniteError(error.finding, error.consequence, str(origin)) from None
            raise
        if self.context.updater is None:
            # The user's own optimizer ends the step.
            self._hooks.see_gradients()
        elif update:
            collector.end_step(is_skipped=self.skipped)
