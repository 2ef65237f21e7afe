"""Builds a trace's call log, and knows whether the code that is running belongs in it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch

from snugfit import private_torch
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.shadow.call_log import LoggedCall, ShadowPolicy, Site, by_position
from snugfit.tracing.shadow.templates import Encoder, Template, Unloggable
from snugfit.tracing.shadow.varying_arguments import Arguments

USE_FUNCTIONS = "Use PyTorch's functions on tensors"

_NOT_SITES = ("torch.", "snugfit.", "contextlib")

Templates = dict[int | str, Template | None]


class TraceAgain(BaseException):
    """The trace has changed its `ShadowPolicy`, and must start again."""


class LogWriter:
    """The writer of one trace, whose varying sizes are named in `symbols`.

    Attributes:
        is_listening: The running code is code that a shadow run would run too.
        is_watching: The running code is that of a sealed module, or of a sealed step.
        is_outdated: A module has been unsealed, so the log lacks its calls.
        sealed: The sealed modules that have been called.
    """

    def __init__(self, policy: ShadowPolicy, symbols: dict[str, str]) -> None:
        self.policy, self.encoder, self.calls = policy, Encoder(symbols), list[LoggedCall]()
        self.is_listening = self.is_watching = self.is_outdated = False
        self.sealed: list[torch.nn.Module] = []

    @contextmanager
    def listening(self, is_listening: bool, is_watching: bool = False) -> Iterator[None]:
        before = self.is_listening, self.is_watching
        self.is_listening, self.is_watching = is_listening, is_watching
        try:
            yield
        finally:
            self.is_listening, self.is_watching = before

    def unseal(self, modules: Sequence[torch.nn.Module]) -> None:
        self.policy.unsealed.update(map(id, modules))
        self.is_outdated = True

    def log(self, callee: Any, args: Sequence[Any], result: Any = None) -> Any:
        """Logs a call that has only positional arguments, and returns its result."""
        self.add(callee, self.arguments(by_position(args, {})), result)
        return result

    def add(self, callee: Any, arguments: Templates, result: Any, **fields: Any) -> None:
        try:
            with private_torch.without_function_modes():
                template = self.encoder.result(result)
        except Unloggable as found:
            name = getattr(getattr(callee, "__self__", callee), "__name__", callee)
            raise GraphBreak(f"it takes {found} from a tensor ({name})", USE_FUNCTIONS) from None
        self.calls.append(LoggedCall(callee, site(), arguments, template, **fields))

    def arguments(self, given: Arguments, by_identity: bool = False) -> Templates:
        try:
            return {p: self.encoder.argument(item, by_identity) for p, item in given.items()}
        except Unloggable as found:
            if found.is_tensor and self.sealed:
                # It comes from an object that a sealed module returned, such as a cache of keys.
                self.unseal(self.sealed)
                raise TraceAgain from None
            cause = f"it gives PyTorch {found}, which cannot be compared from step to step"
            raise GraphBreak(cause, "Use tensors, arrays, lists and numbers") from None

    def comparable(self, given: Arguments) -> Templates:
        """As `arguments`, with None for each that cannot be compared."""
        found: Templates = dict.fromkeys(given)
        for position, item in given.items():
            with suppress(Unloggable):
                found[position] = self.encoder.argument(item)
        return found


def site() -> Site:
    """The innermost call that is not made by PyTorch or by snugfit."""
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_SITES):
        frame = frame.f_back
    return Site(frame.f_code, frame.f_lasti, frame.f_lineno)
