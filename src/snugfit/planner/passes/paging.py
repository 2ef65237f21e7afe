"""Offloads weights: rewrites a graph so that each is in the arena only while an operation uses it.

Each use of a weight that is in a file, quantized or in another type gets a read of its own just
before it. An embedding reads only its rows, and a product with a large matrix takes it a block at a
time, and only the experts that have rows. `keep` undoes this for the weights that turn out to have
room in memory, where quantized ones stay packed. Both are linear in the graph.
"""

import math
from collections.abc import Mapping, Set
from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.compiled_matmul import PLAIN_PRODUCTS, can_multiply, is_compilable
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import ITEM_BYTES, Role, Tier, Value, View
from snugfit.planner.passes.rewrites import drop_unused
from snugfit.planner.search.problem import ALIGNMENT_BYTES
from snugfit.sizes import MIB, round_up

LARGEST_WHOLE_BYTES = 16 * MIB
BLOCK_BYTES = 8 * MIB
_BLOCK_ROWS_MULTIPLE = 64
_WIDE = frozenset({"float32"})


def pageable_slots(graph: Graph) -> dict[int, int]:
    """The size of each persistent value that only an update changes, and no eager code reads."""
    barred = graph.changed_before_updates()
    barred.update(value for op in graph.operations if op.name in ops.OPAQUE for value in op.reads)
    slots = {graph.values[value].slot for value in barred}
    return {
        value.slot: value.nbytes
        for value in graph.values
        if value.role not in (Role.TEMPORARY, Role.INPUT)
        and (value.tier is graph.tier or value.tier.is_paged)
        and value.nbytes
        and value.slot not in slots
    }


def paged_slots(graph: Graph) -> frozenset[int]:
    return frozenset(value.slot for value in graph.values if value.tier.is_paged)


def pinned_slots(graph: Graph) -> frozenset[int]:
    return frozenset(value.slot for value in graph.values if value.tier is Tier.PINNED)


def with_paged(graph: Graph, slots: Set[int]) -> Graph:
    """The graph with the values of these slots in files, and all others in memory."""

    def placed(value: Value) -> Value:
        in_memory = graph.tier if value.tier.is_paged else value.tier
        tier = Tier.FILE if value.slot in slots else in_memory
        return value if value.tier is tier else replace(value, tier=tier)

    return replace(graph, values=tuple(map(placed, graph.values)))


def read_on_use(graph: Graph, tile: bool, fuse: bool) -> Graph:
    """Add a read before each use.

    `tile` streams large products, which reorders their sums. With `fuse`, a product's own kernel
    widens its matrix, where it can.
    """
    origins = _origins(graph)
    if not origins:
        return graph
    builder = GraphBuilder(graph)
    widens = bool(fuse and graph.compiled and "float32" in graph.compiled.product_types)
    for operation in graph.operations:
        if not origins.keys().isdisjoint(operation.reads):
            if operation.name == ops.LOOP:
                operation = _streamed_loop(operation, origins, widens)
            operation = (
                _by_rows(operation, origins)
                or (tile and _streamed(builder, operation, origins, widens))
                or (_with_narrow_factors(operation, origins) if widens else operation)
            )
            operation = _after_reads(builder, operation, origins)
        builder.add(operation)
    return drop_unused(builder.build())


def keep(graph: Graph, slots: Set[int]) -> tuple[Graph, dict[int, int]]:
    """The graph with these slots in memory, and the new number of each operation that remains."""
    graph = with_paged(graph, paged_slots(graph) - slots)
    sources: dict[int, View] = {}
    operations: list[Operation] = []
    numbers = {}

    def at_source(view: View) -> View:
        if (source := sources.get(view.value)) is None:
            return view
        shift = source.offset * ITEM_BYTES[source.dtype] // ITEM_BYTES[view.dtype]
        return replace(view, value=source.value, offset=view.offset + shift)

    for index, operation in enumerate(graph.operations):
        if operation.name == ops.READ:
            (source,) = operation.args
            if graph.values[source.value].slot in slots and source.dtype == operation.output.dtype:
                sources[operation.output.value] = source
                continue
        if not sources.keys().isdisjoint(operation.reads):
            operation = operation.with_inputs(at_source)
        numbers[index] = len(operations)
        operations.append(operation)
    return replace(graph, operations=tuple(operations)), numbers


def _origins(graph: Graph) -> dict[int, View | None]:
    """The values to read on use: each in a file (None), and each conversion of a stored one."""
    overwritten = graph.changed_before_updates()
    origins: dict[int, View | None] = {
        number: None for number, value in enumerate(graph.values) if value.tier.is_paged
    }
    for operation in graph.operations:
        if operation.name not in (ops.DECODE, ops.COPY) or operation.output.value in overwritten:
            continue
        (source,), result = operation.args, operation.output
        if operation.name == ops.DECODE:
            origins[result.value] = source
        elif source.value in origins and _is_whole_conversion(graph, source, result):
            # Autocast converts like this. A widening to float32 on the way loses nothing, so it is
            # left out.
            stored = origins[source.value] or source
            is_narrow = stored.packing or ITEM_BYTES[stored.dtype] == 2
            if stored is source or (source.dtype == "float32" and is_narrow):
                origins[result.value] = stored
    return origins


def _is_whole_conversion(graph: Graph, source: View, result: View) -> bool:
    return (
        "float" in source.dtype
        and not graph.is_on_host(result)
        and "float" in result.dtype
        and source.layout[1:] == result.layout[1:]
        and source.nbytes == source.span_bytes == graph.values[source.value].nbytes
    )


def _stored_matrix(view: View, origins: Mapping[int, View | None]) -> View | None:
    """The stored rows behind a contiguous matrix."""
    if view.value not in origins or len(view.shape) != 2 or not view.is_contiguous:
        return None
    if view.conjugated or view.negated:
        return None
    return (origins[view.value] or view).stretch(view.offset, view.shape)


def _by_rows(operation: Operation, origins: Mapping[int, View | None]) -> Operation | None:
    if operation.name != "aten.embedding.default" or not operation.output.is_contiguous:
        return None
    table = _stored_matrix(operation.args[0], origins)
    if table is None:
        return None
    return operation.beside(ops.READ_ROWS, (table, operation.args[1]), operation.output)


def _can_stay_narrow(operation: Operation, left: View, right: View, stored: View | None) -> bool:
    return (
        stored is not None
        and (stored.dtype, right.dtype) == ("bfloat16", "float32")
        and (operation.name == ops.PRODUCTS or is_compilable(operation, _WIDE))
        and can_multiply(left, right, _WIDE)
    )


def _with_narrow_factors(operation: Operation, origins: Mapping[int, View | None]) -> Operation:
    """The product on its right factors as they are stored, if that is in bfloat16."""
    if operation.name not in (ops.PRODUCTS, *PLAIN_PRODUCTS):
        return operation
    args = list(operation.args)
    for position in range(len(args) - 1, 1 if operation.name == ops.PRODUCTS else 0, -2):
        left, right = args[position - 1 : position + 1]
        if (stored := origins.get(right.value)) and _can_stay_narrow(
            operation, left, right, stored
        ):
            args[position] = replace(right, value=stored.value, dtype=stored.dtype)
    return replace(operation, args=tuple(args))


def _is_by_experts(operation: Operation) -> bool:
    """Whether each of a dense stack of matrices multiplies some rows."""
    if operation.name != "aten._grouped_mm.default" or len(operation.args) != 3:
        return False
    left, stack, ends = operation.args
    is_stack = (len(left.shape), len(stack.shape)) == (2, 3) and ends is not None
    return is_stack and stack.strides[0] == math.prod(stack.shape[1:])


def _streamed(
    builder: GraphBuilder, operation: Operation, origins: Mapping[int, View | None], widens: bool
) -> Operation | None:
    ends = None
    if _is_by_experts(operation) and builder.tier is Tier.HOST:
        left, stack, ends = operation.args
        right = replace(stack, shape=stack.shape[1:], strides=stack.strides[1:])
        operation = replace(operation, name="aten.mm.default", args=(left, right))
    if operation.name not in ("aten.mm.default", "aten.addmm.default") or operation.kwargs:
        return None
    *first, left, right = operation.args
    bias, experts = first[0] if first else None, ends.numel if ends else 1
    out, transposed = operation.output, not right.is_contiguous
    one = right.transposed() if transposed else right
    matrix = _stored_matrix(replace(one, shape=(experts * one.shape[0], one.shape[1])), origins)
    if (
        matrix is None
        or experts * right.nbytes <= LARGEST_WHOLE_BYTES * builder.tier.grain
        or "float" not in right.dtype
        or left.value == right.value
        or not out.is_contiguous
        or (bias and bias.shape != out.shape[1:])
    ):
        return None
    rows, columns = one.shape
    is_narrow = widens and _can_stay_narrow(operation, left, right, matrix)
    dtype = matrix.dtype if is_narrow else right.dtype
    height = max(BLOCK_BYTES * builder.tier.grain // (columns * ITEM_BYTES[dtype]), 1)
    if height > _BLOCK_ROWS_MULTIPLE:
        height -= height % _BLOCK_ROWS_MULTIPLE
    block, total = builder.tensor(dtype, (min(height, int(rows)), columns)), None
    if not transposed and ITEM_BYTES[out.dtype] < 4 and height < rows:
        # Sums are kept in float32, as a single kernel would keep them.
        wide = builder.temporary(2 * builder.values[out.value].nbytes)
        total = replace(out, value=wide, dtype="float32", offset=0)
    streamed = operation.beside(ops.STREAMED, (bias, left, matrix, transposed, ends))
    return replace(streamed, outputs=(out, block, total))


def _streamed_loop(loop: Operation, origins: Mapping[int, View | None], widens: bool) -> Operation:
    """Pass the loop each matrix in its stored form, if the body can stream every use of it."""
    body, args = loop.body.symbolic.graph, list(loop.args)
    for number, value in enumerate(body.values):
        outer = args[value.slot] if 0 <= value.slot < len(args) else None
        if outer is None or outer.value not in origins:
            continue
        whole = (origins[outer.value] or outer).stretch(outer.offset, (outer.numel,))
        if whole is None:
            continue
        builder = GraphBuilder(body)
        builder.values[number] = replace(value, nbytes=whole.nbytes)
        inner = {number: replace(whole, value=number, offset=0)}
        changed = [
            _streamed(builder, op, inner, widens) if number in op.reads else op
            for op in body.operations
        ]
        if None not in changed:
            body, args[value.slot] = builder.build(filter(None, changed)), whole
    symbolic = replace(loop.body.symbolic, graph=body)
    return replace(loop, args=tuple(args), body=replace(loop.body, symbolic=symbolic))


def _as_stored(operation: Operation) -> list[View]:
    """The operands that the operation takes from wherever they are stored."""
    if operation.name == ops.LOOP:
        body = operation.body.symbolic.graph
        streamed = (op.args[2] for op in body.operations if op.name == ops.STREAMED)
        return [operation.args[body.values[view.value].slot] for view in streamed]
    return [operation.args[position] for position in operation.facts.stored]


def _after_reads(
    builder: GraphBuilder, operation: Operation, origins: Mapping[int, View | None]
) -> Operation:
    """Add a read of just the part that each view covers, and return the operation on the copies."""
    exempt = _as_stored(operation)
    found: dict[View, View] = {}
    for view in operation.inputs():
        if view.value not in origins or view in found or any(view is e for e in exempt):
            continue
        item_bytes, origin = ITEM_BYTES[view.dtype], origins[view.value] or view
        columns = origin.packing.columns if origin.packing else 1
        # A kernel may round differently at another alignment.
        unit = math.lcm(ALIGNMENT_BYTES[builder.tier] // item_bytes, columns)
        start = view.offset - view.offset % unit if view.numel else 0
        shape = (round_up(view.span_bytes // item_bytes, columns) - start,)
        source, copy = origin.stretch(start, shape), builder.tensor(view.dtype, shape)
        assert source is not None
        crosses_bus = builder.tier is Tier.DEVICE and builder.values[source.value].tier.is_paged
        if crosses_bus and source.dtype != copy.dtype:
            # The stored bytes cross the bus on the side stream, and the main stream decodes them.
            arrived = builder.tensor(source.dtype, source.shape)
            builder.add(operation.beside(ops.READ, (replace(source, packing=None),), arrived))
            source = replace(arrived, packing=source.packing)
        builder.add(operation.beside(ops.READ, (source,), copy))
        found[view] = replace(view, value=copy.value, offset=view.offset - start)
    return operation.with_inputs(
        lambda view: view if any(view is e for e in exempt) else found.get(view, view)
    )
