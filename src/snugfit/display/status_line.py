"""One line that is redrawn in place: a spinner or a bar, and what is being waited for."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from tqdm import tqdm

_FRAMES, _FRAME_SECONDS = "|/-\\", 0.25


class _Bar(tqdm):  # type: ignore[type-arg]
    """It is a `tqdm`, so that the bars of downloads appear below it and not over it."""

    monitor_interval = 0


# The usual lock is one between processes, which some systems start another process to track.
_Bar.set_lock(_LOCK := threading.RLock())


class StatusLine:
    """A thread keeps it moving until it is closed, whatever the caller is doing."""

    def __init__(self, stream: TextIO, label: str) -> None:
        self._label, self._since = label, time.monotonic()
        self._share: float | None = None
        self._bar = _Bar(
            total=1, file=stream, leave=False, dynamic_ncols=stream.isatty(), bar_format=" "
        )
        self._turns, self._is_hidden, self._closing = 0, False, threading.Event()
        self._thread = threading.Thread(target=self._spin, daemon=True)
        self._thread.start()

    def show(self, label: str, share: float | None = None) -> None:
        """With the `share` of the work that is done, it has a bar."""
        if label != self._label:
            self._since = time.monotonic()
        self._label, self._share = label, share
        if share == 1:
            self._draw()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        """Surrounds other output, which must end its last line."""
        with _LOCK, suppress(OSError):
            was_hidden, self._is_hidden = self._is_hidden, True
            if not was_hidden:
                self._bar.clear()
        try:
            yield
        finally:
            self._is_hidden = was_hidden

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        with suppress(OSError):
            self._bar.close()

    def _spin(self) -> None:
        while not self._closing.wait(_FRAME_SECONDS):
            self._turns += 1
            self._draw()

    def _draw(self) -> None:
        frame, label, share = _FRAMES[self._turns % len(_FRAMES)], self._label, self._share
        waited = f" {time.monotonic() - self._since:.0f} s" if share is None else ""
        with _LOCK, suppress(OSError, ValueError):
            if not self._is_hidden:
                self._bar.bar_format = "{desc}" if share is None else "{desc} |{bar}|"
                self._bar.desc, self._bar.n = f"{frame} {label}{waited}", min(share or 0, 1)
                self._bar.refresh()
