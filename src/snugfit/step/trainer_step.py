"""A step inside another library's loop, which calls `backward()` and `optimizer.step()` itself."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit.compiler.capture import check_arguments
from snugfit.compiler.options import user_options
from snugfit.errors import UsageError
from snugfit.interrupts import uninterrupted
from snugfit.runtime.optimizers.updater import Gradients
from snugfit.step.step_runner import StepRunner
from snugfit.tracing.model_call import LossFunction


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


class TrainerStep:
    """The trainer sees what it would in eager PyTorch, in the same order.

    So the gradients stay in memory, for it to clip and to log. Hooks on the optimizer make the
    update that the plan has foreseen, and hide the gradients from the optimizer's own step.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        **given: Any,
    ) -> None:
        check_arguments(model, optimizer, loss_fn, None)
        options = user_options(**given, dynamic=True, keeps_gradients=True)
        self.optimizer, self._runner = optimizer, StepRunner(model, optimizer, loss_fn, options)
        self._hidden: Gradients = ()
        before, after = partial(self._before_step), partial(self._show_gradients)
        for hook in (before, after):
            vars(hook)["makes_the_update"] = True
        self._handles = [
            optimizer.register_step_pre_hook(before),
            optimizer.register_step_post_hook(after),
        ]

    @property
    def extras(self) -> Any:
        return self._runner.extras

    def release(self) -> None:
        self._runner.context.release()

    def loss(self, batch: Any, weight: float) -> torch.Tensor:
        """The trainer must multiply the loss by `weight`, and then call `backward()` on it once."""
        loss = self._runner.accumulate(batch, weight)
        self._hide(self._runner.grad_update.gradients())
        finish = partial(self._finish, weight)
        done: torch.Tensor = _Done.apply(loss.requires_grad_(), finish)  # type: ignore[no-untyped-call]
        return done

    def close(self) -> None:
        """Removes the hooks, so that the optimizer is an ordinary one again."""
        for handle in self._handles:
            handle.remove()
        self._show_gradients()
        self.release()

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
        update = self._runner.grad_update
        held = update.gradients()
        update.updater.refresh()
        with update.context.arena.lock, uninterrupted(), torch.no_grad():
            if update.needs_ordinary_step(held):
                update.make_room(held)
            else:
                update.apply()
                self._hide(held)

    def _hide(self, held: Gradients) -> None:
        self._hidden = [*self._hidden, *held]
        for parameter, _ in held:
            parameter.grad = None

    def _show_gradients(self, *_: object) -> None:
        hidden, self._hidden = self._hidden, ()
        for parameter, gradient in hidden:
            total = parameter.grad
            parameter.grad = gradient if total is None else gradient.add_(total)
