"""Holds back Ctrl-C and other signals while half of the weights may have been updated."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NAMES = ("SIGTERM", "SIGHUP", "SIGBREAK")
TERMINATIONS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextmanager
def uninterrupted() -> Iterator[dict[int, None]]:
    """Delays signals until the context ends, and yields those that have come so far."""
    held: dict[int, None] = {}
    if threading.current_thread() is not threading.main_thread():
        yield held
        return
    # A handler that was not set from Python could not be put back.
    numbers = [n for n in (signal.SIGINT, *TERMINATIONS) if signal.getsignal(n) is not None]
    handlers = {n: signal.signal(n, lambda number, _: held.setdefault(number)) for n in numbers}
    try:
        yield held
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in held:
            signal.raise_signal(caught)
