"""Runs the layers of a very long sequence a tile of positions at a time.

Each operation that treats positions apart becomes one for each tile, with values of its own, so the
search can recompute or spill a tile alone. Attention is cut by its queries, and only its keys and
values stay whole. Linear in the graph, times the number of tiles.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from snugfit.graph import operations as ops
from snugfit.graph.costs import arithmetic
from snugfit.graph.operations import Operation, views_in
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import ITEM_BYTES, Tier, Value, View
from snugfit.planner.passes.elementwise_fusion import fuse_elementwise
from snugfit.planner.passes.rewrites import drop_unused
from snugfit.planner.passes.sequence_axes import PRODUCTS, Tiled, TiledForm, cut_forms
from snugfit.sizes import MIB

# Tiles are made if one operation's operands take twice `TILE_BYTES`. Each makes planning slower.
TILE_BYTES, FEWEST_POSITIONS, _MOST_TILES = 192 * MIB, 4096, 8
# Tiles gain nothing if more than this share of their bytes must be joined again.
_MOST_JOINED = 0.25


class _Layout(NamedTuple):
    """A value has so many `runs` of the whole sequence, with `position_bytes` for each position."""

    runs: int
    position_bytes: int


def tile_sequence(graph: Graph) -> Graph:
    is_closed = any(op.name in (*ops.OPAQUE, ops.CACHE) for op in graph.operations)
    length = _length_of(graph)
    if is_closed or graph.tier is not Tier.HOST or length < 2 * FEWEST_POSITIONS:
        return graph
    cut = (op for op in graph.operations if next(cut_forms(op, length), None))
    widest = max(
        (sum(graph.values[v].nbytes for v in {*op.reads, *op.writes}) for op in cut), default=0
    )
    if widest < 2 * TILE_BYTES:
        return graph
    count = min(int(widest) // TILE_BYTES, int(length) // FEWEST_POSITIONS, _MOST_TILES)
    tiler = _Tiler(graph, length, count)
    tiled = drop_unused(tiler.run())
    joined = sum(graph.values[v].nbytes for v in tiled.producers() if v in tiler.layouts)
    if joined > _MOST_JOINED * sum(graph.values[value].nbytes for value in tiler.layouts):
        return graph
    return fuse_elementwise(tiled) if graph.compiled else tiled


def _length_of(graph: Graph) -> int:
    """The rows of the matrix products that do the most arithmetic."""
    work = Counter[int]()
    for operation in graph.operations:
        if operation.name in PRODUCTS:
            work[operation.output.shape[0]] += arithmetic(operation)
    return max(work, key=work.__getitem__, default=0)


@dataclass
class _Stage:
    """Operations that run tile by tile, and the whole ones that wait for all the tiles.

    `made` are the values that the first write, and `late` those that the second do.
    """

    tiles: list[list[Operation]]
    after: list[Operation] = field(default_factory=list)
    made: set[int] = field(default_factory=set)
    late: set[int] = field(default_factory=set)
    read: set[int] = field(default_factory=set)
    is_ordered: bool = False

    def wait(self, operation: Operation) -> None:
        self.after.append(operation)
        self.late.update(operation.writes)
        self.read.update(operation.reads)
        self.is_ordered |= operation.random or operation.effect

    def can_be_passed_by(self, operation: Operation) -> bool:
        return (
            not (operation.effect or (operation.random and self.is_ordered))
            and all(value not in self.made and value not in self.late for value in operation.reads)
            and all(old not in self.read for old, _ in operation.overwrites)
        )


class _Tiler:
    """`layouts` has the values that are made in tiles."""

    def __init__(self, graph: Graph, length: int, count: int) -> None:
        self.layouts: dict[int, _Layout] = {}
        self._graph, self._builder, self._length = graph, GraphBuilder(graph), length
        self._step = (length + count - 1) // count
        self._sizes = [*[self._step] * (count - 1), length - (count - 1) * self._step]
        self._pieces: dict[int, list[int]] = {}
        self._joined: set[int] = set()
        self._changed = graph.changed_before_updates()
        self._stage = _Stage([[] for _ in self._sizes])

    def run(self) -> Graph:
        for operation in self._graph.operations:
            forms = [form for form in cut_forms(operation, self._length) if self._suits(form)]
            if forms:
                self._add_tiles(operation, max(forms, key=self._tiles_read))
            else:
                self._add_whole(operation)
        self._end_stage()
        return self._builder.build()

    def _suits(self, form: TiledForm) -> bool:
        """A sum of tiles is worth making only of operands that are in tiles."""
        sums = views_in(form.outputs)
        cuts = [cut for cut in form.outputs if type(cut) is Tiled]
        return (
            all(self._layout_of(cut) and cut.view.value not in self._changed for cut in cuts)
            and all("float" in view.dtype and self._graph.is_whole_temporary(view) for view in sums)
            and bool(cuts or self._tiles_read(form))
        )

    def _tiles_read(self, form: TiledForm) -> int:
        return sum(map(self._is_in_tiles, form.cuts()))

    def _is_in_tiles(self, cut: Tiled) -> bool:
        known = self.layouts.get(cut.view.value)
        return known is not None and known == self._layout_of(cut)

    def _layout_of(self, cut: Tiled) -> _Layout | None:
        """None unless each of the view's other axes stays within a position, or steps over runs."""
        (view, axis), length = cut, self._length
        item_bytes, rows = ITEM_BYTES[view.dtype], view.shape[axis] // length
        position, nbytes = rows * view.strides[axis], self._graph.values[view.value].nbytes
        if not position or nbytes != nbytes // (run := position * length * item_bytes) * run:
            return None
        last = self._within_position(view.offset, position) + (rows - 1) * view.strides[axis]
        for other, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
            if other != axis and size != 1:
                last += (size - 1) * self._within_position(stride, position)
        return _Layout(nbytes // run, position * item_bytes) if last < position else None

    def _within_position(self, number: int, position: int) -> int:
        """A stride or an offset, or 0 if it is a whole number of runs."""
        run = position * self._length
        return 0 if number == number // run * run else number

    def _add_whole(self, operation: Operation) -> None:
        self._join(operation, operation.reads)
        if self._stage.can_be_passed_by(operation):
            self._builder.add(operation)
            return
        self._stage.wait(operation)
        if operation.facts.barrier:
            self._end_stage()

    def _join(self, reader: Operation, values: Any) -> None:
        """Makes each value whole, if it is in tiles."""
        for value in values:
            if value in self.layouts and value not in self._joined:
                self._joined.add(value)
                runs, width = self.layouts[value]
                whole, *pieces = (
                    View.contiguous(piece, "uint8", (runs, size, width))
                    for piece, size in zip(
                        [value, *self._pieces[value]], [self._length, *self._sizes], strict=True
                    )
                )
                self._stage.wait(reader.beside("aten.cat.default", (tuple(pieces), 1), whole))

    def _add_tiles(self, operation: Operation, form: TiledForm) -> None:
        cuts = TiledForm(form.args, ()).cuts()
        whole = [*views_in(form.args), *(cut.view for cut in cuts if not self._is_in_tiles(cut))]
        self._join(operation, (values := [view.value for view in whole]))
        if not self._stage.late.isdisjoint(values):
            self._end_stage()
        stage, builder = self._stage, self._builder
        stage.read.update(operation.reads)
        stage.is_ordered |= operation.effect
        for cut in (cut for cut in form.outputs if type(cut) is Tiled):
            layout = self._layout_of(cut)
            assert layout is not None
            self.layouts[value := cut.view.value] = layout
            sizes = (layout.runs * size * layout.position_bytes for size in self._sizes)
            self._pieces[value] = [builder.add_value(Value(n, tile=t)) for t, n in enumerate(sizes)]
            stage.made.add(value)
        totals: dict[View, View] = {}
        for tile, operations in enumerate(stage.tiles):
            args, outputs = self._part(form.args, tile), self._part(form.outputs, tile)
            terms = {view: builder.tensor_like(view) for view in views_in(form.outputs)}
            outputs = tuple(terms.get(view, view) for view in outputs)
            operations.append(replace(operation, args=args, outputs=outputs))
            for result, term in terms.items():
                operations += self._added(operation, totals, result, term)
        for result, total in totals.items():
            stage.wait(operation.beside(ops.COPY, (total,), result))

    def _added(
        self, operation: Operation, totals: dict[View, View], result: View, term: View
    ) -> list[Operation]:
        """Sums are kept in float32, as a single kernel would keep them."""
        earlier, is_narrow = totals.get(result), ITEM_BYTES[term.dtype] < 4
        if earlier is None and not is_narrow:
            totals[result] = term
            return []
        totals[result] = total = self._builder.tensor_like(term, "float32" if is_narrow else None)
        if earlier is None:
            return [operation.beside(ops.COPY, (term,), total)]
        return [operation.beside("aten.add.Tensor", (earlier, term), total, pointwise=True)]

    def _part(self, item: Any, tile: int) -> Any:
        if type(item) is tuple:
            return tuple(self._part(member, tile) for member in item)
        if type(item) is not Tiled:
            return item
        (view, axis), length, size = item, self._length, self._sizes[tile]
        rows = view.shape[axis] // length
        shape, position = (
            (*view.shape[:axis], rows * size, *view.shape[axis + 1 :]),
            rows * view.strides[axis],
        )
        if not self._is_in_tiles(item):
            return replace(view, shape=shape, offset=view.offset + tile * self._step * position)

        def shortened(number: int) -> int:
            return number if self._within_position(number, position) else number // length * size

        strides = tuple(
            n if other == axis else shortened(n) for other, n in enumerate(view.strides)
        )
        piece = self._pieces[view.value][tile]
        return replace(
            view, value=piece, shape=shape, strides=strides, offset=shortened(view.offset)
        )

    def _end_stage(self) -> None:
        self._builder.add(*chain(*self._stage.tiles), *self._stage.after)
        self._stage = _Stage([[] for _ in self._sizes])
