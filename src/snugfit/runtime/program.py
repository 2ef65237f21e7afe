"""Runs a plan. Views and kernels are bound once, so that a step is a flat list of calls."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import groupby, islice
from typing import Any

import torch

from snugfit.devices.interface import Work
from snugfit.devices.raw_bytes import part_of
from snugfit.errors import SnugfitError, UsageError
from snugfit.graph import operations as ops
from snugfit.graph.loops import ROWS
from snugfit.graph.operations import Operation, map_views
from snugfit.graph.symbolic_graph import varies
from snugfit.graph.symbolic_sizes import Size, Sizes
from snugfit.graph.values import View
from snugfit.kernels.calls import Call, Mispredicted, Thunk, in_turn, nothing
from snugfit.kernels.registry import as_run, follows_operands, kernel_named, takes_any_shape
from snugfit.planner.inner_regions import inner_regions
from snugfit.planner.passes.frozen_prefix import spared_by_cache
from snugfit.planner.plan import Instruction, Plan
from snugfit.runtime import prefetching
from snugfit.runtime.arena import Arena
from snugfit.runtime.graph_replay import Replayer
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.runtime.operands import Memory, Operands
from snugfit.runtime.side_effects import HANDLED, SideEffects
from snugfit.runtime.snapshot import Snapshot
from snugfit.sizes import round_up
from snugfit.weights.storage import File, FileBytes, read_into

Lead = Callable[[Callable[[], None]], None]
"""Makes as many of a run's first calls as it needs, one at a time, by the function it is given."""


@dataclass(frozen=True)
class RuntimeContext:
    """What a program works with, beyond its plan. A paged one of the `slots` is `FileBytes`."""

    slots: Sequence[Any]
    arena: Arena
    meter: MemoryMeter
    effects: SideEffects
    spill_file: File | None = None
    is_exact: bool = True


class Program:
    """By default its `memory` is the arena.

    The graph's varying numbers are taken at `sizes`, where no value is larger than in the plan.
    """

    def __init__(
        self,
        plan: Plan,
        context: RuntimeContext,
        sizes: Sizes | None = None,
        base: int | None = 0,
        memory: Memory | None = None,
    ) -> None:
        self._plan, self._context, self._base = plan, context, base if plan.pooled else None
        memory = memory or (context.arena.window if plan.pooled else None)
        self._operands = Operands(plan, context.slots, context.meter, sizes or {}, memory)
        self._device = context.arena.device
        self._flying: dict[int, Work] = {}
        self._random_states: dict[int, Snapshot] = {}
        self._redrawn = plan.redrawn()
        self._announcements = prefetching.announcements(plan)
        self._regions, self._run_next = inner_regions(plan), nothing
        self._thunks = [*map(self._thunk_at, range(len(plan.steps)))]
        self._gather_updates()
        self._operands.forget_views()
        operations = [step.operation for step in plan.steps]
        caches = [context.slots[op.args[0].slot] for op in operations if op.name == ops.CACHE]
        self._cache = caches[0] if caches else None
        self._after_a_hit = list(self._thunks) if caches else []
        for position in spared_by_cache(plan.graph, operations) if caches else ():
            self._after_a_hit[position] = self._skipped(position)
        observed = (i for i, op in enumerate(operations, start=1) if op.name == ops.OBSERVE)
        self.observing_steps = max(observed, default=0)
        self.identity, self._replayer = object(), None
        if plan.segments and (pool := context.arena.graphs) is not None:
            self._replayer = Replayer(self._thunks, plan.segments, pool, context.meter)

    def resize(self, sizes: Sizes) -> None:
        """Only the few calls that depend on the sizes are bound again."""
        if sizes == self._operands.sizes:
            return
        self._operands.resize(sizes)
        for position in self._bound_to_sizes:
            self._thunks[position] = self._thunk_at(position)

    def run(
        self, inputs: Sequence[Any], steps: int | None = None, lead: Lead | None = None
    ) -> None:
        """Runs the whole plan, or only its first `steps`."""
        position, waiting = 0, islice(self._calls(inputs), steps)

        def run_next() -> None:
            nonlocal position
            position, thunk = next(waiting)
            with self._explained(lambda: position):
                thunk()

        self._run_next = run_next
        try:
            self._operands.begin(inputs)
            if lead:
                lead(run_next)
            with self._explained(lambda: position):
                for position, thunk in waiting:  # noqa: B007
                    thunk()
        finally:
            for value in list(self._flying):
                self._await(value)
            self._operands.end()
            self._random_states.clear()
            self._run_next = nothing

    def _calls(self, inputs: Sequence[Any]) -> Iterator[tuple[int, Thunk]]:
        """The cache is asked only at the first call, since a lead may change what it depends on."""
        is_hit = self._cache and self._cache.look_up(inputs)
        thunks = self._after_a_hit if is_hit else self._thunks
        if self._replayer and not is_hit:
            yield from self._replayer.calls(self._operands.sizes)
        elif self._regions and (runner := self._context.effects.runner):
            for position, thunk in enumerate(thunks):
                is_skipped = self._regions.get(position) in runner.skipped
                yield position, self._skipped(position) if is_skipped else thunk
        else:
            yield from enumerate(thunks)

    def _skipped(self, position: int) -> Thunk:
        return partial(self._operands.free, self._plan.steps[position].frees)

    @contextmanager
    def _explained(self, position: Callable[[], int]) -> Iterator[None]:
        try:
            yield
        except SnugfitError:
            raise
        except (RuntimeError, IndexError) as error:
            operation = self._plan.steps[position()].operation
            if operation.name in ops.OPAQUE or isinstance(error, torch.OutOfMemoryError):
                raise
            where = operation.source or "the model or its loss"
            if isinstance(error, torch.linalg.LinAlgError):  # type: ignore[attr-defined]
                # Code that factors a matrix often catches this, and tries another way.
                raise Mispredicted(f"linear algebra in {where} failed on a batch") from error
            has_changed = self._context.effects.changed
            outcome = "Some weights or gradients had" if has_changed else "Nothing"
            raise UsageError(
                f"{operation.kind} failed in {where}: "
                f"{str(error).splitlines()[0].rstrip('.')}. {outcome} changed. Check the batch, "
                "for example that its token ids and labels are within the model's range."
            ) from error

    @cached_property
    def _bound_to_sizes(self) -> list[int]:
        return [i for i, step in enumerate(self._plan.steps) if _is_bound_to_sizes(step)]

    def _thunk_at(self, position: int) -> Thunk:
        plan, step = self._plan, self._plan.steps[position]
        inputs = self._operands.inputs_of(step.operation)
        is_late = not plan.pooled or (inputs and not _takes_moving_windows(step.operation, inputs))
        thunk = partial(self._bind_and_run, step) if is_late else self._bind(step)
        if step.operation.name in ops.TURNS:
            thunk = in_turn([thunk, self._take_turn])
        if step.aside:
            thunk = partial(self._start_aside, next(iter(step.offsets)), thunk)
        announce = [self._announcer(plan.steps[i]) for i in self._announcements.get(position, ())]
        return in_turn([*announce, thunk]) if announce else thunk

    def _take_turn(self) -> None:
        assert self._context.effects.runner is not None
        self._context.effects.runner.take_turn(self._run_next)

    def _start_aside(self, value: int, copy: Thunk) -> None:
        self._flying[value] = self._device.start_aside(copy)

    def _await(self, value: int) -> None:
        """A cache of the frozen layers may have spared the copy."""
        self._flying.pop(value, nothing)()

    def _gather_updates(self) -> None:
        """The first of a run of plain updates makes them all."""

        def is_plain(position: int) -> bool:
            step = self._plan.steps[position]
            is_busy = step.workspace[1] or step.traffic.calls or position in self._announcements
            return step.operation.name == ops.UPDATE and self._plan.pooled and not is_busy

        for are_plain, run in groupby(range(len(self._thunks)), is_plain):
            first, *rest = run
            if are_plain and rest:
                steps = [self._plan.steps[position] for position in (first, *rest)]
                calls = [self._operands.call(step.operation, step.offsets, False) for step in steps]
                scratch_bytes = max(step.cost.scratch_bytes for step in steps)
                together = self._context.effects.bind_updates(calls, scratch_bytes)
                self._thunks[first : rest[-1] + 1] = [together, *[nothing] * len(rest)]

    def _bind_and_run(self, step: Instruction) -> None:
        self._bind(step, is_late=True)()
        self._operands.forget_views()
        self._operands.free(step.frees)

    def _bind(self, step: Instruction, is_late: bool = False) -> Thunk:
        operation, offsets = step.operation, dict(step.offsets)
        copies: list[Thunk] = []
        for old, new in operation.overwrites:
            # The old contents are still needed elsewhere, so the change is made to a copy.
            if old in offsets and offsets[old] != offsets[new]:
                whole = View.contiguous(old, "uint8", (self._plan.graph.values[old].nbytes,))
                source = self._operands.tensor(offsets, whole)
                copies.append(partial(self._operands.tensor(offsets, whole.on(new)).copy_, source))
                offsets[old] = offsets[new]
        call = self._operands.call(operation, offsets, is_late)
        if step.tiling:
            thunk = self._loop(step, call)
        elif operation.name == ops.SPILL:
            thunk = partial(self._spilled(operation).write, call.args[1])
        elif operation.name == ops.RELOAD:
            thunk = partial(read_into, self._spilled(operation), call.out)
        elif operation.name == ops.AWAIT:
            thunk = partial(self._await, operation.reads[0])
        elif operation.name in ops.TURNS:
            assert self._context.effects.runner is not None
            thunk = self._context.effects.runner.bind_turn(call, partial(self._room, step))
        elif operation.name in HANDLED:
            thunk = self._with_scratch(step, self._context.effects.bind(call))
        else:
            thunk = self._with_scratch(step, self._kernel(step, call, is_late))
        if step.index in self._redrawn:
            thunk = partial(self._redraw if step.repeat else self._draw, step.index, thunk)
        return in_turn([*copies, thunk]) if copies else thunk

    def _kernel(self, step: Instruction, call: Call, is_late: bool) -> Thunk:
        operation, name = step.operation, step.cost.kernel
        kernel = kernel_named(operation, name)
        if is_late or follows_operands(operation, name) or not self._operands.inputs_of(operation):
            return as_run(operation, kernel(call), self._context.is_exact)
        return as_run(operation, lambda: kernel(call)(), self._context.is_exact)

    def _spilled(self, operation: Operation) -> FileBytes:
        assert self._context.spill_file is not None
        view = operation.args[1] if operation.name == ops.SPILL else operation.output
        shape = self._operands.present(view).shape
        return FileBytes(self._context.spill_file, operation.args[0], torch.uint8, shape)

    def _announcer(self, step: Instruction) -> Thunk:
        operation, values = step.operation, self._plan.graph.values
        if operation.name in ops.CONSUMERS:
            return lambda: prefetching.announce(self._context.effects.paged_operands(operation))
        if operation.name == ops.RELOAD:
            return partial(prefetching.announce, [self._spilled(operation)])
        filed = (view for view in operation.inputs() if values[view.value].tier.is_paged)
        return partial(prefetching.announce, [self._operands.tensor({}, view) for view in filed])

    def _with_scratch(self, step: Instruction, thunk: Thunk) -> Thunk:
        meter, nbytes = self._context.meter, step.cost.scratch_bytes
        if not nbytes:
            return thunk

        def guarded() -> None:
            meter.make_room(nbytes)
            thunk()

        def on_loan() -> None:
            with self._room(step):
                thunk()

        return on_loan if step.workspace[1] else guarded

    @contextmanager
    def _room(self, step: Instruction) -> Iterator[None]:
        """Makes room for a step's scratch, for which the arena may lend its pages."""
        meter, (offset, room_bytes) = self._context.meter, step.workspace
        with ExitStack() as stack:
            if room_bytes and self._base is not None:
                meter.read()
                stack.enter_context(self._context.arena.lend(self._base + offset, room_bytes))
                stack.callback(meter.read)
            meter.make_room(step.cost.scratch_bytes)
            yield

    def _draw(self, index: int, thunk: Thunk) -> None:
        self._random_states[index] = Snapshot(generators=self._device.generators)
        thunk()

    def _redraw(self, index: int, thunk: Thunk) -> None:
        with self._device.random_state_kept():
            self._random_states[index].restore_generators()
            thunk()

    def _loop(self, step: Instruction, call: Call) -> Thunk:
        assert step.tiling is not None
        loop, rows, body = step.operation.body, step.tiling.rows, step.tiling.body
        offset, nbytes = step.workspace
        memory = partial(part_of, self._operands.memory(offset, nbytes)) if body.pooled else None
        base = None if self._base is None else self._base + offset
        total = self._operands.number_of(loop.rows)
        # Other kernels keep memory for each shape that they have seen.
        unit = 1 if all(takes_any_shape(s.operation, s.cost.kernel) for s in body.steps) else rows

        @lru_cache(maxsize=3)
        def program(count: int) -> Program:
            return Program(body, self._context, {**self._operands.sizes, ROWS: count}, base, memory)

        def run() -> None:
            order, count = torch.arange(total, device=self._device.place), total
            if loop.labels is not None:
                ignored = call.args[loop.labels] == loop.ignored
                order, count = ignored.argsort(stable=True), count - int(ignored.sum())
            count = min(round_up(count, unit), total)
            for start in range(0, count, rows):
                indices = order[start : min(start + rows, count)]
                program(len(indices)).run([*call.args, indices])
            # Rows with no label add nothing to the loss, but are part of a layer's output.
            for start in range(count, total if self._context.effects.is_sampling else 0, rows):
                tile = program(len(indices := order[start : start + rows]))
                tile.run([*call.args, indices], tile.observing_steps)

        for count in {min(rows, total), total % rows} - {0} if unit > 1 else ():
            program(count)
        return run


def _is_bound_to_sizes(step: Instruction) -> bool:
    """Whether the call must be bound again when the sizes change."""
    op = step.operation
    if op.name == ops.UPDATE:
        return False
    tree: Any = (op.args, op.kwargs, op.outputs)
    if follows_operands(op, step.cost.kernel):
        tree = map_views(tree, lambda _: None)
    return varies(tree) or bool(op.body and type(op.body.rows) is Size)


def _takes_moving_windows(operation: Operation, inputs: list[View]) -> bool:
    """False if other code might keep one of the tensors, or an input might be no plain tensor."""
    is_plain = not any(view.packing or view.conjugated or view.negated for view in inputs)
    reaches_files = operation.name in ops.STORED_ARGUMENTS
    return is_plain and not (operation.effect or reaches_files)
