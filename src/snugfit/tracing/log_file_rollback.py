"""Takes back what a dropped run of the user's code has added to text files, such as a log.

The writes themselves happen at once, so the code sees its files as it would in eager PyTorch. One
is taken back only while it is still the end of its file. Several workers may be adding to the same
file, so among them a write waits for the end of the step instead.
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
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.patching import entries_replaced
from snugfit.tracing.bytecode import CallSite, is_users_file, users_call_site


class Held(NamedTuple):
    """What to do if the output is let out, and what to do if it is dropped."""

    release: Callable[[], object] = lambda: None
    drop: Callable[[], object] = lambda: None


class _HeldFiles(threading.local):
    held: list[Held] | None = None
    stack: ExitStack | None = None


@dataclass(eq=False)
class _Log:
    """If a file `is_new` in a run that is dropped, and stays open, its header may never come again.

    So that run's lines stay, in doubt, until the code shows which of them it repeats.
    """

    file: Callable[[], Any]
    path: Path
    is_appended: bool
    is_new: bool = False

    @property
    def is_shared(self) -> bool:
        distributed = torch.distributed
        return self.is_appended and distributed.is_available() and distributed.is_initialized()

    def open_file(self) -> Any:
        return None if (file := self.file()) is None or file.closed else file

    def drop(self, site: CallSite, data: bytes) -> None:
        if self.is_new and self.open_file():
            _in_doubt.setdefault(self.path, []).insert(0, (site, data))
        elif not self.is_shared and (self.is_appended or self.open_file()):
            self._take_back(data)

    def end_first_run(self) -> None:
        self.is_new = False
        if self.is_shared and (lines := _in_doubt.pop(self.path, ())):
            self.append(b"".join(data for _, data in lines))

    def end_doubt(self, site: CallSite) -> None:
        """Call before a write. The lines in doubt go, from the first that has the same site."""
        lines = dropwhile(lambda line: line[0] != site, _in_doubt.pop(self.path, ()))
        if repeated := b"".join(data for _, data in lines):
            self._take_back(repeated)

    def append(self, data: bytes) -> None:
        if file := self.open_file():
            file.buffer.write(data)
            file.flush()
        else:
            with _open(self.path, "ab") as whole:
                whole.write(data)

    def remove_if_empty(self) -> None:
        if not self.open_file() and self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()

    def _take_back(self, data: bytes) -> None:
        file = self.open_file()
        with suppress(OSError), _open(self.path, "r+b") as whole:
            if file:
                file.flush()
            start = whole.seek(-len(data), os.SEEK_END)
            if whole.read() == data:
                whole.truncate(start)
                if file:
                    file.buffer.seek(0, os.SEEK_END)


_holding = _HeldFiles()
_open: Any = io.open
_known = weakref.WeakKeyDictionary[Any, _Log]()
_in_doubt: dict[Path, list[tuple[CallSite, bytes]]] = {}


def note_file(file: Any) -> None:
    """Call with each open text file that a step can reach. It is watched from now on."""
    if file in _known or file.closed or not file.writable():
        return
    name = getattr(file, "name", None)
    if isinstance(name, str | os.PathLike) and Path(name).is_file():
        _known[file] = _Log(weakref.ref(file), Path(name).absolute(), "a" in file.buffer.mode)
        _watch(_known[file])


@contextmanager
def files_held(held: list[Held]) -> Iterator[None]:
    with ExitStack() as stack:
        _holding.held, _holding.stack = held, stack
        stack.callback(vars(_holding).clear)
        for module in (builtins, io) if io.open is _open else ():
            stack.enter_context(entries_replaced(vars(module), {"open": _opened}))
        for log in list(_known.values()):
            _watch(log)
        yield


def _opened(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(1)  # noqa: SLF001
    if caller.f_back and caller.f_globals.get("__name__", "").startswith(pathlib.__name__):
        caller = caller.f_back
    is_log = "r" not in mode and "b" not in mode and not isinstance(file, int)
    if _holding.held is None or not (is_log and is_users_file(caller.f_code.co_filename)):
        return _open(file, mode, *args, **kwargs)
    existed = (path := Path(os.fsdecode(file)).absolute()).exists()
    opened = _open(file, mode, *args, **kwargs)
    if path.is_file():
        _known[opened] = log = _Log(weakref.ref(opened), path, "a" in mode, is_new=True)
        _watch(log)
        _holding.held.append(Held(log.end_first_run, log.end_first_run))
        if not existed and not log.is_shared:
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
    caller = sys._getframe(1)  # noqa: SLF001
    # A library's record may be given only once in a process.
    if _holding.held is None or caller.f_globals.get("__name__") == "logging":
        return write(data)
    log.end_doubt(site := users_call_site(caller))
    held = Held(drop=partial(log.drop, site, bytes(data)))
    if log.is_shared:
        _holding.held.append(held._replace(release=partial(log.append, bytes(data))))
        return len(data)
    _holding.held.append(held)
    return write(data)
