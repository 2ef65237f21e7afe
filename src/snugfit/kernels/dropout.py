"""Draws dropout's masks: the very ones that eager PyTorch would, and leaves its generator so too.

PyTorch draws them one at a time on one core, which can be a sixth of a step. `twister.c` is many
times faster, but is there only if a compiler was at hand when the package was built.
"""

import functools
import importlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.graph.costs import PIECE_BYTES
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Kernel, Thunk

Draw = Callable[[torch.Tensor, float], object]
"""Fills contiguous bytes with ones at some probability, and zeros."""

_FEWEST_DRAWS = 4096

try:
    _twister: Any = importlib.import_module("snugfit.kernels.twister")
except ImportError:
    _twister = None


def _by_twister(out: torch.Tensor, probability: float) -> None:
    words, used = private_torch.twister_state()
    used = _twister.draw(words, used, out.numpy(), math.ceil(probability * 2**53))
    private_torch.set_twister_state(words, used)


@functools.cache
def _continues(draw: Draw) -> bool:
    """Whether drawing in pieces gives PyTorch's mask. Some of its builds seed each mask anew."""
    with torch.random.fork_rng(devices=[]):
        start = torch.get_rng_state()
        expected, end = torch.empty(1500).bernoulli_(0.7), torch.get_rng_state()
        torch.set_rng_state(start)
        found = torch.empty(1500, dtype=torch.uint8)
        for piece in found.split(700):
            draw(piece, 0.7)
        return found.float().equal(expected) and torch.get_rng_state().equal(end)


def obstacle() -> str | None:
    """Why the faster kernel cannot be used, if it cannot."""
    if _twister is None:
        return "snugfit was built without a C compiler"
    return None if _continues(_by_twister) else "this PyTorch draws them in another way"


def _as_bits(draw: Draw, call: Call) -> Thunk:
    probability, columns = call.args
    packed = call.out.flatten(0, -2)
    rows = max(PIECE_BYTES // columns, 1) if _continues(draw) else len(packed)

    def run() -> None:
        scratch = torch.empty((min(rows, len(packed)), columns), dtype=torch.uint8)
        for piece in packed.split(rows):
            draw(drawn := scratch[: len(piece)], probability)
            piece.numpy()[:] = np.packbits(drawn.numpy(), axis=1, bitorder="little")

    return run


def _vectorised(call: Call) -> Thunk:
    if call.operation.name == ops.DRAW_BITS:
        return _as_bits(_by_twister, call)
    return partial(_by_twister, *call.args)


draw_bits: Kernel = partial(_as_bits, torch.Tensor.bernoulli_)


def draw_noise(call: Call) -> Thunk:
    """PyTorch's own steps, for a probability that changes. At 0 and at 1 it draws nothing."""

    def run() -> None:
        kept = 1 - float(call.args[0])
        call.out.bernoulli_(kept).div_(kept) if 0 < kept < 1 else call.out.fill_(kept)

    return run


def is_large_mask(operation: Operation) -> bool:
    if operation.name == ops.DRAW_BITS:
        return 8 * operation.output.numel >= _FEWEST_DRAWS
    if operation.name != "aten.bernoulli_.float" or operation.kwargs or len(operation.args) != 2:
        return False
    mask, probability = operation.args
    is_plain = mask.dtype == "uint8" and mask.is_contiguous and 0 <= probability <= 1
    return bool(is_plain and mask.numel >= _FEWEST_DRAWS)


_VECTORISED = Alternative(
    "vectorised", _vectorised, lambda op: is_large_mask(op) and not obstacle()
)
KERNELS = (_VECTORISED,) if _twister else ()
