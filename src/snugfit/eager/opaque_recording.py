"""Adds an opaque call to a trace: the turns of its eager code, and its inner calls between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager.inner_tracing import TracedCall
from snugfit.eager.layouts import SizeGuesser
from snugfit.eager.opaque_records import OpaqueModule
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.graph.values import View
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.model_call import hooks_replaced
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.tracked_places import Key


@dataclass(frozen=True)
class TrialRun:
    """What a trial found: the tensors `held` beside the inputs, and `changes` to Python state."""

    part: OpaqueModule
    held: tuple[torch.Tensor, ...]
    changes: dict[Key, str]
    traced: Sequence[TracedCall]


def record_opaque(
    recorder: Recorder, guesser: SizeGuesser, trial: TrialRun, inputs: Sequence[torch.Tensor]
) -> Any:
    """Returns the call's result, made of fakes."""
    part, apply = trial.part, _Recorded.apply
    inner = (weight for call in part.calls for weight in call.weights)
    turns = _Turns(recorder, guesser, trial)
    return part.outcome.result.around(apply(turns, *inputs, *part.weights, *inner))  # type: ignore[no-untyped-call]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, turns: "_Turns", *tensors: torch.Tensor) -> Any:
        part, context.turns = turns.trial.part, turns
        outputs = turns.forward(tensors[: len(part.request.layouts)])
        pairs = zip(outputs, part.outcome.has_gradient, strict=True)
        context.mark_non_differentiable(*(output for output, has in pairs if not has))
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        return None, *context.turns.backward(gradients, context.needs_input_grad[1:])


class _Turns:
    """Turn `n` comes just before call `n` in the forward pass, and just after it backward."""

    def __init__(self, recorder: Recorder, guesser: SizeGuesser, trial: TrialRun) -> None:
        self.trial, self._recorder, self._guesser = trial, recorder.for_backward(), guesser
        self._handle = Handle(recorder.slot_for(trial.part))
        self._token: torch.Tensor | None = None

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        builder, calls, given = self._recorder.builder, self.trial.traced, inputs
        for number, traced in enumerate(calls):
            self._turn(ops.OPAQUE_FORWARD, number, given, (), () if number else self.trial.held)
            if not number:
                builder.operations[-1] = builder.operations[-1].with_inputs(self._before_calls)
            arguments, *rest = traced.operations
            builder.add(replace(arguments, args=(self._handle, number)), *rest)
            given = traced.copied
        outputs = [*map(self._guesser.fake, self.trial.part.outcome.layouts)]
        self._turn(ops.OPAQUE_FORWARD, len(calls), given, outputs, self.trial.held)
        return outputs

    def backward(self, gradients: Sequence[Any], are_needed: Sequence[bool]) -> list[Any]:
        """The gradients of the inputs, the module's own weights, and each inner call's weights."""
        if self._recorder.phase is not Phase.BACKWARD:
            raise GraphBreak("it takes a gradient through a module that runs eagerly", "")
        calls, part = self.trial.traced, self.trial.part
        turn, inner = len(calls), list[Any]()
        for number, traced in reversed([*enumerate(calls)]):
            found: Sequence[Any] = [None] * len(traced.call.weights)
            if traced.call.seeded:
                self._turn(ops.OPAQUE_BACKWARD, turn, gradients, (), ())
                turn, (gradients, found) = number, self._inner_backward(number, traced)
            inner[:0] = found
        fakes = [*map(self._guesser.fake, part.gradients[: len(part.request.layouts)])]
        with self._recorder.paused():
            fakes += [layout.empty() for layout in part.gradients[len(fakes) :]]
        own = [fake if needed else None for fake, needed in zip(fakes, are_needed, strict=False)]
        self._turn(ops.OPAQUE_BACKWARD, turn, gradients, own, self.trial.held)
        return [*own, *inner]

    def _inner_backward(self, number: int, traced: TracedCall) -> tuple[list[Any], list[Any]]:
        call, outputs = traced.call, [traced.copied[n] for n in traced.call.seeded]
        with self._recorder.paused():
            seeds = [torch.empty_like(output, requires_grad=False) for output in outputs]
        self._recorder.record(ops.INNER_GRADIENTS, (self._handle, number), seeds, effect=True)
        pairs = list(zip(traced.inputs, call.arguments, strict=True))
        inputs = [fake for fake, argument in pairs if argument.requires_grad]
        # The weights' hooks wait for the sum of all their gradients.
        unhooked = hooks_replaced(dict.fromkeys(call.weights, lambda _: None), only_hooked=True)
        with unhooked, traced.logger.active():
            found = iter(private_torch.gradients(outputs, seeds, [*inputs, *call.weights]))
        return [next(found) if x.requires_grad else None for _, x in pairs], list(found)

    def _turn(self, name: str, number: int, given: Any, outputs: Sequence[Any], held: Any) -> None:
        args = (self._handle, given, held, self._token, number)
        self._token = self._recorder.new_token()
        self._recorder.record(name, args, [self._token, *outputs], effect=True)

    def _before_calls(self, view: View) -> View:
        """The version of a buffer from before the inner calls, which have been traced already."""
        for traced in reversed(self.trial.traced):
            for operation in reversed(traced.operations):
                for old, new in operation.overwrites:
                    view = view.on(old) if view.value == new else view
        return view
