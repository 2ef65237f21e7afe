"""Prunes the positions of a sequence that cannot reach the loss.

A classifier reads one position of its last layer. Back to the last operation that mixes positions,
the others need not be computed, and their gradients are zero. Dropout still draws its whole masks.
Results agree to rounding. Linear in the graph's size.
"""

from dataclasses import dataclass, replace
from typing import Any

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import Role, View
from snugfit.planner.passes.rewrites import drop_unused
from snugfit.planner.passes.row_wise_ops import RowForm, Rows, norm_form, row_form

_SPREAD = "aten.select_backward.default"


@dataclass(frozen=True)
class _Choice:
    """The one `position` that is kept in each of `sequences` sequences of `length`."""

    sequences: int
    length: int
    position: int

    @property
    def rows(self) -> int:
        return self.sequences * self.length

    def of(self, rows: View) -> View:
        (step, *strides), shape = rows.strides, (self.sequences, *rows.shape[1:])
        offset = rows.offset + self.position * step
        return replace(rows, shape=shape, strides=(step * self.length, *strides), offset=offset)


def prune_positions(graph: Graph) -> tuple[Graph, int]:
    """The pruned graph, and how many of its operations work on the chosen position alone."""
    seed = next((op for op in graph.operations if op.name == _SPREAD), None)
    if seed is None or len(seed.output.shape) != 3 or seed.args[2] % 3 != 1:
        return graph, 0
    (sequences, length, width), position = seed.output.shape, seed.args[3]
    choice = _Choice(sequences, length, position + length if position < 0 else position)
    if not (width and sequences and _is_whole(graph, seed.output)) or graph.works_on_host(seed):
        return graph, 0
    backward = _with_zero_rows(graph, choice, seed)
    forward = _with_unread_rows(graph, choice, backward)
    if not (backward or forward):
        return graph, 0
    rewriter = _Rewriter(graph, choice)
    for index, operation in enumerate(graph.operations):
        if operation is seed:
            rewriter.add_seed(operation)
        elif index in backward:
            rewriter.add_backward(operation, backward[index])
        elif index in forward:
            rewriter.add_forward(operation, forward[index])
        else:
            rewriter.add_other(operation)
    return drop_unused(rewriter.builder.build()), len(backward) + len(forward)


def _is_whole(graph: Graph, view: View) -> bool:
    value = graph.values[view.value]
    return value.temporary and view.is_contiguous and view.nbytes == value.nbytes


def _form(graph: Graph, operation: Operation, rows: int, known: View) -> RowForm | None:
    """The operation cut by rows, given one of its tensors that is `known` to have those rows."""
    is_fixed = operation.effect or operation.overwrites or graph.works_on_host(operation)
    if is_fixed or not _is_whole(graph, known):
        return None
    form = norm_form(operation, rows)
    if form is None and not operation.kind.startswith("nll_loss"):
        views = operation.views()
        widest = known if "mm" in operation.kind else max(views, key=lambda view: view.numel)
        form = row_form(operation, rows, widest.shape[-1], {known.value}) if widest.shape else None
    made = [item.view for item in form.outputs if isinstance(item, Rows)] if form else []
    return form if all(_is_whole(graph, view) for view in made) else None


def _with_zero_rows(graph: Graph, choice: _Choice, seed: Operation) -> dict[int, RowForm]:
    """The operations on gradients that are zero except at the chosen position."""
    sparse, found = {seed.output.value}, {}

    def is_sparse(item: Any) -> bool:
        return isinstance(item, Rows) and item.view.value in sparse and _is_whole(graph, item.view)

    for index, operation in enumerate(graph.operations):
        known = next((view for view in operation.inputs() if view.value in sparse), None)
        if known is None or not (operation.facts.keeps_zeros or operation.kind == "add"):
            continue
        known = known.transposed() if operation.kind == "mm" and not known.is_contiguous else known
        if not (form := _form(graph, operation, choice.rows, known)):
            continue
        zeros = [is_sparse(arg) for arg in form.args[:2]]
        is_product = operation.kind in ("mul", "mm")
        if all(zeros) if operation.kind == "add" else any(zeros if is_product else zeros[:1]):
            found[index] = form
            sparse.update(item.view.value for item in form.outputs if isinstance(item, Rows))
    return found


def _with_unread_rows(
    graph: Graph, choice: _Choice, backward: dict[int, RowForm]
) -> dict[int, RowForm]:
    """The operations whose results are read only at the chosen position.

    Neither a monitor nor a cache of the frozen layers may change a bit. So a value that a monitor
    reads is computed a second time, and a value that depends on no trainable weight is not pruned.
    """
    trained = {number for number, value in enumerate(graph.values) if value.role is Role.TRAINABLE}
    for operation in graph.operations:
        if not trained.isdisjoint(operation.reads):
            trained.update(operation.writes)
    in_full: set[int] = set()
    in_part: dict[int, View] = {}
    found: dict[int, RowForm] = {}
    for index, operation in reversed(list(enumerate(graph.operations))):
        if operation.name == ops.OBSERVE:
            continue
        form, writes = backward.get(index), operation.writes
        if form is None and writes and in_full.isdisjoint(writes) and writes[0] in trained:
            known = in_part.get(writes[0]) if operation.outputs else None
            form = _form(graph, operation, choice.rows, known) if known else None
            if form and all(isinstance(item, Rows) for item in form.outputs):
                found[index] = form
            else:
                form = None
        for item in form.args if form else operation.inputs():
            if isinstance(item, Rows):
                rows, views = item.view if _is_whole(graph, item.view) else None, [item.view]
            else:
                views = ops.views_in((item,))
                rows = None if form else _rows_behind(graph, choice, operation, item)
            if rows:
                in_part[rows.value] = rows
            else:
                in_full.update(view.value for view in views)
    return found


def _rows_behind(graph: Graph, choice: _Choice, reader: Operation, view: View) -> View | None:
    """The whole value as rows, if the view is just the chosen rows or their transpose."""
    is_fixed = reader.effect or reader.overwrites or reader.name in ops.OPAQUE
    if len(view.shape) != 2 or is_fixed or graph.is_on_host(view):
        return None
    for seen in (view, view.transposed()):
        rows = View.contiguous(view.value, view.dtype, (choice.rows, seen.shape[1]))
        if choice.of(rows).layout == seen.layout and _is_whole(graph, rows):
            return rows
    return None


class _Rewriter:
    """Adds the pruned operations. It still makes the whole values, for `drop_unused` to remove."""

    def __init__(self, graph: Graph, choice: _Choice) -> None:
        self.builder, self._graph, self._choice = GraphBuilder(graph), graph, choice
        self._pruned: dict[int, int] = {}
        self._gathered: dict[View, View] = {}

    def add_seed(self, seed: Operation) -> None:
        rows = View.contiguous(seed.output.value, seed.output.dtype, (1, seed.output.shape[2]))
        self.builder.add(seed.beside(ops.COPY, seed.args[:1], self._result(Rows(rows))), seed)

    def add_forward(self, operation: Operation, form: RowForm) -> None:
        self.builder.add(operation)
        self._add_pruned(operation, form)

    def add_backward(self, operation: Operation, form: RowForm) -> None:
        self._add_pruned(operation, form)
        sequences, length = self._choice.sequences, self._choice.length
        for rows in (item.view for item in form.outputs if isinstance(item, Rows)):
            whole = View.contiguous(rows.value, rows.dtype, (sequences, length, *rows.shape[1:]))
            args = (self._operand(operation, Rows(rows)), whole.shape, 1, self._choice.position)
            self.builder.add(operation.beside(_SPREAD, args, whole))

    def add_other(self, operation: Operation) -> None:
        def pruned(view: View) -> View:
            rows = view.value in self._pruned and _rows_behind(
                self._graph, self._choice, operation, view
            )
            if not rows:
                return view
            is_transposed = self._choice.of(rows).layout != view.layout
            found: View = self._operand(operation, Rows(rows, is_transposed))
            return found

        is_reader = not self._pruned.keys().isdisjoint(operation.reads)
        self.builder.add(operation.with_inputs(pruned) if is_reader else operation)

    def _add_pruned(self, operation: Operation, form: RowForm) -> None:
        args = tuple(self._operand(operation, item) for item in form.args)
        outputs = tuple(self._result(o) if isinstance(o, Rows) else o for o in form.outputs)
        self.builder.add(replace(operation, args=args, outputs=outputs))

    def _operand(self, operation: Operation, item: Any) -> Any:
        if not isinstance(item, Rows):
            return item
        rows, chosen = item.view, self._choice.of(item.view)
        if rows.value in self._pruned and _is_whole(self._graph, rows):
            found = View.contiguous(self._pruned[rows.value], rows.dtype, chosen.shape)
        elif rows in self._gathered:
            found = self._gathered[rows]
        else:
            # Some kernels take it for granted that their operands are contiguous.
            found = self._gathered[rows] = self.builder.tensor(rows.dtype, chosen.shape)
            self.builder.add(operation.beside(ops.COPY, (chosen,), found))
        return found.transposed() if item.transposed else found

    def _result(self, rows: Rows) -> View:
        made = self.builder.tensor(rows.view.dtype, self._choice.of(rows.view).shape)
        self._pruned[rows.view.value] = made.value
        return made
