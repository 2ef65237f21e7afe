"""What stops a step when the model does not do as its trace foresaw."""

import torch

from snugfit.errors import SnugfitError
from snugfit.kernels.calls import Mispredicted
from snugfit.tracing.graph_breaks import Stack


class GuardFailure(SnugfitError):
    """It comes before any weight has changed, so the step can start again. Users never see it.

    The cause lies in the last module of `stack`. It `is_branch` if another trace, down the other
    side of a branch, would serve.
    """

    def __init__(self, cause: str, stack: Stack = (), is_branch: bool = False) -> None:
        super().__init__(cause)
        self.cause, self.stack, self.is_branch = cause, stack, is_branch


def failure_for(error: Mispredicted, model: torch.nn.Module) -> GuardFailure:
    """In the module that called the kernel, or else in the step as a whole."""
    modules, names = dict(model.named_modules()), error.source.split(".")
    if not error.source or error.source not in modules:
        return GuardFailure(error.cause)
    paths = (".".join(names[:depth]) for depth in range(len(names) + 1))
    return GuardFailure(error.cause, tuple(modules[path] for path in paths if path in modules))
