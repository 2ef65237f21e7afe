"""A GPU, whose memory is what PyTorch's allocator has reserved on it."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from functools import cache, cached_property
from typing import Any

import torch

from snugfit import system
from snugfit.devices import cuda_unpack
from snugfit.devices.caching_allocator import OWN_SEGMENT_BYTES, taken_in_segments
from snugfit.devices.cuda_graphs import CudaGraphPool
from snugfit.devices.interface import Device, Mover, PinnedMemory, Work
from snugfit.devices.raw_bytes import as_bytes, bytes_of, part_of
from snugfit.errors import StorageError, UsageError
from snugfit.graph.quantized_layout import Packing
from snugfit.graph.values import Tier
from snugfit.sizes import MIB, format_size, round_up

_UNTESTED = "The GPU path is untested: it has run only on a simulated GPU."

_BUFFERS = 4
_SMALL_SEGMENT_BYTES, _SHARED_SEGMENT_BYTES = 2 * MIB, 20 * MIB
_PORTABLE_AND_MAPPED = 3
_FIRST_WITH_BFLOAT16 = 8
_PROBE_BYTES, _PROBES = 8 * MIB, 4


class _Allocation:
    can_discard = False

    def __init__(self, nbytes: int, place: torch.device) -> None:
        # In a segment of its own, which can be given back.
        self._memory = torch.empty(max(nbytes, OWN_SEGMENT_BYTES), dtype=torch.uint8, device=place)

    def window(self, offset: int, nbytes: int) -> torch.Tensor:
        return part_of(self._memory, offset, nbytes)

    def touch(self, start: int, stop: int) -> None:
        """The whole block is in memory from the start."""

    def discard(self, start: int, stop: int) -> None:
        """The block is freed only as a whole."""


class _Registered:
    """PyTorch's own pinned tensors are rounded up to a power of two, and are never given back."""

    def __init__(self, place: torch.device, nbytes: int) -> None:
        pages = system.map_memory(round_up(nbytes, system.PAGE_BYTES))
        self._place, self.on_host = place, torch.frombuffer(pages, dtype=torch.uint8)
        self.address = self.on_host.data_ptr()
        with torch.cuda.device(place):
            code = torch.cuda.cudart().cudaHostRegister(
                self.address, len(pages), _PORTABLE_AND_MAPPED
            )
        if int(code):
            raise StorageError(
                f"Cannot pin {format_size(nbytes)} of host memory (CUDA error {int(code)}). Give a "
                "smaller host budget, so that more is paged to disk."
            )
        weakref.finalize(self, _unpin, os.getpid(), place, self.address, pages).atexit = False

    def on_gpu(self, offset: int, nbytes: int, owner: object) -> torch.Tensor:
        found = _Array(self.address + offset, nbytes, (self, owner))
        return torch.as_tensor(found, dtype=torch.uint8, device=self._place)


class _Array:
    def __init__(self, address: int, nbytes: int, owners: object) -> None:
        self._owners = owners
        layout = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False)}
        self.__cuda_array_interface__ = layout | {"version": 2}


def _unpin(process: int, place: torch.device, address: int, _pages: system.Pages) -> None:
    if os.getpid() == process:
        torch.cuda.synchronize(place)
        torch.cuda.cudart().cudaHostUnregister(address)


class CudaDevice(Device):
    tier, granule_bytes, scratch_copies = Tier.DEVICE, _SHARED_SEGMENT_BYTES, 3
    collectives, can_pin, staging_bytes = "nccl", True, 64 * MIB

    def __init__(self, index: int) -> None:
        torch.cuda.init()
        self.place, self.name = torch.device("cuda", index), torch.cuda.get_device_name(index)
        self.generators = (torch.default_generator, torch.cuda.default_generators[index])
        self.has_bfloat16 = torch.cuda.get_device_capability(index)[0] >= _FIRST_WITH_BFLOAT16

    @classmethod
    def at(cls, index: int | None) -> Device:
        return _device(torch.cuda.current_device() if index is None else index)

    @classmethod
    def select(cls, index: int | None) -> Device:
        """By default, each of torchrun's workers on a machine has its own GPU."""
        if not cls.is_available():
            is_built = torch.backends.cuda.is_built()
            cause = "finds no GPU" if is_built else "was built without CUDA"
            raise UsageError(
                f"--device cuda{'' if index is None else f':{index}'}: PyTorch {torch.__version__} "
                f"{cause}. {'Check nvidia-smi' if is_built else 'Install another build'}, or use "
                "--device cpu."
            )
        remedy = "Start one worker for each GPU" if index is None else "Name one of those"
        index = int(os.environ.get("LOCAL_RANK", 0)) if index is None else index
        if index >= (count := torch.cuda.device_count()):
            raise UsageError(
                f"There is no cuda:{index}: this machine has "
                f"{', '.join(f'cuda:{i}' for i in range(count))}. {remedy}, or use --device cpu."
            )
        torch.cuda.set_device(index)
        return _device(index)

    @classmethod
    def is_available(cls) -> bool:
        return torch.cuda.is_available()

    @classmethod
    def kernel_switches(cls) -> Hashable:
        cuda = torch.backends.cuda
        attention = (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled())
        return torch.backends.cudnn.enabled, cuda.cudnn_sdp_enabled(), *attention

    @classmethod
    def rng_states(cls) -> list[torch.Tensor]:
        return torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    @classmethod
    def set_rng_states(cls, states: list[torch.Tensor]) -> None:
        torch.cuda.set_rng_state_all(states[: torch.cuda.device_count()])

    def conditions(self) -> dict[str, str]:
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:
            # PyTorch refuses to say, once both its older and its newer switches have been used.
            precision = "mixed"
        return {"the GPU": self.name, "the precision of its products": precision}

    def caveats(self) -> list[str]:
        failure = cuda_unpack.obstacle()
        slower = f"Quantized weights are unpacked by slower kernels, for NVRTC failed: {failure}."
        return [slower, _UNTESTED] if failure else [_UNTESTED]

    def held_bytes(self) -> int:
        return int(self._statistics()["reserved_bytes"]["all"]["current"])

    def cached_bytes(self) -> int:
        """Only segments that are wholly free count."""
        found, names = self._statistics(), ("reserved", "active", "inactive_split")
        reserved, active, gaps = (int(found[f"{name}_bytes"]["all"]["current"]) for name in names)
        return reserved - active - gaps

    def high_water_bytes(self) -> int:
        return int(self._statistics()["reserved_bytes"]["all"]["peak"])

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.place)

    def available_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.place)[0]

    def taken_bytes(self, nbytes: int) -> int:
        return taken_in_segments(nbytes, _SMALL_SEGMENT_BYTES, _SHARED_SEGMENT_BYTES)

    def trim(self) -> None:
        torch.cuda.empty_cache()

    def block(self, nbytes: int) -> _Allocation:
        self.trim()
        return _Allocation(nbytes, self.place)

    def pinned(self, nbytes: int) -> PinnedMemory:
        return _Registered(self.place, nbytes)

    def upload(self, read: Mover, out: torch.Tensor) -> None:
        for offset, part, buffer, event in self._staged(out):
            read(offset, bytes_of(buffer))
            part.copy_(buffer, non_blocking=True)
            event.record(torch.cuda.current_stream(self.place))

    def download(self, write: Mover, source: torch.Tensor) -> None:
        for offset, part, buffer, _ in self._staged(source):
            write(offset, bytes_of(buffer.copy_(part)))

    def start_aside(self, work: Work) -> Work:
        main, side = torch.cuda.current_stream(self.place), self._side_stream
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                work()
        except BaseException:
            main.wait_stream(side)
            raise
        done = side.record_event()
        return lambda: main.wait_event(done)

    def read_later(self, number: torch.Tensor) -> Callable[[], float]:
        if number.is_cpu:
            return super().read_later(number)
        copy = self._mailbox.on_host[: number.nbytes].view(number.dtype)
        copy.copy_(number.reshape(1), non_blocking=True)
        arrival = torch.cuda.current_stream(self.place).record_event()

        def read() -> float:
            arrival.synchronize()
            return copy.item()

        return read

    def new_graph_pool(self) -> CudaGraphPool:
        return CudaGraphPool(self.place)

    def try_unpacking(self, rows: torch.Tensor, packing: Packing, out: torch.Tensor) -> bool:
        return cuda_unpack.try_unpacking(rows, packing, out)

    def has_grouped_attention(self, query: torch.Tensor) -> bool:
        """CUDA has it only in 16-bit types, and only from Ampere on."""
        is_narrow = torch.is_autocast_enabled("cuda") or query.element_size() == 2
        return is_narrow and self.has_bfloat16

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.place)

    def _statistics(self) -> dict[str, Any]:
        """`memory_reserved` would flatten and sort them all, which takes five times as long."""
        return torch.cuda.memory_stats_as_nested_dict(self.place)

    @cached_property
    def _mailbox(self) -> PinnedMemory:
        return self.pinned(system.PAGE_BYTES)

    @cached_property
    def bus_seconds_per_byte(self) -> float:
        out = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=self.place)
        pinned = self.pinned(_PROBE_BYTES)

        def copy() -> None:
            for _ in range(_PROBES):
                out.copy_(pinned.on_host, non_blocking=True)

        return min(self.seconds(copy) for _ in range(3)) / (_PROBES * _PROBE_BYTES)

    @cached_property
    def _side_stream(self) -> Any:
        return torch.cuda.Stream(self.place)

    @cached_property
    def _buffers(self) -> deque[tuple[torch.Tensor, Any]]:
        """The staging buffers, each with the event after which it is free."""
        self._staging = self.pinned(self.staging_bytes)
        return deque((part, torch.cuda.Event()) for part in self._staging.on_host.chunk(_BUFFERS))

    def _staged(
        self, tensor: torch.Tensor
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor, Any]]:
        """The tensor's pieces by their offsets, each with a buffer that is free."""
        whole, count = as_bytes(tensor), self.staging_bytes // _BUFFERS
        for offset in range(0, len(whole), count):
            self._buffers.rotate()
            (buffer, event), part = self._buffers[0], whole[offset : offset + count]
            event.synchronize()
            yield offset, part, buffer[: len(part)], event


_device = cache(CudaDevice)
