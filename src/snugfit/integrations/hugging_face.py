"""Runs the loss and the evaluation of a `transformers.Trainer`, or a subclass, as planned steps."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit.errors import UsageError
from snugfit.step.eval_step import EvalStep
from snugfit.step.trainer_step import TrainerStep
from snugfit.tracing.bytecode import names_reached
from snugfit.tracing.python_state import Inert, Named
from snugfit.weights import scratch

# Where TRL's trainers add up what they log.
_METRICS, _TOKENS = "_metrics", "_total_train_tokens"
# Accelerate makes this list anew at each epoch and evaluation. It reads it to drop the rows that
# it has added for other processes, so never with one.
_LOADERS = frozenset({"_dataloader_references_ref"})
_SAVING = ("save_model", "_save_optimizer_and_scheduler")


class HuggingFaceIntegration(Inert):
    """Replaces a few of the trainer's methods, and calls the originals from inside a step."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.options, self._trainer = options, trainer
        self._step: TrainerStep | None = None
        self._evaluation: tuple[torch.nn.Module, EvalStep] | None = None
        self._training = _Method(trainer, "compute_loss")
        self._predicting = _Method(trainer, "prediction_step")
        self._is_inside = False
        trainer.compute_loss, trainer.prediction_step = self._loss, self._predict
        for name in _SAVING:
            setattr(trainer, name, partial(self._save, getattr(trainer, name)))
        trainer.train = partial(self._then_close, trainer.train)

    def close(self) -> None:
        if self._step:
            self._step.close()
        self._step = self._evaluation = None

    def _loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        wants_outputs = kwargs.get("return_outputs") or any(args[:1])
        is_training = torch.is_grad_enabled() and trainer.is_in_train
        if self._is_inside or wants_outputs or not is_training:
            return self._training.own(model, inputs, *args, **kwargs)
        if trainer.args.world_size > 1:
            raise UsageError("set_budget takes a trainer that runs in one process.")
        # Accelerate wraps it.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if self._step is None or self._step.optimizer is not optimizer:
            self.close()
            self._step = TrainerStep(
                model, optimizer, loss_fn=self._training.for_a_step(), **self.options
            )
        weight = self._weight(kwargs.get("num_items_in_batch"))
        with self._inside() as log:
            loss = self._step.loss((_copied(inputs), args, kwargs), weight)
            log.append(self._step.extras)
        return loss

    def _weight(self, items: object) -> float:
        """What `training_step` is about to multiply the loss by."""
        trainer = self._trainer
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_counted = trainer.model_accepts_loss_kwargs and items is not None
            is_scaled = is_counted or trainer.compute_loss_func is not None
        batches = 1 if is_scaled else trainer.current_gradient_accumulation_steps
        return float(1 / (batches * trainer.accelerator.gradient_accumulation_steps))

    def _predict(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation is None or self._evaluation[0] is not model:
            step = EvalStep(model, fn=self._predicting.for_a_step(), **self.options)
            self._evaluation = model, step
        with self._inside() as log:
            result, logged = self._evaluation[1]((_copied(inputs), args, kwargs))
            log.append(logged)
        return result

    def _save(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if step := self._step or (self._evaluation and self._evaluation[1]):
            step.release()
        with scratch.releasing():
            return method(*args, **kwargs)

    def _then_close(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            self.close()

    @contextmanager
    def _inside(self) -> Iterator[list[Any]]:
        """TRL's totals are out of the step's sight. What is put in the list is added to them."""
        table, log = vars(self._trainer), list[Any]()
        self._is_inside = True
        try:
            with _replaced(table, {_METRICS: None, _TOKENS: 0} if _is_trls(self._trainer) else {}):
                yield log
        finally:
            self._is_inside = False
        for metrics, tokens in filter(None, log):
            earlier = table.get(_TOKENS, 0)
            if _TOKENS in table:
                table[_TOKENS] += int(tokens)
            for mode, logged in metrics.items():
                for name, values in logged.items():
                    table[_METRICS][mode][name] += [float(value) for value in values]
                if "num_tokens" in logged:
                    table[_METRICS][mode]["num_tokens"] = [earlier + int(logged["num_tokens"][-1])]


class _Method(Inert):
    """What a step traces: one of the trainer's methods, with what TRL logs as a second result."""

    def __init__(self, trainer: Any, name: str) -> None:
        self.own, self._trainer, self._name = getattr(trainer, name), trainer, name

    def for_a_step(self) -> Callable[[torch.nn.Module, Any], Any]:
        """Most of a trainer changes in every step, so only what the method names is guarded."""
        trainer = self._trainer
        names = names_reached(type(trainer), self._name)
        parts = {"trainer.state": trainer.state, "trainer.args": trainer.args, "trainer": trainer}
        guarded = [Named(item, path, names, _LOADERS) for path, item in parts.items()]
        return partial(_Method._call, self, [*guarded, self.own])

    def _call(self, _guarded: object, model: torch.nn.Module, batch: Any) -> Any:
        (inputs, args, kwargs), table = batch, vars(self._trainer)
        if not _is_trls(self._trainer):
            return self.own(model, _copied(inputs), *args, **kwargs), None
        metrics = {mode: defaultdict[str, list[Any]](list) for mode in ("train", "eval")}
        with _replaced(table, {_METRICS: metrics, _TOKENS: 0}), _MetricsAsTensors():
            return self.own(model, _copied(inputs), *args, **kwargs), (
                metrics,
                table.get(_TOKENS, 0),
            )


def _copied(inputs: Any) -> Any:
    """A trainer may take entries out of its batch. Most batches are mappings, but not GRPO's."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs


def _is_trls(trainer: object) -> bool:
    kinds = type(trainer).__mro__
    return _METRICS in vars(trainer) and any(kind.__module__.startswith("trl.") for kind in kinds)


class _MetricsAsTensors(TorchFunctionMode):
    """TRL reads each metric that it logs with `.item()`, which would stop a trace."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.item:
            caller = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
            if caller.startswith("trl.trainer."):
                return args[0].detach().reshape(())
        return function(*args, **(kwargs or {}))


@contextmanager
def _replaced(table: dict[str, Any], stand_ins: dict[str, Any]) -> Iterator[None]:
    saved = {name: table[name] for name in stand_ins if name in table}
    table.update({name: stand_ins[name] for name in saved})
    try:
        yield
    finally:
        table.update(saved)
