"""Records an opaque call in a trace, after a trial run that shows its results' shapes and its cost.

The trial is on sample inputs, and is then undone. Traced code must not depend on the Python state
that the call changes, nor the call on what traced code changes, for the two run at different times.
"""

import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager import sample_inputs
from snugfit.eager.branch_assumptions import assume
from snugfit.eager.guard_failures import GuardFailure
from snugfit.eager.opaque_modules import (
    CallSpec,
    MemoryUsage,
    OpaqueModule,
    OpaqueRun,
    TensorLayout,
    TreeLayout,
    failure,
)
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import Folder, SavedTensors
from snugfit.errors import StorageError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.tracing.graph_breaks import GraphBreak, Stack, Untraceable, summary_of
from snugfit.tracing.model_call import NO_AUTOCAST, autocast_types, autocasting, kernel_switches
from snugfit.tracing.python_state import Key, PythonState
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.tracer import Recording

_UNCHANGING = (slice, range, type, types.BuiltinFunctionType, types.EllipsisType)


@dataclass(frozen=True)
class TrialRun:
    """`held` are the tensors that the call uses beside its inputs. It made these `changes`."""

    part: OpaqueModule
    held: tuple[torch.Tensor, ...]
    changes: dict[Key, str]


@dataclass
class TrialRunner:
    """A trace's aid, for the `opaque` modules. `reads` gains what traced code reads inside them."""

    opaque: Mapping[int, torch.nn.Module]
    reads: defaultdict[int, set[str]]
    folder: Folder
    done: list[TrialRun] = field(default_factory=list)

    @contextmanager
    def __call__(self, recording: Recording) -> Iterator[None]:
        guard = recording.guard
        guard.read = partial(assume, recording)
        if not self.opaque:
            yield
            return
        plain, switches = guard.call, kernel_switches()

        def call(module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
            if id(module) not in self.opaque:
                return plain(module, args, kwargs)
            if kernel_switches() != switches or recording.recorder.phase is not Phase.FORWARD:
                raise GraphBreak("an eager module is called under other settings", "")
            return self._record(recording, (args, kwargs))

        def read(module: torch.nn.Module, name: str) -> Any:
            if id(module) in inside and guard.is_watching:
                caller = sys._getframe(1).f_globals  # noqa: SLF001
                # PyTorch goes through `__dict__` only on its way to a name that was noted already.
                if name != "__dict__" or caller is not vars(torch.nn.modules.module):
                    self.reads[id(module)].add(name)
            return object.__getattribute__(module, name)

        inside = {id(inner) for module in self.opaque.values() for inner in module.modules()}
        guard.call, torch.nn.Module.__getattribute__ = call, read  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            del torch.nn.Module.__getattribute__

    def _record(self, recording: Recording, arguments: Any) -> Any:
        recorder, guard = recording.recorder, recording.guard
        stack = guard.stack()
        tree, inputs = TreeLayout.of(arguments, partial(_passed, recording.state, stack))
        needs_gradient = tuple(t.requires_grad for t in inputs)
        layouts, modes = (
            tuple(map(TensorLayout.of, inputs)),
            (autocast_types(), torch.is_grad_enabled()),
        )
        request = CallSpec(stack, tuple(map(id, stack)), tree, layouts, needs_gradient, *modes)
        views = list(map(recorder.view_of, inputs))
        with guard.away():
            state = part_state([request])
            stale = (path for key, path in recording.state.changes() if state.watches(key))
            if path := next(stale, None):
                cause = failure(request, f"may read {path}, which its caller changes").cause
                raise Untraceable(cause, causes={request.stack: cause}, may_settle=True)
            earlier = (trial for trial in self.done if trial.part.request == request)
            if (trial := next(earlier, None)) is None:
                trial = self._try(
                    recording, request, state, sample_inputs.SampleInputs(recording, views)
                )
                self.done.append(trial)
        apply: Any = _Recorded.apply
        return trial.part.outcome.result.around(
            apply(recorder, trial, *inputs, *trial.part.weights)
        )

    def _try(
        self,
        recording: Recording,
        request: CallSpec,
        state: PythonState,
        given: sample_inputs.SampleInputs,
    ) -> TrialRun:
        for fill in (sample_inputs.normal, sample_inputs.fractions):
            undo = Rollback(state, generators=recording.job.device.generators)
            try:
                with recording.job.device.steady():
                    return self._run(recording, request, state, undo, partial(given.draw, fill))
            except GuardFailure as error:
                raise Untraceable(error.cause, causes={error.stack: error.cause}) from None
            except StorageError:
                raise
            except Exception as error:
                summary = summary_of(error)
            finally:
                undo.restore()
        cause = failure(request, f"fails on made-up inputs ({summary})").cause
        raise Untraceable(cause, causes={request.stack: cause})

    def _run(
        self,
        recording: Recording,
        request: CallSpec,
        state: PythonState,
        undo: Rollback,
        draw: Callable[[], list[torch.Tensor]],
    ) -> TrialRun:
        module, tape = request.stack[-1], SavedTensors(self.folder())
        supervisor = OperationTracker(tape, undo, device=recording.job.device)
        run = OpaqueRun(request, supervisor)
        outcome, outputs = run.forward(draw(), {})
        del outputs
        supervisor.tend()
        forward, held_bytes = supervisor.cost, supervisor.held_bytes() + undo.nbytes
        # A trainable tensor that the call makes for itself is no weight.
        leaves = {leaf for leaf in run.leaves if not supervisor.is_own(leaf)}
        # Another call may use those of its own that this one has passed over.
        own = dict.fromkeys((*module.parameters(), *module.buffers()))
        known = (
            own | dict.fromkeys(t for t in state.tensors() if t in leaves) | dict.fromkeys(leaves)
        )
        trainable = (t for t in known if t.requires_grad and t.is_leaf)
        weights = tuple(trainable) if any(outcome.has_gradient) else ()
        layouts = [*request.layouts, *map(TensorLayout.of, weights)]
        layouts = [*map(_dense, layouts)]

        def receive(number: int, gradient: torch.Tensor) -> None:
            if not is_plain(gradient):
                raise GuardFailure("a gradient is sparse")
            if gradient.stride() == torch.empty_like(gradient, device="meta").stride():
                layouts[number] = TensorLayout.of(gradient)

        pairs = zip(outcome.layouts, outcome.has_gradient, strict=True)
        seeds = [
            torch.ones(out.shape, dtype=out.dtype, device=out.place) if wanted else None
            for out, wanted in pairs
        ]
        with autocasting(NO_AUTOCAST):
            run.backward(seeds, weights, receive)
        usage = MemoryUsage(
            forward, supervisor.cost, tape.saved_bytes, held_bytes, supervisor.headroom
        )
        inner = set(module.modules()) - {module}
        observers = {m: observer for m, observer in recording.job.observers.items() if m in inner}
        changes = dict(state.changes())
        used = (
            t for t in state.tensors() if is_plain(t) and t.untyped_storage() in supervisor.touched
        )
        held = (t for t in known | dict.fromkeys(used) if t.requires_grad or is_plain(t))
        part = OpaqueModule(request, outcome, weights, tuple(layouts), usage, observers)
        return TrialRun(part, tuple(t for t in held if t.is_leaf), changes)


def part_state(requests: Collection[CallSpec]) -> PythonState:
    """All the Python state that these calls can reach."""
    roots = {type(r.stack[-1]).__name__ + " " * n: r.stack[-1] for n, r in enumerate(requests)}
    passed = [list(r.arguments.structure.others()) for r in requests]
    hooks = private_torch.global_module_hooks()
    return PythonState({**roots, "an argument": passed, "global module hooks": hooks})


def _dense(layout: TensorLayout) -> TensorLayout:
    meta = torch.empty_strided(layout.shape, layout.strides, device="meta")
    return layout._replace(strides=torch.empty_like(meta).stride())


def _passed(state: PythonState, stack: Stack, item: object, _path: str) -> object:
    """An argument that is no tensor must be the same object in every step."""
    if isinstance(item, _UNCHANGING) or state.knows(item):
        return item
    cause = f"{type(stack[-1]).__name__} runs eagerly and is given a new {type(item).__name__}"
    raise Untraceable(cause, causes={stack: cause})


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, trial: TrialRun, *tensors: torch.Tensor) -> Any:
        part, handle = trial.part, Handle(recorder.slot_for(trial.part))
        with recorder.paused():
            token = torch.empty(0, dtype=torch.uint8, device=recorder.device.place)
            outputs = [layout.empty() for layout in part.outcome.layouts]
        args = (handle, tensors[: len(part.request.layouts)], trial.held)
        recorder.record(ops.OPAQUE_FORWARD, args, [token, *outputs], effect=True)
        pairs = zip(outputs, part.outcome.has_gradient, strict=True)
        context.mark_non_differentiable(*(output for output, has in pairs if not has))
        context.set_materialize_grads(False)
        context.call = (recorder, trial, handle, token)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> Any:
        recorder, trial, handle, token = context.call
        if recorder.phase is not Phase.BACKWARD:
            raise GraphBreak("it takes a gradient through a module that runs eagerly", "")
        with recorder.paused():
            pairs = zip(trial.part.gradients, context.needs_input_grad[2:], strict=True)
            results = [layout.empty() if is_needed else None for layout, is_needed in pairs]
        args = (handle, gradients, trial.held, token)
        recorder.record(ops.OPAQUE_BACKWARD, args, results, effect=True)
        return (None, None, *results)
