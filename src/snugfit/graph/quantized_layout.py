"""The byte layout of a quantized weight, which docs/reference/formats.md describes."""

from dataclasses import dataclass

from snugfit.errors import UsageError

PLANES = {2: (2,), 3: (2, 1), 4: (4,), 6: (4, 2), 8: (8,)}
"""For each supported number of bits, the widths that a code is cut into, low bits first."""


def check_bits(bits: object, name: str = "bits") -> None:
    if type(bits) is not int or bits not in PLANES:
        raise UsageError(f"{name} must be 2, 3, 4, 6 or 8, not {bits!r}.")


@dataclass(frozen=True, slots=True)
class Packing:
    """Each row of `columns` numbers has its own bytes, so any rows can be unpacked alone.

    A row's last group may be shorter than `group_size`.
    """

    bits: int
    columns: int
    group_size: int
    symmetric: bool

    @property
    def groups(self) -> int:
        return -(-self.columns // self.group_size)

    @property
    def code_bytes(self) -> int:
        return sum(-(-self.columns * width // 8) for width in PLANES[self.bits])

    @property
    def row_bytes(self) -> int:
        """The codes, each group's scale and zero point, and the scales' exponent."""
        return self.code_bytes + self.groups * (1 if self.symmetric else 2) + 1

    def __str__(self) -> str:
        groups = "by row" if self.groups == 1 else f"in groups of {self.group_size}"
        return f"{self.bits} bits {groups}{', symmetric' if self.symmetric else ''}"
