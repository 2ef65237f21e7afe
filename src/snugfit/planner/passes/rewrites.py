"""Passes that change a graph and no bit of its results. Each is linear in the graph's size."""

from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import View


def drop_unused(graph: Graph) -> Graph:
    """Leave out what nothing depends on. A random draw stays, for the draws that follow it."""
    needed: set[int] = set()
    kept = []
    for operation in reversed(graph.operations):
        persistent = any(not graph.values[old].temporary for old, _ in operation.overwrites)
        if (
            operation.effect
            or operation.random
            or persistent
            or needed.intersection(operation.writes)
        ):
            needed.update(operation.reads)
            kept.append(operation)
    return replace(graph, operations=tuple(reversed(kept)))


def free_whole_copies(graph: Graph) -> Graph:
    """A `copy_` over a whole temporary does not depend on what was there."""

    def freed(operation: Operation) -> Operation:
        if operation.name != "aten.copy_.default" or not isinstance(operation.args[1], View):
            return operation
        (target, source, *_), ((old, new),) = operation.args, operation.overwrites
        whole = target.nbytes == target.span_bytes == graph.values[old].nbytes
        if not (whole and graph.values[old].temporary):
            return operation
        return operation.beside(ops.COPY, (source,), target.on(new))

    return replace(graph, operations=tuple(map(freed, graph.operations)))


def skip_round_trips(graph: Graph) -> Graph:
    """A 16-bit tensor that is widened and narrowed again is the tensor itself.

    Under autocast, that befalls the input of each float32 adapter, and its gradient.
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
    """Whether it copies one temporary value to another, with each number in the same place."""
    if operation.name != ops.COPY:
        return False
    views = (operation.args[0], operation.output)
    values = [graph.values[view.value] for view in views]
    return (
        views[0].layout[1:] == views[1].layout[1:]
        and values[0].tier is values[1].tier
        and all(value.temporary for value in values)
        and all(v.nbytes == v.span_bytes == x.nbytes for v, x in zip(views, values, strict=True))
    )


def add_rows_in_place(graph: Graph) -> Graph:
    """A tied embedding's gradient goes straight into the other use's, with no table of its own."""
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
            if (
                maker.kind == "embedding_dense_backward"
                and maker.output == table
                and not maker.args[4]
            ):
                rows, indices, _, padding, _ = maker.args
                changed = (total.value, out.value)
                operations[index] = maker.beside(
                    ops.ADD_ROWS, (total, rows, indices, padding), overwrites=(changed,)
                )
                break
    return drop_unused(replace(graph, operations=tuple(operations)))


def narrow_masks(graph: Graph) -> Graph:
    """Draw dropout's masks as bytes, and widen them after.

    The draws are the same. They are slow to repeat, and this gives the planner a form that is a
    quarter of the size to keep.
    """
    builder = GraphBuilder(graph)
    producers = graph.producers()
    for operation in graph.operations:
        if operation.name == "aten.bernoulli_.float" and _fills_new_floats(
            graph, producers, operation
        ):
            mask = operation.args[0]
            blank = builder.tensor_like(mask, "uint8")
            drawn = blank.on(builder.next_version(blank.value))
            wide = mask.on(operation.overwrites[0][1])
            builder.add(
                operation.beside(ops.EMPTY, (), blank),
                replace(
                    operation,
                    args=(blank, *operation.args[1:]),
                    overwrites=((blank.value, drawn.value),),
                ),
                operation.beside(ops.COPY, (drawn,), wide),
            )
        else:
            builder.add(operation)
    return builder.build()


def _fills_new_floats(graph: Graph, producers: dict[int, int], operation: Operation) -> bool:
    mask = operation.args[0]
    if mask.value not in producers or "float" not in mask.dtype:
        return False
    producer = graph.operations[producers[mask.value]]
    whole = mask.nbytes == graph.values[mask.value].nbytes
    return producer.name == ops.EMPTY and producer.output == mask and whole
