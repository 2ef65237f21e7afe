"""Places buffers in one arena so that no two that are alive together overlap.

Greedy by size (Pisarchyk and Lee, 2020): the largest first, each in the lowest gap that fits.
Quadratic in the number of buffers, with the inner loop in NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

_RETRIES = 3
# Among few buffers a gap matters more and a try costs less, so other orders are drawn at random.
_SMALL_WORK = 40_000
_TOLERATED_WASTE = 0.005


@dataclass(frozen=True, slots=True)
class Buffer:
    """A buffer that is alive from step `start` to step `end`, both included."""

    nbytes: int
    start: int
    end: int


def place(buffers: Sequence[Buffer], live_bytes: int = 0) -> list[int]:
    """Each buffer's offset. The search stops near `live_bytes`, the most that is alive at once."""
    table = np.array([(b.nbytes, b.start, b.end) for b in buffers], dtype=np.int64).reshape(-1, 3)
    sizes, starts, ends = table.T
    order = np.lexsort((starts, starts - ends, -sizes))
    best = offsets = _first_fit(sizes, starts, ends, order)
    generator = np.random.default_rng(0)
    for attempt in range(max(_RETRIES, _SMALL_WORK // (len(buffers) + 8) ** 2)):
        if (best + sizes).max(initial=0) <= live_bytes * (1 + _TOLERATED_WASTE):
            break
        if attempt == 0:
            # The longest lifetimes go first, as on a stack.
            order = np.lexsort((starts, -sizes * np.sqrt(ends - starts + 1)))
        elif attempt >= _RETRIES and attempt % 2:
            order = np.argsort(-sizes * (ends - starts + 1) * generator.lognormal(size=len(sizes)))
        else:
            # The buffers that reached past `live_bytes` go first next time.
            order = order[np.argsort((offsets + sizes)[order] <= live_bytes, kind="stable")]
        offsets = _first_fit(sizes, starts, ends, order)
        if (offsets + sizes).max() < (best + sizes).max():
            best = offsets
    return [int(offset) for offset in best]


def place_apart(buffers: Sequence[Buffer]) -> list[int]:
    """Offsets with no reuse at all."""
    return list(accumulate((buffer.nbytes for buffer in buffers), initial=0))[:-1]


def _first_fit(
    sizes: NDArray[np.int64],
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
    order: NDArray[np.intp],
) -> NDArray[np.int64]:
    sizes, starts, ends = sizes[order], starts[order], ends[order]
    lows = np.zeros(len(order), dtype=np.int64)
    for i in range(1, len(order)):
        concurrent = np.flatnonzero((starts[:i] <= ends[i]) & (ends[:i] >= starts[i]))
        if concurrent.size and sizes[i]:
            concurrent = concurrent[lows[concurrent].argsort()]
            their_lows = lows[concurrent]
            highs = np.maximum.accumulate(their_lows + sizes[concurrent])
            if their_lows[0] < sizes[i]:
                gaps = np.flatnonzero(their_lows[1:] - highs[:-1] >= sizes[i])
                lows[i] = highs[gaps[0] if gaps.size else -1]
    offsets = np.empty_like(lows)
    offsets[order] = lows
    return offsets
