"""The cost of an operation: measured and passed in as data, or else estimated from its shapes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from snugfit.graph.operations import UPDATE, Operation
from snugfit.graph.values import ITEM_BYTES, Tier, View
from snugfit.sizes import MIB

PLAIN_KERNEL = "plain"

PIECE_BYTES = MIB
"""The bytes that go through the heap at a time, to or from a file. They fit in the CPU's cache."""
UNPACKING_BYTES = 4 * MIB
"""The size of a piece when unpacking a quantized weight, which takes some twenty calls a piece."""


class _Speed(NamedTuple):
    """How much of each kind of work a device does in a second."""

    flops: float
    nbytes: float
    draws: float
    unpacked: float


# A middling two-core CPU, and a middling GPU. Only the ratios matter to the planner.
_SPEEDS = {
    Tier.HOST: _Speed(1.5e11, 2.5e10, 1e8, 1.2e9),
    Tier.DEVICE: _Speed(3e13, 5e11, 5e10, 2e10),
}
_CALL_SECONDS = 5e-6
# The CPU's time for one update, most of which a GPU's computation hides.
_UPDATE_SECONDS = {Tier.HOST: 1.5e-4, Tier.DEVICE: 1e-5}


@dataclass(frozen=True, slots=True)
class Cost:
    """The cost of one run of an operation by `kernel`, which allocates `scratch_bytes` for itself.

    `relaid` means that a result came in another layout than the graph's, so later kernels may sum
    in another order than in eager PyTorch. `guessed` means that the cost could not be measured.
    """

    seconds: float
    scratch_bytes: int = 0
    kernel: str = PLAIN_KERNEL
    relaid: bool = False
    guessed: bool = False


Costs = Mapping[Hashable, Cost]
"""Costs by `Operation.signature()`."""


def arithmetic(operation: Operation) -> int:
    """The floating-point operations in matrix products; 0 for any other operation."""
    flops = operation.facts.flops
    return int(flops(operation)) if flops else 0


def estimate(operation: Operation, tier: Tier = Tier.HOST, more_flops: int = 0) -> Cost:
    """A cost from shapes alone, the same on every machine."""
    facts = operation.facts
    if facts.free:
        return Cost(0.0)
    if facts.fetches:
        return conversion(operation.args[0], operation.output, operation.output.numel, tier)
    speed = _SPEEDS[tier]
    views = operation.views()
    moved_bytes = sum(view.nbytes for view in views) * (2 if operation.name == UPDATE else 1)
    seconds = (arithmetic(operation) + more_flops) / speed.flops + moved_bytes / speed.nbytes
    if operation.name == UPDATE:
        seconds += _UPDATE_SECONDS[tier]
    if operation.random:
        draws = max((view.numel for view in views), default=0)
        seconds += draws * facts.draws / speed.draws
    return Cost(_CALL_SECONDS + seconds)


def conversion(stored: View, result: View, count: int, tier: Tier) -> Cost:
    """The cost of decoding `count` stored numbers, without the time to read them from a file."""
    if stored.packing:
        scratch_bytes = min(UNPACKING_BYTES * tier.grain, max(UNPACKING_BYTES, 16 * int(count)))
        return Cost(_CALL_SECONDS + count / _SPEEDS[tier].unpacked, scratch_bytes)
    if stored.dtype == result.dtype:
        return Cost(_CALL_SECONDS)
    moved_bytes = count * (ITEM_BYTES[stored.dtype] + ITEM_BYTES[result.dtype])
    scratch_bytes = min(PIECE_BYTES * tier.grain, max(PIECE_BYTES, int(moved_bytes)))
    return Cost(_CALL_SECONDS + moved_bytes / _SPEEDS[tier].nbytes, scratch_bytes)
