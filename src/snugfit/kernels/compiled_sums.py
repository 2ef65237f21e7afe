"""Norms and sums of magnitudes by the compiled kernel, in one pass and on all the threads."""

import ctypes
import math

import torch

from snugfit import native
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Thunk

# With fewer, the call itself takes most of the time.
_FEWEST_ELEMENTS = 2**15


def takes(*tensors: torch.Tensor) -> bool:
    return bool(native.instruction_sets()) and all(
        type(t) in (torch.Tensor, torch.nn.Parameter)
        and (t.is_cpu and t.dtype is torch.float32 and t.is_contiguous() and not t.is_neg())
        for t in tensors
    )


def _total(numbers: torch.Tensor, subtracted: torch.Tensor | None, of_squares: bool) -> float:
    total, other = ctypes.c_double(), 0 if subtracted is None else subtracted.data_ptr()
    fields = (numbers.numel(), of_squares, numbers.data_ptr(), other, ctypes.addressof(total))
    native.run(native.set_for(None), native.Routine.SUM, fields)
    return total.value


def absolute_sum(numbers: torch.Tensor, subtracted: torch.Tensor | None = None) -> float:
    return _total(numbers, subtracted, of_squares=False)


def _norm(call: Call) -> Thunk:
    return lambda: call.out.fill_(math.sqrt(_total(call.args[0], None, of_squares=True)))


def _is_whole_norm(operation: Operation) -> bool:
    if operation.name != "aten.linalg_vector_norm.default" or operation.kwargs:
        return False
    source, *rest = operation.args
    is_plain = source.dtype == "float32" and source.is_contiguous and not source.negated
    is_large = source.numel >= _FEWEST_ELEMENTS
    return rest == [2] and is_plain and is_large and bool(native.instruction_sets())


KERNELS = (
    Alternative("compiled norm", _norm, _is_whole_norm, is_unrivalled=True, follows_operands=True),
)
