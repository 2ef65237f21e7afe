"""What a trace holds about an opaque call: its arguments, its results and its memory."""

from dataclasses import dataclass, field

import torch

from snugfit.eager.inner_calls import InnerCall, InnerPolicy
from snugfit.eager.layouts import TensorLayout, TreeLayout
from snugfit.eager.operation_tracking import OperationMemory
from snugfit.graph.costs import Cost
from snugfit.tracing.graph_breaks import Stack
from snugfit.tracing.model_call import Autocast
from snugfit.tracing.tracer import Observers


@dataclass(frozen=True)
class CallSpec:
    """A description of a call, without its tensors' values. `stack` ends with the module."""

    stack: Stack = field(compare=False)
    ids: tuple[int, ...]
    arguments: TreeLayout
    layouts: tuple[TensorLayout, ...]
    needs_gradient: tuple[bool, ...]
    autocast: Autocast
    with_gradients: bool


@dataclass(frozen=True)
class Outcome:
    """A result without its tensors' values. `is_shared` means that one aliases another tensor."""

    result: TreeLayout
    layouts: tuple[TensorLayout, ...]
    has_gradient: tuple[bool, ...]
    is_shared: bool


@dataclass(frozen=True)
class MemoryUsage:
    """The memory that a trial run took, with a cost for each turn of each pass.

    `saved_bytes` may wait in a file, and `held_bytes` not.
    """

    forward: tuple[Cost, ...]
    backward: tuple[Cost, ...]
    saved_bytes: int
    held_bytes: int
    headroom: OperationMemory

    def scaled(self, factor: float) -> "MemoryUsage":
        """An estimate for a batch that is so many times as large."""
        forward, backward = (
            tuple(
                Cost(c.seconds * factor, int(c.scratch_bytes * factor), guessed=c.guessed)
                for c in costs
            )
            for costs in (self.forward, self.backward)
        )
        saved_bytes, held_bytes = int(self.saved_bytes * factor), int(self.held_bytes * factor)
        return MemoryUsage(forward, backward, saved_bytes, held_bytes, self.headroom)


@dataclass(frozen=True, eq=False)
class OpaqueModule:
    """A call as its trial found it. `gradients` are laid out for the inputs, then the `weights`.

    Those are the weights that eager code may use, and each of the `calls` has its own.
    """

    request: CallSpec
    outcome: Outcome
    weights: tuple[torch.Tensor, ...]
    gradients: tuple[TensorLayout, ...]
    usage: MemoryUsage
    observers: Observers
    calls: tuple[InnerCall, ...]
    policy: InnerPolicy
