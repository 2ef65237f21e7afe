"""Adds up what is seen during a step, and turns it into one sample of the layers' statistics."""

import math
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch

from snugfit.errors import SnugfitWarning
from snugfit.runtime.chunking import staged
from snugfit.runtime.optimizers.updater import parameters_of
from snugfit.transfer import diagnostics
from snugfit.transfer.diagnostics import Finding
from snugfit.transfer.layers import Layer
from snugfit.transfer.reductions import MOST_UNREAD, Readings, RunningMoments, read_together
from snugfit.transfer.statistics import LayerStatistics

# By default, every early step is sampled, because most problems and changes come at the start.
FIRST_STEPS, INTERVAL = 20, 10


class StatisticsCollector:
    """Collects the statistics of the step that follows the `steps` that have ended.

    `moved` names the layers whose weights have ever changed, and `rate` is the optimizer's learning
    rate at the last sample.
    """

    def __init__(
        self, layers: list[Layer], optimizer: torch.optim.Optimizer, interval: int | None, keep: int
    ) -> None:
        self.layers, self._optimizer = layers, optimizer
        self.steps, self.rate = 0, 0.0
        self.moved: set[str] = set()
        self.history: dict[int, dict[str, LayerStatistics]] = {}
        self.findings: list[Finding] = []
        self._interval, self._keep = interval, keep
        self._readings = Readings()
        self._outputs: dict[str, RunningMoments] = defaultdict(RunningMoments)
        # The outputs' maxima are read together, so that the host does not wait at each layer.
        self._maxima: list[tuple[str, torch.Tensor]] = []
        self._gradients: dict[int, float] = defaultdict(float)
        self._changes: dict[int, float] = defaultdict(float)
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    @property
    def is_sampling(self) -> bool:
        if self._interval is None:
            return self.steps < FIRST_STEPS or not (self.steps + 1) % INTERVAL
        return not self.steps or not (self.steps + 1) % self._interval

    def see_output(self, name: str, output: torch.Tensor) -> None:
        """Outputs are checked in every step, because the first NaN spreads to all the weights."""
        if output.numel():
            self._maxima.append((name, output.amax()))
        if len(self._maxima) > MOST_UNREAD:
            self._maxima = self._faults()[:1]
        if self.is_sampling:
            self._readings.moments(output, partial(_add, self._outputs, name))

    def see_gradient(self, parameter: torch.Tensor, part: torch.Tensor) -> None:
        self._readings.absolute_sum(part, partial(_add, self._gradients, id(parameter)))

    def see_change(
        self, parameter: torch.Tensor, before: torch.Tensor, after: torch.Tensor
    ) -> None:
        self._readings.distance(before, after, partial(_add, self._changes, id(parameter)))

    def see_held_gradients(self) -> None:
        """Read the gradients in `.grad`, in place of any that were seen earlier in the step."""
        self._readings.settle()
        self._gradients.clear()
        for parameter in self._trainable() if self.is_sampling else ():
            if (gradient := parameter.grad) is None:
                continue
            for (part,) in [[gradient]] if gradient.is_sparse else staged([], [gradient], True):
                self.see_gradient(parameter, part.detach())

    def copy_weights(self) -> None:
        """Copy the weights before an optimizer's own step, for `end_step` to compare."""
        self._copies = [(p, p.detach().clone()) for p in self._trainable() if self.is_sampling]

    def first_fault(self) -> Finding | None:
        """Find the first layer whose output was not finite in this step, and note it once."""
        if not (faults := self._faults()):
            return None
        name = faults[0][0]
        found = diagnostics.faulty_output(name, self.steps + 1)
        if not self._is_known(found.kind, name):
            self.findings.append(found)
        return found

    def _faults(self) -> list[tuple[str, torch.Tensor]]:
        """Minus infinity is how scores are masked, and is no fault."""
        numbers = read_together([most for _, most in self._maxima])
        return [seen for seen, n in zip(self._maxima, numbers, strict=True) if not n < math.inf]

    def description(self) -> str:
        """The text is equal for collectors that sample the same steps and the same layers."""
        names = zlib.crc32(" ".join(layer.name for layer in self.layers).encode())
        what = f"{len(self.layers)} layers (checksum {names:08x})"
        return f"at step {self.steps + 1} of {what}, with the interval {self._interval}"

    def seen(self) -> dict[str, Any]:
        """Return this worker's part of the step's statistics, in plain numbers."""
        self._readings.settle()
        keys = [*map(id, self._trainable())] if self.is_sampling else []
        return {
            "faults": [name for name, _ in self._faults()[:1]],
            "outputs": {name: astuple(moments) for name, moments in self._outputs.items()},
            "gradients": [self._gradients.get(key, 0.0) for key in keys],
            "changes": [self._changes.get(key, 0.0) for key in keys],
        }

    def adopt(self, parts: Sequence[Mapping[str, Any]]) -> None:
        """Add up what all the workers have `seen`, in an order that gives each the same bits."""
        self._maxima = [(name, torch.tensor(math.nan)) for part in parts for name in part["faults"]]
        for seen in (self._outputs, self._gradients, self._changes):
            seen.clear()
        for part in parts:
            for name, figures in part["outputs"].items():
                self._outputs[name] += RunningMoments(*figures)
            rows = zip(self._trainable(), part["gradients"], part["changes"], strict=False)
            for parameter, gradient, change in rows:
                self._gradients[id(parameter)] += gradient
                self._changes[id(parameter)] += change

    def has_finite_gradients(self) -> bool:
        self._readings.settle()
        return math.isfinite(sum(self._gradients.values()))

    def end_step(self, loss_scale: float = 1.0, is_skipped: bool = False) -> None:
        """A step whose update `is_skipped` is counted, but is not sampled."""
        said = len(self.findings)
        self.first_fault()
        is_sampled = self.is_sampling and not is_skipped
        self.steps += 1
        if is_sampled:
            for parameter, before in self._copies:
                self.see_change(parameter, before, parameter.detach())
            self.history[self.steps] = self.sample(loss_scale)
            self._examine()
            while len(self.history) > max(self._keep, diagnostics.SAMPLES_USED):
                del self.history[next(iter(self.history))]
        self.forget_step()
        for found in self.findings[said:]:
            warnings.warn(found.text, SnugfitWarning, stacklevel=4)

    def _examine(self) -> None:
        recent = list(self.history.values())[-diagnostics.SAMPLES_USED :]
        self.moved |= {name for name, found in recent[-1].items() if found.param_update_magnitude}
        # Early in a warm-up, and late in a decay, a step may be too small to change a weight.
        rate = max(float(group.get("lr") or 0) for group in self._optimizer.param_groups)
        unmoved = recent[-1].keys() - self.moved if rate <= self.rate else set()
        self.rate = rate
        held = set(parameters_of(self._optimizer))
        omitted = {layer.name for layer in self.layers if held.isdisjoint(layer.parameters)}
        self.findings += diagnostics.examine(recent, self.steps, unmoved, omitted, self._is_known)

    def bookmark(self) -> Callable[[], None]:
        """Return a function that forgets the outputs seen from here on, for a restarted pass."""
        self._readings.settle()
        outputs, maxima = self._outputs.copy(), self._maxima.copy()

        def rewind() -> None:
            self._readings.settle()
            self._outputs, self._maxima = outputs.copy(), maxima.copy()

        return rewind

    def forget_step(self) -> None:
        self._readings.unread.clear()
        for seen in (self._outputs, self._maxima, self._gradients, self._changes, self._copies):
            seen.clear()

    def sample(self, loss_scale: float = 1.0) -> dict[str, LayerStatistics]:
        self._readings.settle()
        return {layer.name: self._figures(layer, loss_scale) for layer in self.layers}

    def _figures(self, layer: Layer, loss_scale: float) -> LayerStatistics:
        trained = [parameter for parameter in layer.parameters if parameter.requires_grad]
        count = sum(map(torch.numel, trained))
        output = self._outputs.get(layer.name, RunningMoments())

        def mean(sums: dict[int, float]) -> float:
            return sum(sums.get(id(parameter), 0.0) for parameter in trained) / max(count, 1)

        return LayerStatistics(
            avg_gradient_magnitude=mean(self._gradients) / loss_scale,
            param_update_magnitude=mean(self._changes),
            param_count=sum(map(torch.numel, layer.parameters)),
            activation_variance=max(output.squares / output.count, 0.0) if output.count else None,
            is_frozen=not trained,
            trainable_count=count,
            zero_fraction=output.zeros / output.count if output.count else None,
        )

    def _trainable(self) -> Iterable[torch.Tensor]:
        return {p: None for layer in self.layers for p in layer.parameters if p.requires_grad}

    def _is_known(self, kind: str, name: str) -> bool:
        # One NaN spreads to every layer, so only the first is reported.
        return any(
            found.kind == kind and (kind == "not-finite" or name in found.layers)
            for found in self.findings
        )


def _add(totals: dict[Any, Any], key: object, term: RunningMoments | float) -> None:
    totals[key] += term
