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
    found, name = library(), "GOMP_parallel"
    found = found or _opened(("libiomp5md.dll",), (name := "__kmpc_fork_call",))
    return found and ctypes.cast(getattr(found, name), ctypes.c_void_p).value
