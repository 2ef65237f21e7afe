"""What a step needs of the device that it computes on."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from snugfit.devices.cuda_graphs import GraphPool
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


class Device(ABC):
    """Its memory is what a budget counts.

    The allocator may take `granule_bytes` more than it is asked for, and keep freed blocks of
    `scratch_copies` kernels before it uses one again. `generators` are the global ones that code on
    this device may draw from.
    """

    place: torch.device
    tier: Tier
    generators: tuple[torch.Generator, ...]
    has_bfloat16: bool
    granule_bytes: int
    scratch_copies: int

    @property
    def is_host(self) -> bool:
        return self.tier is Tier.HOST

    def place_of(self, tier: Tier) -> torch.device:
        """Where PyTorch takes a value of this tier to be."""
        return torch.device("cpu") if tier is Tier.HOST else self.place

    @abstractmethod
    def conditions(self) -> dict[str, str]:
        """All about it that can change a result's bits, or a kernel's time."""

    @abstractmethod
    def caveat(self) -> str | None:
        """What every plan must say."""

    @abstractmethod
    def held_bytes(self) -> int:
        """By this process, now. Quick enough to ask between kernels."""

    @abstractmethod
    def cached_bytes(self) -> int:
        """The part of that which the allocator is known to keep only for the next kernels."""

    @abstractmethod
    def high_water_bytes(self) -> int: ...

    @abstractmethod
    def children_bytes(self, about_to_write_bytes: int = 0) -> int: ...

    @abstractmethod
    def available_bytes(self) -> int: ...

    @abstractmethod
    def absent_bytes(self, ranges: Iterable[tuple[int, int]]) -> int:
        """How much of these addresses and lengths takes no memory until it is read."""

    @abstractmethod
    def taken_bytes(self, nbytes: int) -> int:
        """What a tensor of this size takes among many like it."""

    @abstractmethod
    def growth_bytes(self, work: Work) -> int | None:
        """Does the work on a trimmed allocator. None if its memory cannot be told."""

    @abstractmethod
    def trim(self) -> None:
        """Give back the allocator's free memory."""

    @abstractmethod
    def steady(self) -> AbstractContextManager[None]:
        """Inside, memory falls only by `trim`."""

    @abstractmethod
    def block(self, nbytes: int) -> MemoryBlock: ...

    @abstractmethod
    def upload(self, read: Mover, out: torch.Tensor) -> None:
        """Fill a contiguous tensor."""

    @abstractmethod
    def download(self, write: Mover, source: torch.Tensor) -> None: ...

    @abstractmethod
    def start_aside(self, work: Work) -> Work:
        """It follows all earlier work, and runs beside what comes before the result is called."""

    @abstractmethod
    def read_later(self, number: torch.Tensor) -> Callable[[], float]:
        """Takes the number as it is now. Only calling the result waits for it, and for no more."""

    @abstractmethod
    def new_graph_pool(self) -> GraphPool | None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    def seconds(self, work: Work) -> float:
        self.synchronize()
        start = time.perf_counter()
        work()
        self.synchronize()
        return time.perf_counter() - start

    def random_state(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self.generators]

    def set_random_state(self, states: list[torch.Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)

    @contextmanager
    def random_state_kept(self) -> Iterator[None]:
        states = self.random_state()
        try:
            yield
        finally:
            self.set_random_state(states)
