"""Passes that change a graph and no bit of its results. Each is linear in the graph's size."""

from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import View

_SHARED = (ops.COPY, "aten.cat.default", "aten.neg.default", ops.PACK_MASK)
_LAYER_NORMS = ("aten.native_layer_norm.default", "aten.native_layer_norm_backward.default")


def drop_unused(graph: Graph) -> Graph:
    """Remove dead operations. A random draw stays, because it moves the generator on."""
    needed: set[int] = set()
    kept = []
    for operation in reversed(graph.operations):
        if graph.must_run(operation) or needed.intersection(operation.writes):
            needed.update(operation.reads)
            kept.append(operation)
    return replace(graph, operations=tuple(reversed(kept)))


def drop_repeats(graph: Graph) -> Graph:
    """Convert, join, negate or pack a tensor once for all the layers that read it."""
    changed = graph.changed_before_updates()
    handed_over = {v for operation in graph.operations if operation.effect for v in operation.reads}
    first, originals, operations = dict[object, tuple[int, ...]](), dict[int, int](), []
    for operation in graph.operations:
        if not originals.keys().isdisjoint(operation.reads):
            operation = operation.with_inputs(lambda v: v.on(originals.get(v.value, v.value)))
        if operation.name in _SHARED and handed_over.isdisjoint(operation.writes):
            values, result = (*operation.reads, *operation.writes), operation.output
            if changed.isdisjoint(values) and all(graph.values[v].temporary for v in values):
                tier = graph.values[result.value].tier
                key = (operation.name, operation.args, operation.phase, result.on(0), tier)
                if (earlier := first.setdefault(key, operation.writes)) != operation.writes:
                    originals.update(zip(operation.writes, earlier, strict=True))
                    continue
        operations.append(operation)
    return replace(graph, operations=tuple(operations))


def free_whole_copies(graph: Graph) -> Graph:
    """Make each `copy_` over a whole temporary independent of the temporary's old contents."""

    def freed(operation: Operation) -> Operation:
        if operation.name != "aten.copy_.default" or not isinstance(operation.args[1], View):
            return operation
        (target, source, *_), ((_, new),) = operation.args, operation.overwrites
        if not graph.is_whole_temporary(target):
            return operation
        return operation.beside(ops.COPY, (source,), target.on(new))

    return replace(graph, operations=tuple(map(freed, graph.operations)))


def skip_round_trips(graph: Graph) -> Graph:
    """Use a 16-bit tensor itself wherever it is widened to float32 and narrowed again.

    Under autocast, that happens to the input of each float32 adapter, and to its gradient.
    """
    changed = {old for operation in graph.operations for old, _ in operation.overwrites}
    handed_over = {v for operation in graph.operations if operation.effect for v in operation.reads}
    widened: dict[int, View] = {}
    originals: dict[int, int] = {}
    operations = []
    for operation in graph.operations:
        if not originals.keys().isdisjoint(operation.reads):
            operation = operation.with_inputs(lambda v: v.on(originals.get(v.value, v.value)))
        operations.append(operation)
        if not _converts_whole(graph, operation):
            continue
        (source,), result = operation.args, operation.output
        if not changed.isdisjoint((source.value, result.value)):
            continue
        if source.dtype in ("bfloat16", "float16") and result.dtype == "float32":
            widened[result.value] = source
        first = widened.get(source.value) if source.dtype == "float32" else None
        if first and first.dtype == result.dtype and result.value not in handed_over:
            originals[result.value] = first.value
    return replace(graph, operations=tuple(operations))


def _converts_whole(graph: Graph, operation: Operation) -> bool:
    """Whether the operation copies one whole temporary to another, in the same layout."""
    if operation.name != ops.COPY:
        return False
    source, result = operation.args[0], operation.output
    return (
        source.layout[1:] == result.layout[1:]
        and graph.values[source.value].tier is graph.values[result.value].tier
        and all(map(graph.is_whole_temporary, (source, result)))
    )


def straighten_residuals(graph: Graph) -> Graph:
    """Make a sum contiguous if a layer norm reads it, and no reader depends on its layout.

    After a convolution, the whole residual stream is transposed. Each norm would copy it, and each
    addition would read one of its operands across the rows.
    """
    readers, straight = graph.readers(), dict[int, View]()

    def takes_any_layout(reader: Operation, view: View) -> bool:
        is_free = reader.pointwise or reader.name in (ops.COPY, ops.OBSERVE, *_LAYER_NORMS)
        is_whole = all(own == view for own in reader.inputs() if own.value == view.value)
        return is_free and is_whole and not reader.overwrites

    for operation in graph.operations:
        if operation.name != "aten.add.Tensor" or (out := operation.output).is_contiguous:
            continue
        own = [graph.operations[index] for index in readers.get(out.value, ())]
        is_normalized = any(reader.name in _LAYER_NORMS for reader in own)
        is_movable = graph.is_whole_temporary(out) and all(takes_any_layout(r, out) for r in own)
        if is_normalized and is_movable:
            straight[out.value] = View.contiguous(out.value, out.dtype, out.shape)

    def changed(operation: Operation) -> Operation:
        if straight.keys().isdisjoint((*operation.reads, *operation.writes)):
            return operation
        tree = (operation.args, operation.kwargs, operation.outputs)
        args, kwargs, outputs = ops.map_views(tree, lambda view: straight.get(view.value, view))
        return replace(operation, args=args, kwargs=kwargs, outputs=outputs)

    return replace(graph, operations=tuple(map(changed, graph.operations)))


def add_rows_in_place(graph: Graph) -> Graph:
    """Add a tied embedding's gradient straight to the other use's, with no table of its own."""
    producers, readers = graph.producers(), graph.readers()

    def is_own_table(view: object, index: int, like: View) -> bool:
        return (
            isinstance(view, View)
            and view.on(like.value) == like
            and graph.values[view.value].temporary
            and graph.values[view.value].nbytes == like.nbytes
            and readers[view.value] == [index]
        )

    operations = list(graph.operations)
    for index, operation in enumerate(graph.operations):
        if operation.name != "aten.add.Tensor" or operation.kwargs or len(operation.reads) != 2:
            continue
        out = operation.output
        if not out.is_contiguous or not all(is_own_table(a, index, out) for a in operation.args):
            continue
        for total, table in (operation.args, operation.args[::-1]):
            maker = graph.operations[producers[table.value]]
            if maker.kind != "embedding_dense_backward" or maker.output != table:
                continue
            rows, indices, _, padding, scales_by_frequency = maker.args
            if not scales_by_frequency:
                args, pair = (total, rows, indices, padding), (total.value, out.value)
                operations[index] = maker.beside(ops.ADD_ROWS, args, overwrites=(pair,))
                break
    return drop_unused(replace(graph, operations=tuple(operations)))


def narrow_masks(graph: Graph) -> Graph:
    """Draw dropout's masks as bytes, and widen them afterwards.

    The draws do not change. They are slow to repeat, and a mask of bytes takes a quarter of the
    memory to keep.
    """
    builder = GraphBuilder(graph)
    producers = graph.producers()
    for operation in graph.operations:
        if not _draws_new_floats(graph, producers, operation):
            builder.add(operation)
            continue
        mask, *options = operation.args
        blank = builder.tensor_like(mask, "uint8")
        drawn = blank.on(builder.next_version(blank.value))
        builder.add(
            operation.beside(ops.EMPTY, (), blank),
            replace(operation, args=(blank, *options), overwrites=((blank.value, drawn.value),)),
            operation.beside(ops.COPY, (drawn,), mask.on(operation.overwrites[0][1])),
        )
    return builder.build()


def _draws_new_floats(graph: Graph, producers: dict[int, int], operation: Operation) -> bool:
    if operation.name != "aten.bernoulli_.float":
        return False
    mask = operation.args[0]
    if mask.value not in producers or "float" not in mask.dtype:
        return False
    producer = graph.operations[producers[mask.value]]
    whole = mask.nbytes == graph.values[mask.value].nbytes
    return producer.name == ops.EMPTY and producer.output == mask and whole
