"""`set_budget`, which tells the kinds of trainer apart without importing their libraries."""

import os
import sys
import warnings
from typing import Any, TypeVar

from snugfit import system
from snugfit.compiler.options import user_options
from snugfit.errors import SnugfitWarning, UsageError
from snugfit.integrations.hugging_face import HuggingFaceIntegration
from snugfit.integrations.lightning import LightningIntegration
from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.sizes import format_size

_T = TypeVar("_T")

_INTEGRATIONS: dict[str, Any] = {
    "transformers.trainer": HuggingFaceIntegration,
    "lightning.pytorch": LightningIntegration,
    "pytorch_lightning": LightningIntegration,
}


def set_budget(
    trainer: _T,
    budget: int | str | None,
    *,
    exact: bool = False,
    config: MemoryOptimizationConfig | None = None,
    scratch: str | os.PathLike[str] | None = None,
    host_budget: int | str | None = None,
    batch_generation: bool = False,
) -> _T:
    """Make a trainer run its training and evaluation steps within `budget`, and return it.

    It takes a `transformers.Trainer` or a subclass, such as TRL's `SFTTrainer`, or Lightning's
    `Trainer`. The other arguments are those of `TrainStep`. `trainer.snugfit` then has the latest
    `plan`, and the highest `peak_bytes` of any step.

    With `batch_generation`, TRL's `GRPOTrainer` samples by snugfit's planned generator. That draws
    other random numbers than transformers' does, from the same distribution.

    Example:
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        snugfit.set_budget(trainer, "1GiB")
        trainer.train()
    """
    options: dict[str, Any] = {"budget": budget, "host_budget": host_budget, "scratch": scratch}
    options |= {"exact": exact, "config": config}
    # The steps are made later, so their arguments are checked here.
    options["budget"] = user_options(**options).budget
    for name, integration in _INTEGRATIONS.items():
        if name in sys.modules and isinstance(trainer, sys.modules[name].Trainer):
            if earlier := vars(trainer).get("snugfit"):
                earlier.close()
                earlier.options = options
            else:
                vars(trainer)["snugfit"] = integration(trainer, options)
            if batch_generation:
                vars(trainer)["snugfit"].batch_generation()
            if integration is HuggingFaceIntegration and vars(trainer)["args"].device.type == "cpu":
                _warn_of_earlier_peak(options["budget"])
            return trainer
    raise UsageError(
        f"set_budget takes a Trainer of transformers, TRL or Lightning, not a "
        f"{type(trainer).__name__}. In a loop of your own, use snugfit.TrainStep."
    )


def _warn_of_earlier_peak(budget: object) -> None:
    """A process that is still over its budget is refused at its first step instead."""
    peak_bytes = system.high_water_bytes()
    if isinstance(budget, int) and system.resident_bytes() < budget < peak_bytes:
        warnings.warn(
            f"The process peaked at {format_size(peak_bytes)} before it was given its budget of "
            f"{format_size(budget)}. If opening the model took that, open it with snugfit.load.",
            SnugfitWarning,
            stacklevel=3,
        )
