"""Runs a trace's opaque operations and assumptions, and rolls the step back if one fails."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.eager.eager_loss import EagerLoss
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.inner_running import InnerRunner, StepState
from snugfit.eager.layouts import TensorLayout, copy_between
from snugfit.eager.memory_limit import MemoryLimit, Shortage
from snugfit.eager.opaque_modules import OpaqueRun
from snugfit.eager.opaque_records import MemoryUsage, OpaqueModule, Outcome
from snugfit.eager.operation_tracking import OperationTracker
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import Folder, SavedTensors
from snugfit.eager.trial_runs import part_state
from snugfit.eager.turns import EagerTurn, Room, Turns
from snugfit.eager.whole_step import EagerStep
from snugfit.errors import NonFiniteError
from snugfit.graph import operations as ops
from snugfit.graph.costs import Cost, estimate
from snugfit.graph.operations import Operation, Phase
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import Role
from snugfit.kernels.calls import Call, Mispredicted, Thunk
from snugfit.planner.inner_regions import Region
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.tracing.shadow.shadow_run import Divergence
from snugfit.tracing.tracer import Trace

_HOOK_COPIES = 3
_SURE = frozenset({-1})
"""The origin of a gradient that comes from the loss by traced operations alone."""


def usages_of(trace: Trace, sizes: Sizes) -> dict[int, MemoryUsage]:
    """By slot. The trials were at the traced sizes, and memory is taken to follow each of these."""
    growth = math.prod(size / trace.sizes[name] for name, size in sizes.items())
    parts = ((n, x) for n, x in enumerate(trace.slots) if isinstance(x, OpaqueModule | EagerStep))
    return {slot: part.usage.scaled(max(growth, 1)) for slot, part in parts}


def needs_runner(trace: Trace) -> bool:
    names = (*ops.OPAQUE, ops.ASSUME, ops.COUNT, ops.SHOW)
    return any(op.name in names for op in trace.symbolic.graph.operations)


def whole_of(trace: Trace) -> EagerStep | None:
    return trace.slots[0] if trace.slots and isinstance(trace.slots[0], EagerStep) else None


def loss_of(trace: Trace) -> EagerLoss | None:
    """The loss function, if it runs eagerly around planned modules."""
    modules = (held.request.stack[-1] for held in trace.slots if isinstance(held, OpaqueModule))
    return next((module for module in modules if isinstance(module, EagerLoss)), None)


def cost_of(trace: Trace, usages: Mapping[int, MemoryUsage], operation: Operation) -> Cost:
    """The cost of an opaque operation."""
    if operation.name in ops.TURNS:
        usage = usages[operation.args[0].slot]
        costs = usage.forward if operation.name == ops.OPAQUE_FORWARD else usage.backward
        return costs[int(operation.args[-1])]
    seconds = estimate(operation, trace.symbolic.graph.tier).seconds
    return Cost(
        seconds, _HOOK_COPIES * operation.output.nbytes if operation.name == ops.HOOK else 0
    )


class EagerRunner:
    """The state that the eager operations of one trace share during a step.

    Eager code may give a tensor no gradient in one step, as when it skips a layer. The graph then
    has zeros, and the runner knows that they stand for None.
    """

    def __init__(
        self, trace: Trace, meter: MemoryMeter, folder: Folder, limit: MemoryLimit
    ) -> None:
        self.results: list[Any] = []
        self._shown: list[torch.Tensor] = []
        self._trace, self._meter, self._limit = trace, meter, limit
        self._tape = SavedTensors(folder() if usages_of(trace, {}) else None)
        self._requests = [held.request for held in trace.slots if isinstance(held, OpaqueModule)]
        self._whole, self.loss, self._turns = whole_of(trace), loss_of(trace), Turns()
        self._sizes: Sizes = {}
        self._undo: Rollback | None = None
        self._given: tuple[Any, float] = (None, 1.0)
        self._runs: dict[int, OpaqueRun] = {}
        graph = trace.symbolic.graph
        self.has_eager_code = any(op.name in ops.OPAQUE for op in graph.operations)
        self._origins = _origins(trace) if self._requests else {}
        self._gradients = {f.parameter: f.gradient.value for f in trace.gradients if f.gradient}
        self._overwritten = {old for op in graph.operations for old, _ in op.overwrites}
        self._last_turns = {
            (op.name, op.args[0].slot): op for op in graph.operations if op.name in ops.TURNS
        }
        self._first_turns = {
            op.args[0].slot: op
            for op in reversed(graph.operations)
            if op.name == ops.OPAQUE_FORWARD
        }
        self._optional = self._optional_calls() if self._requests else {}
        used = (
            graph.values[view.value]
            for op in graph.operations
            for view in (ops.views_in(op.args[1]) if op.name == ops.OPAQUE_FORWARD else op.inputs())
            if op.name not in (ops.OPAQUE_BACKWARD, ops.HOOK)
        )
        slots = {value.slot for value in used if value.role in (Role.FROZEN, Role.TRAINABLE)}
        self._traced = [trace.slots[slot] for slot in slots] if self._requests else []
        self._changed: Sequence[torch.Tensor] = ()

    @property
    def skipped(self) -> Set[Region]:
        return self._turns.skipped

    @contextmanager
    def running(
        self,
        changed: Sequence[torch.Tensor],
        room_bytes: int,
        batch: Any,
        sizes: Sizes,
        weight: float,
    ) -> Iterator[None]:
        """Run a step, and undo it on a `GuardFailure`. The graph itself writes to the `changed`."""
        self._given, self._changed, self._sizes = (batch, weight), changed, sizes
        if self.loss:
            self.loss.bypass.batch = batch
        self._tape.start(room_bytes)
        states = [part_state(self._requests), self._trace.state] if self._requests else []
        generators = [
            *self._meter.device.generators,
            *self._trace.state.generators,
            *self._trace.generators,
        ]
        self._undo = undo = Rollback(*states, generators=generators)
        undo.save(changed)
        try:
            yield
        except (GuardFailure, Mispredicted, Divergence):
            undo.restore()
            raise
        except Shortage as shortage:
            undo.restore()
            if self._whole:
                # No other plan would give it more room.
                raise shortage.refusal() from None
            shortage.is_in_step = True
            raise
        except NonFiniteError:
            undo.restore_tensors()
            raise
        finally:
            self._undo, self._given, self._changed = None, (None, 1.0), ()
            self.results = []
            self._shown.clear()
            self._runs.clear()
            self._turns.skipped.clear()
            self._turns.absent.clear()
            if self.loss:
                self.loss.bypass.clear()

    def lacks(self, parameter: torch.Tensor) -> bool:
        return bool(self._turns.absent) and self._is_absent(self._gradients[parameter])

    def bind(self, call: Call) -> Thunk:
        name, held = call.operation.name, call.args[0]
        if name in (ops.ASSUME, ops.COUNT):
            return partial(held.check, *call.args[1:])
        if name == ops.SHOW:
            return partial(self._show, held)
        if name == ops.HOOK:
            return partial(self._call_hooks, held[0], call.args[1], call.out)
        is_forward = name == ops.INNER_ARGUMENTS
        return partial(
            self._turns.give_arguments if is_forward else self._turns.give_gradients, call
        )

    def bind_turn(self, call: Call, room: Room) -> Thunk:
        return partial(self._turns.post, EagerTurn(call, room))

    def take_turn(self, run_next: Callable[[], None]) -> None:
        """Starts the eager code whose first turn has been posted, unless it is running already."""
        if self._turns.is_eager:
            return
        with self._turns.eagerly(run_next):
            operation, part = self._turns.present.call.operation, self._turns.present.call.args[0]
            if isinstance(part, EagerStep):
                self._run_whole(part)
            elif operation.name == ops.OPAQUE_FORWARD:
                self._forward(operation.args[0].slot, part)
            else:
                self._backward(operation.args[0].slot, part)

    def next_shown(self, run_next: Callable[[], None]) -> torch.Tensor:
        """Runs the program's next calls until one shows a tensor."""
        while not self._shown:
            run_next()
        return self._shown.pop()

    def _show(self, tensor: torch.Tensor) -> None:
        self._meter.make_room(tensor.nbytes)
        self._shown[:] = [tensor.clone()]

    def _tracker(self, usage: MemoryUsage, with_tape: bool = True) -> OperationTracker:
        tracker = OperationTracker(
            self._tape if with_tape else None, self._undo, self._meter, limit=self._limit
        )
        tracker.headroom = usage.headroom
        return tracker

    def _run_whole(self, whole: EagerStep) -> None:
        batch, weight = self._given
        self.results = whole.run(batch, weight, self._tracker(whole.usage, whole.with_tape))

    def _forward(self, slot: int, part: OpaqueModule) -> None:
        tracker, stack, turns = self._tracker(part.usage), part.request.stack, self._turns
        step = StepState(turns, self._sizes, self._meter.device.generators, self._is_absent)
        inner = InnerRunner(part, tracker, step, self._optional[slot])
        self._runs[slot] = run = OpaqueRun(part.request, tracker, inner)
        outcome, outputs = run.forward(turns.present.given, part.observers)
        inner.skip_to(len(part.calls))
        outs = turns.advance(len(part.calls)).outs
        leaves = {leaf for leaf in run.leaves if not tracker.is_own(leaf)}
        pairs = zip(outcome.has_gradient, part.outcome.has_gradient, strict=False)
        if deed := self._mismatch(slot, part, outcome, outs):
            raise eager_failure(stack, deed)
        if any(now > before for now, before in pairs) or not leaves.issubset(part.weights):
            raise eager_failure(
                stack, "uses trainable tensors that its trial did not", inner.has_calls
            )
        if tracker.written and any(
            t.untyped_storage() in tracker.written for t in self._traced_tensors()
        ):
            raise eager_failure(stack, "changes a tensor that traced code uses", inner.has_calls)
        if slot == max(self._first_turns):
            self._check_hidden_changes()
        for out in outs:
            copy_between(out, outputs.pop(0))
        tracker.tend()

    def _traced_tensors(self) -> list[torch.Tensor]:
        return [held for held in self._traced if torch.is_tensor(held) and is_plain(held)]

    def _check_hidden_changes(self) -> None:
        """Look for changes that no operation shows. This runs once, so it blames no module."""
        assert self._undo is not None
        if path := self._trace.state.first_change():
            raise GuardFailure(f"eager code changes {path}, which is used outside it")
        own = {tensor.untyped_storage() for tensor in self._changed}
        others = (
            tensor for tensor in self._traced_tensors() if tensor.untyped_storage() not in own
        )
        if self._undo.any_changed(others):
            raise GuardFailure("eager code changes a tensor that is used outside it")

    def _mismatch(
        self, slot: int, part: OpaqueModule, found: Outcome, outs: Sequence[torch.Tensor]
    ) -> str | None:
        layouts = zip(map(TensorLayout.of, outs), found.layouts, strict=True)
        if found.result != part.outcome.result or not all(a.holds(b) for a, b in layouts):
            return "gives results whose shapes or Python values vary"
        first, last = self._first_turns[slot], self._last_turns[ops.OPAQUE_FORWARD, slot]
        ends = (view.value for view in ops.views_in((first.args[1], last.outputs)))
        if found.is_shared and not self._overwritten.isdisjoint(ends):
            return "returns a view, and one side of it is then changed in place"
        return None

    def _backward(self, slot: int, part: OpaqueModule) -> None:
        turns, last = self._turns, self._last_turns[ops.OPAQUE_BACKWARD, slot]
        views, early = dict(enumerate(last.outputs[1:])), dict[int, torch.Tensor]()

        def receive(number: int, gradient: torch.Tensor) -> None:
            if views[number] and turns.present.number == last.args[-1]:
                turns.give(turns.present.outs[number], views.pop(number), gradient)
            elif views[number]:
                early[number] = gradient

        pairs = zip(turns.present.given, turns.present.call.operation.args[1], strict=True)
        given = [None if view and self._is_absent(view.value) else found for found, view in pairs]
        self._runs.pop(slot).backward(given, part.weights, receive)
        outs = turns.advance(last.args[-1]).outs
        for number, view in views.items():
            if view:
                turns.give(outs[number], view, early.pop(number, None))

    def _optional_calls(self) -> dict[int, set[int]]:
        """For each opaque module, the inner calls whose weights get no gradient from elsewhere."""
        operations, found = self._trace.symbolic.graph.operations, {}
        seeds = {
            (op.args[0].slot, op.args[1]): set(op.writes)
            for op in operations
            if op.name == ops.INNER_GRADIENTS
        }
        for slot in self._first_turns:
            found[slot] = {
                number
                for number, call in enumerate(self._trace.slots[slot].calls)
                if (slot, number) not in seeds
                or all(
                    self._origins.get(self._gradients[weight], _SURE) <= seeds[slot, number]
                    for weight in call.weights
                    if weight in self._gradients
                )
            }
        return found

    def _call_hooks(self, weight: torch.Tensor, gradient: torch.Tensor, out: torch.Tensor) -> None:
        gradient = gradient.clone()
        for hook in () if self.lacks(weight) else private_torch.gradient_hooks(weight).values():
            if (result := hook(gradient)) is not None:
                gradient = result
        out.copy_(gradient)

    def _is_absent(self, value: int) -> bool:
        return self._origins.get(value, _SURE) <= self._turns.absent


def _origins(trace: Trace) -> dict[int, frozenset[int]]:
    """For each gradient, the results of opaque operations that it is a sum over."""
    graph = trace.symbolic.graph
    weight = (n for n, value in enumerate(graph.values) if value.slot == trace.input_count - 1)
    found = dict.fromkeys(weight, _SURE)
    for operation in graph.operations:
        if operation.name in (ops.OPAQUE_BACKWARD, ops.INNER_GRADIENTS):
            found |= {value: frozenset({value}) for value in operation.writes}
        elif operation.phase is Phase.BACKWARD and not found.keys().isdisjoint(operation.reads):
            origins = (found[value] for value in operation.reads if value in found)
            found |= dict.fromkeys(operation.writes, frozenset().union(*origins))
    return found
