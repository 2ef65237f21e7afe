"""Decides which layers are trained, when, and at what rates."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, get_args

import torch
from torch import nn

from snugfit.errors import UsageError
from snugfit.names import LAYER_DECAY, StrategyName, listed_layers
from snugfit.private_torch import unwrapped
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.transfer.auto_freeze import AutoFreeze
from snugfit.transfer.frozen_eval_mode import hold_frozen
from snugfit.transfer.layer_groups import can_train, divide, parameters_in
from snugfit.transfer.layers import find_layers, parameters_named
from snugfit.transfer.monitor import LayerMonitor
from snugfit.transfer.statistics import Sample

_HEAD_FACTOR = 10
# Each stage needs a new plan, so there are few. The last starts half way through the run.
_GRADUAL_STAGES = 4


@dataclass(frozen=True)
class Change:
    """The layers that were `frozen` and `unfrozen` after `step` steps."""

    step: int
    frozen: tuple[str, ...]
    unfrozen: tuple[str, ...]

    def __str__(self) -> str:
        done = {"froze": self.frozen, "unfroze": self.unfrozen}
        parts = (f"{verb} {listed_layers(names)}" for verb, names in done.items() if names)
        return f"After step {self.step:,}: {', and '.join(parts)}."


class Strategy:
    """Freezes and unfreezes a model's layers, and gives each its learning rate.

    It works on the weights that are trainable when it is made, such as adapters. If those are only
    the head's, or none, it works on them all. Frozen layers stay in evaluation mode.

    Args:
        model: Any module.
        name: "fine-tune" trains everything, and the head at its own rate. "head" trains only that.
            "decay" lowers the rate from each level to the one below. "gradual" unfreezes from the
            last level back. "auto" freezes the first levels by a `LayerMonitor`'s statistics, and
            thaws them if the held-out loss stalls: see `evaluated` and `rate_scale`.
        steps: The length of the run, for "gradual" and "auto".
        head: Names of the head's layers. By default those that `load` made new, or else the last.
        freeze: Names of layers never to train, or any parts of them, with wildcards.
        schedule: In place of a name: from each step on, the names of all that is trained.
        decay: The factor for "decay".
        adapt_norms: Let the running statistics of frozen BatchNorm layers follow the data.

    Example:
        strategy = snugfit.Strategy(model, "gradual", steps=len(loader))
        optimizer = torch.optim.AdamW(strategy.parameter_groups(lr=1e-4, head_lr=1e-2))
        step = snugfit.TrainStep(model, optimizer)
        for batch in loader:
            step(batch)
            strategy.step(optimizer)
    """

    def __init__(
        self,
        model: nn.Module,
        name: StrategyName = "fine-tune",
        *,
        steps: int | None = None,
        head: Iterable[str] | None = None,
        freeze: Iterable[str] = (),
        schedule: Mapping[int, Iterable[str]] | None = None,
        decay: float = LAYER_DECAY,
        adapt_norms: bool = False,
    ) -> None:
        self._layers = find_layers(model)
        _check(name, steps, schedule, decay)
        self._model, self._name, self._adapt_norms = unwrapped(model), name, adapt_norms
        self._steps = steps or 0
        self._decay = decay if name == "decay" else 1.0
        self._groups = divide(self._model, self._layers, head)
        self._never_trained = parameters_named(model, freeze)
        self._schedule: dict[int, set[nn.Parameter]] = {}
        if schedule is not None:
            self._schedule = {0: {p for p in model.parameters() if p.requires_grad}} | {
                step: set(filter(can_train, parameters_named(model, schedule[step])))
                for step in sorted(schedule)
            }
        self._managed = set(self._groups.parameters()).union(*self._schedule.values())
        self._position, self._auto = 0, AutoFreeze()
        for position in self._schedule or (0, self._steps):
            if not self._trained_at(position):
                raise UsageError(self._nothing_left(position))
        self._apply()

    @property
    def rate_scale(self) -> float:
        """The factor, from 1 to 2, by which "auto" would have the learning rates rise.

        The layers that still train then make up for the frozen ones. Apply it with a scheduler, as
        in `LambdaLR(optimizer, lambda _: strategy.rate_scale)`.
        """
        return self._auto.rate_scale

    def parameter_groups(
        self, lr: float, head_lr: float | None = None, weight_decay: float = 0.0
    ) -> list[dict[str, Any]]:
        """Return an optimizer's groups, with every weight that will ever be trained.

        `head_lr` is for the head's last layer, and by default ten times `lr`. Biases and norms get
        no weight decay. A scheduler on these groups also covers weights that are unfrozen later.
        """
        backbone, head = self._groups.backbone, self._groups.head
        rates = {
            parameter: lr * self._decay**depth
            for depth, level in enumerate(reversed(backbone))
            for parameter in level.parameters
        }
        last = parameters_in(head[-1:])
        rates |= dict.fromkeys(last, _HEAD_FACTOR * lr if head_lr is None else head_lr)
        ever = set().union(*map(self._trained_at, self._schedule or (0, self._steps)))
        ever |= set(parameters_in(backbone[: self._auto.frozen_count])) - self._never_trained
        by_rate: dict[float, list[nn.Parameter]] = {}
        for parameter in filter(ever.__contains__, self._model.parameters()):
            by_rate.setdefault(rates.get(parameter, lr), []).append(parameter)
        return [
            {
                "params": [p for p in parameters if (p.dim() > 1) == is_matrix],
                "lr": rate,
                "weight_decay": weight_decay if is_matrix else 0.0,
            }
            for rate, parameters in by_rate.items()
            for is_matrix in (True, False)
        ]

    def step(
        self, optimizer: torch.optim.Optimizer, monitor: LayerMonitor | None = None
    ) -> Change | None:
        """Call this after each update, or each epoch if `steps` and `schedule` count those.

        A layer that is frozen loses its optimizer state. "auto" needs the `monitor`.
        """
        _require_optimizer(optimizer)
        if self._name == "auto":
            history, done = _history_of(monitor), self._position + 1
            self._auto = self._auto.after_step(self._groups, history, done, self._steps)
        self._position += 1
        return self._change(optimizer)

    def evaluated(
        self, loss: float, optimizer: torch.optim.Optimizer, monitor: LayerMonitor | None = None
    ) -> Change | None:
        """Call this with the held-out loss before training, and after each later evaluation.

        Only "auto" acts on it.
        """
        _require_optimizer(optimizer)
        if self._name == "auto":
            self._auto = self._auto.after_evaluation(
                self._groups, _history_of(monitor), self._position, self._steps, float(loss)
            )
        return self._change(optimizer)

    @contextmanager
    def at_its_heaviest(self) -> Iterator[None]:
        """Unfreezes, for the while, the most that is ever trained at once."""
        position, auto = self._position, self._auto
        self._position = self._steps if self._name == "gradual" else position
        self._auto = AutoFreeze()
        self._apply()
        try:
            yield
        finally:
            self._position, self._auto = position, auto
            self._apply()

    def _change(self, optimizer: torch.optim.Optimizer) -> Change | None:
        wanted = self._trained_at(self._position)
        before = {parameter for parameter in self._managed if parameter.requires_grad}
        if wanted == before:
            return None
        if lacking := self._names_of(wanted.difference(parameters_of(optimizer))):
            raise UsageError(
                f"The optimizer lacks {listed_layers(lacking)}, which is now to be trained. Make "
                "it from strategy.parameter_groups(lr), or from all of model.parameters()."
            )
        self._apply()
        for parameter in before - wanted:
            optimizer.state.pop(parameter, None)
        frozen, unfrozen = self._names_of(before - wanted), self._names_of(wanted - before)
        return Change(self._position, frozen, unfrozen)

    def state_dict(self) -> dict[str, Any]:
        """Return the position. List the strategy in a `Checkpointer`'s `state` to resume it."""
        auto = asdict(self._auto) | {"losses": [list(pair) for pair in self._auto.losses]}
        place = {"position": self._position, "settled": auto.pop("depth"), "steps": self._steps}
        return {"name": self._name, **place} | ({"auto": auto} if self._name == "auto" else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The run keeps the `steps` that it began with, so nothing that has happened is undone."""
        if state["name"] != self._name:
            raise UsageError(f"the strategy is {self._name!r}, and was {state['name']!r}")
        self._position, self._steps = int(state["position"]), int(state["steps"])
        self._auto = AutoFreeze(int(state["settled"]), **state.get("auto", {}))
        self._apply()

    def _trained_at(self, position: int) -> set[nn.Parameter]:
        if self._schedule:
            return (
                self._schedule[max(s for s in self._schedule if s <= position)]
                - self._never_trained
            )
        levels, head = self._groups.backbone, parameters_in(self._groups.head)
        if self._name == "head":
            return {*head, *self._groups.tied} - self._never_trained
        frozen_count = self._auto.frozen_count
        if self._name == "gradual":
            stages = min(len(levels), _GRADUAL_STAGES)
            stage = min(2 * stages * position // self._steps + (not head), stages)
            frozen_count = len(levels) - math.ceil(len(levels) * stage / max(stages, 1))
        return {*head, *parameters_in(levels[frozen_count:])} - self._never_trained

    def _apply(self) -> None:
        wanted = self._trained_at(self._position)
        for parameter in self._managed | self._never_trained:
            if parameter.requires_grad != (parameter in wanted):
                parameter.requires_grad_(parameter in wanted)
                parameter.grad = None
        hold_frozen(self._model, self._managed - wanted, self._adapt_norms)

    def _names_of(self, parameters: set[nn.Parameter]) -> tuple[str, ...]:
        """A weight that layers share, as a tied head's is, counts as the first one's."""
        owners = {p: layer.name for layer in reversed(self._layers) for p in layer.parameters}
        names = {owners.get(parameter) for parameter in parameters}
        return tuple(layer.name for layer in self._layers if layer.name in names)

    def _nothing_left(self, position: int) -> str:
        if self._schedule:
            return f"The schedule leaves nothing to train from step {position}. Name a layer there."
        if self._name == "head" and not (self._groups.head or self._groups.tied):
            reason = "the model has no trainable head. Choose another"
        else:
            reason = "all that it would train is named as frozen. Freeze less"
        return f"The strategy {self._name!r} leaves nothing to train, for {reason}."


def _require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError("step takes the optimizer, to free the state of what it freezes.")


def _history_of(monitor: object) -> Mapping[int, Sample]:
    if not isinstance(monitor, LayerMonitor):
        raise UsageError('The strategy "auto" needs statistics: step(optimizer, monitor).')
    return monitor.history


def _check(name: object, steps: object, schedule: object, decay: object) -> None:
    if name not in (names := get_args(StrategyName)):
        raise UsageError(f"There is no strategy {name!r}. Use one of: {', '.join(names)}.")
    if (steps is not None or name in ("gradual", "auto")) and (type(steps) is not int or steps < 1):
        raise UsageError(f"steps must be the length of the run, from 1 up, not {steps!r}.")
    if not isinstance(decay, int | float) or not 0 < decay <= 1:
        raise UsageError(f"decay must be above 0 and at most 1, not {decay!r}.")
    if schedule is None:
        return
    if name not in ("fine-tune", "decay"):
        raise UsageError(f"The strategy {name!r} has a schedule of its own. Leave one of them out.")
    if not isinstance(schedule, Mapping) or not all(type(s) is int and s >= 0 for s in schedule):
        raise UsageError('schedule maps steps to layers, as in {0: ["head"], 100: ["*"]}.')
