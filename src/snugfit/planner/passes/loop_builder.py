"""Turns operations that work row by row into one loop over tiles of rows."""

from dataclasses import replace
from typing import Any

from snugfit.graph import operations as ops
from snugfit.graph.loops import ROWS, Loop
from snugfit.graph.operations import Operation, Phase
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.symbolic_sizes import named
from snugfit.graph.values import ITEM_BYTES, Role, Value, View
from snugfit.planner.passes.row_wise_ops import RowForm, Rows


class CannotTile(Exception):
    """The logits cannot be tiled. The message says why, and calls them "they"."""


def describe(operation: Operation) -> str:
    if operation.name == ops.RESULT:
        return "returning them among the extras"
    return f"{operation.kind} in {operation.source or 'the model or the loss function'}"


class LoopBuilder:
    """Builds a loop's body, and the operations around the loop that hold its results."""

    def __init__(self, graph: Graph, rows: int, leaving: set[int], loss: Operation) -> None:
        self.outer = GraphBuilder(graph)
        self._inner = GraphBuilder(tier=graph.tier)
        self._all_rows, self._rows = rows, named({ROWS: rows})[ROWS]
        self._leaving = leaving
        self._loss = loss
        self._arguments: dict[View, View] = {}
        self._gathered: dict[View, View] = {}
        self._tiles: dict[int, View] = {}
        self._sums: set[int] = set()
        self._overwrites: list[tuple[int, int]] = []
        self._before: list[Operation] = []
        self._after: list[Operation] = []
        self._indices = self._tile("int64", ())

    def add(self, operation: Operation, form: RowForm) -> None:
        args = tuple(self._operand(operation, arg) for arg in form.args)
        if operation.overwrites:
            ((old, new),) = operation.overwrites
            if old not in self._tiles or new in self._leaving:
                raise CannotTile(f"{describe(operation)} changes a whole tensor in place")
            tile = self._tiles[old]
            self._tiles[new] = tile.on(self._inner.next_version(tile.value))
            pair = (tile.value, self._tiles[new].value)
            self._inner.add(replace(operation, args=args, overwrites=(pair,)))
        elif operation.kind == "mm" and isinstance(total := form.outputs[0], View):
            self._write_out(operation, ops.ADD_PRODUCT, self._sum(operation, total), *args)
        else:
            outputs = tuple(self._result(operation, result) for result in form.outputs)
            self._inner.add(replace(operation, args=args, outputs=outputs))
            for result, part in zip(form.outputs, outputs, strict=True):
                self._keep(operation, result, part)

    def finish(
        self, tile_choices: tuple[int, ...], may_skip: bool, phase: Phase
    ) -> list[Operation]:
        _, labels, _, _, ignored = self._loss.args
        arguments = tuple(self._arguments)
        indices = self._inner.values[self._indices.value]
        self._inner.values[self._indices.value] = replace(
            indices, role=Role.INPUT, slot=len(arguments)
        )
        position = arguments.index(labels) if may_skip else None
        body = Loop(
            SymbolicGraph(self._inner.build()), self._all_rows, tile_choices, position, ignored
        )
        loop = self._loss.beside(ops.LOOP, arguments, overwrites=tuple(self._overwrites), body=body)
        source = next((op.source for op in self._inner.operations if op.source), "")
        return [*self._before, replace(loop, source=source, phase=phase), *self._after]

    def _tile(self, dtype: str, row_shape: tuple[int, ...]) -> View:
        return self._inner.tensor(dtype, (self._rows, *row_shape))

    def _argument(self, view: View) -> View:
        """The view in the loop's body for a tensor of the graph around the loop."""
        if view not in self._arguments:
            inner = replace(view, offset=0)
            tier = self.outer.values[view.value].tier
            tier = self._inner.tier if tier.is_paged else tier
            value = Value(inner.span_bytes, Role.INPUT, tier, len(self._arguments))
            self._arguments[view] = inner.on(self._inner.add_value(value))
        return self._arguments[view]

    def _operand(self, operation: Operation, operand: Any) -> Any:
        if isinstance(operand, View):
            if operand.value in self._tiles or operand.value in self._sums:
                raise CannotTile(f"{describe(operation)} needs all their rows at once")
            return self._argument(operand)
        if not isinstance(operand, Rows):
            return operand
        view = operand.view
        if view.value in self._tiles:
            made = self._tiles[view.value]
            if view.value in self._sums or view.strides[0] != made.strides[0] or view.offset:
                raise CannotTile(f"{describe(operation)} mixes their rows")
            tile = replace(view, value=made.value, shape=(self._rows, *view.shape[1:]))
        else:
            if view not in self._gathered:
                self._gathered[view] = self._tile(view.dtype, view.shape[1:])
                args = (self._argument(view), 0, self._indices)
                gather = operation.beside("aten.index_select.default", args, self._gathered[view])
                self._inner.add(gather)
            tile = self._gathered[view]
        return tile.transposed() if operand.transposed else tile

    def _result(self, operation: Operation, result: Rows | View | None) -> View | None:
        if not isinstance(result, Rows):
            return result and self._inner.tensor(result.dtype, result.shape)
        view = result.view
        if view.offset or not view.is_contiguous:
            raise CannotTile(f"{describe(operation)} does not keep their rows together")
        self._tiles[view.value] = self._tile(view.dtype, view.shape[1:])
        return self._tiles[view.value]

    def _keep(self, operation: Operation, result: Rows | View | None, tile: View | None) -> None:
        """Put a tile's part of a result where the rest of the graph looks for it."""
        if isinstance(result, Rows) and result.view.value in self._leaving:
            whole = self._zeroed(operation, result.view)
            self._write_out(operation, "aten.index_copy_.default", whole, 0, self._indices, tile)
        elif isinstance(result, View):
            self._sums.add(result.value)
            if result.value in self._leaving:
                self._write_out(operation, "aten.add_.Tensor", self._sum(operation, result), tile)

    def _sum(self, operation: Operation, total: View) -> View:
        """A zeroed total for the tiles to add to, in at least float32 as in a single kernel."""
        self._sums.add(total.value)
        if ITEM_BYTES[total.dtype] >= 4:
            return self._zeroed(operation, total)
        precise = self.outer.tensor_like(total, "float32")
        self._after.append(operation.beside(ops.COPY, (precise,), total))
        return self._zeroed(operation, precise)

    def _zeroed(self, operation: Operation, final: View) -> View:
        start = final.on(self.outer.next_version(final.value))
        self._before.append(operation.beside(ops.FILL, (0,), start))
        self._overwrites.append((start.value, final.value))
        return self._argument(start)

    def _write_out(self, operation: Operation, name: str, target: View, *args: Any) -> None:
        pair = (target.value, self._inner.next_version(target.value))
        self._inner.add(operation.beside(name, (target, *args), overwrites=(pair,)))
