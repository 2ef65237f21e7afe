"""Makes an opaque module of a loss function, so that the modules which it calls can be planned."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.tracing.model_call import loss_and_extras
from snugfit.tracing.pytree import batch_tensors, detached
from snugfit.tracing.tracer import TraceRequest
from snugfit.tracing.tracked_places import Inert


class Bypass(Inert):
    """The batch and the extras go round the graph, so they may hold anything."""

    batch: Any = None
    extras: Any = None

    def clear(self) -> None:
        self.batch = self.extras = None


class EagerLoss(torch.nn.Module):
    def __init__(self, job: TraceRequest) -> None:
        super().__init__()
        self.model, self.bypass, self._forward_only = job.model, Bypass(), job.forward_only
        # In a list, a loss function that is a module does not become a child.
        self._loss_fn = [job.loss_fn]

    def forward(self) -> torch.Tensor:
        result = self._loss_fn[0](self.model, self.bypass.batch)
        loss, extras = (torch.zeros(0), result) if self._forward_only else loss_and_extras(result)
        self.bypass.extras = detached(extras)
        return loss

    def in_place_of(self, job: TraceRequest) -> TraceRequest:
        """The job to trace. The batch's tensors give it only their sizes."""
        self.bypass.batch = job.batch
        call = partial(_call, self)
        return replace(job, batch=batch_tensors(job.batch), loss_fn=call, policy=None)


def _call(loss: EagerLoss, _model: object, _batch: object) -> Any:
    return loss()
