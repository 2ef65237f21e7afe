"""Finds a step's frozen prefix: the part that always gives the same numbers for an example.

A value is in the prefix if it depends on no trainable weight, random draw or changing buffer. The
prefix ends at a layer's output, so that a cache can replace all that computed it. Linear in the
graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from snugfit.graph import operations as ops
from snugfit.graph.costs import estimate
from snugfit.graph.operations import Handle, Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import Role, View
from snugfit.planner.passes.fusion import may_vanish

# A modest solid-state disk.
_BYTES_PER_SECOND = 1e9
# A cut must save this many times as long as reading it takes.
_LEAST_GAIN = 2


@dataclass(frozen=True)
class Prefix:
    """A prefix that ends at operation number `end`, and depends on the values in `sources`."""

    end: int
    output: View
    layer: str
    sources: tuple[int, ...]


def find_prefix(graph: Graph) -> Prefix | None:
    """The prefix whose caching saves the most time, if any saves enough."""
    changing = graph.changed_slots()
    steady = {
        number
        for number, value in enumerate(graph.values)
        if value.role in (Role.FROZEN, Role.INPUT) and value.slot not in changing
    }
    cuts = []
    for index, operation in enumerate(graph.operations):
        if not steady.issuperset(operation.reads):
            continue
        if operation.name == ops.OBSERVE and _is_by_rows(graph, operation.args[1]):
            cuts.append(index)
        elif not (operation.random or operation.effect):
            steady.update(operation.writes)
    # A later cut saves more, but may be larger. A cache must change no bit.
    gains = {
        index: _gain_seconds(graph, index)
        for index in cuts[-4:]
        if not may_vanish(graph, graph.operations[index].args[1].value)
    }
    end = max(reversed(gains), key=gains.__getitem__, default=None)
    if end is None or gains[end] <= 0:
        return None
    output, before = graph.operations[end].args[1], _ancestors(graph, end)
    read = {value for index in before for value in graph.operations[index].reads}
    sources = tuple(value for value in sorted(read) if not graph.values[value].temporary)
    return Prefix(end, output, graph.operations[end].source, sources)


def with_cache(graph: Graph, prefix: Prefix, cache: Handle) -> Graph:
    """The graph with the prefix cached. The prefix may not run, so its layers are not observed."""
    builder, old = GraphBuilder(graph), prefix.output.value
    new = builder.next_version(old)
    inside = {v for index in _ancestors(graph, prefix.end) for v in graph.operations[index].writes}
    whole = View.contiguous(old, "uint8", (graph.values[old].nbytes,))
    for index, operation in enumerate(graph.operations):
        if index == prefix.end:
            builder.add(
                operation.beside(ops.CACHE, (cache, whole), overwrites=((old, new),), effect=True)
            )
        if index >= prefix.end and old in operation.reads:
            pairs = tuple((new if a == old else a, b) for a, b in operation.overwrites)
            renamed = operation.with_inputs(
                lambda view: view.on(new) if view.value == old else view
            )
            builder.add(replace(renamed, overwrites=pairs))
        elif not (operation.name == ops.OBSERVE and inside.issuperset(operation.reads)):
            builder.add(operation)
    return builder.build()


def spared_by_cache(graph: Graph, operations: Sequence[Operation]) -> set[int]:
    """The positions of the operations that need not run when the cache has the batch."""
    needed: set[int] = set()
    spared = set()
    for position, operation in reversed(list(enumerate(operations))):
        if operation.name == ops.CACHE:
            continue
        # A value that is spilled and then reloaded stays needed, from the reload back.
        wanted = operation.reads if operation.name in (ops.SPILL, ops.AWAIT) else operation.writes
        if graph.must_run(operation) or operation.name == ops.LOOP or needed.intersection(wanted):
            needed.update(operation.reads)
        else:
            spared.add(position)
    return spared


def _is_by_rows(graph: Graph, view: View) -> bool:
    """Whether the value is just the view's rows, one after another."""
    return (
        len(view.shape) > 1
        and view.nbytes > 0
        and graph.is_whole_temporary(view)
        and (view.shape[0] == 1 or view.strides[0] * view.shape[0] == view.numel)
    )


def _ancestors(graph: Graph, end: int) -> list[int]:
    needed, found = set(graph.operations[end].reads), []
    for index in reversed(range(end)):
        if needed.intersection(graph.operations[index].writes):
            needed.update(graph.operations[index].reads)
            found.append(index)
    return found


def _gain_seconds(graph: Graph, end: int) -> float:
    seconds = sum(estimate(graph.operations[i], graph.tier).seconds for i in _ancestors(graph, end))
    return float(seconds - _LEAST_GAIN * graph.operations[end].args[1].nbytes / _BYTES_PER_SECOND)
