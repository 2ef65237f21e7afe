"""The process's peak memory since a job began, for a process that runs several."""

from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.system.interface import System


class Peaks:
    """A system records only the peak of a process's whole life.

    Until a job passes that, its own peak is the most that it has been seen to hold.
    """

    def __init__(self, system: System) -> None:
        self._system, self._earlier_bytes, self._seen_bytes = system, 0, 0

    def high_water_bytes(self) -> int:
        if (found := self._system.high_water_bytes()) > self._earlier_bytes:
            return found
        self._seen_bytes = max(self._seen_bytes, self._system.resident_bytes())
        return self._seen_bytes

    @contextmanager
    def from_now(self) -> Iterator[None]:
        self._earlier_bytes, self._seen_bytes = self._system.high_water_bytes(), 0
        try:
            yield
        finally:
            self._earlier_bytes = 0
