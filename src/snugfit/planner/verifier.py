"""Checks each plan, before it is used, by simulating it against a model of memory.

The verifier reads the table of operations, but shares no analysis with the planner.
"""

from bisect import bisect_left

from snugfit.errors import InvariantError
from snugfit.graph import operations as ops
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import View
from snugfit.planner.plan import Instruction, Plan


def verify(plan: Plan) -> None:
    """Raise `InvariantError` unless running the plan computes its graph inside its arena."""
    graph = plan.graph
    memory, scratch, side = _Memory(), _Memory(), _SideStream(graph)
    written = {value for operation in graph.operations for value in operation.writes}
    current = {i for i, v in enumerate(graph.values) if not v.temporary and i not in written}
    first_runs: dict[int, None] = {}
    for position, step in enumerate(plan.steps):
        try:
            _check_turn(graph, step, first_runs)
            _check_views(graph, step)
            _check_persistent_values(graph, step, current)
            _play(plan, step, memory)
            _play_scratch(step, scratch)
            side.play(step)
        except InvariantError as error:
            raise InvariantError(f"Step {position}, {step.operation.name}: {error}") from None
        if step.tiling:
            _require(step.tiling.body.arena_bytes <= step.workspace[1], "a loop lacks room")
            verify(step.tiling.body)
    _require(not side.flying, "a copy on the side stream is never awaited")
    _require(len(first_runs) == len(graph.operations), "an operation never runs")
    ordered = [
        index
        for index in first_runs
        if (op := graph.operations[index]).random or (op.effect and op.name not in ops.CONSUMERS)
    ]
    _require(ordered == sorted(ordered), "random draws or effects are out of order")
    sent = [index for index in first_runs if graph.operations[index].name == ops.SEND]
    _require(sent == sorted(sent), "gradients are not sent in the order that all workers keep")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise InvariantError(problem)


def _check_turn(graph: Graph, step: Instruction, first_runs: dict[int, None]) -> None:
    original = graph.operations[step.index]
    _require(step.repeat == (step.index in first_runs), "it is wrongly marked as repeated or not")
    expected = original.repeated() if step.repeat else original
    _require(step.operation is expected or step.operation == expected, "it is not the graph's")
    _require(not (step.repeat and original.effect), "it has an effect, and runs twice")
    first_runs[step.index] = None


def _check_views(graph: Graph, step: Instruction) -> None:
    operation = step.operation
    for view in operation.views():
        value = graph.values[view.value]
        _require(view.span_bytes <= value.nbytes, "a view reaches outside its value")
        _require(
            not value.tier.is_paged or _takes_from_file(operation, view),
            f"it uses a value in {value.tier.value} memory without bringing it in",
        )


def _takes_from_file(operation: ops.Operation, view: View) -> bool:
    if operation.body is None:
        return any(operation.args[i] is view for i in operation.facts.stored)
    body = operation.body.symbolic.graph
    return all(
        _takes_from_file(inner, used)
        for inner in body.operations
        for used in inner.inputs()
        if body.values[used.value].slot == operation.args.index(view)
    )


def _play_scratch(step: Instruction, scratch: "_Memory") -> None:
    operation = step.operation
    if operation.name == ops.SPILL:
        offset, view = operation.args
        scratch.write(view.value, offset, view.nbytes)
    elif operation.name == ops.RELOAD:
        found = scratch.holds(operation.output.value, operation.args[0])
        _require(found, "it reloads what is not in the scratch file")


def _check_persistent_values(graph: Graph, step: Instruction, current: set[int]) -> None:
    for value in step.operation.reads:
        persistent = not graph.values[value].temporary
        _require(
            not persistent or value in current, "it reads a weight or buffer of another moment"
        )
    for old, new in step.operation.overwrites:
        if not graph.values[old].temporary:
            current.remove(old)
            current.add(new)


def _play(plan: Plan, step: Instruction, memory: "_Memory") -> None:
    values, operation = plan.graph.values, step.operation
    reads = [value for value in operation.reads if values[value].temporary]
    for value in reads:
        _require(memory.holds(value, step.offsets.get(value)), f"value {value} is not there")
    writes = [
        (v, step.offsets[v], values[v].nbytes) for v in operation.writes if values[v].temporary
    ]
    writes.append((-1, *step.workspace))
    for value, offset, nbytes in writes:
        _require(offset >= 0 and offset % 16 == 0, "a value is not aligned")
        _require(not plan.pooled or offset + nbytes <= plan.arena_bytes, "it leaves the arena")
        for lost, lost_offset in memory.write(value, offset, nbytes):
            if lost == value or step.offsets.get(lost) != lost_offset:
                continue
            _require(lost not in operation.writes, "two of its results overlap")
            _require(
                lost_offset == offset and _may_overwrite(step, lost, value),
                f"it writes over value {lost} while reading it",
            )
    if not plan.pooled:
        _require(memory.held_bytes <= plan.arena_bytes, "more is alive than the plan says")
    memory.write(-1, *step.workspace, keep=False)
    for offset in step.frees:
        memory.write(-1, offset, 1, keep=False)


def _may_overwrite(step: Instruction, old: int, new: int) -> bool:
    operation = step.operation
    if (old, new) in operation.overwrites:
        return True
    if (rule := operation.facts.in_place) is None:
        return False
    others = ops.views_in(operation.args[1:]) if rule is ops.InPlace.FIRST_INPUT else []
    if any(view.value == old for view in others):
        return False
    layout = operation.output.layout
    return new >= 0 and all(v.layout == layout for v in operation.inputs() if v.value == old)


class _SideStream:
    """The copies in flight. Each follows all earlier steps, and any later step may overtake it."""

    def __init__(self, graph: Graph) -> None:
        self.flying: dict[int, Instruction] = {}
        self._graph = graph

    def play(self, step: Instruction) -> None:
        operation = step.operation
        if operation.name == ops.AWAIT:
            _require(self.flying.pop(operation.reads[0], None), "it awaits no copy")
        elif step.aside:
            _require(operation.name in ops.COPIES, "only copies may run on the side stream")
            (value,) = step.offsets
            _require(value not in self.flying, "its value is still being copied")
            self.flying[value] = step
        else:
            for copy in self.flying.values():
                self._check_apart(step, copy)

    def _check_apart(self, step: Instruction, copy: Instruction) -> None:
        operation, ((value, offset),) = step.operation, copy.offsets.items()
        is_arriving = copy.operation.name != ops.SPILL
        used = (*operation.writes, *operation.reads * is_arriving)
        spans = [(step.offsets[v], self._graph.values[v].nbytes) for v in used if v in step.offsets]
        end = offset + self._graph.values[value].nbytes
        for start, nbytes in (*spans, step.workspace):
            is_apart = not nbytes or start >= end or start + nbytes <= offset
            _require(is_apart, f"it races with the copy of value {value}")
        changed = {old for old, _ in operation.overwrites}
        _require(changed.isdisjoint(copy.operation.reads), "it changes what is being copied")
        if operation.name in (ops.SPILL, ops.RELOAD) and copy.operation.name != ops.READ:
            _require(operation.args[0] != copy.operation.args[0], "it races in the scratch file")


class _Memory:
    """A model of memory, which knows the value in each range of bytes."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._contents: dict[int, tuple[int, int]] = {}
        self._empty_values: set[int] = set()
        self.held_bytes = 0

    def holds(self, value: int, offset: int | None) -> bool:
        if offset in self._contents and self._contents[offset][0] == value:
            return True
        return value in self._empty_values

    def write(
        self, value: int, offset: int, nbytes: int, keep: bool = True
    ) -> list[tuple[int, int]]:
        """Write a value, and return each value that was in its way, with that value's offset."""
        if not nbytes:
            self._empty_values.add(value)
            return []
        low, high = bisect_left(self._starts, offset), bisect_left(self._starts, offset + nbytes)
        if low and self._starts[low - 1] + self._contents[self._starts[low - 1]][1] > offset:
            low -= 1
        lost = [(start, *self._contents.pop(start)) for start in self._starts[low:high]]
        self.held_bytes -= sum(size for _, _, size in lost)
        self._starts[low:high] = [offset] if keep else []
        if keep:
            self._contents[offset] = (value, nbytes)
            self.held_bytes += nbytes
        return [(other, start) for start, other, _ in lost]
