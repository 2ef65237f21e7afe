"""One training step, planned as a whole and run inside a memory budget."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.compiler.capture import check_arguments
from snugfit.compiler.options import user_options
from snugfit.distributed.process_group import Group, workers_of
from snugfit.errors import UsageError
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.plan import Plan
from snugfit.runtime.optimizers.several import as_one
from snugfit.step.micro_batches import Split
from snugfit.step.step_runner import StepRunner
from snugfit.tracing.model_call import LossFunction, default_loss
from snugfit.transfer.monitor import LayerMonitor


class TrainStep:
    """Forward, loss, backward, clipping and update, as one call that stays within `budget`.

    Args:
        model: Any module, on the CPU or on one GPU. Between steps it is an ordinary model. A batch
            that is all on the CPU is moved to it.
        optimizer: With one, a step updates the weights and leaves no gradients. With none, it
            adds to `.grad`, as `backward()` does. A list of them, each with its own weights, are
            stepped in turn.
        budget: The peak resident memory of the whole process: bytes, a size such as "1GiB", or
            "min". By default, what the machine or the container has available. On a GPU, it is
            the memory that PyTorch reserves there.
        loss_fn: `loss_fn(model, batch)` returns the loss, or `(loss, extras)`. By default it is
            `model(**batch).loss`.
        clip_norm: Clip the gradients by their global norm, as `clip_grad_norm_` does.
        exact: Give eager PyTorch's results bit for bit, and so use no tiles or other kernels.
        config: The planner's switches.
        split: `split(batch, n)` gives about `n` pairs of a micro-batch and its share of the loss.
            It is used only if nothing else makes the step fit, and never with `exact`.
        monitor: A `LayerMonitor` of this model. Its statistics are then taken inside the graph.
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

    Example:
        step = snugfit.TrainStep(model, optimizer, budget="1GiB")
        for batch in loader:
            loss = step(batch)
            scheduler.step()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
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
        optimizer = as_one(optimizer)
        check_arguments(model, optimizer, loss_fn, clip_norm)
        if split is not None and not callable(split):
            raise UsageError(
                "split must be a function of (batch, n) that gives (micro-batch, weight)."
            )
        options = user_options(
            budget=budget,
            host_budget=host_budget,
            config=config,
            scratch=scratch,
            exact=exact,
            clip_norm=clip_norm,
            dynamic=dynamic and not cache_prefix,
            cache_prefix=cache_prefix,
        )
        self._runner = StepRunner(
            model,
            optimizer,
            loss_fn or default_loss,
            options,
            split=split,
            monitor=monitor,
            workers=workers_of(group),
            scaler=scaler,
        )

    @property
    def extras(self) -> Any:
        """What `loss_fn` last returned beside the loss, detached."""
        return self._runner.extras

    @property
    def peak_bytes(self) -> int:
        """The measured peak of the process during the last step."""
        return self._runner.peak_bytes

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last update's gradients before clipping, or None with no `clip_norm`."""
        updater = self._runner.context.updater
        return updater.gradient_norm if updater else None

    @property
    def skipped(self) -> bool:
        """Whether the last update was left out, because a scaled gradient overflowed."""
        return self._runner.skipped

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
        return self._runner.step(batch, update, weight, count)

    def plan(self, batch: Any, *, update: bool = True) -> Plan:
        """The plan that a step on this batch would follow.

        It changes no number, but what the plan pages is in files from now on. Raises
        `BudgetError`, with the smallest budget that works, if there is no plan.
        """
        return self._runner.plan(batch, update)

    def release(self) -> None:
        """Give the arena back until the next step, to make room for evaluating or saving.

        The memory that using paged weights has taken since the last step goes back too.
        """
        self._runner.context.release()
