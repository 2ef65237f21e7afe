"""The programs of fused element-wise operations, as plain data."""

import enum
from typing import NamedTuple


class Code(enum.IntEnum):
    """What an instruction computes from its registers `a` and `b`, in the order of `native.h`."""

    LOAD = 0  # The operand numbered `first`.
    STORE = 1  # a, to the operand numbered `target`.
    ROUND = 2  # a, rounded to bfloat16.
    ADD = 3  # a + b * factor
    MULTIPLY = 4
    DIVIDE = 5
    AFFINE = 6  # a * factor + offset
    EXP = 7
    SIGMOID = 8
    NORMAL = 9  # The normal distribution's cumulative function.
    RSQRT = 10
    SUM = 11  # The row's sum times the factor, in each of its places.
    SWAP = 12  # The row with its two halves exchanged.


class VectorInstruction(NamedTuple):
    code: Code
    target: int
    first: int = 0
    second: int = 0
    factor: float = 1.0
    offset: float = 0.0


class VectorProgram(NamedTuple):
    """Its operands are the operation's tensors and then its results, all of one shape.

    A result may instead have one number for each row. Every register holds float32.
    """

    instructions: tuple[VectorInstruction, ...]
    registers: int

    @property
    def is_by_rows(self) -> bool:
        return any(step.code in (Code.SUM, Code.SWAP) for step in self.instructions)
