"""The update that follows graphs which have only added to `.grad`, or sent their gradients."""

from collections.abc import Sequence

import torch

from snugfit.compiler.budget import COMFORT_BYTES
from snugfit.compiler.context import StepContext
from snugfit.errors import NonFiniteError
from snugfit.runtime import chunking
from snugfit.runtime.optimizers.updater import Gradients, Updater, parameters_of


class GradUpdate:
    """`scratch_bytes` is what the plan of the last graph has set aside for this update."""

    def __init__(self, model: torch.nn.Module, context: StepContext) -> None:
        self._model, self.context, self.scratch_bytes = model, context, 0

    @property
    def updater(self) -> Updater:
        assert self.context.updater is not None
        return self.context.updater

    def gradients(self) -> Gradients:
        """The gradients, in the order in which eager code sums their norm."""
        ranks = {id(p): rank for rank, p in enumerate(self._model.parameters())}
        held = [(p, p.grad) for p in parameters_of(self.updater.optimizer) if p.grad is not None]
        return sorted(held, key=lambda pair: ranks.get(id(pair[0]), len(ranks)))

    def needs_ordinary_step(self, gradients: Gradients) -> bool:
        return bool(self.updater.obstacle) or any(gradient.is_sparse for _, gradient in gradients)

    def make_room(self, gradients: Gradients) -> None:
        coming_bytes = self.updater.missing_bytes(p for p, _ in gradients) + self.scratch_bytes
        if self.needs_ordinary_step(gradients):
            # Nothing guards the allocator inside another's code.
            coming_bytes += COMFORT_BYTES
        if self.context.meter.read() + coming_bytes > self.context.meter.ceiling_bytes:
            self.context.release()

    def norms(self, gradients: Gradients) -> list[torch.Tensor]:
        dense = (g.coalesce().values() if g.is_sparse else g for _, g in gradients)
        return [chunking.norm(gradient, self.updater.in_pieces) for gradient in dense]

    def apply(self, norms: Sequence[torch.Tensor] | None = None) -> None:
        """If the gradients cannot be clipped, they are dropped. Workers give all their `norms`."""
        context, updater, gradients = self.context, self.updater, self.gradients()
        self.make_room(gradients)
        factor = None
        if (clip_norm := context.options.clip_norm) is not None:
            norms = self.norms(gradients) if norms is None else norms
            try:
                factor = updater.clip_factor(norms, clip_norm)
            except NonFiniteError:
                updater.optimizer.zero_grad()
                raise
        if not self.needs_ordinary_step(gradients):
            updater.update(gradients, factor, context.meter.make_room, self.scratch_bytes)
        elif not updater.skips():
            updater.begun_count += 1
            for _, gradient in gradients:
                updater.unscale(gradient)
            if context.collector:
                context.collector.see_held_gradients()
                context.collector.copy_weights()
            if factor is not None:
                for _, gradient in gradients:
                    gradient.mul_(factor)
            updater.optimizer.step()
