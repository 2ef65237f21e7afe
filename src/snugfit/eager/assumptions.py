"""Lets a trace through a branch or a size that depends on a tensor's values.

A size that follows cheaply from the batch is counted before each step, and varies as the batch's
own sizes do. Any other value is taken for granted if it nearly always comes out the same. The graph
checks both before any weight changes, so a wrong guess costs time, and never gives a wrong result.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.devices.interface import Device
from snugfit.eager.graph_slice import GraphSlice, Storages
from snugfit.eager.guard_failures import GuardFailure
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import View
from snugfit.sizes import MIB
from snugfit.tracing.graph_breaks import GraphBreak, Stack
from snugfit.tracing.guards import USE_TENSORS
from snugfit.tracing.tracer import Recording, Trace

_MOST_NUMBERS = 4096
_LEAST_DRAWS, _MOST_DRAWS = 2, 64
_DRAWN_BYTES = 16 * MIB
# A slice runs outside the plan, so it may make little more than the batch's own size.
_SLICE_BYTES = 4 * MIB


class CountsNeeded(BaseException):
    """A trace of varying sizes has met a count, and its pattern has no size for that."""


@dataclass(frozen=True, eq=False)
class Assumption:
    """A tensor's `expected` values, which the graph checks in each step.

    `is_branch` means that the tensor is one boolean or count, which the batch and the buffers
    decide. `is_drawn` means that it depends on random numbers alone.
    """

    expected: Any
    cause: str
    stack: Stack
    is_branch: bool = False
    is_drawn: bool = False

    def check(self, tensor: torch.Tensor, count: int | None = None) -> None:
        if tensor.tolist() != (self.expected if count is None else count):
            raise GuardFailure(self.cause, self.stack, self.is_branch)


class SizeCounter:
    """Finds the sizes that a batch's values give a trace, before the step runs."""

    def __init__(self, trace: Trace, device: Device) -> None:
        counting = [op for op in trace.symbolic.graph.operations if op.name == ops.COUNT]
        self.traced = [int(operation.args[2]) for operation in counting]
        self._slices = [
            GraphSlice(trace.symbolic.graph, trace.slots, device, [op.args[1]]) for op in counting
        ]

    def counts(
        self, inputs: Sequence[torch.Tensor], sizes: Sizes, entries: Sequence[int | str]
    ) -> list[int] | None:
        """`sizes` are the batch's own. `entries` has each count's name, or its traced value.

        None if a count depends on an earlier one, and the trace does not hold for that.
        """
        sizes, found, holds = dict(sizes), [], True
        for piece, entry in zip(self._slices, entries, strict=True):
            if not holds and any(operation.facts.sized_by_values for operation in piece.operations):
                return None
            found.append(number := int(piece.compute(inputs, sizes)[0]))
            expected = sizes.setdefault(entry, number) if isinstance(entry, str) else entry
            # A size that varies is traced for 2 or more.
            holds &= number == expected and (number > 1 or isinstance(entry, int))
        return found


def assume(recording: Recording, tensor: torch.Tensor, how: str) -> Any:
    """The tensor's values as `tolist` gives them. Raises `GraphBreak` if they may well vary."""
    is_choice = tensor.dtype is torch.bool and tensor.numel() == 1
    return _assumed(recording, tensor, f"{how} depends on a tensor's values", is_choice)


def count(recording: Recording, tensor: torch.Tensor, kind: str) -> Any:
    """The size that the tensor holds, for the result of an operation of this `kind`."""
    recorder, cause = recording.recorder, f"a shape depends on a tensor's values ({kind})"
    view = recorder.view_of(tensor)
    with recording.guard.suspended():
        found = _slice_of(recording, view)
        may_count = _can_be_counted(recording, found)
        number = int(found.compute(recording.inputs)[0]) if may_count else None
    if number is None:
        return _assumed(recording, tensor, cause, is_choice=True)
    if recorder.symbols and not recorder.count_sizes:
        raise CountsNeeded
    size = recorder.count_sizes.pop(0) if recorder.symbols else number
    assumption = Assumption(None, cause, recording.guard.stack())
    recorder.record(
        ops.COUNT, [Handle(recorder.slot_for(assumption)), tensor, size], [], effect=True
    )
    return size


def computed(
    recording: Recording, view: View, given: Storages, is_forced: bool
) -> torch.Tensor | None:
    """The view's real values, if they are cheap to compute, or else made-up ones if forced."""
    recorder = recording.recorder
    found = GraphSlice(recorder.builder, recorder.slots, recorder.device, [view], given)
    if not (is_forced or (found.is_known and _is_small(recording, found))):
        return None
    if is_forced and not found.is_known:
        # The step is about to be refused.
        place = recorder.device.place_of(recorder.builder.values[view.value].tier)
        return torch.ones([*map(int, view.shape)], dtype=getattr(torch, view.dtype), device=place)
    return found.compute(recording.inputs)[0]


def _is_small(recording: Recording, found: GraphSlice) -> bool:
    return found.nbytes <= 2 * sum(tensor.nbytes for tensor in recording.inputs) + _SLICE_BYTES


def _can_be_counted(recording: Recording, found: GraphSlice) -> bool:
    """Whether the slice is cheap, and needs nothing that is known only during the step."""
    recorder = recording.recorder
    return (
        found.is_known
        and _is_small(recording, found)
        and not any(id(recorder.slots[slot]) in recorder.refilled for slot in found.held_slots)
    )


def _slice_of(recording: Recording, view: View) -> GraphSlice:
    recorder = recording.recorder
    return GraphSlice(recorder.builder, recorder.slots, recorder.device, [view])


def _assumed(recording: Recording, tensor: torch.Tensor, cause: str, is_choice: bool) -> Any:
    recorder, guard, device = recording.recorder, recording.guard, recording.job.device
    if recorder.phase is not Phase.FORWARD or tensor.numel() > _MOST_NUMBERS:
        raise GraphBreak(cause, USE_TENSORS)
    view = recorder.view_of(tensor)
    with guard.suspended(), device.random_state_kept():
        found = _slice_of(recording, view)
        if not (is_choice or (found.is_known and not recorder.symbols)):
            raise GraphBreak(cause, USE_TENSORS)
        draws = min(max(_DRAWN_BYTES // max(found.nbytes, 1), _LEAST_DRAWS), _MOST_DRAWS)
        # The same trace should come of the same step, whatever the generator's state.
        for generator in device.generators:
            generator.manual_seed(0)
        samples = (found.compute(recording.inputs)[0].tolist() for _ in range(draws))
        expected = next(samples)
        if not found.is_known and any(sample != expected for sample in samples):
            raise GraphBreak(cause, USE_TENSORS)
    is_branch = found.is_known and is_choice
    assumption = Assumption(expected, cause, guard.stack(), is_branch, found.is_only_drawn)
    recorder.record(ops.ASSUME, [Handle(recorder.slot_for(assumption)), tensor], [], effect=True)
    return expected
