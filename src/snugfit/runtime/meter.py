"""Keeps a running step under its ceiling, and finds what its peak really was."""

from snugfit.devices.interface import Device
from snugfit.devices.processor import PROCESSOR


class Meter:
    """Used inside `Device.steady`, where memory falls only when this trims it.

    So a reading before each trim, and one at the end, miss no peak.
    """

    def __init__(self, device: Device = PROCESSOR) -> None:
        self.device, self.ceiling_bytes = device, 0
        self._peak_bytes = 0
        self._high_water_bytes = 0

    def start(self, ceiling_bytes: int) -> None:
        self.ceiling_bytes, self._peak_bytes = ceiling_bytes - self.device.granule_bytes, 0
        self._high_water_bytes = self.device.high_water_bytes()

    def read(self) -> int:
        held_bytes = self.device.held_bytes()
        self._peak_bytes = max(self._peak_bytes, held_bytes)
        return held_bytes

    def make_room(self, nbytes: int) -> None:
        """Call before anything allocates `nbytes`."""
        if self.read() + nbytes > self.ceiling_bytes:
            self.device.trim()

    def peak_bytes(self) -> int:
        """The peak since `start`. The device's own mark tells only when it is a new record."""
        self.read()
        high_water = self.device.high_water_bytes()
        return max(self._peak_bytes, high_water if high_water > self._high_water_bytes else 0)
