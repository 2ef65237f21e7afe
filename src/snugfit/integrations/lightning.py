"""Runs a `LightningModule`'s steps as planned steps, under Lightning's own `Trainer`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import SnugfitError, UsageError
from snugfit.integrations.base import Integration
from snugfit.integrations.lightning_checkpoints import LightningCheckpoints
from snugfit.step.eval_step import EvalStep
from snugfit.step.trainer_step import TrainerStep
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.pytree import CONSTANTS
from snugfit.tracing.tracked_places import Inert

_EVALUATIONS = ("validation_step", "test_step", "predict_step")


class _Skipped(SnugfitError):
    """`training_step` has returned None."""


class LightningIntegration(Integration):
    """Replaces the methods by which the trainer's strategy calls the module."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        super().__init__(trainer, options)
        self._view = _TrainerView(trainer)
        self._step: TrainerStep | None = None
        self._evaluations: dict[str, EvalStep] = {}
        strategy = trainer.strategy
        strategy.training_step = self._train
        for name in _EVALUATIONS:
            setattr(strategy, name, partial(self._evaluate, name))
        strategy.on_train_start = partial(_both, self._start, strategy.on_train_start)
        LightningCheckpoints(trainer, lambda: self.options, self._release).take_over()
        strategy.teardown = partial(_both, self.close, strategy.teardown)

    def close(self) -> None:
        if self._step:
            self._step.close()
        self._step, self._evaluations = None, {}

    def _release(self) -> None:
        if self._step:
            self._step.release()

    def _start(self) -> None:
        trainer, module = self._trainer, self._trainer.lightning_module
        if trainer.world_size > 1:
            raise UsageError("set_budget takes a trainer that runs in one process.")
        if not module.automatic_optimization or len(trainer.optimizers) != 1:
            raise UsageError(
                "set_budget needs automatic optimization, with one optimizer. To optimize by "
                "hand, call a snugfit.TrainStep for each optimizer from training_step instead."
            )
        call = _Call(module.training_step, self._view)
        self._step = TrainerStep(module, trainer.optimizers[0], loss_fn=call.train, **self.options)

    def _train(self, batch: Any, *numbers: int) -> Any:
        trainer, step = self._trainer, self._step
        assert step is not None
        batches = trainer.accumulate_grad_batches
        if not trainer.fit_loop.epoch_loop.batch_idx % batches:
            # Lightning clears them only after the forward pass.
            step.optimizer.zero_grad()
        try:
            with self._inside(trainer.precision_plugin.train_step_context):
                loss = step.loss(self._batch(batch, numbers), 1 / batches)
        except _Skipped:
            return None
        self._note_step(step)
        others, logs = step.extras
        self._log(logs)
        return loss if others is None else {"loss": loss, **others}

    def _evaluate(self, name: str, batch: Any, *numbers: int) -> Any:
        module, precision = self._trainer.lightning_module, self._trainer.precision_plugin
        if name not in self._evaluations:
            call = _Call(getattr(module, name), self._view)
            self._evaluations[name] = EvalStep(module, fn=call.evaluate, **self.options)
        context = getattr(precision, f"{name.replace('validation', 'val')}_context")
        with torch.inference_mode(False), self._inside(context):
            result, logs, _ = self._evaluations[name](self._batch(batch, numbers))
        self._note_step(self._evaluations[name])
        self._log(logs)
        return result

    def _batch(self, batch: Any, numbers: tuple[int, ...]) -> Any:
        """The batch's number is a tensor, so that one trace serves for all."""
        return batch, list(map(torch.tensor, numbers[:1])), numbers[1:]

    def _log(self, logs: list[tuple[Any, Any, Any, bool]]) -> None:
        module = self._trainer.lightning_module
        for name, value, (args, kwargs), is_module in logs:
            module.log(name, module.get_submodule(value) if is_module else value, *args, **kwargs)

    @contextmanager
    def _inside(self, precision: Callable[[], Any]) -> Iterator[None]:
        module = self._trainer.lightning_module
        module.trainer = self._view
        try:
            with precision():
                yield
        finally:
            module.trainer = self._trainer


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


class _TrainerView(Inert):
    """Stands for the trainer, so that a step reads only its numbers, and changes nothing in it."""

    def __init__(self, trainer: Any) -> None:
        vars(self).update(_trainer=trainer, is_tracing=False)

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._trainer, name)
        if self.is_tracing and not isinstance(value, CONSTANTS):
            raise GraphBreak(f"it uses trainer.{name}", "Use it in another hook")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_tracing:
            raise GraphBreak(f"it sets trainer.{name}", "Set it in another hook")
        setattr(self._trainer, name, value)


class _Call:
    """What a step traces: one of the module's methods, with what it logs as a further result."""

    def __init__(self, method: Callable[..., Any], view: _TrainerView) -> None:
        self.method, self.view = method, view

    def train(self, module: Any, batch: Any) -> Any:
        result, logs, _ = self.evaluate(module, batch)
        if result is None:
            is_tracing = private_torch.is_fake(torch.empty(0))
            raise GraphBreak("it skips a batch", "") if is_tracing else _Skipped()
        if not isinstance(result, Mapping):
            return result, (None, logs)
        return result.get("loss"), ({k: v for k, v in result.items() if k != "loss"}, logs)

    def evaluate(self, module: Any, batch: Any) -> Any:
        """The last result is there so that at least one is a tensor."""
        (given, index, numbers), logs, nothing = batch, [], torch.zeros(0)

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            paths = (path for path, member in module.named_modules() if member is value)
            path = next(paths) if isinstance(value, torch.nn.Module) else None
            logs.append((name, path or value, (args, kwargs), bool(path)))

        is_tracing = private_torch.is_fake(nothing)
        vars(self.view)["is_tracing"], vars(module)["log"] = is_tracing, log
        try:
            result = self.method(given, *(index if is_tracing else map(int, index)), *numbers)
        finally:
            vars(self.view)["is_tracing"] = False
            del vars(module)["log"]
        return result, logs, nothing
