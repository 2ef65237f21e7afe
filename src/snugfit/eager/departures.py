"""What stops a step when the model does not do as its trace foresaw."""

from snugfit.errors import SnugfitError
from snugfit.tracing.refusals import Stack


class Departure(SnugfitError):
    """It comes before any weight has changed, so the step can start again. Users never see it.

    The cause lies in the last module of `stack`. It `is_branch` if another trace, down the other
    side of a branch, would serve.
    """

    def __init__(self, cause: str, stack: Stack = (), is_branch: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.stack, self.is_branch = cause, stack, is_branch
