"""A run's optimizer, strategy and monitor, and `layers.jsonl`, which tells what they did."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from snugfit.device_and_budget import Say
from snugfit.training.job import Job
from snugfit.training.metrics import LAYERS_NAME, MetricsFile
from snugfit.training.optimization import make_optimizer, make_scaler
from snugfit.transfer.diagnostics import SAMPLES_USED
from snugfit.transfer.monitor import LayerMonitor
from snugfit.transfer.statistics import Sample
from snugfit.transfer.strategy import Change


class TrainState:
    def __init__(self, job: Job, run: Path, say: Say) -> None:
        self._strategy, self._say = job.strategy, say
        self.optimizer = make_optimizer(job)
        self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
        self.log = MetricsFile(run, LAYERS_NAME)
        self.monitor, self._said = None, 0
        self.scaler = make_scaler(job.hyperparameters.precision)
        if (every := job.options.monitor_every) != 0:
            self.monitor = LayerMonitor(
                job.model, self.optimizer, interval=every, keep=SAMPLES_USED
            )

    def set_rates(self, share: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._peak_rates, strict=True):
            group["lr"] = rate * share * self._strategy.rate_scale

    def layer_names(self) -> list[str]:
        return list(self.monitor.statistics()) if self.monitor else []

    def end_step(self, step: int) -> dict[str, Any]:
        """Returns what there is to add to the `log`."""
        line: dict[str, Any] = {}
        if self.monitor:
            if sample := self.monitor.history.get(step):
                line |= _columns(sample)
            if fresh := self.monitor.findings()[self._said :]:
                line["findings"], self._said = [*map(str, fresh)], self._said + len(fresh)
        line |= self._noted(self._strategy.step(self.optimizer, self.monitor))
        return line and {"step": step} | line

    def evaluated(self, loss: float) -> dict[str, Any]:
        """Returns what there is to add to the step's line in the `log`."""
        return self._noted(self._strategy.evaluated(loss, self.optimizer, self.monitor))

    def _noted(self, change: Change | None) -> dict[str, Any]:
        if change is None:
            return {}
        self._say(str(change))
        return {"change": {"frozen": change.frozen, "unfrozen": change.unfrozen}}

    def state_dict(self) -> dict[str, Any]:
        """The state has no tensors, so a checkpoint's record holds all of it."""
        monitor = self.monitor and self.monitor.state_dict()
        if monitor:
            monitor["figures"] = monitor["figures"].tolist()
        scaling = {"scaler": self.scaler.state_dict()} if self.scaler else {}
        return {"strategy": self._strategy.state_dict(), "monitor": monitor, **scaling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._strategy.load_state_dict(state["strategy"])
        if self.scaler:
            self.scaler.load_state_dict(state["scaler"])
        if self.monitor and (saved := state["monitor"]):
            statistics = torch.tensor(saved["figures"], dtype=torch.float64)
            self.monitor.load_state_dict(saved | {"figures": statistics})

    def start_at(self, step: int) -> None:
        """Sets the monitor's step, since a run that resumes may not have had a monitor."""
        if self.monitor:
            self.monitor.load_state_dict(self.monitor.state_dict() | {"steps": step})
            self._said = len(self.monitor.findings())


def _columns(sample: Sample) -> dict[str, list[float | None]]:
    """A frozen layer has no gradient and no update."""
    layers = sample.values()
    found = {
        "gradient": [None if x.is_frozen else x.avg_gradient_magnitude for x in layers],
        "update": [None if x.is_frozen else x.param_update_magnitude for x in layers],
        "variance": [x.activation_variance for x in layers],
    }
    return {
        name: [None if x is None or not math.isfinite(x) else float(f"{x:.6g}") for x in column]
        for name, column in found.items()
    }
