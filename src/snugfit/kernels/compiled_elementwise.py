"""Runs a vector program, which is a chain of element-wise operations, by the compiled kernel."""

import functools
import struct

import numpy as np
from numpy.typing import NDArray

from snugfit import native
from snugfit.graph.vector_programs import VectorProgram
from snugfit.kernels.calls import Call, Thunk
from snugfit.native import Routine

_RANK = 4


@functools.lru_cache(maxsize=1024)
def _packed(program: VectorProgram) -> NDArray[np.uint8]:
    steps = (struct.pack("4q2d", *step) for step in program.instructions)
    return np.frombuffer(b"".join(steps), np.uint8)


def elementwise(call: Call) -> Thunk:
    program, *inputs = call.args
    tensors, kernels, code = [*inputs, *call.outs], native.set_for(None), _packed(program)
    missing = _RANK - len(call.operation.output.shape)
    opening = (program.registers, program.is_by_rows, len(program.instructions), *[1] * missing)
    kinds = [(native.TYPES[tensor.dtype], *[0] * missing) for tensor in tensors]
    address = code.ctypes.data

    def run(_code: object = code) -> None:
        fields = [*opening, *inputs[0].shape, address]
        for tensor, kind in zip(tensors, kinds, strict=True):
            fields += (tensor.data_ptr(), *kind, *tensor.stride())
        native.run(kernels, Routine.ELEMENTWISE, fields)

    return run
