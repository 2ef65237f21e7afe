"""Reaches the pool of threads that PyTorch computes with."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch


@functools.cache
def library() -> Any:
    """PyTorch's own library, so that the OpenMP is its own. None where it lacks these calls."""
    try:
        found = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    except OSError:
        return None
    return found if all(hasattr(found, f) for f in ("GOMP_parallel", "fesetenv")) else None


def entry_point() -> int | None:
    """The address of the function that runs another on each thread."""
    return library() and ctypes.cast(library().GOMP_parallel, ctypes.c_void_p).value
