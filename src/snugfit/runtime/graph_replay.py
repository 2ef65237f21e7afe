"""Captures the segments of a program as device graphs, and replays them in place of their calls."""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from snugfit.devices.interface import GraphPool
from snugfit.errors import SnugfitWarning
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.kernels.calls import Thunk, in_turn
from snugfit.runtime.memory_meter import MemoryMeter, NoRoom
from snugfit.sizes import KIB, MIB

_MOST_SHAPES = 16
# The driver keeps a graph outside the memory that PyTorch reserves.
_DRIVER_BYTES_PER_CALL, _DRIVER_MARGIN_BYTES = 32 * KIB, 128 * MIB


class Replayer:
    """`thunks` is the program's own list, which it binds again when its sizes change.

    The first run at each size makes plain calls, which load kernels and settle their choices.
    """

    def __init__(
        self, thunks: list[Thunk], segments: Sequence[range], pool: GraphPool, meter: MemoryMeter
    ) -> None:
        self._thunks, self._pool, self._meter = thunks, pool, meter
        self._segments, self._generation = segments, pool.generation
        inside = {position for segment in segments for position in segment}
        self._outside = [position for position in range(len(thunks)) if position not in inside]
        self._runs = Counter[Hashable]()
        self._graphs: dict[Hashable, dict[int, Thunk]] = {}

    def calls(self, sizes: Sizes) -> Iterable[tuple[int, Thunk]]:
        """What to call for one run, each with the position at which it starts."""
        if self._generation != self._pool.generation:
            self._generation, self._runs, self._graphs = self._pool.generation, Counter(), {}
        self._runs[shape := tuple(sizes.items())] += 1
        if shape not in self._graphs:
            if self._runs[shape] <= self._pool.patience or not self._make_room():
                return enumerate(self._thunks)
            self._graphs[shape] = {s.start: partial(self._run, object(), s) for s in self._segments}
        plain = {position: self._thunks[position] for position in self._outside}
        return sorted((plain | self._graphs[shape]).items())

    def _make_room(self) -> bool:
        """Makes room for the graphs of one more shape, and returns whether there is any."""
        if len(self._graphs) >= _MOST_SHAPES:
            return False
        # What the allocator has cached for plain calls is of no use to a graph.
        self._meter.trim()
        promised_bytes = self._meter.ceiling_bytes - self._meter.read()
        wanted_bytes = sum(map(len, self._segments)) * _DRIVER_BYTES_PER_CALL + _DRIVER_MARGIN_BYTES
        if promised_bytes + wanted_bytes <= self._meter.device.available_bytes():
            return True
        self._give_way("the GPU has too little free memory beyond the budget")
        return False

    def _run(self, key: Hashable, segment: range) -> None:
        if self._pool.replay(key):
            return
        plainly = in_turn(self._thunks[segment.start : segment.stop])
        if self._generation == self._pool.generation:
            try:
                with self._meter.without_trimming():
                    self._pool.capture(key, plainly)
            except NoRoom:
                self._give_way("the budget has no room for their scratch")
        if not self._pool.replay(key):
            plainly()

    def _give_way(self, reason: str) -> None:
        if self._pool.patience == 1:
            warnings.warn(
                f"The step runs without {self._pool.name}s, because {reason}. It may be slower.",
                SnugfitWarning,
                stacklevel=2,
            )
        self._pool.give_way()
