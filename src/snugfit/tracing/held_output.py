"""Holds back what the user's code prints, logs or tracks, so that it comes out once for each step.

That code may run several times: in traces, in trials on made-up values, and in runs that start
again. Only the output of the last run is let out. Libraries' output is not held, since some of it
is given only once in a process.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from typing import Any

import numpy as np
import torch

from snugfit.patching import method_replaced
from snugfit.tracing.bytecode import is_users_file
from snugfit.tracing.log_file_rollback import Held, files_held
from snugfit.tracing.pytree import flatten, unflatten
from snugfit.tracing.trackers import tracker_methods


class _HeldOutput(threading.local):
    calls: list[Held] | None = None


_held = _HeldOutput()
_handle = logging.Logger.handle


class _Stream:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> Any:
        caller = sys._getframe().f_back  # noqa: SLF001
        if _held.calls is None or not (caller and is_users_file(caller.f_code.co_filename)):
            return self._stream.write(text)
        _held.calls.append(Held(partial(self._stream.write, text)))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _hold_record(logger: logging.Logger, record: logging.LogRecord) -> None:
    if _held.calls is None or not is_users_file(record.pathname):
        _handle(logger, record)
        return
    # Its arguments may be stand-ins, which have values only now.
    record.msg, record.args = record.getMessage(), ()
    _held.calls.append(Held(partial(_handle, logger, record)))


def _holding(method: Callable[..., None]) -> Callable[..., None]:
    def hold(tracker: Any, *args: Any, **kwargs: Any) -> Any:
        if _held.calls is None:
            return method(tracker, *args, **kwargs)
        tensors, structure = flatten((args, kwargs), "", lambda item, _: item)
        args, kwargs = unflatten(structure, [*map(_values_of, tensors.values())])
        return _held.calls.append(Held(partial(method, tracker, *args, **kwargs)))

    return hold


def _values_of(tensor: torch.Tensor) -> Any:
    """A stand-in has values only now."""
    return np.array(tensor.tolist()) if tensor.dim() else tensor.item()


@contextmanager
def output_held(is_wanted: bool) -> Iterator[None]:
    """What is still held comes out on exit, if it `is_wanted` or there has been an error."""
    if _held.calls is not None or sys.gettrace() is not None:
        # Someone at a debugger wants to see it at once.
        yield
        return
    _held.calls = calls = list[Held]()
    try:
        with ExitStack() as stack:
            if logging.Logger.handle is _handle:
                stack.enter_context(method_replaced(logging.Logger, "handle", _hold_record))
                for owner, name in tracker_methods():
                    stack.enter_context(method_replaced(owner, name, _holding(vars(owner)[name])))
            for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
                if stream is not None and threading.current_thread() is threading.main_thread():
                    stack.enter_context(redirect(_Stream(stream)))
            stack.enter_context(files_held(calls))
            yield
        if not is_wanted:
            drop_output()
    finally:
        _held.calls = None
        for call in calls:
            call.release()


def drop_output(kept: int = 0) -> None:
    """Call when the user's code is about to run again."""
    while _held.calls and len(_held.calls) > kept:
        _held.calls.pop().drop()


@contextmanager
def output_dropped() -> Iterator[None]:
    """Drops the output of the code inside, unless that fails."""
    kept = len(_held.calls or ())
    yield
    drop_output(kept)
