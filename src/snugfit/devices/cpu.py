"""The CPU, whose memory is the resident memory of the process and its children."""

import atexit
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager

import torch

from snugfit import system
from snugfit.devices import cpu_heap
from snugfit.devices.interface import Device, Mover, Work
from snugfit.devices.raw_bytes import bytes_of
from snugfit.graph.values import Tier
from snugfit.sizes import HUGE_PAGE_BYTES

if torch.version.cuda:
    # As CUDA's libraries are unloaded they read 110 MiB of themselves in, even with no GPU.
    atexit.register(system.drop_library_pages)


class _Pages:
    can_discard = True

    def __init__(self, nbytes: int) -> None:
        self._memory = system.map_memory(nbytes + HUGE_PAGE_BYTES)
        address = torch.frombuffer(self._memory, dtype=torch.uint8).data_ptr()
        self._start = -address % HUGE_PAGE_BYTES

    def window(self, offset: int, nbytes: int) -> torch.Tensor:
        offset += self._start
        return torch.frombuffer(self._memory, dtype=torch.uint8, count=nbytes, offset=offset)

    def touch(self, start: int, stop: int) -> None:
        if start < stop:
            self.window(start, stop - start)[:: system.PAGE_BYTES].zero_()

    def discard(self, start: int, stop: int) -> None:
        if start < stop:
            system.discard_pages(self._memory, self._start + start, self._start + stop)


class CpuDevice(Device):
    name, place, tier = "CPU", torch.device("cpu"), Tier.HOST
    generators, shares_host_memory = (torch.default_generator,), True

    @classmethod
    def at(cls, index: int | None) -> Device:
        return CPU

    @classmethod
    def kernel_switches(cls) -> Hashable:
        return torch.backends.mkldnn.enabled

    def conditions(self) -> dict[str, str]:
        return {
            "the processor": system.cpu_name(),
            "its instruction set": torch.backends.cpu.get_cpu_capability(),
        }

    @property
    def is_fast_in_bfloat16(self) -> bool:
        features = torch.cpu.get_capabilities()
        # PyTorch can be told to use an older instruction set. On a Mac it has no oneDNN.
        is_allowed = torch.backends.cpu.get_cpu_capability() == "AVX512"
        has_own = features.get("bf16") or (features.get("avx512_bf16") and is_allowed)
        return bool(has_own and torch.backends.mkldnn.is_available())

    def caveats(self) -> list[str]:
        problem = cpu_heap.problem()
        return [f"Freed memory may count against the budget, for {problem}."] if problem else []

    def held_bytes(self) -> int:
        return system.resident_bytes()

    def high_water_bytes(self) -> int:
        return system.high_water_bytes()

    def children_bytes(self, about_to_write_bytes: int = 0) -> int:
        return system.children_bytes(about_to_write_bytes)

    def available_bytes(self) -> int:
        return system.available_bytes()

    def absent_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        return system.absent_bytes(ranges)

    def growth_bytes(self, work: Work) -> int | None:
        return cpu_heap.growth_bytes(work)

    def trim(self) -> None:
        cpu_heap.trim()

    def steady(self) -> AbstractContextManager[None]:
        return system.steady_heap()

    def block(self, nbytes: int) -> _Pages:
        return _Pages(nbytes)

    def upload(self, read: Mover, out: torch.Tensor) -> None:
        read(0, bytes_of(out))

    def download(self, write: Mover, source: torch.Tensor) -> None:
        write(0, bytes_of(source))


CPU = CpuDevice()
