"""Lets a trace through a branch on values, where the branch nearly always goes one way.

The trace takes the value for granted, and the graph checks it in each step, before any weight
changes. So a wrong guess costs time, and never gives a wrong result.
"""

from dataclasses import dataclass
from typing import Any

import torch

from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.sample_inputs import SampleInputs
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.sizes import MIB
from snugfit.tracing.graph_breaks import GraphBreak, Stack
from snugfit.tracing.guards import USE_TENSORS
from snugfit.tracing.tracer import Recording

_MOST_NUMBERS = 4096
_LEAST_DRAWS, _MOST_DRAWS = 2, 64
_DRAWN_BYTES = 16 * MIB


@dataclass(frozen=True, eq=False)
class Assumption:
    """A tensor's `expected` values, which the graph checks in each step.

    `is_branch` means that the tensor is one boolean, which the batch and the buffers decide.
    `is_drawn` means that it depends on random numbers alone.
    """

    expected: Any
    cause: str
    stack: Stack
    is_branch: bool
    is_drawn: bool

    def check(self, tensor: torch.Tensor) -> None:
        if tensor.tolist() != self.expected:
            raise GuardFailure(self.cause, self.stack, self.is_branch)


def assume(recording: Recording, tensor: torch.Tensor, how: str) -> Any:
    """The tensor's values as `tolist` gives them. Raises `GraphBreak` if they may well vary."""
    recorder, guard = recording.recorder, recording.guard
    cause = f"{how} depends on a tensor's values"
    if recorder.phase is not Phase.FORWARD or tensor.numel() > _MOST_NUMBERS:
        raise GraphBreak(cause, USE_TENSORS)
    view, is_choice = recorder.view_of(tensor), tensor.dtype is torch.bool and tensor.numel() == 1
    with guard.suspended(), recording.job.device.random_state_kept():
        samples = SampleInputs(recording, [view])
        if not (is_choice or (samples.known and not recorder.symbols)):
            raise GraphBreak(cause, USE_TENSORS)
        draws = min(max(_DRAWN_BYTES // max(samples.nbytes, 1), _LEAST_DRAWS), _MOST_DRAWS)
        draws = 1 if samples.known else draws
        # The same trace should come of the same step, whatever the generator's state.
        for generator in recording.job.device.generators:
            generator.manual_seed(0)
        expected, *others = (samples.draw()[0].tolist() for _ in range(draws))
    if any(found != expected for found in others):
        raise GraphBreak(cause, USE_TENSORS)
    is_branch = samples.known and is_choice
    assumption = Assumption(expected, cause, guard.stack(), is_branch, samples.is_only_drawn)
    recorder.record(ops.ASSUME, [Handle(recorder.slot_for(assumption)), tensor], [], effect=True)
    return expected
