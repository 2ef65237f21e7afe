"""Calls snugfit's own kernels in C, which are there only if a compiler was at hand to build them.

They are built for several instruction sets, and the best that the CPU has is used. They write
straight into their results, keep nothing between calls, and give the same bits on any number of
threads. `native.h` describes their calls.
"""

import enum
import functools
import importlib
import struct
from collections.abc import Sequence
from typing import Any

import torch

from snugfit.native import openmp
from snugfit.sizes import MIB

try:
    _compiled: Any = importlib.import_module(f"{__name__}.compiled")
except ImportError:
    _compiled = None

TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.uint8: 2}
_FOR_BFLOAT16 = "avx512_bfloat16"


class Routine(enum.IntEnum):
    PRODUCTS = 0
    ATTENTION = 1
    ATTENTION_BACKWARD = 2
    ELEMENTWISE = 3
    CROSS_ENTROPY = 4
    ADAM = 5
    SUM = 6
    BLOCKS = 7
    LOOKUP = 8
    SCAN = 9


@functools.cache
def instruction_sets() -> dict[str, int]:
    """Those that can be used, the best last. PyTorch's own choice is the limit."""
    if _compiled is None or (fork := openmp.entry_point()) is None:
        return {}
    _compiled.use_threads_of(fork)
    capability = torch.backends.cpu.get_cpu_capability().lower()
    allowed = ("portable", capability, *(["avx2"] if capability == "avx512" else []))
    return {name: s for name, s in _compiled.instruction_sets().items() if name.startswith(allowed)}


def attends_in(dtype: str) -> bool:
    sets = instruction_sets()
    return bool(sets) and (dtype == "float32" or (dtype == "bfloat16" and _FOR_BFLOAT16 in sets))


@functools.cache
def best_types() -> frozenset[str]:
    """The types whose products are so fast here that no other kernel need be timed.

    PyTorch's libraries know Arm's vectors and Intel's matrix tiles, and these kernels do not.
    """
    if len(instruction_sets()) < 2:
        return frozenset()
    has_tiles = torch.cpu.get_capabilities().get("amx_bf16")
    return frozenset(["float32"] if has_tiles else ["float32", "bfloat16"])


def set_for(dtype: torch.dtype | None) -> int:
    """The best kernels for products in this type. With None, for anything else."""
    unfit = _FOR_BFLOAT16 if dtype is torch.float32 else None
    return [kernels for name, kernels in instruction_sets().items() if name != unfit][-1]


def scratch_bytes() -> int:
    """About the most that a call takes."""
    return torch.get_num_threads() * 2 * MIB


def run(kernels: int, routine: Routine, fields: Sequence[int]) -> None:
    packed = struct.pack(f"{len(fields)}q", *fields)
    _compiled.run(kernels, routine, torch.get_num_threads(), packed)


def read(
    descriptor: int, offset_bytes: int, target: memoryview, count: int = 1, pitch_bytes: int = 0
) -> bool:
    """Fills the target from `count` equal stretches of a file, on all the threads, if it can."""
    given = (torch.get_num_threads(), descriptor, offset_bytes, count, pitch_bytes, target)
    return bool(instruction_sets() and _compiled.read(*given))


def bits_of(number: float) -> int:
    """A field for a double."""
    return int(struct.unpack("q", struct.pack("d", number))[0])


def matrix(tensor: torch.Tensor | None) -> tuple[int, ...]:
    """The fields for a matrix, or for a vector as a column."""
    if tensor is None:
        return 0, 0, 0, 0
    return tensor.data_ptr(), TYPES.get(tensor.dtype, 0), *(*tensor.stride(), 0, 0)[:2]
