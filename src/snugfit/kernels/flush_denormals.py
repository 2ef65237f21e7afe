"""Lets products take numbers under 1e-38 as zero. Many CPUs are far slower on those.

A trained network is full of them: in dead channels, and where attention is sharp. Other kernels
keep them, since a logarithm or a quotient can tell one from zero.
"""

import ctypes

import torch

from snugfit.graph.costs import arithmetic
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Thunk
from snugfit.native import openmp

_SMALLEST_FLOPS, _SMALLEST_NORM = 2**28, 2**18
# More than any system's `fenv_t`.
_ENVIRONMENT_BYTES = 256


def is_worthwhile(operation: Operation) -> bool:
    is_norm = operation.kind.startswith("native_batch_norm")
    is_large = is_norm and operation.args[0].numel >= _SMALLEST_NORM
    is_large = is_large or arithmetic(operation) >= _SMALLEST_FLOPS
    return is_large and any(view.dtype == "float32" for view in operation.inputs())


def flushing(thunk: Thunk) -> Thunk:
    """PyTorch's own switch reaches only the thread that calls it, so each of the others is told."""
    if (library := openmp.library()) is None:
        return thunk
    before, flushed = (ctypes.create_string_buffer(_ENVIRONMENT_BYTES) for _ in range(2))

    def run() -> None:
        threads = torch.get_num_threads()
        library.fegetenv(before)
        try:
            torch.set_flush_denormal(True)
            library.fegetenv(flushed)
            library.GOMP_parallel(library.fesetenv, flushed, threads, 0)
            thunk()
        finally:
            library.GOMP_parallel(library.fesetenv, before, threads, 0)

    return run
