"""An update from `.grad`, which follows a graph that has only added to it."""

from collections.abc import Sequence

import torch

from snugfit.compiler.budget import COMFORT_BYTES
from snugfit.compiler.resources import Setting
from snugfit.errors import NonFiniteError
from snugfit.runtime import chunking
from snugfit.runtime.optimizers.updater import Updater, parameters_of
from snugfit.runtime.side_effects import clip_factor

Held = Sequence[tuple[torch.Tensor, torch.Tensor]]


def held_gradients(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Held:
    """Parameters and their gradients, in the order in which eager code sums the norm."""
    ranks = {id(p): rank for rank, p in enumerate(model.parameters())}
    held = [(p, p.grad) for p in parameters_of(optimizer) if p.grad is not None]
    return sorted(held, key=lambda pair: ranks.get(id(pair[0]), len(ranks)))


def needs_ordinary_step(updater: Updater, held: Held) -> bool:
    return bool(updater.obstacle) or any(gradient.is_sparse for _, gradient in held)


def make_room(setting: Setting, updater: Updater, held: Held, closing_bytes: int) -> None:
    coming_bytes = updater.missing_bytes(p for p, _ in held) + closing_bytes
    if needs_ordinary_step(updater, held):
        # Nothing guards the allocator inside another's code.
        coming_bytes += COMFORT_BYTES
    if setting.meter.read() + coming_bytes > setting.meter.ceiling_bytes:
        setting.release()


def norms_of(updater: Updater, held: Held) -> list[torch.Tensor]:
    dense = (g.coalesce().values() if g.is_sparse else g for _, g in held)
    return [chunking.norm(gradient, updater.in_pieces) for gradient in dense]


def update(
    setting: Setting,
    updater: Updater,
    held: Held,
    closing_bytes: int,
    norms: Sequence[torch.Tensor] | None = None,
) -> None:
    """If the gradients cannot be clipped, they are dropped. Workers give all their `norms`."""
    make_room(setting, updater, held, closing_bytes)
    factor = None
    if setting.clip_norm is not None:
        norms = norms_of(updater, held) if norms is None else norms
        try:
            factor = clip_factor(norms, setting.clip_norm, updater.scale)
        except NonFiniteError:
            updater.optimizer.zero_grad()
            raise
    if updater.skips():
        return
    if not needs_ordinary_step(updater, held):
        for parameter, gradient in updater.update_together(held, factor):
            setting.meter.make_room(closing_bytes)
            updater.update(parameter, gradient, factor, setting.meter.make_room)
        return
    for _, gradient in held:
        updater.unscale(gradient)
    if setting.collector:
        setting.collector.see_held_gradients()
        setting.collector.copy_weights()
    if factor is not None:
        for _, gradient in held:
            gradient.mul_(factor)
    updater.optimizer.step()
