"""Traces the forward and backward passes of a step, or refuses with the cause and the place."""

from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.interface import Device
from snugfit.devices.registry import device_of
from snugfit.errors import SnugfitError, UsageError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle, Operation
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import View
from snugfit.tracing.backward_pass import Gradient, record_backward
from snugfit.tracing.bytecode import is_audited
from snugfit.tracing.dynamic_shapes import DynamicShape
from snugfit.tracing.explanations import explained
from snugfit.tracing.fake_inputs import fake_inputs
from snugfit.tracing.graph_breaks import GraphBreak, Stack, Untraceable
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.held_output import drop_output
from snugfit.tracing.model_call import (
    LossFunction,
    as_traced,
    loss_and_extras,
)
from snugfit.tracing.patterns import PatternMatcher, TraceUnfused
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import Structure, first_floats, flatten, unflatten
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.shadow.call_log import CallLog, ShadowPolicy
from snugfit.tracing.shadow.call_logger import CallLogger
from snugfit.tracing.shadow.log_writer import TraceAgain
from snugfit.tracing.shadow.reads import ProbeNeeded
from snugfit.tracing.symint_patches import sizes_as_ints
from snugfit.tracing.tracked_places import Key

Observers = Mapping[torch.nn.Module, Callable[[torch.Tensor], None] | None]
"""For each module whose output the graph marks, the function that receives that output."""


@dataclass(frozen=True, eq=False)
class Trace:
    """A step up to its gradients.

    The first `input_count` slots are the batch's tensors and then the loss's weight. Result 0 is
    the loss, and the rest are the tensors of `extras`. `token` is made once the loss is known to
    be finite. `tensors` are all the real tensors that the step uses. A trace with `calls` holds
    while a shadow run repeats them, and any other for as long as `state` does not change.
    If its sizes vary, `sizes` are those that were traced.

    A trace of the forward pass alone has no weight, loss, gradients or token: `extras` is all
    that the function returned.
    """

    symbolic: SymbolicGraph
    slots: tuple[Any, ...]
    input_count: int
    gradients: tuple[Gradient, ...]
    token: View | None
    extras: Structure
    tensors: tuple[torch.Tensor, ...]
    state: PythonState
    calls: CallLog | None = None
    sizes: Sizes = field(default_factory=dict)

    @property
    def generators(self) -> list[torch.Generator]:
        """Those that the graph draws from, other than the device's own."""
        return [held for held in self.slots if isinstance(held, torch.Generator)]

    def with_notes(self, *notes: str) -> "Trace":
        graph = replace(self.symbolic.graph, notes=(*self.symbolic.graph.notes, *notes))
        return replace(self, symbolic=replace(self.symbolic, graph=graph))


class Unfinished(BaseException):
    """A trace has stopped at a read. The results of the `trace` so far are what is `needed`."""

    def __init__(self, trace: Trace, inputs: list[torch.Tensor], needed: ProbeNeeded) -> None:
        super().__init__()
        self.trace, self.inputs = trace, inputs
        self.read, self.numbers = needed.read, list(needed.views)


@dataclass(frozen=True, eq=False)
class TraceRequest:
    """What to trace. `trained` limits which tensors get gradients. `fuse` turns on `patterns`.

    With a `policy`, the trace logs its calls for shadow runs, unless all of the step is sealed.
    """

    model: torch.nn.Module
    batch: Any
    loss_fn: LossFunction
    trained: Sequence[torch.Tensor] | None = None
    forward_only: bool = False
    observers: Observers = field(default_factory=dict)
    fuse: bool = False
    checks_loss: bool = True
    policy: ShadowPolicy | None = None

    @cached_property
    def device(self) -> Device:
        return device_of(self.model)

    def names(self) -> dict[int, str]:
        model = self.model
        return {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}


@dataclass(frozen=True, eq=False)
class Recording:
    """A trace in progress. `inputs` are the batch's real tensors."""

    job: TraceRequest
    recorder: Recorder
    guard: TraceGuard
    inputs: list[torch.Tensor]
    state: PythonState
    mode: private_torch.FakeMode


Aid = Callable[[Recording], AbstractContextManager[object]]
"""A context around a trace, which handles some of what the trace would refuse."""


def snapshot(
    job: TraceRequest,
    private: Mapping[int, Set[str]] | None = None,
    left_out: Set[int] = frozenset(),
) -> PythonState:
    hooks = private_torch.global_module_hooks()
    roots = {"model": job.model, "global module hooks": hooks, "loss_fn": job.loss_fn}
    return PythonState(roots, private, left_out)


def trace(
    job: TraceRequest,
    *,
    varying: DynamicShape | None = None,
    state: PythonState | None = None,
    aid: Aid = nullcontext,
) -> Trace:
    """Trace one step. No tensor or generator is changed. Raises `Untraceable`.

    With `varying`, the trace holds for other sizes too. `state` is a current `snapshot`, if the
    caller has one.
    """
    record = partial(_record, job, varying, aid)
    before = state or snapshot(job)
    try:
        first = record(before)
    except TraceUnfused as reason:
        before.restore()
        unfused = trace(replace(job, fuse=False), varying=varying, state=before, aid=aid)
        return unfused.with_notes(f"Norms, activations and attention are not fused, for {reason}.")
    except TraceAgain:
        before.restore()
        return trace(job, varying=varying, state=before, aid=aid)
    except BaseException:
        before.restore()
        raise
    changed = dict(before.changes())
    if not changed:
        return first
    log = first.calls
    is_repeated = log is not None and (log.has_side_effects or log.has_reads)
    if not (varying or is_repeated) and (settled := _settled(job, first, record)):
        return settled
    if log and log.allows_side_effects and (settled := _settled_inside(job, first, record)):
        return settled
    before.restore()
    if log and _can_be_shadowed(first, log, changed.keys()):
        return replace(first, calls=replace(log, has_side_effects=True))
    if varying:
        raise Untraceable(f"it changes {next(iter(changed.values()))}")
    changed_in: dict[Key, Stack] = {}

    def note_changes(stack: Stack) -> None:
        changed_in.update({k: stack for k, _ in before.changes() if k not in changed_in})

    try:
        record(before, note_changes)
    finally:
        before.restore()
    causes = {changed_in.get(key, ()): f"it changes {path}" for key, path in changed.items()}
    raise Untraceable(
        next(iter(causes.values())),
        "Keep running state in a buffer and update it in place, and return what you want to see "
        "as `(loss, extras)`",
        causes=causes,
        may_settle=True,
    )


def _can_be_shadowed(traced: Trace, log: CallLog, changed: Collection[Key]) -> bool:
    """Whether a shadow run would make these changes, and in their turn.

    It does not run a sealed module, and would write to an array before the graph has read it.
    """
    is_sealed = any(state.covers(key) for state in log.sealed_states().values() for key in changed)
    arrays = [array for array in traced.state.arrays if (id(array), None) in changed]
    plain = (t for t in traced.tensors if type(t) in (torch.Tensor, torch.nn.Parameter))
    is_read = any(
        -array.nbytes < array.ctypes.data - storage.data_ptr() < storage.nbytes()
        for storage in (tensor.untyped_storage() for tensor in plain)
        for array in arrays
    )
    return log.allows_side_effects and not (is_sealed or is_read)


def _settled(
    job: TraceRequest, first: Trace, record: Callable[[PythonState], Trace]
) -> Trace | None:
    """A second trace, if the first only settled a setting, as many models do on their first call.

    That is harmless if the setting then stays, and the first step computes what the second does.
    """
    after = snapshot(job)
    if not any(map(private_torch.is_fake, after.tensors())):
        with suppress(SnugfitError, TraceAgain, Unfinished):
            second = record(after)
            if second.symbolic == first.symbolic and not after.first_change():
                return second
    return None


def _settled_inside(
    job: TraceRequest, first: Trace, record: Callable[[PythonState], Trace]
) -> Trace | None:
    """As `_settled`, where a sealed module has settled and other code has side effects."""
    assert first.calls is not None
    modules = [
        call.callee for call in first.calls.calls if call.state and call.state.first_change()
    ]
    inside = PythonState({"a module": tuple(modules)})
    if not modules or any(map(private_torch.is_fake, inside.tensors())):
        return None
    first.state.restore()
    inside.restore()
    after = snapshot(job)
    with suppress(SnugfitError, TraceAgain, Unfinished):
        second = record(after)
        changed, log = dict(after.changes()), second.calls
        after.restore()
        if log and second.symbolic == first.symbolic and _can_be_shadowed(second, log, changed):
            return replace(second, calls=replace(log, has_side_effects=True))
    return None


def _record(
    job: TraceRequest,
    varying: DynamicShape | None,
    aid: Aid,
    state: PythonState,
    at_boundary: Callable[[Stack], None] = lambda _: None,
) -> Trace:
    drop_output()
    names, forward_only = job.names(), job.forward_only
    inputs, structure = flatten(job.batch, "batch")
    guard = TraceGuard(job.model, [*job.device.generators, *state.generators])
    recorder = Recorder(guard, names, forward_only, job.device)
    guard.at_boundary = at_boundary
    if job.fuse:
        guard.apply = PatternMatcher(recorder)
    guard.after_call = partial(_record_output, recorder, job.observers)
    try:
        with ExitStack() as stack:
            stack.enter_context(as_traced(forward_only))
            stack.enter_context(private_torch.without_fake_logs())
            stack.enter_context(guard.active())
            if varying:
                stack.enter_context(sizes_as_ints())
            mode = stack.enter_context(private_torch.fake_tensors(symbolic=varying is not None))
            recording = Recording(job, recorder, guard, [*inputs.values()], state, mode)
            stack.enter_context(aid(recording))
            fakes = fake_inputs(inputs, varying, mode, recorder)
            widest = getattr(torch, job.device.widest_type)
            weight = torch.empty((), dtype=widest, device=job.device.place)
            if not forward_only:
                recorder.add_input(weight, "weight")
            stack.enter_context(recorder)
            call = partial(job.loss_fn, job.model, unflatten(structure, fakes))
            logger = job.policy and CallLogger(job.policy, guard, recorder, state)
            if logger:
                stack.enter_context(logger.active())
                call = partial(logger.run, job.loss_fn, fakes, call, _is_sealed(job, state))
            loss, extras = (None, call()) if forward_only else loss_and_extras(call())
            guard.check_toggles()
            token = None if loss is None else _record_check(recorder, loss)
            results, extras_structure = _results(loss, extras)
            if logger:
                logger.log_return(results)
                results += logger.kept_among(_stored_fakes(job, state, guard, logger))
            for index, tensor in enumerate(results):
                recorder.record(ops.RESULT, [index, tensor], [], effect=True)
            gradients = tuple[Gradient, ...]()
            if loss is not None:
                gradients = record_backward(recorder, loss, weight, job.trained, names)
            calls = logger.finished(_stored_fakes(job, state, guard, logger)) if logger else None
            guards = private_torch.size_guards(mode, recorder.symbols)
    except ProbeNeeded as needed:
        raise Unfinished(_up_to(needed, recorder, state), [*inputs.values()], needed) from None
    except SnugfitError:
        raise
    except (GraphBreak, Exception) as error:
        raise explained(error, guard) from error
    return Trace(
        symbolic=SymbolicGraph(recorder.builder.build(), tuple(dict.fromkeys(guards))),
        slots=tuple(recorder.slots),
        input_count=len(inputs) + (not forward_only),
        gradients=gradients,
        token=token,
        extras=extras_structure,
        tensors=tuple(recorder.seen.values()),
        state=state,
        calls=calls,
        sizes=varying.sizes if varying else {},
    )


def _up_to(needed: ProbeNeeded, recorder: Recorder, state: PythonState) -> Trace:
    """What has been recorded, at the traced sizes, as a forward pass that shows nothing."""
    builder, views = recorder.builder, needed.views.values()
    kept = (op for op in builder.operations if op.name not in (ops.OBSERVE, ops.SHOW))
    results = (Operation(ops.RESULT, pair, effect=True) for pair in enumerate(views))
    sizes = {name: int(size) for name, size in recorder.sizes.items()}
    graph = SymbolicGraph(builder.build([*kept, *results])).with_sizes(sizes)
    extras = Structure(list, None, (Structure(torch.Tensor),) * len(views))
    tensors = tuple(recorder.seen.values())
    return Trace(SymbolicGraph(graph), tuple(recorder.slots), 0, (), None, extras, tensors, state)


def _is_sealed(job: TraceRequest, state: PythonState) -> bool:
    """Whether the snapshot alone can guard the whole step."""
    assert job.policy is not None
    is_audited_loss = is_audited(job.loss_fn) and id(job.loss_fn) not in job.policy.unsealed
    return is_audited_loss and state.incomplete_roots <= {"loss_fn"}


def _stored_fakes(
    job: TraceRequest, state: PythonState, guard: TraceGuard, logger: CallLogger
) -> list[torch.Tensor]:
    with guard.suspended():
        held = snapshot(job).tensors() if logger.has_calls and state.first_change() else ()
        return list({id(t): t for t in held if private_torch.is_fake(t)}.values())


def _record_output(
    recorder: Recorder, observers: Observers, module: torch.nn.Module, result: Any
) -> None:
    if module in observers and (output := first_floats(result)) is not None:
        args = [Handle(recorder.slot_for(observers[module])), output]
        recorder.record(ops.OBSERVE, args, [], effect=True)


def _record_check(recorder: Recorder, loss: torch.Tensor) -> View:
    token = recorder.new_token()
    recorder.record(ops.CHECK, [loss], [token], effect=True)
    return recorder.view_of(token)


def _results(loss: torch.Tensor | None, extras: Any) -> tuple[list[torch.Tensor], Structure]:
    tensors, structure = flatten(extras, "the result" if loss is None else "extras")
    if loss is None and not tensors:
        raise UsageError(f"fn must return at least one tensor, but it returns {extras!r}.")
    return [*([] if loss is None else [loss]), *tensors.values()], structure
