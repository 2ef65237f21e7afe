"""Tiles an output head with its loss, so that the logits never exist whole.

From each `nll_loss`, the pass follows the logits through the graph, forward and backward. If every
operation on them works row by row or ends in a sum, they become one loop over tiles of rows. It
goes by pattern, so biases, adapters, scales and caps need no cases. Where the gradient depends on
the finished loss, each pass has a loop, and the second computes the logits again. After Cut
Cross-Entropy (Wijmans et al., 2024). Linear in the size of the graph for each loss.
"""

from dataclasses import replace
from itertools import chain

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation, Phase
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import Tier, View
from snugfit.planner.passes.label_shift import shift_labels
from snugfit.planner.passes.loop_builder import CannotTile, LoopBuilder, describe
from snugfit.planner.passes.reordering import in_dependency_order
from snugfit.planner.passes.row_wise_ops import MEAN, SUM, RowForm, Rows, is_matrix, row_form
from snugfit.sizes import MIB

_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
_NARROWEST_HEAD = 8
# Larger tiles are no faster, and skip ignored rows more coarsely.
_LARGEST_TILE_BYTES = {Tier.HOST: 128 * MIB, Tier.DEVICE: 256 * MIB}
_FEWEST_ROWS_IN_LARGEST_TILE, _TALLER_TILES = 128, (512, 256)


Region = dict[int, RowForm]
"""Some of a graph's operations by their positions, each cut by rows."""


def tile_heads(graph: Graph, least_bytes: int = 0) -> Graph:
    losses = [op for op in graph.operations if op.kind in _LOSSES]
    for loss in losses:
        scores = loss.args[0]
        if (
            len(scores.shape) < 2
            or scores.shape[1] < _NARROWEST_HEAD
            or scores.numel < 2 * scores.shape[1]
            or scores.nbytes < least_bytes
        ):
            continue
        try:
            graph = _tile(graph, loss)
        except CannotTile as reason:
            note = f"The logits of shape {scores.shape} are not tiled: {reason}."
            graph = replace(graph, notes=(*graph.notes, note))
    return graph


def tile_choices(rows: int, width: int, tier: Tier) -> tuple[int, ...]:
    fitting = 1 << max(_LARGEST_TILE_BYTES[tier] // (4 * width), 1).bit_length() - 1
    largest = min(rows, max(fitting, _FEWEST_ROWS_IN_LARGEST_TILE))
    # Each tile reads the whole head again, which on a CPU takes as long as some tens of rows do.
    taller = (min(rows, n) for n in _TALLER_TILES if n > largest and tier is Tier.HOST)
    return tuple(dict.fromkeys([*taller, *(-(-largest // n) for n in (1, 2, 4, 8, 32))]))


def _tile(graph: Graph, loss: Operation) -> Graph:
    if loss.kind != "nll_loss_forward":
        raise CannotTile("flatten them to (rows, classes) before the loss")
    if not any(operation is loss for operation in graph.operations):
        return graph
    graph, loss = _as_sum(*shift_labels(graph, loss))
    rows, width = loss.args[0].shape
    region, wide = _find_region(graph, loss, rows, width)
    readers = graph.readers()
    made = [value for index in region for value in graph.operations[index].writes]
    leaving = [v for v in made if any(i not in region for i in readers.get(v, ()))]
    for value in wide.intersection(leaving):
        user = next(graph.operations[i] for i in readers[value] if i not in region)
        raise CannotTile(f"{describe(user)} needs them whole")
    producers = graph.producers()
    if not any(graph.operations[producers[v]].kind in ("mm", "addmm") for v in wide & set(made)):
        raise CannotTile("they do not come row by row from a matrix product")

    position = next(i for i in region if graph.operations[i] is loss)
    tiled = _with_loops(graph, loss, region, {position: region}) or _with_loops(
        graph, loss, region, _by_pass(graph, position, region)
    )
    if tiled is None:
        raise CannotTile("their gradient depends on all of them at once")
    return tiled


def _by_pass(graph: Graph, position: int, region: Region) -> dict[int, Region]:
    """A loop for each pass, where the gradient must wait for the loss. The second recomputes."""
    operations = graph.operations
    forward = {i: form for i, form in region.items() if operations[i].phase is Phase.FORWARD}
    backward = {i: form for i, form in region.items() if i not in forward}
    if not backward:
        return {position: forward}
    first, needed = min(backward), {value for i in backward for value in operations[i].reads}
    for index in sorted(forward, reverse=True):
        if not needed.isdisjoint(operations[index].writes):
            needed.update(operations[index].reads)
            backward[index] = forward[index]
    return {position: forward, first: backward}


def _with_loops(
    graph: Graph, loss: Operation, region: Region, loops: dict[int, Region]
) -> Graph | None:
    """Puts each of the `loops` at its position. Returns None if the graph then has a cycle."""
    rows, width = loss.args[0].shape
    readers, built, inserted, done = graph.readers(), graph, {}, set[int]()
    for position, members in loops.items():
        # Only the first loop that makes a value hands it on.
        made = [value for i in members.keys() - done for value in graph.operations[i].writes]
        outside = (v for v in made if any(i not in region for i in readers.get(v, ())))
        leaving = sorted(outside)
        body = LoopBuilder(built, rows, set(leaving), loss)
        for index in sorted(members):
            body.add(graph.operations[index], members[index])
        # To count the rows that have labels, the CPU would have to wait for a GPU.
        may_skip = graph.tier is Tier.HOST and _only_zeros(graph, members, loss, leaving)
        choices = tile_choices(int(rows), int(width), graph.tier)
        inserted[position] = body.finish(choices, may_skip, graph.operations[position].phase)
        built, done = body.outer.build(), done | members.keys()
    kept = (
        inserted.get(index, () if index in region else (operation,))
        for index, operation in enumerate(graph.operations)
    )
    return in_dependency_order(replace(built, operations=tuple(chain.from_iterable(kept))))


def _as_sum(graph: Graph, loss: Operation) -> tuple[Graph, Operation]:
    """Split a mean loss into a sum and a divisor, which the labels give before the first tile."""
    builder = GraphBuilder(graph)
    scores, labels, weights, reduction, ignored = loss.args
    mean, divisor = loss.output, loss.outputs[1]
    assert divisor is not None
    total = builder.tensor(mean.dtype, ()) if reduction == MEAN else mean
    args = (scores, labels, weights, SUM if reduction == MEAN else reduction, ignored)
    summed = replace(loss, args=args, outputs=(total, builder.tensor(divisor.dtype, ())))
    for operation in graph.operations:
        if operation is not loss:
            builder.add(operation)
            continue
        builder.add(loss.beside(ops.LABEL_WEIGHT, (labels, weights, ignored), divisor), summed)
        if reduction == MEAN:
            builder.add(loss.beside("aten.div.Tensor", (total, divisor), mean))
    return builder.build(), summed


def _find_region(graph: Graph, loss: Operation, rows: int, width: int) -> tuple[Region, set[int]]:
    """The operations that touch the logits row by row, and the values as large as the logits."""
    producers, readers = graph.producers(), graph.readers()
    region: Region = {}
    wide = {loss.args[0].value}
    pending = list(wide)
    while pending:
        value = pending.pop()
        for index in (producers.get(value), *readers.get(value, ())):
            if index is None or index in region:
                continue
            operation = graph.operations[index]
            form = row_form(operation, rows, width, wide)
            if form is None or graph.works_on_host(operation):
                continue
            region[index] = form
            # A product's other side may be as wide by chance, but it is not the logits.
            if operation.kind not in ("mm", "addmm"):
                found = {r.view.value for r in form.operands() if is_matrix(r.view, rows, width)}
                found.update(new for _, new in operation.overwrites)
            else:
                found = {r.view.value for r in form.args[:-2] if isinstance(r, Rows)}
            fresh = {v for v in found - wide if graph.values[v].temporary}
            wide |= fresh
            pending += sorted(fresh)
    return region, wide


def _only_zeros(graph: Graph, region: Region, loss: Operation, leaving: list[int]) -> bool:
    """Whether a row with an ignored label adds only zeros to everything that leaves the loop."""
    zero: set[int] = set()
    for index in sorted(region):
        operation = graph.operations[index]
        kind, args = operation.kind, operation.args
        zeros = [isinstance(arg, View) and arg.value in zero for arg in args]
        if kind.startswith("nll_loss"):
            labels, _, _, ignored = args[1:5] if kind.endswith("forward") else args[2:6]
            holds = (labels, ignored) == (loss.args[1], loss.args[4])
        elif kind in ("mm", "mul"):
            holds = any(zeros)
        elif kind in ("add", "sub", "add_"):
            holds = all(zeros[:2])
        else:
            holds = zeros[0] and (operation.facts.keeps_zeros or "_backward" in kind)
        if holds:
            zero.update(operation.writes)
    return zero.issuperset(leaving)
