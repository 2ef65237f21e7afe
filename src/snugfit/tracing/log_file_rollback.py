"""Takes back what a dropped run of the user's code has added to text files, such as a log.

The writes themselves happen at once, so the code sees its files as it would in eager PyTorch. One
is taken back only while it is still the end of its file, and never among several workers, who may
be adding to the same file.
"""

import builtins
import io
import os
import pathlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.patching import entries_replaced
from snugfit.tracing.bytecode import is_users_file


class Held(NamedTuple):
    """What to do if the output is let out, and what to do if it is dropped."""

    release: Callable[[], object] = lambda: None
    drop: Callable[[], object] = lambda: None


class _HeldFiles(threading.local):
    held: list[Held] | None = None
    stack: ExitStack | None = None


class _Log(NamedTuple):
    """If a file that `is_new` in this step stays open, its first lines may never come again."""

    file: Callable[[], Any]
    path: Path
    is_new: bool = False

    def open_file(self) -> Any:
        return None if (file := self.file()) is None or file.closed else file

    def take_back(self, data: bytes) -> None:
        if (file := self.open_file()) and self.is_new:
            return
        with suppress(OSError), _open(self.path, "r+b") as whole:
            if file:
                file.flush()
            start = whole.seek(-len(data), os.SEEK_END)
            if whole.read() == data:
                whole.truncate(start)
                if file:
                    file.seek(0, os.SEEK_END)

    def remove_if_empty(self) -> None:
        if not self.open_file() and self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()


_holding = _HeldFiles()
_open: Any = io.open
_known = weakref.WeakKeyDictionary[Any, Path]()


def note_file(file: Any) -> None:
    """Call with each open text file that a step can reach. It is watched from now on."""
    if file in _known or file.closed or not file.writable():
        return
    name = getattr(file, "name", None)
    if isinstance(name, str | os.PathLike) and Path(name).is_file():
        _known[file] = Path(name).absolute()
        _watch(_Log(weakref.ref(file), _known[file]))


@contextmanager
def files_held(held: list[Held]) -> Iterator[None]:
    with ExitStack() as stack:
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            _holding.held, _holding.stack = held, stack
            stack.callback(vars(_holding).clear)
            for module in (builtins, io) if io.open is _open else ():
                stack.enter_context(entries_replaced(vars(module), {"open": _opened}))
            for file, path in list(_known.items()):
                _watch(_Log(weakref.ref(file), path))
        yield


def _opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1)  # noqa: SLF001
    if caller.f_back and caller.f_globals.get("__name__", "").startswith(pathlib.__name__):
        caller = caller.f_back
    is_log = "a" in mode and "b" not in mode and not isinstance(file, int)
    if _holding.held is None or not (is_log and is_users_file(caller.f_code.co_filename)):
        return _open(file, mode, *args, **kwargs)
    existed = (path := Path(os.fsdecode(file)).absolute()).exists()
    opened = _open(file, mode, *args, **kwargs)
    if path.is_file():
        _watch(log := _Log(weakref.ref(opened), path, is_new=True))
        if not existed:
            # The next run may write a header only if there is no file.
            _holding.held.append(Held(drop=log.remove_if_empty))
    return opened


def _watch(log: _Log) -> None:
    """It takes over the buffer, since a CSV writer keeps the text file's own method."""
    file = log.open_file()
    if _holding.stack is None or file is None or "write" in vars(file.buffer):
        return
    _holding.stack.callback(_let_go, log, file.write_through)
    file.reconfigure(write_through=True)
    file.buffer.write = partial(_write, file.buffer.write, log)


def _let_go(log: _Log, write_through: bool) -> None:
    if file := log.open_file():
        del file.buffer.write
        file.reconfigure(write_through=write_through)


def _write(write: Callable[[bytes], int], log: _Log, data: bytes) -> int:
    # A library's record may be given only once in a process.
    is_record = sys._getframe(1).f_globals.get("__name__") == "logging"  # noqa: SLF001
    if _holding.held is not None and not is_record:
        _holding.held.append(Held(drop=partial(log.take_back, bytes(data))))
    return write(data)
