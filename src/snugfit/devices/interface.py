"""What a step needs of the device that it computes on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch

from snugfit.graph.quantized_layout import Packing
from snugfit.graph.values import Tier

Work = Callable[[], object]
Mover = Callable[[int, memoryview], None]
"""Fills these bytes, or takes them, at an offset."""


class MemoryBlock(Protocol):
    """The memory of an arena. Unless it `can_discard`, it is freed only as a whole."""

    can_discard: bool

    def window(self, offset: int, nbytes: int) -> torch.Tensor:
        """These bytes, in a storage of their own that no kernel can resize."""

    def touch(self, start: int, stop: int) -> None: ...

    def discard(self, start: int, stop: int) -> None: ...


class PinnedMemory(Protocol):
    """Zeros in host memory, which a GPU can copy while it computes, and can address."""

    on_host: torch.Tensor
    address: int

    def on_gpu(self, offset: int, nbytes: int, owner: object) -> torch.Tensor:
        """These bytes as a tensor on the GPU, which keeps the `owner` alive."""


class GraphPool(ABC):
    """Captured runs of kernels. The pool is true while it has any.

    `generation` rises each time that its graphs are dropped. Work is captured once it has run
    `patience` times, which doubles whenever memory runs short.
    """

    name: str
    generation, patience = 0, 1

    @abstractmethod
    def replay(self, key: Hashable) -> bool:
        """Returns whether there is such a graph."""

    @abstractmethod
    def capture(self, key: Hashable, work: Work) -> None:
        """Nothing is computed. If the work raises an error, the pool must be cleared."""

    @abstractmethod
    def clear(self) -> None: ...

    def give_way(self) -> None:
        """Drops the graphs for lack of memory."""
        self.patience *= 2
        self.clear()


class Device(ABC):
    """A device's memory is what a budget counts. The defaults suit one with no special abilities.

    Attributes:
        generators: The global generators that code on this device may draw from.
        is_default: A command may take it without being asked to.
        shares_host_memory: A budget counts the whole process.
        has_arena: Tensors can lie at any address in a `block`.
        can_pin: It can address pinned host memory, and gains by paging there.
        widest_type: Its most precise type of float.
        collectives: The `torch.distributed` backend that sends this device's tensors, if any.
        granule_bytes: How much more than it is asked for the allocator may take.
        scratch_copies: The allocator may keep the freed scratch of this many kernels.
        staging_bytes: The pinned host memory through which files are read and written.
    """

    name: str
    place: torch.device
    tier: Tier
    generators: tuple[torch.Generator, ...]
    has_bfloat16 = is_default = has_arena = True
    shares_host_memory = can_pin = False
    widest_type = "float64"
    collectives: str | None = "gloo"
    granule_bytes, scratch_copies, staging_bytes = 0, 1, 0

    @classmethod
    @abstractmethod
    def at(cls, index: int | None) -> "Device":
        """The one object for the device with this index, or for the current device."""

    @classmethod
    def select(cls, index: int | None) -> "Device":
        """Makes the device that a user has named the current one, or raises `UsageError`."""
        return cls.at(index)

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def kernel_switches(cls) -> Hashable:
        """PyTorch's global switches that decide which operations it dispatches here."""
        return ()

    @classmethod
    def rng_states(cls) -> list[torch.Tensor]:
        """The generator states of all devices of this kind, for a checkpoint."""
        return []

    @classmethod
    def set_rng_states(cls, states: list[torch.Tensor]) -> None:
        return None

    @property
    def is_host(self) -> bool:
        return self.tier is Tier.HOST

    @property
    def can_page_in_place(self) -> bool:
        """Whether a paged tensor can stay one of its own, in a mapped file or in pinned memory."""
        return self.is_host or self.can_pin

    def place_of(self, tier: Tier) -> torch.device:
        """Where PyTorch takes a value of this tier to be."""
        return torch.device("cpu") if tier is Tier.HOST else self.place

    @abstractmethod
    def conditions(self) -> dict[str, str]:
        """Everything about the device that can change a result's bits, or a kernel's time."""

    def caveats(self) -> list[str]:
        """The notes that every plan for this device must have."""
        return []

    @abstractmethod
    def held_bytes(self) -> int:
        """The memory that this process holds now. It is quick enough to ask between kernels."""

    def cached_bytes(self) -> int:
        """The part of `held_bytes` that the allocator keeps only for the next kernels."""
        return 0

    @abstractmethod
    def high_water_bytes(self) -> int: ...

    def forget_peak(self) -> None:
        """Starts `high_water_bytes` afresh, if the device keeps its own record."""
        return

    def children_bytes(self, about_to_write_bytes: int = 0) -> int:
        """What child processes add to the memory that a budget counts."""
        return 0

    @abstractmethod
    def available_bytes(self) -> int: ...

    def absent_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        """How much of these addresses and lengths takes no memory until it is read."""
        return 0

    def taken_bytes(self, nbytes: int) -> int:
        """What a tensor of this size takes among many like it."""
        return nbytes

    def growth_bytes(self, work: Work) -> int | None:
        """Does the work on a trimmed allocator, and returns what it took, if that can be told."""
        self.trim()
        before = self.held_bytes()
        work()
        return max(self.held_bytes() - before, 0)

    @abstractmethod
    def trim(self) -> None:
        """Gives back the allocator's free memory."""

    def steady(self) -> AbstractContextManager[None]:
        """Inside this context, memory falls only by `trim`."""
        return nullcontext()

    def block(self, nbytes: int) -> MemoryBlock:
        """Only a device that `has_arena` is asked."""
        raise NotImplementedError

    @abstractmethod
    def upload(self, read: Mover, out: torch.Tensor) -> None:
        """Fills a contiguous tensor."""

    @abstractmethod
    def download(self, write: Mover, source: torch.Tensor) -> None: ...

    def pinned(self, nbytes: int) -> PinnedMemory:
        """Host memory to offload to. Only a device that `can_pin` is asked."""
        raise NotImplementedError

    @property
    def bus_seconds_per_byte(self) -> float:
        """The time of a copy from pinned memory to the device."""
        return 0.0

    def start_aside(self, work: Work) -> Work:
        """Starts work on a side stream, after all earlier work. Calling the result waits for it."""
        work()
        return self.synchronize

    def read_later(self, number: torch.Tensor) -> Callable[[], float]:
        """Takes the number as it is now. Only calling the result waits for it, and for no more."""
        return partial(float, number.item())

    def new_graph_pool(self) -> GraphPool | None:
        """None unless the device can capture and replay a run of kernels."""
        return None

    def try_unpacking(self, rows: torch.Tensor, packing: Packing, out: torch.Tensor) -> bool:
        """Unpacks quantized rows into `out`, if the device has a kernel of its own for that."""
        return False

    def decomposed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to trace for one of PyTorch's functions, if its own kernel would hide its parts."""
        return function

    @property
    def is_fast_in_bfloat16(self) -> bool:
        """Whether its hardware multiplies in that type."""
        return self.has_bfloat16

    def nearest_precision(self, asked: str) -> str:
        return "float16" if asked == "bfloat16" and not self.has_bfloat16 else asked

    def has_grouped_attention(self, query: torch.Tensor) -> bool:
        """Whether fused attention on this query can share keys between heads."""
        return True

    def synchronize(self) -> None:
        """Waits for all the work that has been started."""
        return

    def seconds(self, work: Work) -> float:
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    @contextmanager
    def random_state_kept(self) -> Iterator[None]:
        states = [(generator, generator.get_state()) for generator in self.generators]
        try:
            yield
        finally:
            for generator, state in states:
                generator.set_state(state)
