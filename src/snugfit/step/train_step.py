"""One training step, planned as a whole and run inside a memory budget."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from snugfit.compiler.capture import check_arguments
from snugfit.compiler.label_count import example_count, warn_of_ignored_labels
from snugfit.compiler.resources import Setting, make_setting
from snugfit.compiler.step_compiler import Prepared, Repertoire
from snugfit.devices.registry import device_of
from snugfit.distributed.process_group import Group, workers_of
from snugfit.distributed.sharding import shares_of
from snugfit.errors import BudgetError, NonFiniteError, UsageError
from snugfit.interrupts import uninterrupted
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.plan import Plan
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.step import updating
from snugfit.step.attachments import attach
from snugfit.step.data_parallel import DataParallel
from snugfit.step.micro_batches import MicroBatch, MicroBatcher, Split, joined_extras
from snugfit.tracing.model_call import LossFunction, default_loss
from snugfit.transfer.monitor import LayerMonitor, require_no_hooks, take_over


class TrainStep:
    """Forward, loss, backward, clipping and update, as one call that stays within `budget`.

    Args:
        model: Any module, on the CPU or on one GPU. Between steps it is an ordinary model. A batch
            that is all on the CPU is moved to it.
        optimizer: With one, a step updates the weights and leaves no gradients. With none, it
            adds to `.grad`, as `backward()` does.
        budget: The peak resident memory of the whole process: bytes, a size such as "1GiB", or
            "min". By default, what the machine or the container has available. On a GPU, it is
            the memory that PyTorch reserves there.
        loss_fn: `loss_fn(model, batch)` returns the loss, or `(loss, extras)`. By default it is
            `model(**batch).loss`.
        clip_norm: Clip the gradients by their global norm, as `clip_grad_norm_` does.
        exact: Give eager PyTorch's results bit for bit, and so use no tiles or other kernels.
        config: The planner's switches.
        split: `split(batch, n)` gives about `n` pairs of a piece of the batch and its share of
            the loss. It is used only if nothing else makes the step fit, and never with `exact`.
        monitor: A `LayerMonitor` of this model. Its figures are then taken inside the graph.
        scratch: A folder on a disk, for what is paged. By default, the temporary folder.
        cache_prefix: Keep on that disk what the frozen first layers give for each example, so that
            they are left out when it comes again. It changes no bit.
        dynamic: From the third shape of batch on, let one trace and a few plans serve all sizes.
            Without it, or with `cache_prefix`, each shape has its own.
        group: The `torch.distributed` workers who take each step together, each on its own batch
            and within its own budget. By default all, if a process group has been set up. With
            False, this process trains alone.
        host_budget: For a model on a GPU, the resident memory of the process. What is paged goes
            to pinned memory as far as this allows, and then to disk.
        scaler: For float16 under autocast. The step scales the loss, unscales the gradients, and
            updates the scaler. If a gradient overflows, it changes no weight.

    Attributes:
        extras: What `loss_fn` last returned beside the loss, detached.
        peak_bytes: The measured peak of the process during the last step.
        skipped: Whether the last update was left out, because a scaled gradient overflowed.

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
        split: Split | None = None,
        monitor: LayerMonitor | None = None,
        scratch: str | os.PathLike[str] | None = None,
        cache_prefix: bool = False,
        dynamic: bool = True,
        group: Group = None,
        host_budget: int | str | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        check_arguments(model, optimizer, loss_fn, clip_norm)
        if split is not None and not callable(split):
            raise UsageError("split must be a function of (batch, n) that gives (piece, weight).")
        self.extras: Any = None
        self.peak_bytes, self.skipped = 0, False
        self._model, self._closing_bytes = model, 0
        self._hooks = None if monitor is None else take_over(monitor, model, optimizer)
        workers, shares = workers_of(group), None
        if optimizer and not workers.is_alone:
            shares = shares_of(optimizer, workers.rank, workers.size)
        setting = make_setting(
            device_of(model),
            optimizer,
            budget=budget,
            clip_norm=clip_norm,
            exact=exact,
            config=config,
            scratch=scratch,
            collector=self._hooks.collector if self._hooks else None,
            cache_prefix=cache_prefix,
            shares=shares,
            workers=workers,
            host_budget=host_budget,
            scaler=scaler,
        )
        self._setting = self._adjusted(setting)
        self._parallel = None if workers.is_alone else DataParallel(model, self._setting, workers)
        attach(model, self._setting)
        self._repertoire = Repertoire(model, loss_fn or default_loss, self._setting)
        self._is_dynamic = dynamic = dynamic and not cache_prefix
        self._divider = (
            MicroBatcher(self._repertoire, split, dynamic) if split and not exact else None
        )

    def __call__(
        self, batch: Any, *, update: bool = True, weight: float = 1.0, count: float | None = None
    ) -> torch.Tensor:
        """Take a step, and return the detached loss.

        The gradient is multiplied by `weight`. With `update=False` it is only added to `.grad`,
        and the next update includes it.

        Among workers, the loss and the gradient are those of their batches joined. Each batch
        weighs by its `count`: by default its labelled tokens if the loss is a mean cross-entropy,
        and otherwise its examples. A worker that has no examples passes None.
        """
        if not isinstance(weight, int | float) or not math.isfinite(weight):
            raise UsageError(f"weight must be a finite number, not {weight!r}.")
        if count is not None and not (isinstance(count, int | float) and 0 <= count < math.inf):
            raise UsageError(f"count must be a number from 0 up, not {count!r}.")
        updater = self._setting.updater
        with self._setting.arena.lock, self._watched(update):
            self.peak_bytes = 0
            if scale := updater and updater.scale:
                scale.begin()
                weight *= scale.value
            if self._parallel:
                loss = self._take_jointly(self._parallel, batch, update, weight, count)
            elif updater and updater.needs_closure:
                loss = self._step_by_closure(updater.optimizer, batch, update, weight)
            else:
                loss = self._take(batch, update, weight)
            if scale and update:
                self.skipped = scale.has_overflowed
                scale.end_update()
            self._repertoire.check_peak(self.peak_bytes)
        return loss

    def plan(self, batch: Any, *, update: bool = True) -> Plan:
        """The plan that a step on this batch would follow.

        It changes no number, but what the plan pages is in files from now on. Raises
        `BudgetError`, with the smallest budget that works, if there is no plan.
        """
        require_no_hooks(self._model)
        with self._setting.arena.lock:
            if self._parallel:
                self._parallel.follow()
            if self._divider and (plan := self._divider.plan(batch, update)):
                return plan
            return self._repertoire.prepare(batch, update, dynamic=self._is_dynamic).planned.plan

    def release(self) -> None:
        """Give the arena back until the next step, to make room for evaluating or saving.

        The memory that using paged weights has taken since the last step goes back too.
        """
        self._setting.release()

    def _adjusted(self, setting: Setting) -> Setting:
        """For snugfit's own subclasses."""
        return setting

    @contextmanager
    def _watched(self, update: bool) -> Iterator[None]:
        require_no_hooks(self._model)
        if self._hooks is None:
            yield
            return
        collector = self._hooks.collector
        try:
            yield
        except Exception as error:
            fault = collector.first_fault()
            collector.forget_step()
            if fault and isinstance(error, NonFiniteError):
                raise NonFiniteError(f"{error}\n{fault}") from None
            raise
        if self._setting.updater is None:
            # The user's own optimizer ends the step.
            self._hooks.see_gradients()
        elif update:
            collector.end_step(is_skipped=self.skipped)

    def _take(self, batch: Any, update: bool, weight: float) -> torch.Tensor:
        if self._divider and self._divider.has_fitted_whole(batch, update):
            # Asking again would prepare the batch twice. A refusal comes before any change.
            with suppress(BudgetError):
                return self._run(batch, weight, update, is_whole=True)
        if micro_batches := self._divider.pieces(batch, update) if self._divider else None:
            return self._run_in_turn(micro_batches, update, weight)
        return self._run(batch, weight, update, is_whole=True)

    def _take_jointly(
        self, parallel: DataParallel, batch: Any, update: bool, weight: float, count: float | None
    ) -> torch.Tensor:
        share = parallel.weigh(
            lambda: self._count(batch, update) if count is None else count, update
        )

        def take() -> float:
            if share:
                return share * self._take(batch, update, weight * share).item()
            self.extras = None
            self.release()
            self._setting.meter.start(0)
            return 0.0

        with uninterrupted():
            loss, reports = parallel.run(take, update)
            if update:
                self.peak_bytes = max(
                    self.peak_bytes, parallel.update(reports, self._closing_bytes)
                )
        return torch.tensor(loss, device=self._setting.device.place)

    def _count(self, batch: Any, update: bool) -> float:
        if not (examples := example_count(batch)):
            return 0
        pieces = self._divider.pieces(batch, update) if self._divider else None
        is_whole, total = pieces is None, 0.0
        for piece, _ in pieces or [MicroBatch(batch, 1)]:
            dynamic = self._is_dynamic and is_whole
            prepared = self._repertoire.prepare(piece, update and is_whole, dynamic=dynamic)
            if (counter := prepared.planned.label_counter) is None:
                warn_of_ignored_labels(batch)
                return examples
            total += counter(prepared.inputs, prepared.sizes)
        return total

    def _step_by_closure(
        self, optimizer: torch.optim.Optimizer, batch: Any, update: bool, weight: float
    ) -> torch.Tensor:
        """Returns the loss before the step."""
        if not update:
            raise UsageError(
                f"{type(optimizer).__name__} takes the gradients afresh during its step, so they "
                "cannot be accumulated. Leave update=False out, or pass split."
            )
        losses: list[torch.Tensor] = []
        collector, clip_norm = self._setting.collector, self._setting.clip_norm

        def closure() -> Any:
            optimizer.zero_grad()
            losses.append(self._take(batch, False, weight))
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

    def _run(self, batch: Any, weight: float, update: bool, is_whole: bool) -> torch.Tensor:
        """Only for a batch that `is_whole` may the graph make the update itself."""
        updater, exchange = self._setting.updater, self._setting.exchange

        def run(prepared: Prepared) -> torch.Tensor:
            planned = prepared.planned
            if exchange and update:
                exchange.expect(found.parameter for found in planned.trace.gradients)
            with uninterrupted(), prepared.metered():
                results = prepared.run(weight)
                loss: torch.Tensor = results[0]
                self.extras = results[1]
                if updater and (exchange or not planned.updating):
                    self._closing_bytes = planned.closing_bytes
                if updater and update and not (exchange or planned.updating):
                    held = updating.held_gradients(self._model, updater.optimizer)
                    updating.update(self._setting, updater, held, self._closing_bytes)
                    updater.optimizer.zero_grad()
            self.peak_bytes = max(self.peak_bytes, prepared.peak_bytes)
            return loss

        return self._repertoire.attempt(
            batch, update and is_whole, run, self._is_dynamic and is_whole
        )

    def _run_in_turn(
        self, micro_batches: list[MicroBatch], update: bool, weight: float
    ) -> torch.Tensor:
        """If one fails, gradients that only the earlier ones made are dropped."""
        bare = [parameter for parameter in self._model.parameters() if parameter.grad is None]
        losses, extras = [], []
        with uninterrupted():
            try:
                for number, (batch, share) in enumerate(micro_batches, start=1):
                    is_last = number == len(micro_batches)
                    losses.append(
                        share * self._run(batch, weight * share, update and is_last, False)
                    )
                    extras.append(self.extras)
            except Exception:
                for parameter in bare:
                    parameter.grad = None
                raise
        self.extras = joined_extras(extras, [piece.weight for piece in micro_batches])
        return torch.stack(losses).sum(0)
