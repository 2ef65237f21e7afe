"""Runs a plan. Views and kernels are bound once, so that a step is a flat list of calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from snugfit.errors import SnugfitError, UsageError
from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.values import Role, Tier, View
from snugfit.planner.plan import Plan, Step
from snugfit.planner.prefixes import spared_by_cache
from snugfit.runtime import prefetching
from snugfit.runtime.arena import Arena
from snugfit.runtime.calls import Call, Thunk, in_turn, make_call, window
from snugfit.runtime.effects import HANDLED, Effects
from snugfit.runtime.kernels import kernel_named
from snugfit.runtime.meter import Meter
from snugfit.weights.storage import File, FileBytes, PackedBytes


@dataclass(frozen=True)
class Surroundings:
    """What a program works with, beyond its plan. A paged one of the `slots` is `FileBytes`."""

    slots: Sequence[Any]
    arena: Arena
    meter: Meter
    effects: Effects
    spill_file: File | None = None


class Program:
    """`memory(offset, nbytes)` gives the bytes behind an offset. By default that is the arena."""

    def __init__(
        self,
        plan: Plan,
        surroundings: Surroundings,
        base: int | None = 0,
        memory: Callable[[int, int], torch.Tensor] | None = None,
    ) -> None:
        self._plan, self._around, self._base = plan, surroundings, base if plan.pooled else None
        self._memory = memory or (surroundings.arena.window if plan.pooled else self._allocate)
        self._inputs: Sequence[Any] = ()
        self._allocated: dict[int, torch.Tensor] = {}
        self._views: dict[tuple[object, ...], torch.Tensor] = {}
        self._random_states: dict[int, torch.Tensor] = {}
        self._redrawn = {step.index for step in plan.steps if step.repeat and step.operation.random}
        values = plan.graph.values
        self._thunks = [
            self._bind(step)
            if plan.pooled and all(values[v].role is not Role.INPUT for v in step.operation.reads)
            else partial(self._bind_and_run, step)
            for step in plan.steps
        ]
        self._views.clear()
        for position, later in prefetching.announcements(plan.steps).items():
            announce = [self._announcer(plan.steps[i]) for i in later]
            self._thunks[position] = in_turn([*announce, self._thunks[position]])
        operations = [step.operation for step in plan.steps]
        caches = [surroundings.slots[op.args[0].slot] for op in operations if op.name == ops.CACHE]
        self._cache = caches[0] if caches else None
        spared = spared_by_cache(plan.graph, operations) if caches else set()
        self._after_a_hit = [
            partial(self._free, plan.steps[position]) if position in spared else thunk
            for position, thunk in enumerate(self._thunks)
        ] * bool(caches)
        observed = (i for i, op in enumerate(operations, start=1) if op.name == ops.OBSERVE)
        self.observing_steps = max(observed, default=0)

    def run(self, inputs: Sequence[Any], steps: int | None = None) -> None:
        """All of it, or only its first `steps`."""
        self._inputs, position = inputs, 0
        thunks = self._after_a_hit if self._cache and self._cache.look_up(inputs) else self._thunks
        try:
            for position, thunk in enumerate(islice(thunks, steps)):  # noqa: B007
                thunk()
        except SnugfitError:
            raise
        except (RuntimeError, IndexError) as error:
            operation = self._plan.steps[position].operation
            if operation.name in ops.OPAQUE:
                raise
            outcome = "Some weights or gradients had" if self._around.effects.changed else "Nothing"
            raise UsageError(
                f"{operation.kind} failed in {operation.source or 'the model or its loss'}: "
                f"{str(error).splitlines()[0].rstrip('.')}. {outcome} changed. Check the batch, "
                "for example that its token ids and labels are within the model's range."
            ) from error
        finally:
            self._inputs = ()
            self._allocated.clear()
            self._views.clear()
            self._random_states.clear()

    def _bind_and_run(self, step: Step) -> None:
        self._bind(step)()
        self._views.clear()
        self._free(step)

    def _free(self, step: Step) -> None:
        for offset in step.frees:
            self._allocated.pop(offset, None)

    def _allocate(self, offset: int, nbytes: int) -> torch.Tensor:
        if offset not in self._allocated:
            self._around.meter.make_room(nbytes)
            # Touched at once, so that the next allocation sees it in the meter.
            self._allocated[offset] = torch.zeros(nbytes, dtype=torch.uint8)
        return self._allocated[offset]

    def _operand(self, operation: Operation, offsets: dict[int, int], view: View) -> Any:
        found = self._tensor(offsets, view)
        # A loop hands the bytes on to its body.
        packing = None if operation.body else view.packing
        return PackedBytes.matrix(found, packing) if packing else found

    def _tensor(self, offsets: dict[int, int], view: View) -> Any:
        value = self._plan.graph.values[view.value]
        if value.role is Role.INPUT:
            given = self._inputs[value.slot]
            if isinstance(given, FileBytes):
                return _in_file(given, view)
            scale = given.element_size() / getattr(torch, view.dtype).itemsize
            return window(given.untyped_storage(), view, int(given.storage_offset() * scale))
        if value.role in (Role.OPTIMIZER_STATE, Role.GRADIENT):
            return None
        if value.tier is Tier.FILE:
            return _in_file(self._around.slots[value.slot], view)
        place = (offsets[view.value], value.nbytes) if value.temporary else value.slot
        key = (place, view.on(0))
        if key not in self._views:
            held = self._memory(*place) if isinstance(place, tuple) else self._around.slots[place]
            self._views[key] = window(held.untyped_storage(), view)
        return self._views[key]

    def _bind(self, step: Step) -> Thunk:
        operation, offsets = step.operation, dict(step.offsets)
        copies: list[Thunk] = []
        for old, new in operation.overwrites:
            # The old contents are still needed elsewhere, so the change is made to a copy.
            if old in offsets and offsets[old] != offsets[new]:
                nbytes = self._plan.graph.values[old].nbytes
                source = self._memory(offsets[old], nbytes)
                copies.append(partial(self._memory(offsets[new], nbytes).copy_, source))
                offsets[old] = offsets[new]
        operand = partial(self._operand, operation, offsets)
        call = make_call(operation, operand, self._around.slots.__getitem__)
        if step.tiling:
            thunk = self._loop(step, call)
        elif operation.name == ops.SPILL:
            thunk = partial(self._spilled(operation).write, call.args[1])
        elif operation.name == ops.RELOAD:
            thunk = partial(self._spilled(operation).read_into, call.out)
        elif operation.name in HANDLED:
            thunk = self._with_scratch(step, self._around.effects.bind(call))
        else:
            thunk = self._with_scratch(step, kernel_named(operation, step.cost.kernel)(call))
        if step.index in self._redrawn:
            thunk = partial(self._redraw if step.repeat else self._draw, step.index, thunk)
        return in_turn([*copies, thunk]) if copies else thunk

    def _spilled(self, operation: Operation) -> FileBytes:
        assert self._around.spill_file is not None
        view = operation.args[1] if operation.name == ops.SPILL else operation.output
        return FileBytes(self._around.spill_file, operation.args[0], torch.uint8, view.shape)

    def _announcer(self, step: Step) -> Thunk:
        operation, values = step.operation, self._plan.graph.values
        if operation.name in ops.CONSUMERS:
            return lambda: prefetching.announce(self._around.effects.paged_operands(operation))
        if operation.name == ops.RELOAD:
            return partial(prefetching.announce, [self._spilled(operation)])
        filed = (view for view in operation.inputs() if values[view.value].tier is Tier.FILE)
        return partial(prefetching.announce, [self._tensor({}, view) for view in filed])

    def _with_scratch(self, step: Step, thunk: Thunk) -> Thunk:
        meter, nbytes = self._around.meter, step.cost.scratch_bytes
        if not nbytes:
            return thunk

        def guarded() -> None:
            meter.make_room(nbytes)
            thunk()

        offset, room_bytes = step.workspace
        if not room_bytes or self._base is None:
            return guarded
        lend = partial(self._around.arena.lend, self._base + offset, room_bytes)

        def on_loan() -> None:
            meter.read()
            with lend():
                guarded()
                meter.read()

        return on_loan

    def _draw(self, index: int, thunk: Thunk) -> None:
        self._random_states[index] = torch.get_rng_state()
        thunk()

    def _redraw(self, index: int, thunk: Thunk) -> None:
        present = torch.get_rng_state()
        torch.set_rng_state(self._random_states[index])
        try:
            thunk()
        finally:
            torch.set_rng_state(present)

    def _loop(self, step: Step, call: Call) -> Thunk:
        assert step.tiling is not None
        loop, rows, body = step.operation.body, step.tiling.rows, step.tiling.body
        offset, nbytes = step.workspace
        whole = self._memory(offset, nbytes).numpy()
        base = None if self._base is None else self._base + offset

        def program(plan: Plan) -> Program:
            return Program(
                plan, self._around, base, lambda o, n: torch.from_numpy(whole[o : o + n])
            )

        programs = {rows: program(body)}
        if rest := loop.rows % rows:
            programs[rest] = program(_with_fewer_rows(body, loop.template.bind(rows=rest)))

        def run() -> None:
            order, count = torch.arange(loop.rows), loop.rows
            if loop.labels is not None:
                ignored = call.args[loop.labels] == loop.ignored
                order, count = ignored.argsort(stable=True), count - int(ignored.sum())
            for start in range(0, loop.rows, rows):
                indices = order[start : start + rows]
                tile = programs[len(indices)]
                if start < count:
                    tile.run([*call.args, indices])
                elif self._around.effects.is_sampling:
                    # Rows with no label add nothing to the loss, but are part of a layer's output.
                    tile.run([*call.args, indices], tile.observing_steps)

        return run


def _in_file(stored: FileBytes, view: View) -> FileBytes:
    return stored.window(getattr(torch, view.dtype), view.offset, view.shape)


def _with_fewer_rows(body: Plan, graph: Any) -> Plan:
    """The last tile of a loop: every value is smaller, so it fits where it did."""
    steps = tuple(replace(step, operation=graph.operations[step.index]) for step in body.steps)
    return replace(body, graph=graph, steps=steps)
