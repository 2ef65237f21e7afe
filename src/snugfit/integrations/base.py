"""What the integrations with all kinds of trainer share."""

from abc import ABC, abstractmethod
from typing import Any

from snugfit.errors import UsageError
from snugfit.planner.plan import Plan
from snugfit.step.trainer_step import TrainerStep
from snugfit.tracing.tracked_places import Inert


class Integration(Inert, ABC):
    """`trainer.snugfit`, once the trainer has a budget.

    Attributes:
        plan: That of the latest training step, or None before the first.
        peak_bytes: The highest peak that any training or evaluation step has had.
    """

    def __init__(self, trainer: Any, options: dict[str, Any]) -> None:
        self.plan: Plan | None = None
        self.peak_bytes, self.options, self._trainer = 0, options, trainer

    @abstractmethod
    def close(self) -> None:
        """Drops the steps, and makes the optimizer an ordinary one again."""

    def batch_generation(self) -> None:
        """Has the trainer generate by snugfit's batched generator."""
        raise UsageError("batch_generation is for TRL's GRPOTrainer. Leave it out.")

    def _note_step(self, step: Any) -> None:
        self.peak_bytes = max(self.peak_bytes, step.peak_bytes)
        if isinstance(step, TrainerStep):
            self.plan = step.last_plan
