"""Reaches the pool of threads that PyTorch computes with."""

import ctypes
import functools
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch


def _opened(names: tuple[str, ...], calls: tuple[str, ...]) -> Any:
    for name in names:
        with suppress(OSError):
            found = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / name))
            return found if all(hasattr(found, call) for call in calls) else None
    return None


@functools.cache
def library() -> Any:
    """PyTorch's own library, so that the OpenMP is its own. None where it lacks these calls."""
    return _opened(("libtorch_cpu.so", "libtorch_cpu.dylib"), ("GOMP_parallel", "fesetenv"))


def entry_point() -> int | None:
    """The address of the function that runs another on each thread. Windows has only Intel's."""
    if own := library():
        return ctypes.cast(own.GOMP_parallel, ctypes.c_void_p).value
    intels = _opened(("libiomp5md.dll",), ("__kmpc_fork_call",))
    return intels and ctypes.cast(intels["__kmpc_fork_call"], ctypes.c_void_p).value
