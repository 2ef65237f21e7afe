"""A forward pass, planned and run inside a memory budget."""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from snugfit.compiler.capture import check_arguments
from snugfit.compiler.context import make_context
from snugfit.compiler.numerics import Numerics
from snugfit.compiler.options import user_options
from snugfit.compiler.step_compiler import StepCompiler
from snugfit.devices.registry import device_of
from snugfit.errors import UsageError
from snugfit.graph.step_graph import Graph
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.plan import Plan
from snugfit.tracing.model_call import LossFunction, default_loss, evaluating


class EvalStep:
    """`fn(model, batch)` in evaluation mode and without gradients, within `budget`.

    Args:
        model: Any module. Each submodule's mode is put back after a call.
        budget: The peak memory of the process on the model's device, as for `TrainStep`.
        fn: Returns any pytree of tensors. By default it is `model(**batch).loss`.
        exact: Give eager PyTorch's results bit for bit.
        config: The planner's switches.
        scratch: A folder on a disk, for what is paged.
        dynamic: Let batches of many shapes share a trace, as for `TrainStep`.
        host_budget: For a model on a GPU, as for `TrainStep`.

    Attributes:
        peak_bytes: The measured peak of the process during the last call.

    Example:
        evaluate = snugfit.EvalStep(model, budget="1GiB")
        loss = torch.stack([evaluate(batch) for batch in loader]).mean()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        budget: int | str | None = None,
        fn: LossFunction | None = None,
        exact: bool = False,
        config: MemoryOptimizationConfig | None = None,
        scratch: str | os.PathLike[str] | None = None,
        dynamic: bool = True,
        host_budget: int | str | None = None,
    ) -> None:
        check_arguments(model, None, None, None)
        if fn is not None and not callable(fn):
            raise UsageError("fn must be a function of (model, batch) that returns tensors.")
        options = user_options(
            budget=budget,
            host_budget=host_budget,
            config=config,
            scratch=scratch,
            exact=exact,
            dynamic=dynamic,
            forward_only=True,
        )
        self.peak_bytes = 0
        self._model, self._context = model, make_context(device_of(model), options)
        self._compiler = StepCompiler(model, fn or default_loss, self._context)

    def __call__(self, batch: Any) -> Any:
        with self._context.arena.lock, self._mode():
            with self._compiler.running(batch, update=False) as (_, outputs):
                (result,) = outputs
            self.peak_bytes = self._compiler.peak_bytes
            self._compiler.check_peak(self.peak_bytes)
        return result

    def plan(self, batch: Any) -> Plan:
        """The plan that a call would follow. Raises `BudgetError` if there is none."""
        with self._context.arena.lock, self._mode():
            return self._compiler.prepare(batch, update=False).compiled.plan

    def release(self) -> None:
        """Give back the arena, and the pages of paged weights, until the next call."""
        self._context.release()

    def _mode(self) -> AbstractContextManager[None]:
        return evaluating(self._model)


class CommandEvalStep(EvalStep):
    """What the commands need beside. If it `keeps_mode`, the model's dropout stays on."""

    keeps_mode = False

    @property
    def numerics(self) -> Numerics:
        return self._context.numerics

    def expect(self, largest: Any, other: Any) -> None:
        """Says that batches will differ in the sizes that these do, up to the `largest`."""
        self._compiler.expect(largest, other)

    def graph_of(self, batch: Any) -> Graph:
        """Traces the step, and times no kernel."""
        with self._context.arena.lock, self._mode():
            return self._compiler.trace_of(batch).symbolic.graph

    def _mode(self) -> AbstractContextManager[None]:
        return nullcontext() if self.keeps_mode else super()._mode()
