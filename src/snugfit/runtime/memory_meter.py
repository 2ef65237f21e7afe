"""Keeps a running step under its ceiling, and finds what its peak really was."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device, GraphPool
from snugfit.sizes import MIB

_STATES_KEPT = 256
# For a call that allocates this little, the heap is not trimmed again for what the last one left.
_SMALL_BYTES = 4 * MIB


class NoRoom(Exception):
    """Only trimming could have made room, and that was ruled out."""


class MemoryMeter:
    """Used inside `Device.steady`, where memory falls only when this trims it.

    So a reading before each trim, and one at the end, miss no peak. If trimming is not enough, the
    `graphs` give up their scratch.
    """

    def __init__(self, device: Device = CPU, graphs: GraphPool | None = None) -> None:
        self.device, self.ceiling_bytes, self._graphs = device, 0, graphs
        self._peak_bytes = self._high_water_bytes = self._trimmed_bytes = self._trims = 0
        self._may_trim, self._is_known_to_fit = True, False
        self._fitting: set[Hashable] = set()

    def start(self, ceiling_bytes: int) -> None:
        self.ceiling_bytes, self._peak_bytes = ceiling_bytes - self.device.granule_bytes, 0
        self._high_water_bytes, self._trimmed_bytes = self.device.high_water_bytes(), 0

    def read(self) -> int:
        held_bytes = self.device.held_bytes()
        self._peak_bytes = max(self._peak_bytes, held_bytes)
        return held_bytes

    def trim(self) -> None:
        self.read()
        self._trims, self._is_known_to_fit = self._trims + 1, False
        self.device.trim()

    def make_room(self, nbytes: int) -> None:
        """Call before anything allocates `nbytes`."""
        if self._is_known_to_fit or (held_bytes := self.read()) + nbytes <= self.ceiling_bytes:
            return
        if self._trimmed_bytes and held_bytes - self._trimmed_bytes <= nbytes <= _SMALL_BYTES:
            return
        if not self._may_trim:
            raise NoRoom
        self._trims += 1
        self.device.trim()
        self._trimmed_bytes = self.read() if self.device.is_host else 0
        if self._graphs and self.read() + nbytes > self.ceiling_bytes:
            self._graphs.give_way()
            self.device.trim()

    @contextmanager
    def without_trimming(self) -> Iterator[None]:
        """Inside, `make_room` raises `NoRoom` instead."""
        self._may_trim = False
        try:
            yield
        finally:
            self._may_trim = True

    @contextmanager
    def repeating(self, work: Hashable) -> Iterator[None]:
        """Surrounds `work` that always allocates alike, from a GPU's allocator.

        If it once began in the present state and needed no trimming, nothing is asked inside.
        """
        state = (work, self.ceiling_bytes, self.read(), self.device.cached_bytes())
        self._is_known_to_fit, trims = state in self._fitting, self._trims
        try:
            yield
        finally:
            self._is_known_to_fit = False
        if len(self._fitting) >= _STATES_KEPT:
            self._fitting.clear()
        if trims == self._trims:
            self._fitting.add(state)

    def peak_bytes(self) -> int:
        """The peak since `start`. The device's own mark tells only when it is a new record."""
        self.read()
        high_water = self.device.high_water_bytes()
        return max(self._peak_bytes, high_water if high_water > self._high_water_bytes else 0)
