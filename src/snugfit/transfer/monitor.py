"""Measures what each layer learns, in a plain loop or under `TrainStep`."""

import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import astuple, fields
from typing import Any, Self

import torch

from snugfit.argument_checks import require_optimizer
from snugfit.errors import UsageError
from snugfit.private_torch import unwrapped
from snugfit.transfer.diagnostics import Finding
from snugfit.transfer.hooks import Hooks
from snugfit.transfer.layers import find_layers
from snugfit.transfer.statistics import LayerStatistics, format_sample
from snugfit.transfer.statistics_collector import StatisticsCollector

_hooked: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.WeakSet[Hooks]]"
_hooked = weakref.WeakKeyDictionary()

# A state dict stores this in place of a figure that is None. No real figure is negative.
_ABSENT = -1.0


class LayerMonitor:
    """Records each layer's `LayerStatistics` as the optimizer steps. It changes no result.

    It warns, once each, of exploding or vanishing gradients, dead activations, a trainable layer
    that never moves, and the first layer to give a NaN. It prints as a table.

    Args:
        model: Any module.
        optimizer: Each of its steps is one step here, however many batches it has.
        layers: Names of modules, or any parts of them, with wildcards. By default each repeated
            block, and each other module that holds parameters.
        interval: Sample the first step and then at this interval. By default the first 20 are
            sampled, and then every tenth.
        keep: How many samples the history holds, and at least 20.
        loss_scale: What you multiply the loss by, in a plain loop. A `GradScaler` is noticed.

    Example:
        monitor = snugfit.LayerMonitor(model, optimizer)
        step = snugfit.TrainStep(model, optimizer, monitor=monitor)
        for batch in loader:
            step(batch)
        print(monitor)
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        layers: Iterable[str] | None = None,
        *,
        interval: int | None = None,
        keep: int = 1000,
        loss_scale: float | None = None,
    ) -> None:
        found = find_layers(model, layers)
        require_optimizer(optimizer)
        for name, number in {"interval": 1 if interval is None else interval, "keep": keep}.items():
            if type(number) is not int or number < 1:
                raise UsageError(f"{name} must be a whole number from 1 up, not {number!r}.")
        if loss_scale is not None and not (
            isinstance(loss_scale, int | float) and 0 < loss_scale < math.inf
        ):
            raise UsageError(f"loss_scale must be a number above 0, not {loss_scale!r}.")
        self._model, self._optimizer = unwrapped(model), optimizer
        self._collector = StatisticsCollector(found, optimizer, interval, keep)
        self._hooks = Hooks(self._collector, self._model, optimizer, loss_scale)
        _hooked.setdefault(self._model, weakref.WeakSet()).add(self._hooks)

    def statistics(self) -> dict[str, LayerStatistics]:
        """Return the figures of the last step that was sampled, by the layers' names."""
        history = self._collector.history
        return dict(history[next(reversed(history))] if history else self._collector.sample())

    @property
    def history(self) -> dict[int, dict[str, LayerStatistics]]:
        """The samples by their steps, which count from 1."""
        return dict(self._collector.history)

    def findings(self) -> list[Finding]:
        """Return the problems found so far. Each has a `kind`, `layers`, a `step` and a `text`."""
        return list(self._collector.findings)

    def close(self) -> None:
        """Remove the monitor's hooks from the model and the optimizer. The figures stay."""
        self._hooks.remove_from_model()
        self._hooks.remove_from_optimizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __str__(self) -> str:
        step = next(reversed(self._collector.history), None)
        title = "No step has been taken yet." if step is None else f"Step {step:,}:"
        return "\n".join([title, format_sample(self.statistics()), *map(str, self.findings())])

    def state_dict(self) -> dict[str, Any]:
        """Return the history. List the monitor in a `Checkpointer`'s `state` to resume it."""
        collector = self._collector
        figures = [
            [_ABSENT if figure is None else figure for figure in vars(found).values()]
            for sample in collector.history.values()
            for found in sample.values()
        ]
        return {
            "layers": [layer.name for layer in collector.layers],
            "steps": collector.steps,
            "moved": sorted(collector.moved),
            "rate": collector.rate,
            "sampled": list(collector.history),
            "figures": torch.tensor(figures, dtype=torch.float64),
            "findings": [astuple(found) for found in collector.findings],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        collector = self._collector
        names = [layer.name for layer in collector.layers]
        if list(state["layers"]) != names:
            raise UsageError(f"it monitored other layers: {', '.join(state['layers'])}")
        table = state["figures"].view(-1, len(names), len(fields(LayerStatistics))).tolist()
        collector.history = {
            step: dict(zip(names, map(_from_figures, rows), strict=True))
            for step, rows in zip(state["sampled"], table, strict=True)
        }
        collector.findings = [Finding(*found) for found in state["findings"]]
        collector.steps = state["steps"]
        collector.moved = set(state["moved"])
        collector.rate = state["rate"]
        collector.forget_step()


def _from_figures(figures: list[float]) -> LayerStatistics:
    gradient, update, count, variance, is_frozen, trainable, zeros = figures
    known = [None if figure == _ABSENT else figure for figure in (variance, zeros)]
    return LayerStatistics(
        gradient, update, int(count), known[0], bool(is_frozen), int(trainable), known[1]
    )


def take_over(
    monitor: LayerMonitor, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None
) -> Hooks:
    """Remove the hooks that a `TrainStep` replaces. With no `optimizer`, those on it stay."""
    if not isinstance(monitor, LayerMonitor):
        raise UsageError(f"monitor must be a snugfit.LayerMonitor, not a {type(monitor).__name__}.")
    parts = vars(monitor)
    if parts["_model"] not in model.modules() or optimizer not in (None, parts["_optimizer"]):
        raise UsageError("The monitor was made for another model or optimizer than the step's.")
    hooks: Hooks = parts["_hooks"]
    hooks.remove_from_model()
    if optimizer is not None:
        hooks.remove_from_optimizer()
    return hooks


def require_no_hooks(model: torch.nn.Module) -> None:
    if any(hooks.is_on_model for hooks in _hooked.get(unwrapped(model), ())):
        raise UsageError(
            "A LayerMonitor is on this model, and cannot see into the step by itself. Give it to "
            "TrainStep as monitor=, or close() it."
        )
