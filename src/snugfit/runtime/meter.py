"""Keeps a running step under its ceiling, and finds what its peak really was."""

from snugfit import system


class Meter:
    """Used inside `system.steady_heap`, where memory falls only when this trims it.

    So a reading before each trim, and one at the end, miss no peak.
    """

    def __init__(self) -> None:
        self.ceiling_bytes = 0
        self._peak_bytes = 0
        self._high_water_bytes = 0

    def start(self, ceiling_bytes: int) -> None:
        self.ceiling_bytes, self._peak_bytes = ceiling_bytes, 0
        self._high_water_bytes = system.high_water_bytes()

    def read(self) -> int:
        resident = system.resident_bytes()
        self._peak_bytes = max(self._peak_bytes, resident)
        return resident

    def make_room(self, nbytes: int) -> None:
        """Call before anything allocates `nbytes`."""
        if self.read() + nbytes > self.ceiling_bytes:
            system.trim_heap()

    def peak_bytes(self) -> int:
        """The peak since `start`. The system's own mark tells only when it is a new record."""
        self.read()
        high_water = system.high_water_bytes()
        return max(self._peak_bytes, high_water if high_water > self._high_water_bytes else 0)
