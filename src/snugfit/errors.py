"""The errors meant for users, and the one that means a fault in snugfit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SnugfitError(Exception):
    """A problem that the user can fix. The message says what, where and how."""

    def fields(self) -> tuple[Any, ...]:
        """The arguments that make the same error again, in another process. The first is text."""
        return (str(self),)


class UsageError(SnugfitError, ValueError):
    """An argument, option or file that cannot be used."""


class StorageError(SnugfitError):
    """A weights file or a scratch file cannot be used."""


class ContractError(SnugfitError):
    """A model is not the one that a contract or a checkpoint was made for."""


class CheckpointError(SnugfitError):
    """A checkpoint, a run or an export cannot be written, or cannot be used as it is."""


class DamageError(CheckpointError):
    """Files are not as they were written. The message names the file, and gives no advice."""


class CaptureError(SnugfitError):
    """The step does something that a graph cannot repeat faithfully."""


class OptimizationError(SnugfitError):
    """No plan could be made for a graph."""


class BudgetError(OptimizationError):
    """The budget is too small. `minimum_bytes` is one that works.

    The message is the `reason`, and then the `advice` on a line of its own.
    """

    def __init__(self, reason: str, minimum_bytes: int, advice: str = "") -> None:
        super().__init__(f"{reason}\n{advice}" if advice else reason)
        self.reason, self.minimum_bytes, self.advice = reason, minimum_bytes, advice

    def fields(self) -> tuple[Any, ...]:
        return self.reason, self.minimum_bytes, self.advice

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields()


class NonFiniteError(SnugfitError):
    """The loss, or the gradient norm used for clipping, is NaN or infinite. Nothing changed.

    The message has the `finding` and its `consequence`, and then the layer of `origin` if a
    monitor has found one.
    """

    def __init__(self, finding: str, consequence: str = "", origin: str = "") -> None:
        text = f"{finding}, so {consequence}" if consequence else finding
        super().__init__(f"{text}\n{origin}" if origin else text)
        self.finding, self.consequence, self.origin = finding, consequence, origin

    def fields(self) -> tuple[Any, ...]:
        return self.finding, self.consequence, self.origin


class WorkerError(SnugfitError):
    """Workers disagree on their job, or one of them has failed or is lost."""


class SnugfitWarning(UserWarning):
    """The step went on, but not in the way that was planned or expected."""


class InvariantError(AssertionError):
    """snugfit broke one of its own rules, through no fault of the user's."""


@contextmanager
def needing(package: str, users: str) -> Iterator[None]:
    """Surrounds an import that only some work needs. `users` is a plural, such as "The charts"."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UsageError(
            f"{users} need {package}, which is not installed. Run `pip install {package}`."
        ) from None
