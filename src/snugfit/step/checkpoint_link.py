"""Lets a checkpoint find the `TrainStep` of its model, whichever of the two was made first."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from snugfit.compiler.context import StepContext
from snugfit.compiler.numerics import Numerics
from snugfit.graph.values import Role
from snugfit.private_torch import unwrapped
from snugfit.sizes import MIB

# Tracing, planning and a first arena.
_COMING_BYTES = 256 * MIB
_NEGLIGIBLE_BYTES = MIB


@dataclass
class _Attachment:
    numerics: Numerics
    context: "weakref.ref[StepContext] | None" = None


_attached: "weakref.WeakKeyDictionary[torch.nn.Module, _Attachment]" = weakref.WeakKeyDictionary()


def attach(model: torch.nn.Module, context: StepContext) -> None:
    """A step takes over the `Numerics` that were restored before it was made."""
    if (found := _attached.get(unwrapped(model))) and found.context is None:
        context.numerics.follow(found.numerics)
    _attached[unwrapped(model)] = _Attachment(context.numerics, weakref.ref(context))


def numerics_of(model: torch.nn.Module) -> Numerics | None:
    return found.numerics if (found := _attached.get(unwrapped(model))) else None


def restore_numerics(model: torch.nn.Module, numerics: Numerics) -> None:
    if context := _context_of(model):
        context.numerics.follow(numerics)
    else:
        _attached[unwrapped(model)] = _Attachment(numerics)


def make_rooms(
    model: torch.nn.Module, role: Role, wanted: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> list[torch.Tensor]:
    """For each parameter and meta tensor, a tensor like the second, where the budget has room."""
    context = _context_of(model)
    if context is None:
        return [torch.empty_like(like, device=parameter.device) for parameter, like in wanted]
    nbytes, budget = sum(like.nbytes for _, like in wanted), context.options.budget
    is_tight = budget == "min" or (
        budget is not None and context.device.held_bytes() + nbytes + _COMING_BYTES > budget
    )
    is_tight = is_tight and nbytes > _NEGLIGIBLE_BYTES
    return context.pager.make_rooms(
        role, wanted, is_tight, context.host.room_bytes() if context.host else 0
    )


def _context_of(model: torch.nn.Module) -> StepContext | None:
    found = _attached.get(unwrapped(model))
    return found.context() if found and found.context else None
