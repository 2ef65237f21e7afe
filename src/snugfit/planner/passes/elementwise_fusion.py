"""Fuses chains of element-wise operations, and sums along rows, into vector programs.

A program rounds wherever the operations did, so no bit depends on where a chain is cut. It takes
the place of its last operation. Linear in the graph.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import COMPILED_TYPES, Graph
from snugfit.graph.values import View
from snugfit.graph.vector_programs import Code, VectorInstruction
from snugfit.planner.passes.vector_formulas import Register, allocated, formula_of, is_row_sum
from snugfit.sizes import MIB

_LEAST_ELEMENTS, _LEAST_WIDTH, _MOST_LEADING = 256, 16, 3
_MOST_OPERANDS, _FARTHEST, _HUGE_BYTES = 16, 32, 256 * MIB
# Alone, these give the same bits by PyTorch's kernels.
_EXACT = (ops.COPY, "aten.add.Tensor", "aten.sub.Tensor", "aten.mul.Tensor")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class _Member:
    """An operation on rows of some `width`. `lead` has its other sizes, but for those of 1."""

    index: int
    operation: Operation
    shape: Shape
    lead: Shape

    @property
    def width(self) -> int:
        return self.shape[-1]

    def steps(self, view: View) -> Shape:
        """An operand's strides along `lead`, and then along a row. A broadcast one is 0."""
        own = [0 if n == 1 else step for n, step in zip(view.shape, view.strides, strict=True)]
        padded = [0] * (len(self.shape) - len(own)) + own
        return (*(s for n, s in zip(self.shape[:-1], padded, strict=False) if n != 1), padded[-1])

    def is_flat(self) -> bool:
        """Whether each operand's rows are evenly spaced, so that any `lead` describes them."""
        return all(
            steps[axis] == steps[axis + 1] * self.lead[axis + 1]
            for steps in map(self.steps, self.operation.views())
            for axis in range(len(self.lead) - 1)
        )

    def placed(self, view: View, lead: Shape, width: int) -> View:
        """The operand, broadcast over the rows of a group."""
        *steps, along = self.steps(view)
        if lead != self.lead:
            steps = [steps[-1] * math.prod(lead[axis + 1 :]) for axis in range(len(lead))]
        return View(view.value, view.dtype, (*lead, width), (*steps, along), view.offset)


@dataclass(eq=False)
class _Group:
    members: list[_Member]
    lead: Shape
    width: int
    made: dict[int, _Member] = field(default_factory=dict)


def fuse_elementwise(graph: Graph) -> Graph:
    changed, readers = graph.changed_before_updates(), graph.readers()
    stored = {op.output.value for op in graph.operations if op.name == ops.DECODE}
    groups: dict[int, _Group] = {}
    open_values: dict[int, _Group] = {}
    for index, operation in enumerate(graph.operations):
        sources = [*dict.fromkeys(open_values[v] for v in operation.reads if v in open_values)]
        member = _member(graph, index, operation, changed, stored)
        group = member and _Group(
            [member], member.lead, member.width, {operation.writes[0]: member}
        )
        for source in sources:
            if member and group and _is_lean(source, readers):
                group = _joined(source, group, member) or group
            for value in source.made:
                open_values.pop(value, None)
        if group and group.width >= _LEAST_WIDTH:
            open_values |= dict.fromkeys(group.made, group)
            groups |= {found.index: group for found in group.members}
    operations = (
        _fused(groups[index], readers) if index in groups else operation
        for index, operation in enumerate(graph.operations)
        if index not in groups or groups[index].members[-1].index == index
    )
    return replace(graph, operations=tuple(operations))


def _member(
    graph: Graph, index: int, operation: Operation, changed: set[int], stored: set[int]
) -> _Member | None:
    if operation.effect or formula_of(operation) is None:
        return None
    views, source = operation.views(), operation.args[0].value
    # Converting a weight is for paging to do, as it reads the weight.
    is_weight = source in stored or not graph.values[source].temporary
    is_copy = operation.name == ops.COPY
    typed = views[1:] if is_copy and views[0].dtype == "uint8" else views
    if (is_copy and is_weight) or any(view.dtype not in COMPILED_TYPES for view in typed):
        return None
    if any(view.negated or view.value in changed for view in views):
        return None
    shape = (operation.args[0] if is_row_sum(operation) else operation.output).shape
    member = _Member(index, operation, shape, tuple(n for n in shape[:-1] if n != 1))
    is_large = bool(shape) and (member.width == 1 or math.prod(shape) >= _LEAST_ELEMENTS)
    if not is_large or len(member.lead) > _MOST_LEADING:
        return None
    return member if all(member.steps(view)[-1] in (0, 1) for view in views) else None


def _is_lean(source: _Group, readers: dict[int, list[int]]) -> bool:
    """Not if a reader's program would have to hold one more huge result beside its own."""
    result = source.members[-1].operation.output
    return result.nbytes <= _HUGE_BYTES or len(readers[result.value]) == 1


def _joined(source: _Group, group: _Group, reader: _Member) -> _Group | None:
    """The two groups as one, if the `reader` takes the source's values element by element."""
    members, last = (
        sorted([*source.members, *group.members], key=lambda m: m.index),
        source.members[-1],
    )
    if (
        group.width not in (source.width, 1)
        or math.prod(source.lead) != math.prod(group.lead)
        or last.operation.phase is not reader.operation.phase
        or reader.index - last.index > _FARTHEST
        or len({view for m in members for view in m.operation.views()}) > _MOST_OPERANDS
    ):
        return None
    leads = {m.lead for m in members if not m.is_flat()} or {source.lead}
    if len(leads) > 1:
        return None
    (lead,), width = leads, source.width
    for view in (view for view in reader.operation.inputs() if view.value in source.made):
        maker = source.made[view.value]
        if reader.placed(view, lead, width) != maker.placed(maker.operation.output, lead, width):
            return None
    return _Group(members, lead, width, source.made | group.made)


def _fused(group: _Group, readers: dict[int, list[int]]) -> Operation:
    last = group.members[-1].operation
    is_exact = last.name in _EXACT and last.args == tuple(last.inputs()) and not last.kwargs
    # PyTorch would first convert one operand, and write that out.
    is_mixed = len({view.dtype for view in last.inputs()}) > 1
    is_left = is_exact and len(group.members) == 1 and not is_mixed
    return last if is_left else _program_of(group, readers)


def _program_of(group: _Group, readers: dict[int, list[int]]) -> Operation:
    inside, program = {member.index for member in group.members}, list[VectorInstruction]()
    lead = (math.prod(group.lead),) if all(m.is_flat() for m in group.members) else group.lead
    lead = lead if group.lead else ()
    loaded, made, results = dict[View, Register](), dict[int, Register](), list[View]()
    stores: list[int] = []
    for member in group.members:
        operation, formula = member.operation, formula_of(member.operation)
        assert formula is not None

        def register(view: View, member: _Member = member) -> Register:
            if view.value in made:
                return made[view.value]
            if (placed := member.placed(view, lead, group.width)) not in loaded:
                loaded[placed] = Register(program, Code.LOAD, len(loaded))
            return loaded[placed]

        result = formula(*ops.map_views(operation.args, register), **dict(operation.kwargs))
        output, users = operation.output, readers.get(operation.output.value, [])
        if not inside.issuperset(users) or not users:
            stores.append(len(program))
            program.append(VectorInstruction(Code.STORE, len(results), result.number))
            width = 1 if output.shape[-1] == 1 else group.width
            results.append(member.placed(output, lead, width))
        is_rounded = output.dtype == "bfloat16" and not inside.isdisjoint(users)
        made[output.value] = result.apply(Code.ROUND) if is_rounded else result
    for at in stores:
        program[at] = program[at]._replace(target=len(loaded) + program[at].target)
    views = [*_in_memory_order([*loaded, *results], results[0])]
    args = (allocated(program), *views[: len(loaded)])
    return group.members[-1].operation.beside(ops.ELEMENTWISE, args, *views[len(loaded) :])


def _in_memory_order(views: Sequence[View], first: View) -> Iterator[View]:
    """The same views, with their leading dimensions in the order in which `first` lies."""
    order = [*sorted(range(len(first.shape) - 1), key=lambda axis: -first.strides[axis]), -1]
    for view in views:
        shape, strides = (
            tuple(part[axis] for axis in order) for part in (view.shape, view.strides)
        )
        yield replace(view, shape=shape, strides=strides)
