"""Finds the inputs that an operation may write its result over, if it is the last to read them."""

from snugfit.graph.operations import InPlace, Operation, views_in
from snugfit.graph.step_graph import Graph


def overwritable_inputs(graph: Graph, operation: Operation) -> list[int]:
    """The temporary values whose memory the operation's first result could take over."""
    facts, outputs = operation.facts, operation.outputs
    is_simple = len(outputs) == 1 or facts.in_place is InPlace.FIRST_INPUT
    if not (facts.in_place and is_simple) or operation.overwrites or outputs[0] is None:
        return []
    result = operation.output
    if facts.dim_argument is not None:
        rank, dim = len(result.shape), operation.args[facts.dim_argument]
        if not rank or dim % rank != rank - 1 or result.strides[-1] != 1:
            return []
    layout = (result.dtype, result.layout)
    unfit = {view.value for view in operation.inputs() if (view.dtype, view.layout) != layout}
    if facts.in_place is InPlace.FIRST_INPUT:
        unfit.update(view.value for view in views_in(operation.args[1:]))
    nbytes = graph.values[result.value].nbytes
    return [
        value
        for value in operation.reads
        if value not in unfit
        and graph.values[value].temporary
        and graph.values[value].nbytes == nbytes
    ]
