"""The few decisions of a plan that change its rounding, kept so that a run can repeat them.

They are the kernels, the size of the tiles, the number of micro-batches, whether large weights are
taken a block at a time, and which shapes share a plan. What is recomputed or paged changes no bit,
so a step may be planned again at any time, and in any process, with whatever memory it then has.
"""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from snugfit.kernels import registry

WORKERS = "the number of workers"
# What a condition is, where it is left out.
_UNSTATED = {WORKERS: "1", "the GPU": "none"}

Shapes = dict[str, list[list[int]]]


def digest(item: object) -> str:
    return hashlib.sha256(repr(item).encode()).hexdigest()[:32]


@dataclass
class ShapeHistory:
    """For each family of batches: the shapes `seen`, those traced `alone`, the `buckets` that were
    planned, and the obstacle to sharing a trace, if any. Only `shape_buckets` changes it.
    """

    seen: Shapes = field(default_factory=dict)
    alone: Shapes = field(default_factory=dict)
    buckets: Shapes = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)


@dataclass
class Numerics:
    """The tables are by the digest of an operation or of a batch, and hold under `conditions`.

    Attributes:
        is_pressed: Memory has been short, so large weights are taken a block at a time.
        generation: Plans that were made before it last rose may not follow these decisions.
        notice: Why decisions that were restored from a checkpoint could not be kept.
    """

    conditions: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    micro_batches: dict[str, int] = field(default_factory=dict)
    shapes: ShapeHistory = field(default_factory=ShapeHistory)
    is_pressed: bool = False
    generation: int = 0
    is_restored: bool = False
    notice: str | None = None

    def kernel(self, signature: Hashable) -> str | None:
        return self.kernels.get(digest(signature)) if self.kernels else None

    def note_plan(
        self, key: str, tiles: int, kernels: Mapping[Hashable, str], is_pressed: bool
    ) -> None:
        if is_pressed and not self.is_pressed:
            self.is_pressed = True
            self.generation += bool(self.tiles)
        self.kernels |= {digest(signature): name for signature, name in kernels.items()}
        self.tiles[key] = tiles

    def note_micro_batches(self, key: str, count: int) -> None:
        if (before := self.micro_batches.get(key, count)) != count:
            self.diverge(f"a batch ran as {before} micro-batches, and now runs as {count}")
        self.micro_batches[key] = count

    def require(self, conditions: Mapping[str, str]) -> None:
        """Under other conditions, everything is decided afresh."""
        if conditions == self.conditions:
            return
        then = self.conditions and _UNSTATED | self.conditions
        changes = [
            f"{name.replace('the processor', 'the CPU')} was {then[name]}, and is {now}"
            for name, now in {**_UNSTATED, **conditions}.items()
            if then.get(name, now) != now
        ]
        if changes:
            self.diverge("; ".join(changes))
        self._adopt(Numerics(dict(conditions)))

    def diverge(self, reason: str) -> None:
        """Notes that a decision could not be repeated."""
        if self.is_restored:
            self.notice = (
                f"The run agrees with an unbroken one to rounding, not bit for bit: {reason}."
            )

    def follow(self, earlier: "Numerics", is_restored: bool = True) -> None:
        """A divergence from them is reported only if they were restored from a checkpoint."""
        self.generation += earlier.to_record() != self.to_record()
        self.is_restored, self.notice = is_restored, None
        self._adopt(earlier)

    def _adopt(self, other: "Numerics") -> None:
        for name in ("conditions", "kernels", "tiles", "micro_batches", "shapes", "is_pressed"):
            setattr(self, name, getattr(other, name))

    def to_record(self) -> dict[str, Any]:
        return {
            "conditions": self.conditions,
            "kernels": self.kernels,
            "tiles": self.tiles,
            "pieces": self.micro_batches,
            "pressed": self.is_pressed,
            "shapes": self.shapes.seen,
            "lone": self.shapes.alone,
            "tops": self.shapes.buckets,
            "obstacles": self.shapes.obstacles,
        }

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Numerics":
        """A kernel that this release does not have is chosen again."""
        seen, alone, buckets = (_shapes(record.get(key, {})) for key in ("shapes", "lone", "tops"))
        obstacles = {key: str(text) for key, text in record.get("obstacles", {}).items()}
        return cls(
            conditions={str(name): str(text) for name, text in record["conditions"].items()},
            kernels={
                key: name for key, name in record["kernels"].items() if registry.is_known(name)
            },
            tiles={key: max(int(number), 0) for key, number in record["tiles"].items()},
            micro_batches={key: max(int(count), 1) for key, count in record["pieces"].items()},
            shapes=ShapeHistory(seen, alone, buckets, obstacles),
            is_pressed=bool(record["pressed"]),
        )


def _shapes(table: Mapping[str, Any]) -> Shapes:
    return {key: [[*map(int, numbers)] for numbers in lists] for key, lists in table.items()}
