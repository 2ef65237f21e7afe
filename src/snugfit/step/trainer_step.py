"""A step inside another library's loop, which calls `backward()` and `optimizer.step()` itself."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snugfit.compiler.capture import check_arguments
from snugfit.compiler.options import user_options
from snugfit.devices.raw_bytes import bytes_in
from snugfit.errors import UsageError
from snugfit.interrupts import uninterrupted
from snugfit.planner.plan import Plan
from snugfit.runtime.optimizers.updater import Gradients, parameters_of
from snugfit.step.step_runner import StepRunner
from snugfit.tracing.model_call import LossFunction
from snugfit.weights.scratch import ScratchFile
from snugfit.weights.storage import FileBytes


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


class _EarlierSums:
    """A copy in a scratch file of the gradients that a batch is about to add to."""

    def __init__(self, gradients: Gradients, folder: Path) -> None:
        self._gradients, self._spool = gradients, list[tuple[torch.Tensor, FileBytes]]()
        storages = dict.fromkeys(g.untyped_storage() for _, g in gradients)
        file, offset = ScratchFile(folder, sum(map(len, storages)) or 1), 0
        for contents in map(bytes_in, storages):
            self._spool.append((contents, FileBytes(file, offset, torch.uint8, (len(contents),))))
            self._spool[-1][1].write(contents)
            offset += len(contents)

    def restored(self) -> Gradients:
        for contents, filed in self._spool:
            filed.read_into(contents)
        return self._gradients


class TrainerStep:
    """The trainer sees what it would in eager PyTorch, in the same order.

    So the gradients stay in memory, for it to clip and to log. Hooks on the optimizer make the
    update that the plan has foreseen, and hide the gradients from the optimizer's own step. A
    trainer that `may_skip` a batch's `backward()` must call `drop_skipped` after each batch.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: LossFunction,
        may_skip: bool = False,
        **given: Any,
    ) -> None:
        check_arguments(model, optimizer, loss_fn, None)
        options = user_options(**given, dynamic=True, under_trainer=True)
        self.optimizer, self._runner = optimizer, StepRunner(model, optimizer, loss_fn, options)
        self._model, self._awaited_sums, self._may_skip = model, 0, may_skip
        self._earlier: _EarlierSums | None = None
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

    @property
    def last_plan(self) -> Plan | None:
        return self._runner.last_plan

    @property
    def peak_bytes(self) -> int:
        return self._runner.peak_bytes

    def release(self) -> None:
        self._runner.context.release()

    def loss(self, batch: Any, weight: float) -> torch.Tensor:
        """The trainer must multiply the loss by `weight`, and then call `backward()` on it once.

        Until it does, only the loss holds the gradients. So a loss that is dropped adds nothing.
        """
        parameters = dict.fromkeys([*self._model.parameters(), *parameters_of(self.optimizer)])
        earlier = [(p, p.grad) for p in parameters if p.grad is not None]
        is_dense = not any(gradient.is_sparse for _, gradient in earlier)
        if (is_sum := bool(earlier)) and self._may_skip and is_dense:
            self._earlier = _EarlierSums(earlier, self._runner.context.pager.folder)
        loss = self._runner.accumulate(batch, weight)
        gradients = [(p, p.grad) for p in parameters if p.grad is not None]
        _clear(gradients)
        self._awaited_sums += is_sum
        finish = partial(self._finish, gradients, is_sum, weight)
        done: torch.Tensor = _Done.apply(loss.requires_grad_(), finish)  # type: ignore[no-untyped-call]
        return done

    def drop_skipped(self) -> None:
        """If the last loss has had no `backward()`, puts back the gradients from before it."""
        earlier, self._earlier = self._earlier, None
        if earlier:
            self._awaited_sums -= 1
            _add(earlier.restored())

    def close(self) -> None:
        """Removes the hooks, so that the optimizer is an ordinary one again."""
        for handle in self._handles:
            handle.remove()
        self._show_gradients()
        self.release()

    def _finish(self, gradients: list[Any], is_sum: bool, expected: float, found: float) -> None:
        # The loss may be of a 16-bit type.
        if not math.isclose(found, expected, rel_tol=1e-2):
            raise UsageError(
                f"The trainer multiplies the loss by {found:g}, but its gradients were taken with "
                f"{expected:g}. Scale the loss where it is computed, and use no gradient scaler."
            )
        self._awaited_sums, self._earlier = self._awaited_sums - is_sum, None
        _add(gradients)
        gradients.clear()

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
        if self._awaited_sums > 0:
            self._awaited_sums = 0
            raise UsageError(
                "The trainer skipped backward() for a batch whose gradient had already been added "
                "to earlier ones, so no update was made. Skip such a batch before its loss is "
                "computed, or do not accumulate gradients."
            )
        update = self._runner.grad_update
        held = update.gradients()
        update.updater.refresh()
        with update.context.arena.lock, uninterrupted(), torch.no_grad():
            if update.needs_ordinary_step(held):
                update.make_room(held)
            else:
                update.apply()
                self._hidden = held
                _clear(held)

    def _show_gradients(self, *_: object) -> None:
        hidden, self._hidden = self._hidden, ()
        _add(hidden)


def _clear(gradients: Gradients) -> None:
    for parameter, _ in gradients:
        parameter.grad = None


def _add(gradients: Gradients) -> None:
    for parameter, gradient in gradients:
        total = parameter.grad
        parameter.grad = gradient if total is None else gradient.add_(total)
