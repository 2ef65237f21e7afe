"""What a step on a GPU may keep in the host's memory, and what paging costs there."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass

from snugfit import system
from snugfit.devices.interface import Device
from snugfit.errors import SnugfitWarning, StorageError
from snugfit.graph import io_traffic
from snugfit.graph.costs import Cost
from snugfit.planner.search.candidates import WEAR_SECONDS_PER_BYTE
from snugfit.sizes import MIB, Limit, format_size, round_up

# Pinned pages cannot be swapped out, and the page cache needs room too.
_SHARE_OF_AVAILABLE = 0.6
# For programs, batches and the libraries that are loaded on first use.
_MARGIN_BYTES = 64 * MIB


@dataclass(frozen=True)
class HostMemory:
    """`budget` is for the resident memory of the process. With "min", little is pinned."""

    gpu: Device
    budget: Limit | None

    @property
    def _margin_bytes(self) -> int:
        return self.gpu.staging_bytes + _MARGIN_BYTES

    def room_bytes(self) -> int:
        """How much more may be pinned. Under 0 if the budget is too small as it is."""
        if self.budget is None:
            return int(system.available_bytes() * _SHARE_OF_AVAILABLE)
        return 0 if self.budget == "min" else self.budget - _held_bytes() - self._margin_bytes

    def require(self, added_bytes: int) -> None:
        """Raises `StorageError` unless so much more can be pinned."""
        if self.budget == "min" or added_bytes <= self.room_bytes():
            return
        needed_bytes = round_up(_held_bytes() + added_bytes + 2 * self._margin_bytes, MIB)
        opening = f"Only {format_size(system.available_bytes())} of host memory is available"
        if self.budget is not None:
            opening = f"A host budget of {format_size(self.budget)} is too small"
        cause = remedy = ""
        if added_bytes:
            cause = f", of which {format_size(added_bytes)} is for what the GPU has no room for"
            remedy = ", or a larger budget on the GPU"
        raise StorageError(
            f"{opening}: this job needs {format_size(needed_bytes)}{cause}. "
            f"Try a host budget of {needed_bytes // MIB}MiB{remedy}."
        )

    def check(self) -> None:
        """Warns, after a step, if the process is over its host budget."""
        if isinstance(self.budget, int) and (held_bytes := _held_bytes()) > self.budget:
            warnings.warn(
                f"The process holds {format_size(held_bytes)} of host memory, over the host budget "
                f"of {format_size(self.budget)}.",
                SnugfitWarning,
                stacklevel=4,
            )

    def rates(self, pageable_bytes: int, disk_seconds_per_byte: float) -> dict[Hashable, Cost]:
        """Every byte crosses the bus, and those that there is no room to pin reach the disk."""
        share = min(max(1 - self.room_bytes() / max(pageable_bytes, 1), 0), 1)
        bus = self.gpu.bus_seconds_per_byte
        return {
            io_traffic.READ_RATE: Cost(bus + share * disk_seconds_per_byte),
            io_traffic.WRITE_RATE: Cost(bus + share * io_traffic.WRITE_SECONDS),
            io_traffic.WEAR_RATE: Cost(share * WEAR_SECONDS_PER_BYTE),
        }


def _held_bytes() -> int:
    return system.resident_bytes() + system.children_bytes()
