"""Records an opaque call in a trace, after a trial run that shows its results' shapes and its cost.

The trial is on sample inputs, and is then undone. Traced code must not depend on the Python state
that the call changes, nor the call on what traced code changes, since they run at different times.
"""

import sys
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager.assumptions import assume, computed, count
from snugfit.eager.eager_loss import EagerLoss
from snugfit.eager.graph_slice import GraphSlice
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.inner_calls import InnerCall, InnerPolicy
from snugfit.eager.inner_tracing import InnerTracer, TracedCall
from snugfit.eager.layouts import SizeGuesser, TensorLayout, TreeLayout
from snugfit.eager.opaque_modules import OpaqueRun
from snugfit.eager.opaque_recording import TrialRun, record_opaque
from snugfit.eager.opaque_records import CallSpec, MemoryUsage, OpaqueModule, Outcome
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import Folder, SavedTensors
from snugfit.eager.trial_limit import TrialLimit
from snugfit.errors import StorageError
from snugfit.graph.costs import Cost
from snugfit.graph.operations import Phase
from snugfit.tracing.graph_breaks import GraphBreak, Interruption, Stack, Untraceable, summary_of
from snugfit.tracing.held_output import output_dropped
from snugfit.tracing.model_call import NO_AUTOCAST, autocast_types, autocasting, kernel_switches
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.tracer import Recording

_UNCHANGING = (slice, range, type, types.BuiltinFunctionType, types.EllipsisType)


@dataclass
class TrialRunner:
    """A trace's `Aid` for the `opaque` modules. `reads` gains what traced code reads in them."""

    opaque: Mapping[int, torch.nn.Module]
    reads: defaultdict[int, set[str]]
    folder: Folder
    policy: InnerPolicy
    limit: TrialLimit
    done: list[TrialRun] = field(default_factory=list)
    _is_in_trial: bool = False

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
            is_forward = recording.recorder.phase is Phase.FORWARD and not self._is_in_trial
            if kernel_switches() != switches or not is_forward:
                raise GraphBreak("an eager module is called under other settings", "")
            return self._record(recording, (args, kwargs))

        def read(module: torch.nn.Module, name: str) -> Any:
            if id(module) in inside and guard.is_active and not self._is_in_trial:
                caller = sys._getframe(1).f_globals  # noqa: SLF001
                # PyTorch goes through `__dict__` only on its way to a name that was noted already.
                if name != "__dict__" or caller is not vars(torch.nn.modules.module):
                    self.reads[id(module)].add(name)
            return object.__getattribute__(module, name)

        inside = {id(inner) for module in self.opaque.values() for inner in module.modules()}
        guard.call, guard.eager_modules = call, self.opaque
        torch.nn.Module.__getattribute__ = read  # type: ignore[assignment,method-assign]
        first = len(self.done)
        try:
            yield
        finally:
            del torch.nn.Module.__getattribute__
        for traced in (traced for trial in self.done[first:] for traced in trial.traced):
            traced.call.log = traced.logger.finished([])

    def _record(self, recording: Recording, arguments: Any) -> Any:
        recorder, guard = recording.recorder, recording.guard
        stack = guard.stack()
        tree, inputs = TreeLayout.of(arguments, partial(_passed, recording.state, stack))
        views, guesser = list(map(recorder.view_of, inputs)), SizeGuesser(recorder)
        guesser.learn(inputs)
        request = CallSpec(
            stack=stack,
            ids=tuple(map(id, stack)),
            arguments=tree,
            layouts=tuple(map(TensorLayout.of_view, views, (t.device for t in inputs))),
            needs_gradient=tuple(tensor.requires_grad for tensor in inputs),
            autocast=autocast_types(),
            with_gradients=torch.is_grad_enabled(),
        )
        with guard.suspended():
            state = part_state([request])
            stale = (path for key, path in recording.state.changes() if state.covers(key))
            if path := next(stale, None):
                failure = eager_failure(stack, f"may read {path}, which its caller changes")
                raise failure.as_untraceable(may_settle=True)
            # The operations of inner calls can be used only once.
            earlier = (t for t in self.done if t.part.request == request and not t.traced)
            if (trial := next(earlier, None)) is None:
                guard.note_trained(t for t in state.tensors() if isinstance(t, torch.nn.Parameter))
                given = GraphSlice(recorder.builder, recorder.slots, recorder.device, views)
                self.done.append(trial := self._try(recording, request, state, given, guesser))
        return record_opaque(recorder, guesser, trial, inputs)

    def _try(
        self,
        recording: Recording,
        request: CallSpec,
        state: PythonState,
        given: GraphSlice,
        guesser: SizeGuesser,
    ) -> TrialRun:
        device = recording.job.device
        for fill in (torch.Tensor.normal_, lambda tensor: tensor.uniform_(0.1, 0.9)):
            undo = Rollback(state, generators=device.generators)
            tape = SavedTensors(self.folder(), self.limit)
            tracker = OperationTracker(tape, undo, device=device, limit=self.limit)
            inner = InnerTracer(recording, self.opaque, self.policy, tracker, guesser, fill)
            self._is_in_trial = True
            try:
                with device.steady(), output_dropped(), Interruption.unwrapped():
                    draw = partial(given.compute, recording.inputs, fill=fill)
                    trial = _EagerTrial(request, state, undo, tape, tracker, inner, self.limit)
                    return trial.run(recording, draw)
            except GuardFailure as error:
                raise error.as_untraceable() from None
            except (StorageError, Untraceable):
                raise
            except Exception as error:
                self.limit.raise_if_short()
                deed = f"fails on made-up inputs ({summary_of(error)})"
            finally:
                self._is_in_trial = False
                undo.restore()
            if inner.has_calls and any(_writes_buffers(recording, t) for t in inner.traced):
                break
        raise eager_failure(request.stack, deed, inner.has_calls).as_untraceable()


@dataclass(frozen=True)
class _EagerTrial:
    request: CallSpec
    state: PythonState
    undo: Rollback
    tape: SavedTensors
    tracker: OperationTracker
    inner: InnerTracer
    limit: TrialLimit

    def run(self, recording: Recording, draw: Callable[[], list[torch.Tensor]]) -> TrialRun:
        request, state, tracker, module = (
            self.request,
            self.state,
            self.tracker,
            self.request.stack[-1],
        )
        run = OpaqueRun(request, tracker, self.inner)
        with self.limit.applied():
            inputs = draw()
        outcome, outputs = run.forward(inputs, {})
        del inputs, outputs
        tracker.tend()
        forward, held_bytes = tracker.costs, tracker.held_bytes()
        traced = self.inner.with_siblings()
        calls = tuple(found.call for found in traced)
        planned = {inner for call in calls for inner in call.stack[-1].modules()}
        # A later call may use parameters and buffers of the module that this one did not.
        unplanned = [inner for inner in module.modules() if inner not in planned]
        own = [t for m in unplanned for t in (*m.parameters(False), *m.buffers(False))]
        # A trainable tensor that the call makes for itself is no weight.
        leaves = {leaf for leaf in run.leaves if not tracker.is_own(leaf)}
        known = dict.fromkeys((*own, *(t for t in state.tensors() if t in leaves), *leaves))
        trainable = (t for t in known if t.requires_grad and t.is_leaf)
        weights = tuple(trainable) if any(outcome.has_gradient) else ()
        layouts = self._backward(run, outcome, weights)
        # A gradient that comes before the last turn waits for it.
        waiting_bytes = sum(weight.nbytes for weight in weights) if calls else 0
        usage = MemoryUsage(
            forward=self._by_turn(forward, calls, range(len(self.inner.calls)), is_forward=True),
            backward=self._by_turn(tracker.costs, calls, self.inner.passed, is_forward=False),
            saved_bytes=self.tape.saved_bytes,
            held_bytes=max(held_bytes, tracker.most_held_bytes) + self.undo.nbytes + waiting_bytes,
            headroom=tracker.headroom,
        )
        watched = set(unplanned) - {module}
        observers = {m: observer for m, observer in recording.job.observers.items() if m in watched}
        used = (
            t for t in state.tensors() if is_plain(t) and t.untyped_storage() in tracker.touched
        )
        held = (t for t in known | dict.fromkeys(used) if t.requires_grad or is_plain(t))
        policy = self.inner.policy
        part = OpaqueModule(request, outcome, weights, layouts, usage, observers, calls, policy)
        return TrialRun(part, tuple(t for t in held if t.is_leaf), dict(state.changes()), traced)

    def _backward(
        self, run: OpaqueRun, outcome: Outcome, weights: Sequence[torch.Tensor]
    ) -> tuple[TensorLayout, ...]:
        """Returns the layouts of the gradients."""
        layouts = [x.dense() for x in (*self.request.layouts, *map(TensorLayout.of, weights))]

        def receive(number: int, gradient: torch.Tensor) -> None:
            if not is_plain(gradient):
                raise GuardFailure("a gradient is sparse")
            if gradient.stride() == torch.empty_like(gradient, device="meta").stride():
                layouts[number] = TensorLayout.of(gradient)

        pairs = zip(outcome.layouts, outcome.has_gradient, strict=True)
        with self.limit.applied():
            seeds = [
                torch.ones(out.shape, dtype=out.dtype, device=out.place) if wanted else None
                for out, wanted in pairs
            ]
        with autocasting(NO_AUTOCAST):
            run.backward(seeds, weights, receive)
        return tuple(layouts)

    def _by_turn(
        self,
        costs: Sequence[Cost],
        calls: Sequence[InnerCall],
        ran: Sequence[int],
        is_forward: bool,
    ) -> tuple[Cost, ...]:
        """The costs by the numbers of the turns. `ran` numbers the trial's calls in this pass."""
        found = [Cost(0.0)] * (len(calls) + 1)
        turns = [calls.index(self.inner.calls[number]) + is_forward for number in ran]
        for turn, cost in zip([0 if is_forward else len(calls), *turns], costs, strict=True):
            found[turn] = cost
        # A turn goes on past a call that is left out. The trial's turns too may have done so.
        optional = [n for n, call in enumerate(calls) if self.inner.is_optional(call)]
        for number in (*optional, *reversed(optional)):
            most = max(cost.scratch_bytes for cost in found[number : number + 2])
            found[number : number + 2] = [Cost(c.seconds, most) for c in found[number : number + 2]]
        return tuple(found)


def _writes_buffers(recording: Recording, traced: TracedCall) -> bool:
    """The trace could not go on without such a call's operations."""
    return bool(recording.recorder.builder.build(traced.operations).changed_slots())


def part_state(requests: Collection[CallSpec]) -> PythonState:
    """All the Python state that these calls can reach."""
    roots = {type(r.stack[-1]).__name__ + " " * n: r.stack[-1] for n, r in enumerate(requests)}
    passed = [list(r.arguments.structure.others()) for r in requests]
    passed += [[m.bypass.batch] for m in roots.values() if isinstance(m, EagerLoss)]
    hooks = private_torch.global_module_hooks()
    return PythonState({**roots, "an argument": passed, "global module hooks": hooks})


def _passed(state: PythonState, stack: Stack, item: object, _path: str) -> object:
    """Check an argument that is not a tensor, which must be the same object in every step."""
    if isinstance(item, _UNCHANGING) or state.knows(item):
        return item
    raise eager_failure(stack, f"is given a new {type(item).__name__}").as_untraceable()
