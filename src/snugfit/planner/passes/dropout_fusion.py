"""Makes dropout's noise from its mask of bytes just before each use. Linear in the graph.

A vector program then takes those operations in, so the noise never goes through memory.
"""

from functools import partial

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import COMPILED_TYPES, Graph, GraphBuilder
from snugfit.graph.values import View
from snugfit.planner.passes.rewrites import drop_unused


def noise_at_each_use(graph: Graph) -> Graph:
    builder, noises = GraphBuilder(graph), _noises(graph)
    for operation in graph.operations:
        if operation.name == "aten.mul.Tensor" and (found := noises.keys() & operation.reads):
            widening, probability = noises[noise := min(found)]
            ones, scaled = (builder.tensor_like(widening.output) for _ in range(2))
            builder.add(
                operation.beside(ops.COPY, widening.args, ones),
                operation.beside("aten.div.Scalar", (ones, probability), scaled, pointwise=True),
            )
            operation = operation.with_inputs(partial(_moved, noise, scaled.value))
        builder.add(operation)
    return drop_unused(builder.build())


def _noises(graph: Graph) -> dict[int, tuple[Operation, float]]:
    """Each value that is some bytes over a number, with the copy that widened them."""
    changed, widenings, found = graph.changed_before_updates(), dict[View, Operation](), {}
    for operation in graph.operations:
        if operation.name == ops.COPY and operation.args[0].dtype == "uint8":
            is_fixed = graph.values[mask := operation.reads[0]].temporary and mask not in changed
            if is_fixed and operation.output.dtype in COMPILED_TYPES:
                widenings[operation.output] = operation
        elif operation.name == "aten.div_.Scalar" and operation.args[0] in widenings:
            found[operation.writes[0]] = widenings[operation.args[0]], operation.args[1]
    return {noise: made for noise, made in found.items() if noise not in changed}


def _moved(old: int, new: int, view: View) -> View:
    return view.on(new) if view.value == old else view
