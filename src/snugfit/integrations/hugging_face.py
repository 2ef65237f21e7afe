"""Runs the loss and the evaluation of a `transformers.Trainer`, or a subclass, as planned steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from snugfit import private_torch
from snugfit.devices.registry import device_of
from snugfit.eager.memory_limit import LimitedMode, MemoryLimit
from snugfit.errors import UsageError
from snugfit.integrations import checkpoint_loading, trl_trainers
from snugfit.integrations.base import Integration
from snugfit.step.eval_step import EvalStep
from snugfit.step.trainer_step import TrainerStep
from snugfit.tracing.bytecode import names_reached
from snugfit.tracing.python_state import Named
from snugfit.tracing.tracked_places import Inert
from snugfit.weights import scratch

# Accelerate makes this list anew at each epoch and evaluation. It reads it to drop the rows that
# it has added for other processes, so never with one.
_LOADERS = frozenset({"_dataloader_references_ref"})
_SAVING = ("save_model", "_save_optimizer_and_scheduler")
_LOADING = ("_load_from_checkpoint", "_load_optimizer_and_scheduler", "_load_best_model")


class HuggingFaceIntegration(Integration):
    """Replaces a few of the trainer's methods, and calls the originals from inside a step."""

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        super().__init__(trainer, options)
        self._step: TrainerStep | None = None
        self._evaluation: tuple[torch.nn.Module, EvalStep] | None = None
        self._training = _Method(trainer, "compute_loss")
        self._predicting = _Method(trainer, "prediction_step")
        self._is_inside = False
        self._watch: RemovableHandle | None = None
        # The libraries' own trainers call `backward()` on every loss.
        owner = getattr(trainer.training_step, "__module__", "")
        self._may_skip = not owner.startswith(("transformers.", "trl."))
        trainer.training_step = partial(self._training_step, trainer.training_step)
        trainer.compute_loss, trainer.prediction_step = self._loss, self._predict
        trainer.evaluation_loop = partial(self._evaluation_loop, trainer.evaluation_loop)
        for name in _SAVING:
            setattr(trainer, name, partial(self._save, getattr(trainer, name)))
        for name in _LOADING:
            setattr(trainer, name, partial(self._load, getattr(trainer, name)))
        # As an attribute of the instance, it can be replaced during a step.
        trainer.log = trainer.log
        trainer.train = partial(self._then_close, trainer.train)

    def batch_generation(self) -> None:
        # It imports transformers, which a user of Lightning should not have to hold in memory.
        from snugfit.integrations import rollouts

        trainer = self._trainer
        rollouts.require_supported(trainer)
        sample = rollouts.Rollouts(trainer)

        def generate(prompts: Any, images: Any, *_: Any) -> Any:
            if images:
                raise UsageError("batch_generation takes no images. Leave it out.")
            with self._inside():
                return sample(prompts, self.options), None, None

        setattr(trainer, rollouts.METHOD, generate)

    def close(self) -> None:
        if self._step:
            self._step.close()
        self._step = self._evaluation = None

    def _training_step(self, method: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
        """A forward pass that keeps activations outside the plan is refused before it runs."""
        self._set_watch(model)
        try:
            with self._limited(model):
                return method(model, *args, **kw)
        finally:
            self._set_watch(None)
            if self._step:
                self._step.drop_skipped()

    def _evaluation_loop(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The predictions that the trainer gathers count too."""
        with self._limited(self._trainer.model):
            return method(*args, **kwargs)

    def _limited(self, model: torch.nn.Module) -> AbstractContextManager[object]:
        """Holds code that no step plans, such as generation, to the budget."""
        if not isinstance(budget := self.options["budget"], int):
            return nullcontext()
        device = device_of(model)
        if self._step is None and device.held_bytes() > budget:
            # The first plan will page the weights, or name a budget that works.
            return nullcontext()
        return LimitedMode(MemoryLimit(device, budget, self._release))

    def _release(self) -> None:
        if step := self._step or (self._evaluation and self._evaluation[1]):
            step.release()

    def _set_watch(self, model: torch.nn.Module | None) -> None:
        if self._watch:
            self._watch.remove()
        self._watch = None if model is None else model.register_forward_pre_hook(_refuse_gradients)

    def _loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        wants_outputs = kwargs.get("return_outputs") or any(args[:1])
        is_training = torch.is_grad_enabled() and trainer.is_in_train
        if self._is_inside or wants_outputs or not is_training:
            return self._training.own(model, inputs, *args, **kwargs)
        if trainer.args.world_size > 1:
            raise UsageError("set_budget takes a trainer that runs in one process.")
        optimizer = self._optimizer()
        if self._step is None or self._step.optimizer is not optimizer:
            self.close()
            loss_fn, may_skip = self._training.for_a_step(), self._may_skip
            self._step = TrainerStep(model, optimizer, loss_fn, may_skip, **self.options)
        weight = self._weight(kwargs.get("num_items_in_batch"))
        is_watched = self._watch is not None
        # A trace must not see the hook.
        self._set_watch(None)
        with self._inside():
            loss = self._step.loss(self._batch(inputs, args, kwargs), weight)
        self._note_step(self._step)
        trl_trainers.replay(trainer, self._step.extras)
        self._set_watch(model if is_watched else None)
        return loss

    def _batch(self, inputs: Any, args: Any, kwargs: Any) -> Any:
        return _copied(trl_trainers.with_tensor_labels(self._trainer, inputs)), args, kwargs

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
        wants_only_loss = kwargs.get("prediction_loss_only", any(args[:1]))
        if getattr(self._trainer.args, "predict_with_generate", False) and not wants_only_loss:
            # Each token depends on the last, so no one trace would serve.
            return self._predicting.own(model, inputs, *args, **kwargs)
        if self._evaluation is None or self._evaluation[0] is not model:
            step = EvalStep(model, fn=self._predicting.for_a_step(), **self.options)
            self._evaluation = model, step
        with self._inside():
            result, records = self._evaluation[1](self._batch(inputs, args, kwargs))
        self._note_step(self._evaluation[1])
        trl_trainers.replay(self._trainer, records)
        return result

    def _save(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._release()
        with scratch.releasing():
            return method(*args, **kwargs)

    def _load(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only the best model is loaded with no folder named."""
        trainer, given = self._trainer, [*args, *kwargs.values()]
        folder = given[0] if given else trainer.state.best_model_checkpoint
        self._release()
        if not (folder and checkpoint_loading.is_tight(trainer.model, Path(folder), self.options)):
            return method(*args, **kwargs)
        with checkpoint_loading.mapped(
            trainer.model, self._optimizer(), Path(folder), self.options
        ):
            return method(*args, **kwargs)

    def _optimizer(self) -> Any:
        """Accelerate wraps it."""
        return getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)

    def _then_close(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            self.close()

    @contextmanager
    def _inside(self) -> Iterator[None]:
        trainer = self._trainer
        trl_trainers.stop_checkpointing(trainer)
        self._is_inside = True
        try:
            with (
                trl_trainers.hiding_totals(trainer),
                nullcontext() if self.options["exact"] else trl_trainers.narrow_head(trainer),
                private_torch.without_dispatch_modes(),
            ):
                yield
        finally:
            self._is_inside = False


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
        inputs, args, kwargs = batch
        with trl_trainers.recording(self._trainer) as records:
            return self.own(model, _copied(inputs), *args, **kwargs), records


def _refuse_gradients(_model: torch.nn.Module, _args: object) -> None:
    if torch.is_grad_enabled():
        raise UsageError(
            "The trainer's training_step calls the model itself, or asks compute_loss for its "
            "outputs, so that call would run outside the budget. Move it into compute_loss, and "
            "return only the loss."
        )


def _copied(inputs: Any) -> Any:
    """A trainer may take entries out of its batch. Most batches are mappings, but not GRPO's."""
    return dict(inputs) if isinstance(inputs, Mapping) else inputs
