"""Answers the inner calls that eager code makes in a step, by running their part of the plan.

A shadow run checks each call as it is made, so the eager code may set up whatever it likes first.
"""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.inner_calls import Gradients, InnerCall, InnerCalls
from snugfit.eager.layouts import TensorLayout, TreeLayout
from snugfit.eager.opaque_records import OpaqueModule
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.turns import Turns
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.tracing.graph_breaks import Extent, Interruption
from snugfit.tracing.shadow.shadow_run import Difference, Divergence, shadow_call
from snugfit.tracing.shadow.stand_ins import Withheld

# A module runs eagerly once it has needed this many new traces, and one more for each so many runs.
_RETRACES_BEFORE_EAGER, _RUNS_PER_RETRACE = 4, 25


@dataclass(frozen=True)
class StepState:
    """What the inner calls of one step share. `is_absent` is asked of a gradient's value."""

    turns: Turns
    sizes: Sizes
    generators: Sequence[torch.Generator]
    is_absent: Callable[[int], bool]


class InnerRunner(InnerCalls):
    """`optional` numbers the calls that may be left out, since no other shares their gradients."""

    def __init__(
        self, part: OpaqueModule, tracker: OperationTracker, step: StepState, optional: Set[int]
    ) -> None:
        super().__init__(part.request.stack, part.policy, tracker)
        self.calls, self._step, self._optional, self._next = list(part.calls), step, optional, 0
        self._planned = {id(call.stack[-1]) for call in part.calls}

    def skip_to(self, number: int) -> None:
        for skipped in range(self._next, number):
            if skipped not in self._optional:
                raise _failure(
                    self.calls[skipped].stack, "it shares weights, and is not always run"
                )
        self._next = number + 1

    def _call(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        if id(module) not in self._planned:
            return private_torch.call_with_hooks(module, *args, **kwargs)
        tree, inputs = TreeLayout.of((args, kwargs), lambda item, _: item)
        waiting = range(self._next, len(self.calls)) if self._can_be_planned(inputs) else ()
        number = next((n for n in waiting if self._matches(self.calls[n], module, inputs)), None)
        if number is None:
            raise _failure((*self._stack, module), "its calls vary in number or in shape")
        self.skip_to(number)
        with self._tracker.paused():
            result = self._checked(self.calls[number], tree)
            turn = self._step.turns.advance(number + 1, {number: inputs})
        with torch.no_grad():
            copies = [tensor.clone() for tensor in turn.given]
        return self._result(number, result, inputs, copies, self._step.sizes)

    def _matches(self, call: InnerCall, module: Any, inputs: Sequence[torch.Tensor]) -> bool:
        if call.stack[-1] is not module or len(inputs) != len(call.arguments):
            return False
        for argument, tensor in zip(call.arguments, inputs, strict=True):
            wanted, found = argument.layout(self._step.sizes), TensorLayout.of(tensor)
            if not wanted.is_broadcast:
                # Dropout draws in the order of memory, so the copy must keep that.
                found = found.dense()
            needs_gradient = tensor.requires_grad and torch.is_grad_enabled()
            if not wanted.holds(found) or needs_gradient > argument.requires_grad:
                return False
        return all(weight.requires_grad == was for weight, was in call.trained.items())

    def _checked(self, call: InnerCall, tree: TreeLayout) -> TreeLayout:
        """Returns the layout of the call's result, whose constants may differ from the trace's."""
        module, policy = call.stack[-1], self.policy

        def make(stand_ins: list[Any]) -> tuple[TreeLayout, list[torch.Tensor]]:
            args, kwargs = tree.around(stand_ins)
            return TreeLayout.of(module(*args, **kwargs), Withheld)

        assert call.log is not None
        policy.runs[id(module)] += 1
        try:
            return shadow_call(call.log, self._step.sizes, self._step.generators, make)
        except Divergence as divergence:
            policy.shadow.varying |= dict.fromkeys(divergence.variables, True)
            changed = {*divergence.modules, *self._changed_modules()} if divergence.modules else ()
            is_learned = policy.shadow.note_changed(changed, policy.runs[id(module)])
            is_learned |= divergence.difference is Difference.VALUES
            policy.divergences[id(module)] += not is_learned
            most = _RETRACES_BEFORE_EAGER + policy.runs[id(module)] // _RUNS_PER_RETRACE
            cause, extent = f"{divergence.subject} keeps changing", Extent.NOTHING
            if divergence.difference is Difference.STORED_TENSOR:
                cause, extent = "it stores a tensor", Extent.MODULE
            elif policy.divergences[id(module)] >= most:
                extent = Extent.MODULE
            raise _failure(call.stack, cause, extent) from None

    def _changed_modules(self) -> set[int]:
        """Those of all the calls, each of which would otherwise cost a trace of its own."""
        logs = (call.log for call in self.calls if call.log)
        states = (state for log in logs for state in log.sealed_states().values())
        return {changed for state in states for changed in state.changed_modules()}

    def _note_seeded(self, number: int, seeded: Set[int]) -> None:
        if not seeded <= set((call := self.calls[number]).seeded):
            is_news = (kind := type(call.stack[-1])) not in self.policy.all_gradients
            self.policy.all_gradients.add(kind)
            extent = Extent.NOTHING if is_news else Extent.ALL_INSIDE
            raise _failure(call.stack, "another result gets a gradient", extent)

    def _backward(self, number: int, gradients: Gradients) -> Gradients:
        handed = [gradients[result] for result in self.calls[number].seeded]
        with self._tracker.paused():
            turn = self._step.turns.advance(number, {number: handed})
        pairs = zip(turn.given, turn.call.operation.args[1], strict=True)
        return [None if t is None or self._step.is_absent(v.value) else t.clone() for t, v in pairs]


def _failure(stack: Any, cause: str, extent: Extent = Extent.ALL_INSIDE) -> Interruption:
    return Interruption(GuardFailure(cause, stack, extent=extent))
