"""Gives back and measures the memory that kernels allocate, whichever allocator PyTorch has."""

import os
from functools import cache

import torch

from snugfit import private_torch, system
from snugfit.devices.interface import Work
from snugfit.sizes import MIB

_PROBE_BYTES, _LEAST_SEEN_SHARE = 6 * MIB, 0.75


@cache
def _has_mimalloc() -> bool | None:
    """PyTorch's own cannot be trimmed, so this tells it to keep nothing. None if that failed."""
    try:
        regions = [region[1:] for region in system.library_regions("c10.")]
        delay = private_torch.mimalloc_purge_delay(regions)
    except LookupError:
        return os.environ.get("MIMALLOC_PURGE_DELAY") == "0" or None
    if delay is not None:
        delay.value = 0
    return delay is not None


def problem() -> str | None:
    """Why freed memory cannot be given back, if it cannot, and what to do."""
    if _has_mimalloc() is None:
        return "PyTorch's allocator is not as expected. Set MIMALLOC_PURGE_DELAY=0"
    return system.heap_problem()


def trim() -> None:
    _has_mimalloc()
    system.trim_heap()


def growth_bytes(work: Work) -> int | None:
    """Does the work, and returns the most that it took, if that can be told."""
    if _can_measure():
        return _growth_bytes(work)
    work()
    return None


def _growth_bytes(work: Work) -> int:
    trim()
    resident, faults = system.resident_bytes(), system.page_fault_bytes()
    work()
    # Faults miss huge pages, and resident memory misses what has been given back already.
    return max(system.resident_bytes() - resident, system.page_fault_bytes() - faults)


@cache
def _can_measure() -> bool:
    """Only glibc can be told to keep what is freed. With any other, a known amount is tried."""
    if system.allocator_name() == "glibc" and _has_mimalloc() is False:
        return True
    seen_bytes = min(
        _growth_bytes(lambda: torch.ones(_PROBE_BYTES, dtype=torch.uint8, device="cpu"))
        for _ in range(2)
    )
    return seen_bytes >= _LEAST_SEEN_SHARE * _PROBE_BYTES
