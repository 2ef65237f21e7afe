"""What a step is asked to do, and within which limits. It is fixed when the step is made."""

import os
from dataclasses import dataclass, field
from typing import Any

from snugfit.planner.config import MemoryOptimizationConfig
from snugfit.planner.memory_optimizer import checked_config
from snugfit.sizes import Limit, parse_size


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """`TrainStep` describes the options that users can set. These are the others:

    Attributes:
        forward_only: The step computes no gradients.
        under_trainer: Another library's trainer uses the gradients. So every trainable weight gets
            one, none is paged, and the trainer decides what a loss that is not finite means.
        has_unknown_shapes: Nobody has planned for the shapes of batch that may yet come.
        between_bytes: The memory needed between two steps, once the arena has been released.
        forecast_bytes: The step will never run, and timing its kernels may take only this much.
        has_examples_apart: No example affects another, though the graph sorts them all together.
        unobserved: A head whose output no monitor sees, so that it can skip rows with no label.
    """

    budget: Limit | None = None
    host_budget: Limit | None = None
    scratch: str | os.PathLike[str] | None = None
    config: MemoryOptimizationConfig = field(default_factory=MemoryOptimizationConfig)
    exact: bool = False
    clip_norm: float | None = None
    dynamic: bool = False
    cache_prefix: bool = False
    forward_only: bool = False
    under_trainer: bool = False
    has_unknown_shapes: bool = False
    between_bytes: int = 0
    forecast_bytes: int | None = None
    has_examples_apart: bool = False
    unobserved: object = None

    @property
    def is_minimal(self) -> bool:
        """Whether the step is to take as little memory as it can."""
        return "min" in (self.budget, self.config.limit)


def user_options(
    *, budget: int | str | None, host_budget: int | str | None, config: object, **others: Any
) -> StepOptions:
    """Checks and parses the arguments of a public class."""
    return StepOptions(
        config=checked_config(config),
        budget=None if budget is None else parse_size(budget),
        host_budget=None if host_budget is None else parse_size(host_budget),
        has_unknown_shapes=others.get("dynamic", False),
        **others,
    )
