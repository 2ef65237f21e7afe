"""Hooks on a model and its optimizer, which collect layer statistics in a plain training loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.tracing.pytree import first_floats
from snugfit.tracing.tracked_places import Inert
from snugfit.transfer.statistics_collector import StatisticsCollector


class _Hook(Inert):
    """A hook that does nothing in a copied or pickled model."""

    def __init__(self, call: Callable[..., None] | None) -> None:
        self._call = call

    def __call__(self, *args: Any) -> None:
        if self._call:
            self._call(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, (None,)


class Hooks:
    """Gradients are read as each backward pass ends, which is before any clipping.

    Passes without gradients are left out, and so is recomputation by gradient checkpointing.
    """

    def __init__(
        self,
        collector: StatisticsCollector,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_scale: float | None,
    ) -> None:
        self.collector, self._loss_scale = collector, loss_scale
        self._is_in_training_pass = self._is_queued = self._has_gradients = False
        self._on_model = [
            model.register_forward_pre_hook(_Hook(self._enter)),
            *(
                layer.module.register_forward_hook(_Hook(partial(self._see, layer.name)))
                for layer in collector.layers
            ),
            model.register_forward_hook(_Hook(self._leave), always_call=True),
        ]
        self._on_optimizer = [
            optimizer.register_step_pre_hook(_Hook(self._before_step)),
            optimizer.register_step_post_hook(_Hook(self._after_step)),
        ]

    @property
    def is_on_model(self) -> bool:
        return bool(self._on_model)

    def remove_from_model(self) -> None:
        while self._on_model:
            self._on_model.pop().remove()

    def remove_from_optimizer(self) -> None:
        while self._on_optimizer:
            self._on_optimizer.pop().remove()

    def see_gradients(self) -> None:
        self._is_queued, self._has_gradients = False, True
        self.collector.see_held_gradients()

    def _enter(self, _model: torch.nn.Module, _args: Any) -> None:
        self._is_in_training_pass = torch.is_grad_enabled()
        if self._is_in_training_pass and not _is_recomputing():
            self._is_queued = False
            if not self.collector.has_finite_gradients():
                # A loss scaler has skipped that step.
                self.collector.forget_step()

    def _see(self, name: str, _module: torch.nn.Module, _args: Any, result: Any) -> None:
        if (output := self._counted(result)) is not None:
            self.collector.see_output(name, output.detach())

    def _leave(self, _model: torch.nn.Module, _args: Any, result: Any) -> None:
        self._counted(result)
        self._is_in_training_pass = False

    def _counted(self, result: Any) -> torch.Tensor | None:
        """In training, return a result's first float tensor, and hook its backward pass."""
        if not (self._is_in_training_pass or torch.is_grad_enabled()) or _is_recomputing():
            return None
        output = first_floats(result)
        if output is None or private_torch.is_fake(output):
            return None
        if output.grad_fn is not None and self.collector.is_sampling:
            output.register_hook(self._queue)
        return output

    def _queue(self, _gradient: torch.Tensor) -> None:
        if not self._is_queued:
            self._is_queued = True
            private_torch.after_backward(self.see_gradients)

    def _before_step(self, *_: Any) -> None:
        self.collector.copy_weights()

    def _after_step(self, *_: Any) -> None:
        scale = self._loss_scale or private_torch.scale_of_calling_scaler()
        if not self._has_gradients:
            self.collector.see_held_gradients()
        elif scale and not self._loss_scale and not self.collector.has_finite_gradients():
            # A fused optimizer is called even for a step that the scaler skips.
            self.collector.forget_step()
            return
        was_scaled, self._has_gradients = self._has_gradients, False
        self.collector.end_step(scale if scale and was_scaled else 1.0)


def _is_recomputing() -> bool:
    return private_torch.running_node_number() is not None
