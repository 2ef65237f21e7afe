"""Checks quantizing against the budget, and decides whether its results go to a scratch file."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit import system
from snugfit.errors import BudgetError
from snugfit.graph.quantized_layout import Packing
from snugfit.quantization.targets import Target
from snugfit.sizes import MIB, Limit, format_breakdown, format_size, round_up
from snugfit.weights import scratch
from snugfit.weights.storage import FileBytes, PackedBytes, PlainBytes
from snugfit.weights.stored_weight import StoredWeight

# The reserve covers kernels' code and buffers, and what the heap holds between two trims.
_RESERVE_BYTES = 64 * MIB
# The same job holds a little more or less in another process, and a minimum must work there.
_NEXT_RUN_BYTES = 16 * MIB
# Results stay in memory only if this much is left for what comes next.
_AFTERWARDS_BYTES = 128 * MIB


@dataclass(frozen=True)
class MemoryNeeds:
    """`working_bytes` are for running an example or for rounding, whichever takes more.

    Input moments need at least `moment_bytes` more, and can use up to `block_moment_bytes`. The
    `waiting_bytes` are results and block outputs, which can be kept in a file.
    """

    working_bytes: int
    moment_bytes: int
    block_moment_bytes: int
    waiting_bytes: int


@dataclass(frozen=True)
class MemoryBudget:
    """Results and block outputs are kept in `folder`, or in memory if that is None."""

    moment_bytes: float
    folder: Path | None
    ceiling_bytes: float

    def trim(self) -> None:
        if system.resident_bytes() > self.ceiling_bytes:
            scratch.release()
            system.trim_heap()

    def allocate(self, packings: Mapping[Target, Packing]) -> dict[Target, PackedBytes]:
        shapes = {target: (target.rows, packing.row_bytes) for target, packing in packings.items()}
        places: dict[Target, PlainBytes] = {}
        if self.folder and (nbytes := sum(map(math.prod, shapes.values()))):
            scratch.require_space(self.folder, nbytes)
            file = scratch.ScratchFile(self.folder, nbytes)
            offset_bytes = 0
            for target, shape in shapes.items():
                places[target] = FileBytes(file, offset_bytes, torch.uint8, shape)
                offset_bytes += math.prod(shape)
        else:
            places = {t: torch.empty(shape, dtype=torch.uint8) for t, shape in shapes.items()}
        return {t: PackedBytes(places[t], packings[t], t.stored_shape) for t in packings}


def find_room(
    needs: MemoryNeeds,
    weights: Sequence[torch.Tensor],
    budget: Limit | None,
    folder: str | os.PathLike[str] | None,
) -> MemoryBudget:
    """Divide the budget, or raise `BudgetError`. With no budget, the available memory is used."""
    system.trim_heap()
    plain = (w for w in weights if not isinstance(w, StoredWeight) and w.layout is torch.strided)
    spans = {(s.data_ptr(), s.nbytes()) for s in (w.untyped_storage() for w in plain)}
    resident_bytes = system.resident_bytes()
    held_bytes = resident_bytes + system.absent_bytes(spans) + system.children_bytes()
    least_bytes = held_bytes + needs.working_bytes + needs.moment_bytes + _RESERVE_BYTES
    limit = least_bytes if budget == "min" else budget or resident_bytes + system.available_bytes()
    if (spare_bytes := limit - least_bytes) < 0:
        weight_bytes = sum(nbytes for _, nbytes in spans)
        parts = [
            ("Python and its libraries", held_bytes - weight_bytes),
            ("weights in memory", weight_bytes),
            ("one layer's statistics", needs.moment_bytes),
            ("activations, or rounding", needs.working_bytes),
            ("reserve for kernels", _RESERVE_BYTES + _NEXT_RUN_BYTES),
        ]
        minimum = round_up(least_bytes + _NEXT_RUN_BYTES, MIB)
        opening = f"A budget of {format_size(limit)} is too small"
        if budget is None:
            opening = f"Only {format_size(limit)} of memory is available"
        raise BudgetError(
            f"{opening}: quantizing needs at least {format_size(minimum)}.\n"
            f"{format_breakdown(parts)}",
            minimum,
            f'Try budget="{minimum // MIB}MiB".',
        )
    moment_bytes = min(needs.moment_bytes + spare_bytes, needs.block_moment_bytes)
    spare_bytes -= moment_bytes - needs.moment_bytes
    if spare_bytes >= needs.waiting_bytes + _AFTERWARDS_BYTES:
        ceiling_bytes = held_bytes + spare_bytes - _AFTERWARDS_BYTES // 2
        return MemoryBudget(moment_bytes, None, ceiling_bytes)
    return MemoryBudget(moment_bytes, scratch.scratch_folder(folder), held_bytes + spare_bytes)
