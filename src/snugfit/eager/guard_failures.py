"""The error that restarts a step when the model does not follow its trace."""

import torch

from snugfit.errors import SnugfitError
from snugfit.kernels.calls import Mispredicted
from snugfit.tracing.graph_breaks import Extent, Stack, Untraceable


class GuardFailure(SnugfitError):
    """Raised before any weight has changed, so that the step can start again. Users never see it.

    The cause lies in the last module of `stack`. `is_branch` means that a trace of the other side
    of a branch would serve.
    """

    def __init__(
        self, cause: str, stack: Stack = (), is_branch: bool = False, extent: Extent = Extent.MODULE
    ) -> None:
        super().__init__(cause)
        self.cause, self.stack, self.is_branch, self.extent = cause, stack, is_branch, extent

    def as_untraceable(self, may_settle: bool = False) -> Untraceable:
        causes = {self.stack: self.cause}
        return Untraceable(self.cause, causes=causes, may_settle=may_settle, extent=self.extent)


def eager_failure(stack: Stack, deed: str, has_inner_calls: bool = False) -> GuardFailure:
    """A failure of the eager module that ends `stack`, whose caller must then run eagerly too.

    If it `has_inner_calls`, those may be to blame, so they are the first to run eagerly.
    """
    if has_inner_calls:
        return GuardFailure(f"it {deed}", stack, extent=Extent.ALL_INSIDE)
    return GuardFailure(f"{type(stack[-1]).__name__} runs eagerly and {deed}", stack)


def failure_for(error: Mispredicted, model: torch.nn.Module) -> GuardFailure:
    """The failure of the module that called the kernel, or else of the step as a whole."""
    modules, names = dict(model.named_modules()), error.source.split(".")
    if not error.source or error.source not in modules:
        return GuardFailure(error.cause)
    paths = (".".join(names[:depth]) for depth in range(len(names) + 1))
    return GuardFailure(error.cause, tuple(modules[path] for path in paths if path in modules))
