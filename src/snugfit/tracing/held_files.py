"""Holds back what the user's own code adds to text files, as a log of its losses is.

A file that is rewritten from its start needs no holding, since the last run's contents stay.
"""

import builtins
import io
import os
import pathlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.patching import entries_replaced
from snugfit.tracing.bytecode import is_users_file


class Held(NamedTuple):
    """What to do if the output is let out, and what to do if it is dropped."""

    release: Callable[[], object] = lambda: None
    drop: Callable[[], object] = lambda: None


class _HeldFiles(threading.local):
    held: list[Held] | None = None
    stack: ExitStack | None = None


_holding = _HeldFiles()
_open: Any = io.open
_known = weakref.WeakKeyDictionary[Any, Path]()


def note_file(file: Any) -> None:
    """Call with each open text file that a step can reach. It is held from now on."""
    if file in _known or file.closed or file.readable():
        return
    name = getattr(file, "name", None)
    if isinstance(name, str | os.PathLike) and Path(name).is_file():
        _known[file] = Path(name).absolute()
        _hold(file)


@contextmanager
def files_held(held: list[Held]) -> Iterator[None]:
    with ExitStack() as stack:
        _holding.held, _holding.stack = held, stack
        stack.callback(vars(_holding).clear)
        if io.open is _open:
            for module in (builtins, io):
                stack.enter_context(entries_replaced(vars(module), {"open": _opened}))
        for file in list(_known):
            _hold(file)
        yield


def _opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1)  # noqa: SLF001
    if caller.f_back and caller.f_globals.get("__name__", "").startswith(pathlib.__name__):
        caller = caller.f_back
    is_log = mode in ("a", "at") and not isinstance(file, int)
    if _holding.held is None or not (is_log and is_users_file(caller.f_code.co_filename)):
        return _open(file, mode, *args, **kwargs)
    is_new = not (path := Path(os.fsdecode(file)).absolute()).exists()
    opened = _open(file, mode, *args, **kwargs)
    if is_new:
        # The next run may write a header only if there is no file.
        _holding.held.append(Held(drop=partial(_remove_if_empty, path)))
    note_file(opened)
    return opened


def _hold(file: Any) -> None:
    """It takes over the buffer, since a CSV writer keeps the text file's own method."""
    if _holding.stack is None or file.closed or "write" in vars(buffer := file.buffer):
        return
    _holding.stack.callback(_let_go, file, buffer, file.write_through)
    file.reconfigure(write_through=True)
    buffer.write = partial(_write, buffer, _known[file])


def _let_go(file: Any, buffer: Any, write_through: bool) -> None:
    del buffer.write
    if not file.closed:
        file.reconfigure(write_through=write_through)


def _write(buffer: Any, path: Path, data: bytes) -> int:
    is_record = sys._getframe(1).f_globals.get("__name__") == "logging"  # noqa: SLF001
    if _holding.held is None or is_record:
        return int(type(buffer).write(buffer, data))
    _holding.held.append(Held(partial(_append, buffer, path, bytes(data))))
    return len(data)


def _append(buffer: Any, path: Path, data: bytes) -> None:
    with path.open("ab") if buffer.closed else nullcontext(buffer) as target:
        target.write(data)
        target.flush()


def _remove_if_empty(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:
        path.unlink()
