"""Graph breaks: the exceptions that say why a trace stops, and in which module."""

import enum
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from snugfit.errors import CaptureError

Stack = tuple[torch.nn.Module, ...]
"""The modules that are running, from the outermost in."""


class Extent(enum.Enum):
    """What is to run eagerly after a failure in a module."""

    NOTHING = "a new trace will do"
    MODULE = "the module's own code or, if that runs eagerly already, its caller's"
    ALL_INSIDE = "the module, with all that it calls"


class GraphBreak(BaseException):
    """Stops a trace. It is not an `Exception`, so that the model's own code cannot catch it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(cause)
        self.cause = cause
        self.remedy = remedy


class Interruption(BaseException):
    """Carries an `error` of snugfit's out through the user's code, which could catch that."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    @staticmethod
    @contextmanager
    def unwrapped() -> Iterator[None]:
        try:
            yield
        except Interruption as interruption:
            raise interruption.error from interruption.error.__cause__


class Untraceable(CaptureError):
    """A trace failed. `causes` has the cause in each module, or under `()` for the step as a whole.

    `may_settle` means that the cause might hold for the first step alone. `is_reversible` means
    that the step can be run as a trial and then undone.
    """

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        *,
        causes: Mapping[Stack, str] | None = None,
        place: str = "",
        line: str = "",
        may_settle: bool = False,
        is_reversible: bool = True,
        extent: Extent = Extent.MODULE,
    ) -> None:
        where = ", ".join(filter(None, (place, line)))
        lines = (f"Cannot capture the step: {cause}", where and f"  In {where}", remedy)
        super().__init__("\n".join(f"{text}." for text in lines if text))
        self.cause, self.remedy, self.line = cause, remedy, line
        self.causes = causes or {(): cause}
        self.may_settle, self.is_reversible, self.extent = may_settle, is_reversible, extent


def summary_of(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".rstrip(".: ")
