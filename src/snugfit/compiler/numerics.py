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


def digest(item: object) -> str:
    return hashlib.sha256(repr(item).encode()).hexdigest()[:32]


@dataclass
class Numerics:
    """They hold under `conditions`. The tables are by the digest of an operation or of a batch.

    `shapes`, `lone`, `tops` and `obstacles` are those of `shape_buckets`.
    Plans made before `generation` last rose may not follow them. `notice` says why restored
    choices could not be kept.
    """

    conditions: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, str] = field(default_factory=dict)
    tiles: dict[str, int] = field(default_factory=dict)
    pieces: dict[str, int] = field(default_factory=dict)
    shapes: dict[str, list[list[int]]] = field(default_factory=dict)
    lone: dict[str, list[list[int]]] = field(default_factory=dict)
    tops: dict[str, list[list[int]]] = field(default_factory=dict)
    obstacles: dict[str, str] = field(default_factory=dict)
    pressed: bool = False
    generation: int = 0
    is_restored: bool = False
    notice: str | None = None

    def kernel(self, signature: Hashable) -> str | None:
        return self.kernels.get(digest(signature)) if self.kernels else None

    def require(self, conditions: Mapping[str, str]) -> None:
        """Under other conditions, everything is chosen afresh."""
        if conditions == self.conditions:
            return
        then = self.conditions and _UNSTATED | self.conditions
        changes = [
            f"{name} was {then[name]}, and is {now}"
            for name, now in {**_UNSTATED, **conditions}.items()
            if then.get(name, now) != now
        ]
        if changes:
            self.depart("; ".join(changes))
        self.conditions = dict(conditions)
        self.kernels, self.tiles, self.pieces, self.pressed = {}, {}, {}, False
        self.shapes, self.lone, self.tops, self.obstacles = {}, {}, {}, {}

    def depart(self, reason: str) -> None:
        if self.is_restored:
            self.notice = (
                f"The run agrees with an unbroken one to rounding, not bit for bit: {reason}."
            )

    def to_record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RECORDED}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Numerics":
        """A kernel that this release does not have is chosen again."""
        return cls(
            conditions={str(name): str(text) for name, text in record["conditions"].items()},
            kernels={
                key: name for key, name in record["kernels"].items() if name in registry.NAMES
            },
            tiles={key: max(int(number), 0) for key, number in record["tiles"].items()},
            pieces={key: max(int(count), 1) for key, count in record["pieces"].items()},
            shapes=_number_lists(record.get("shapes", {})),
            lone=_number_lists(record.get("lone", {})),
            tops=_number_lists(record.get("tops", {})),
            obstacles={key: str(text) for key, text in record.get("obstacles", {}).items()},
            pressed=bool(record["pressed"]),
        )

    def follow(self, restored: "Numerics", is_restored: bool = True) -> None:
        """A departure from them is reported only if `is_restored`, from a checkpoint."""
        self.generation += restored.to_record() != self.to_record()
        self.is_restored, self.notice = is_restored, None
        vars(self).update(restored.to_record())


_RECORDED = (
    *("conditions", "kernels", "tiles", "pieces", "pressed"),
    *("shapes", "lone", "tops", "obstacles"),
)


def _number_lists(table: Mapping[str, Any]) -> dict[str, list[list[int]]]:
    return {key: [[*map(int, numbers)] for numbers in lists] for key, lists in table.items()}
