"""Values, and the views through which operations see them.

A value is one version of one storage. Writing in place makes a new value, and reshaping makes
only a new view, so aliasing needs no analysis: two tensors alias when they name the same value.
"""

import math
from dataclasses import dataclass
from enum import Enum

ITEM_BYTES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16"], 2),
    **dict.fromkeys(["float32", "int32", "uint32"], 4),
    **dict.fromkeys(["float64", "int64", "uint64", "complex64"], 8),
    "complex128": 16,
}


class Tier(Enum):
    """The kind of memory that holds a value."""

    HOST = "host"
    DEVICE = "device"
    FILE = "file"


class Role(Enum):
    """Who owns a value. The planner places the temporary ones; the rest outlive the step."""

    TEMPORARY = "temporary"
    INPUT = "input"
    TRAINABLE = "trainable"
    FROZEN = "frozen"
    OPTIMIZER_STATE = "optimizer state"
    GRADIENT = "accumulated gradient"


@dataclass(frozen=True, slots=True)
class Value:
    """`slot` says which of the caller's objects holds a value that is not temporary."""

    nbytes: int
    role: Role = Role.TEMPORARY
    tier: Tier = Tier.HOST
    slot: int = -1
    name: str = ""

    @property
    def temporary(self) -> bool:
        return self.role is Role.TEMPORARY


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on a value. Strides and the offset count elements."""

    value: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugated: bool = False
    negated: bool = False

    @classmethod
    def contiguous(cls, value: int, dtype: str, shape: tuple[int, ...]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(value, dtype, shape, strides)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * ITEM_BYTES[self.dtype]

    @property
    def span_bytes(self) -> int:
        """From the start of the value to the end of the last element."""
        if not self.numel:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * ITEM_BYTES[self.dtype]

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for two views that put each element at the same byte."""
        steps = tuple(s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        flags = (self.conjugated, self.negated)
        return (ITEM_BYTES[self.dtype], self.shape, steps, self.offset, flags)

    @property
    def is_contiguous(self) -> bool:
        return self.layout[2] == View.contiguous(self.value, self.dtype, self.shape).layout[2]

    def on(self, value: int) -> "View":
        """The same window on another value."""
        return View(
            value, self.dtype, self.shape, self.strides, self.offset, self.conjugated, self.negated
        )

    def transposed(self) -> "View":
        return View(self.value, self.dtype, self.shape[::-1], self.strides[::-1], self.offset)
