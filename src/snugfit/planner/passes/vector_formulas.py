"""Writes element-wise operations as the instructions of a vector program."""

import math
from collections.abc import Callable
from typing import Any

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.values import View
from snugfit.graph.vector_programs import Code, VectorInstruction, VectorProgram

_CUBIC, _TANH_SCALE = 0.044715, 2 * math.sqrt(2 / math.pi)
_BINARY = (Code.ADD, Code.MULTIPLY, Code.DIVIDE)


class Register:
    """A result of the `program` so far, on which arithmetic adds more instructions."""

    def __init__(self, program: list[VectorInstruction], code: Code, *args: Any, **fields: Any):
        self._program, self.number = program, len(program)
        program.append(VectorInstruction(code, self.number, *args, **fields))

    def apply(self, code: Code, other: "Register | None" = None, **fields: float) -> "Register":
        return Register(self._program, code, self.number, other.number if other else 0, **fields)

    def plus(self, other: "Register | float", factor: float = 1.0) -> "Register":
        if isinstance(other, Register):
            return self.apply(Code.ADD, other, factor=factor)
        return self.apply(Code.AFFINE, offset=other * factor)

    def affine(self, factor: float, offset: float) -> "Register":
        return self.apply(Code.AFFINE, factor=factor, offset=offset)

    def __mul__(self, other: "Register | float") -> "Register":
        if isinstance(other, Register):
            return self.apply(Code.MULTIPLY, other)
        # Adding minus zero changes no number's sign.
        return self.affine(other, -0.0)

    def __truediv__(self, other: "Register | float") -> "Register":
        return self.apply(Code.DIVIDE, other) if isinstance(other, Register) else self * (1 / other)


def _gate(x: Register) -> Register:
    """What the tanh GELU multiplies by."""
    return ((x * x).affine(_TANH_SCALE * _CUBIC, _TANH_SCALE) * x).apply(Code.SIGMOID)


def _gelu(x: Register, approximate: str = "none") -> Register:
    return x * (_gate(x) if approximate == "tanh" else x.apply(Code.NORMAL))


def _gelu_backward(gradient: Register, x: Register, approximate: str = "none") -> Register:
    if approximate == "tanh":
        gate, slope = _gate(x), (x * x).affine(3 * _TANH_SCALE * _CUBIC, _TANH_SCALE)
        return gradient * gate.plus(gate * gate.affine(-1, 1) * x * slope)
    density = (x * x * -0.5).apply(Code.EXP)
    return gradient * x.apply(Code.NORMAL).plus(x * density, 1 / math.sqrt(2 * math.pi))


def _silu_backward(gradient: Register, x: Register) -> Register:
    gate = x.apply(Code.SIGMOID)
    return gradient * gate * (x * gate.affine(-1, 1)).plus(1)


Formula = Callable[..., Register]

_POINTWISE: dict[str, Formula] = {
    ops.COPY: lambda x: x,
    **dict.fromkeys(["aten.add.Tensor", "aten.add.Scalar"], lambda x, y, alpha=1: x.plus(y, alpha)),
    **dict.fromkeys(
        ["aten.sub.Tensor", "aten.sub.Scalar"], lambda x, y, alpha=1: x.plus(y, -alpha)
    ),
    **dict.fromkeys(["aten.mul.Tensor", "aten.mul.Scalar"], lambda x, y: x * y),
    **dict.fromkeys(["aten.div.Tensor", "aten.div.Scalar"], lambda x, y: x / y),
    "aten.addcmul.default": lambda x, y, z, value=1: x.plus(y * z, value),
    "aten.neg.default": lambda x: x * -1,
    "aten.rsqrt.default": lambda x: x.apply(Code.RSQRT),
    "aten.sigmoid.default": lambda x: x.apply(Code.SIGMOID),
    "aten.silu.default": lambda x: x * x.apply(Code.SIGMOID),
    "aten.silu_backward.default": _silu_backward,
    "aten.gelu.default": _gelu,
    "aten.gelu_backward.default": _gelu_backward,
}
_ROW_SUMS = ("aten.sum.dim_IntList", "aten.mean.dim")
_WIDEST_ROW = 2**14


def formula_of(operation: Operation) -> Formula | None:
    """A function of the operation's arguments, with registers in place of its tensors."""
    name, args = operation.name, operation.args
    if not (args and isinstance(x := args[0], View) and x.shape):
        return _POINTWISE.get(name) if args and isinstance(args[0], View) else None
    width, last = x.shape[-1], ((-1,), (len(x.shape) - 1,))
    if name == "aten.pow.Tensor_Scalar" and args[1] == 2:
        return lambda x, _: x * x
    if type(width) is int and 1 < width <= _WIDEST_ROW and not operation.kwargs:
        if name in _ROW_SUMS and len(args) == 3 and args[1] in last and args[2]:
            return lambda x, *_: x.apply(Code.SUM, factor=1 / width if "mean" in name else 1)
        if name == "aten.roll.default" and args[1:] in [((width / 2,), axis) for axis in last]:
            return lambda x, *_: x.apply(Code.SWAP)
    numbers = (item for item in (*args, *dict(operation.kwargs).values()) if type(item) is not View)
    is_plain = all(type(item) in (int, float, str) for item in numbers)
    # A quotient by a number is a product with its reciprocal.
    is_extreme = (
        "div" in name and type(args[-1]) in (int, float) and not 1e-30 < abs(args[-1]) < 1e30
    )
    return _POINTWISE.get(name) if is_plain and not is_extreme else None


def is_row_sum(operation: Operation) -> bool:
    return operation.name in _ROW_SUMS


def allocated(instructions: list[VectorInstruction]) -> VectorProgram:
    """Gives each result a register that is free, so that few are in the cache at once."""

    def sources(step: VectorInstruction) -> list[int]:
        return [step.first, step.second][: (step.code is not Code.LOAD) + (step.code in _BINARY)]

    last_read = {number: at for at, step in enumerate(instructions) for number in sources(step)}
    places, free, found, count = dict[int, int](), list[int](), [], 0
    for at, step in enumerate(instructions):
        read = dict(zip(("first", "second"), (places[n] for n in sources(step)), strict=False))
        freed = [places[n] for n in dict.fromkeys(sources(step)) if last_read[n] == at]
        # Exchanging halves cannot be done in place.
        free += [] if step.code is Code.SWAP else freed
        if step.code is not Code.STORE:
            read["target"] = places[step.target] = free.pop() if free else count
            count = max(count, read["target"] + 1)
        free += freed if step.code is Code.SWAP else []
        found.append(step._replace(**read))  # type: ignore[arg-type]
    return VectorProgram(tuple(found), count)
