"""Records an opaque call in a trace, after a trial run that shows its results' shapes and its cost.

The trial is on sample inputs, and is then undone. Traced code must not depend on the Python state
that the call changes, nor the call on what traced code changes, since they run at different times.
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
from snugfit.eager.assumptions import assume, computed, count
from snugfit.eager.graph_slice import GraphSlice
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.memory_limit import MemoryLimit
from snugfit.eager.opaque_modules import (
    CallSpec,
    MemoryUsage,
    OpaqueModule,
    OpaqueRun,
    TensorLayout,
    TreeLayout,
)
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import Folder, SavedTensors
from snugfit.errors import StorageError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Phase
from snugfit.tracing.graph_breaks import GraphBreak, Stack, summary_of
from snugfit.tracing.model_call import NO_AUTOCAST, autocast_types, autocasting, kernel_switches
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.tracer import Recording
from snugfit.tracing.tracked_places import Key

_UNCHANGING = (slice, range, type, types.BuiltinFunctionType, types.EllipsisType)


@dataclass(frozen=True)
class TrialRun:
    """What a trial found: the tensors `held` beside the inputs, and `changes` to Python state."""

    part: OpaqueModule
    held: tuple[torch.Tensor, ...]
    changes: dict[Key, str]


@dataclass
class TrialRunner:
    """A trace's `Aid` for the `opaque` modules. `reads` gains what traced code reads in them."""

    opaque: Mapping[int, torch.nn.Module]
    reads: defaultdict[int, set[str]]
    folder: Folder
    limit: MemoryLimit | None = None
    done: list[TrialRun] = field(default_factory=list)

    @contextmanager
    def __call__(self, recording: Recording) -> Iterator[None]:
        guard = recording.guard
        guard.read, guard.count = partial(assume, recording), partial(count, recording)
        guard.compute = partial(computed, recording)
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
            if id(module) in inside and guard.is_active:
                caller = sys._getframe(1).f_globals  # noqa: SLF001
                # PyTorch goes through `__dict__` only on its way to a name that was noted already.
                if name != "__dict__" or caller is not vars(torch.nn.modules.module):
                    self.reads[id(module)].add(name)
            return object.__getattribute__(module, name)

        inside = {id(inner) for module in self.opaque.values() for inner in module.modules()}
        guard.call, guard.eager_modules = call, self.opaque
        torch.nn.Module.__getattribute__ = read  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            del torch.nn.Module.__getattribute__

    def _record(self, recording: Recording, arguments: Any) -> Any:
        recorder, guard = recording.recorder, recording.guard
        stack = guard.stack()
        tree, inputs = TreeLayout.of(arguments, partial(_passed, recording.state, stack))
        request = CallSpec(
            stack=stack,
            ids=tuple(map(id, stack)),
            arguments=tree,
            layouts=tuple(map(TensorLayout.of, inputs)),
            needs_gradient=tuple(tensor.requires_grad for tensor in inputs),
            autocast=autocast_types(),
            with_gradients=torch.is_grad_enabled(),
        )
        views = list(map(recorder.view_of, inputs))
        with guard.suspended():
            state = part_state([request])
            stale = (path for key, path in recording.state.changes() if state.covers(key))
            if path := next(stale, None):
                failure = eager_failure(stack, f"may read {path}, which its caller changes")
                raise failure.as_untraceable(may_settle=True)
            earlier = (trial for trial in self.done if trial.part.request == request)
            if (trial := next(earlier, None)) is None:
                given = GraphSlice(recorder.builder, recorder.slots, recorder.device, views)
                trial = self._try(recording, request, state, given)
                self.done.append(trial)
        apply: Any = _Recorded.apply
        return trial.part.outcome.result.around(
            apply(recorder, trial, *inputs, *trial.part.weights)
        )

    def _try(
        self, recording: Recording, request: CallSpec, state: PythonState, given: GraphSlice
    ) -> TrialRun:
        for fill in (torch.Tensor.normal_, lambda tensor: tensor.uniform_(0.1, 0.9)):
            undo = Rollback(state, generators=recording.job.device.generators)
            try:
                with recording.job.device.steady():
                    draw = partial(given.compute, recording.inputs, fill=fill)
                    return self._run(recording, request, state, undo, draw)
            except GuardFailure as error:
                raise error.as_untraceable() from None
            except StorageError:
                raise
            except Exception as error:
                summary = summary_of(error)
            finally:
                undo.restore()
        raise eager_failure(request.stack, f"fails on made-up inputs ({summary})").as_untraceable()

    def _run(
        self,
        recording: Recording,
        request: CallSpec,
        state: PythonState,
        undo: Rollback,
        draw: Callable[[], list[torch.Tensor]],
    ) -> TrialRun:
        module, tape = request.stack[-1], SavedTensors(self.folder())
        tracker = OperationTracker(tape, undo, device=recording.job.device, limit=self.limit)
        run = OpaqueRun(request, tracker)
        outcome, outputs = run.forward(draw(), {})
        del outputs
        tracker.tend()
        forward, held_bytes = tracker.cost, tracker.held_bytes() + undo.nbytes
        # A trainable tensor that the call makes for itself is no weight.
        leaves = {leaf for leaf in run.leaves if not tracker.is_own(leaf)}
        # A later call may use parameters and buffers of the module that this one did not.
        own = (*module.parameters(), *module.buffers())
        known = dict.fromkeys((*own, *(t for t in state.tensors() if t in leaves), *leaves))
        trainable = (t for t in known if t.requires_grad and t.is_leaf)
        weights = tuple(trainable) if any(outcome.has_gradient) else ()
        layouts = [_dense(layout) for layout in (*request.layouts, *map(TensorLayout.of, weights))]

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
        usage = MemoryUsage(forward, tracker.cost, tape.saved_bytes, held_bytes, tracker.headroom)
        inner = set(module.modules()) - {module}
        observers = {m: observer for m, observer in recording.job.observers.items() if m in inner}
        changes = dict(state.changes())
        used = (
            t for t in state.tensors() if is_plain(t) and t.untyped_storage() in tracker.touched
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
    """Check an argument that is not a tensor, which must be the same object in every step."""
    if isinstance(item, _UNCHANGING) or state.knows(item):
        return item
    raise eager_failure(stack, f"is given a new {type(item).__name__}").as_untraceable()


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, trial: TrialRun, *tensors: torch.Tensor) -> Any:
        part, handle = trial.part, Handle(recorder.slot_for(trial.part))
        token = recorder.new_token()
        with recorder.paused():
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
