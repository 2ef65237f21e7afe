"""A step inside another library's loop, which calls `backward()` and `optimizer.step()` itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.compiler.resources import Setting
from snugfit.errors import UsageError
from snugfit.interrupts import uninterrupted
from snugfit.step import updating
from snugfit.step.train_step import TrainStep


class _Done(torch.autograd.Function):
    """A loss whose backward pass has been run already."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, finish: Callable[[float], None]) -> Any:
        context.finish = finish
        return loss.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        context.finish(float(gradients[0]))
        return None, None


class TrainerStep(TrainStep):
    """The host sees what it would in eager PyTorch, in the same order.

    So the gradients stay in memory, for it to clip and to log. Hooks on the optimizer make the
    update that the plan has foreseen, and hide the gradients from the optimizer's own step.
    """

    def __init__(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer, **options: Any
    ) -> None:
        super().__init__(model, optimizer, group=False, **options)
        self.optimizer = optimizer
        self._hidden: updating.Held = ()
        before, after = partial(self._before_step), partial(self._show_gradients)
        for hook in (before, after):
            vars(hook)["makes_the_update"] = True
        self._handles = [
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(after),
        ]

    def loss(self, batch: Any, weight: float) -> torch.Tensor:
        """The host is to multiply it by `weight`, and then call `backward()` on it once."""
        with self._setting.arena.lock:
            self.peak_bytes = 0
            loss = self._take(batch, False, weight)
            self._repertoire.check_peak(self.peak_bytes)
        self._hide(updating.held_gradients(self._model, self.optimizer))
        finish = partial(self._finish, weight)
        done: torch.Tensor = _Done.apply(loss.requires_grad_(), finish)  # type: ignore[no-untyped-call]
        return done

    def close(self) -> None:
        """The optimizer is an ordinary one again."""
        for handle in self._handles:
            handle.remove()
        self._show_gradients()
        self.release()

    def _adjusted(self, setting: Setting) -> Setting:
        return replace(setting, keeps_gradients=True)

    def _finish(self, expected: float, found: float) -> None:
        # The loss may be of a 16-bit type.
        if not math.isclose(found, expected, rel_tol=1e-2):
            raise UsageError(
                f"The trainer multiplies the loss by {found:g}, but its gradients were taken with "
                f"{expected:g}. Scale the loss where it is computed, and use no gradient scaler."
            )
        self._show_gradients()

    def _before_step(self, _optimizer: object, args: Any, kwargs: Any) -> Any:
        closure = args[1] if args[1:] else kwargs.get("closure")
        if closure is None:
            self._update()
            return None

        def then_update() -> Any:
            loss = closure()
            self._update()
            return loss

        return args[:1], kwargs | {"closure": then_update}

    def _update(self) -> None:
        setting, held = self._setting, updating.held_gradients(self._model, self.optimizer)
        assert setting.updater is not None
        setting.updater.refresh()
        with setting.arena.lock, uninterrupted(), torch.no_grad():
            if updating.needs_ordinary_step(setting.updater, held):
                updating.make_room(setting, setting.updater, held, self._closing_bytes)
            else:
                updating.update(setting, setting.updater, held, self._closing_bytes)
                self._hide(held)

    def _hide(self, held: updating.Held) -> None:
        self._hidden = [*self._hidden, *held]
        for parameter, _ in held:
            parameter.grad = None

    def _show_gradients(self, *_: object) -> None:
        hidden, self._hidden = self._hidden, ()
        for parameter, gradient in hidden:
            total = parameter.grad
            parameter.grad = gradient if total is None else gradient.add_(total)
