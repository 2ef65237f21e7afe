"""Apple's GPU. Its memory is the host's, so a budget counts the whole process.

A tensor's address there names a Metal buffer, and no other address inside that means anything. So a
step has no arena, and allocates each buffer as its plan says. Paging is to the disk alone.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch

from snugfit import private_torch, system
from snugfit.devices import cpu_heap
from snugfit.devices.caching_allocator import taken_in_segments
from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device, Mover
from snugfit.devices.raw_bytes import as_bytes, bytes_of
from snugfit.errors import UsageError
from snugfit.graph.values import Tier
from snugfit.sizes import MIB

_UNTESTED = "Apple's GPU is untested: it has run only on a stand-in."
_STAGING_BYTES, _SMALL_HEAP_BYTES, _SHARED_HEAP_BYTES = 8 * MIB, 8 * MIB, 32 * MIB


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
    """PyTorch has one kernel for this and one for its gradients, which no pass can tile or page."""
    if weight.dim() != 2:
        return torch.nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, input.shape[-1])
    found = rows.mm(weight.T) if bias is None else torch.addmm(bias, rows, weight.T)
    return found.view(*input.shape[:-1], len(weight))


class MpsDevice(Device):
    name, place, tier = "Apple's GPU", torch.device("mps", 0), Tier.DEVICE
    granule_bytes, scratch_copies, collectives = _SHARED_HEAP_BYTES, 3, None
    is_default = has_arena = False
    shares_host_memory, widest_type = True, "float32"

    def __init__(self) -> None:
        # Only under memory pressure does PyTorch stop putting tensors of 10 MiB in heaps of 1 GiB.
        # It reads this before its first allocation.
        os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "0.000001")
        self.generators = (torch.default_generator, private_torch.mps_generator())
        self._staging = torch.zeros(_STAGING_BYTES, dtype=torch.uint8, device="cpu")
        self.trim()

    @classmethod
    def at(cls, index: int | None) -> Device:
        return _device()

    @classmethod
    def select(cls, index: int | None) -> Device:
        if not cls.is_available():
            raise UsageError(
                f"--device mps: PyTorch {torch.__version__} finds no Apple GPU. It needs a Mac "
                "with Apple silicon, and macOS 14 or later. Use --device cpu."
            )
        if index:
            raise UsageError(f"There is no mps:{index}, for a Mac has one GPU. Use --device mps.")
        return _device()

    @classmethod
    def is_available(cls) -> bool:
        return torch.backends.mps.is_available()

    @classmethod
    def rng_states(cls) -> list[torch.Tensor]:
        return [_device().generators[1].get_state()] if _device.cache_info().currsize else []

    @classmethod
    def set_rng_states(cls, states: list[torch.Tensor]) -> None:
        if states and cls.is_available():
            _device().generators[1].set_state(states[0])

    def conditions(self) -> dict[str, str]:
        return {"the GPU": f"that of the {system.cpu_name()}"}

    def caveats(self) -> list[str]:
        return [*CPU.caveats(), _UNTESTED]

    def held_bytes(self) -> int:
        """A new buffer may join the resident memory only once the GPU has come to use it."""
        expected_bytes = self._host_bytes + torch.mps.driver_allocated_memory()
        return max(system.resident_bytes(), expected_bytes)

    def high_water_bytes(self) -> int:
        return system.high_water_bytes()

    def children_bytes(self, about_to_write_bytes: int = 0) -> int:
        return system.children_bytes(about_to_write_bytes)

    def available_bytes(self) -> int:
        room_bytes = torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
        return max(min(system.available_bytes(), room_bytes), 0)

    def taken_bytes(self, nbytes: int) -> int:
        return taken_in_segments(nbytes, _SMALL_HEAP_BYTES, _SHARED_HEAP_BYTES)

    def trim(self) -> None:
        self.synchronize()
        torch.mps.empty_cache()
        cpu_heap.trim()
        self._host_bytes = system.resident_bytes() - torch.mps.driver_allocated_memory()

    def upload(self, read: Mover, out: torch.Tensor) -> None:
        for offset, part, buffer in self._staged(out):
            read(offset, bytes_of(buffer))
            part.copy_(buffer)

    def download(self, write: Mover, source: torch.Tensor) -> None:
        for offset, part, buffer in self._staged(source):
            write(offset, bytes_of(buffer.copy_(part)))

    def decomposed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return _linear if function is torch.nn.functional.linear else function

    @property
    def is_fast_in_bfloat16(self) -> bool:
        """The M1 only emulates it, and no chip has been timed."""
        return False

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def _staged(self, tensor: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        whole = as_bytes(tensor)
        for offset in range(0, len(whole), _STAGING_BYTES):
            part = whole[offset : offset + _STAGING_BYTES]
            yield offset, part, self._staging[: len(part)]


_device = cache(MpsDevice)
