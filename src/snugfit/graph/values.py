"""Values, and the views through which operations see them.

A value is one version of one storage. Writing in place makes a new value, and reshaping makes
only a new view, so aliasing needs no analysis: two tensors alias when they name the same value.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum

from snugfit.graph.quantized_layout import Packing

ITEM_BYTES = {
    **dict.fromkeys(["bool", "uint8", "int8", "float8_e4m3fn", "float8_e5m2"], 1),
    **dict.fromkeys(["float16", "bfloat16", "int16", "uint16"], 2),
    **dict.fromkeys(["float32", "int32", "uint32"], 4),
    **dict.fromkeys(["float64", "int64", "uint64", "complex64"], 8),
    "complex128": 16,
}


class Tier(Enum):
    """The kind of memory that holds a value. A GPU's graph may have some values on the CPU too."""

    HOST = "host"
    DEVICE = "device"
    PINNED = "pinned"
    FILE = "file"

    @property
    def is_paged(self) -> bool:
        return self in (Tier.PINNED, Tier.FILE)

    @property
    def grain(self) -> int:
        """The factor on the size of a piece of work, since a call to a GPU does more."""
        return 16 if self is Tier.DEVICE else 1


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
    """One version of a storage. Unless it is temporary, the caller's object at `slot` holds it.

    `tile` numbers the stretch of a long sequence that it is for, if it is for only one. A file
    that is decoded as it is read stores only a `density` of a byte for each.
    """

    nbytes: int
    role: Role = Role.TEMPORARY
    tier: Tier = Tier.HOST
    slot: int = -1
    name: str = ""
    tile: int | None = None
    density: float = 1.0

    @property
    def stored_bytes(self) -> int:
        return self.nbytes if self.density == 1 else int(self.nbytes * self.density)

    @property
    def temporary(self) -> bool:
        return self.role is Role.TEMPORARY


@dataclass(frozen=True, slots=True)
class View:
    """A strided window on a value. Strides and the offset count elements.

    With a `packing`, the view is a matrix of bytes, a row for each row of a quantized weight.
    """

    value: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    conjugated: bool = False
    negated: bool = False
    packing: Packing | None = None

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
        """The bytes from the start of the value to the end of the view's last element."""
        if not self.numel:
            return 0
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return (self.offset + last + 1) * ITEM_BYTES[self.dtype]

    @property
    def layout(self) -> tuple[object, ...]:
        """A key that is equal for two views that put each element at the same byte."""
        steps = tuple(s if n > 1 else 0 for n, s in zip(self.shape, self.strides, strict=True))
        flags = (self.conjugated, self.negated)
        return (ITEM_BYTES[self.dtype], self.shape, steps, self.offset, flags)

    @property
    def is_contiguous(self) -> bool:
        return self.layout[2] == View.contiguous(self.value, self.dtype, self.shape).layout[2]

    @property
    def is_channels_last(self) -> bool:
        """Whether the view is a dense batch of images, with each pixel's channels side by side."""
        if len(self.shape) != 4 or self.is_contiguous:
            return False
        shape, strides = ((a, c, d, b) for a, b, c, d in (self.shape, self.strides))
        return View(self.value, self.dtype, shape, strides, self.offset).is_contiguous

    def on(self, value: int) -> "View":
        """The same window on another value."""
        flags = (self.conjugated, self.negated, self.packing)
        return View(value, self.dtype, self.shape, self.strides, self.offset, *flags)

    @property
    def decoded_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.packing.columns) if self.packing else self.shape

    def stretch(self, start: int, shape: tuple[int, ...]) -> "View | None":
        """The part of a stored weight that decodes to `shape`. None if it cuts a quantized row."""
        if self.packing is None:
            return replace(View.contiguous(self.value, self.dtype, shape), offset=start)
        columns, row_bytes = self.packing.columns, self.packing.row_bytes
        if start % columns or math.prod(shape) % columns or shape[1:] not in ((), (columns,)):
            return None
        rows = math.prod(shape) // columns
        return replace(self, shape=(rows, row_bytes), offset=start // columns * row_bytes)

    def transposed(self) -> "View":
        return View(self.value, self.dtype, self.shape[::-1], self.strides[::-1], self.offset)
