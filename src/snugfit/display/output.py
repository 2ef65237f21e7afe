"""Writes a command's text. On a terminal, it wraps between words and has a spinner below it."""

import os
import re
import stat
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, TextIO

from snugfit.data.terminal_escaping import escaped

if TYPE_CHECKING:
    from snugfit.display.status_line import StatusLine

_NARROWEST = 20
# Text with no spaces, such as Chinese, is written as it comes.
_LONGEST_WORD = 24

_status: list["StatusLine"] = []


def in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def is_watched(stream: TextIO) -> bool:
    """Whether the stream is one on which a person also sees the status line."""
    return bool(_status) and (stream.isatty() or in_notebook())


def _status_stream() -> TextIO | None:
    """What reads a pipe, such as `tee`, may write to the same terminal at any moment."""
    if in_notebook():
        return sys.stdout
    with suppress(OSError, ValueError, AttributeError):
        if not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
            return next((stream for stream in (sys.stderr, sys.stdout) if stream.isatty()), None)
    return None


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """Keeps a status line going, where there is a terminal or a notebook to show it."""
    if _status or (stream := _status_stream()) is None:
        show_status(label)
        yield
        return
    from snugfit.display.status_line import StatusLine

    _status.append(StatusLine(stream, label))
    try:
        yield
    finally:
        _status.pop().close()


def show_status(label: str, share: float | None = None) -> None:
    for line in _status:
        line.show(escaped(label), share)


def without_status() -> AbstractContextManager[None]:
    return _status[0].hidden() if _status else nullcontext()


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    show(wrapped(escaped(text, keep="\n"), stream), stream)


def say_aside(text: str) -> None:
    say(text, sys.stderr)


def show(text: str, stream: TextIO | None = None) -> None:
    """Writes lines just as they are, such as JSON or a table."""
    with without_status():
        print(text, file=stream, flush=True)


def wrapped(text: str, stream: TextIO) -> str:
    if not (width := _width_of(stream)):
        return text
    return "\n".join(_wrapped_line(line, width) for line in text.split("\n"))


def _wrapped_line(line: str, width: int) -> str:
    indent = " " * min(len(line) - len(line.lstrip()), _NARROWEST // 2)
    options = {"break_long_words": False, "break_on_hyphens": False}
    fill = textwrap.TextWrapper(width, subsequent_indent=indent, **options).fill  # type: ignore[arg-type]
    return line if len(line) <= width else fill(line)


def _width_of(stream: TextIO) -> int | None:
    with suppress(OSError, ValueError):
        if stream.isatty() and (columns := os.get_terminal_size(stream.fileno()).columns):
            return max(columns - 1, _NARROWEST)
    return None


def stream_text(pieces: Iterable[str], wraps: bool = True) -> None:
    """Writes a model's text as it comes, and ends the line. A file or a pipe gets it unchanged."""
    pieces, out = iter(pieces), sys.stdout
    # The wait for the first piece still has its spinner.
    coming: Iterable[str] = _starting_with(next(pieces, ""), pieces)
    if out.isatty():
        coming = (escaped(piece, keep="\n\t") for piece in coming)
        coming = _in_lines(coming, width) if wraps and (width := _width_of(out)) else coming
    with without_status() if out.isatty() else nullcontext():
        try:
            for piece in coming:
                print(piece, end="", flush=True)
        finally:
            print(flush=True)


def _starting_with(first: str, rest: Iterator[str]) -> Iterator[str]:
    yield first
    yield from rest


def _in_lines(pieces: Iterable[str], width: int) -> Iterator[str]:
    """Holds each word back until it is whole, and starts a new line if it would not fit."""
    held, column = "", 0

    def placed(text: str) -> str:
        nonlocal column
        word, is_over = text.lstrip(" "), 0 < column > width - len(text)
        text = f"\n{word}" if is_over and text.startswith(" ") else text
        column = len(text.rpartition("\n")[2]) + (0 if "\n" in text else column)
        return text

    for piece in pieces:
        *words, held = re.findall(r"\s*\S+|\s+", held + piece) or [""]
        if len(held) > _LONGEST_WORD:
            words, held = [*words, held], ""
        yield "".join(map(placed, words))
    yield placed(held)
