"""Whether a template, at some sizes, does what a plain trace of those sizes does."""

from functools import cache, partial
from itertools import zip_longest
from typing import Any

from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.symbolic_sizes import Size, Sizes, resolved
from snugfit.graph.values import View


def first_difference(symbolic: SymbolicGraph, sizes: Sizes, graph: Graph) -> str | None:
    """The first operation that is not the same in both, by its kind and its module."""
    number = cache(partial(resolved, sizes=sizes))

    def plain(item: Any) -> Any:
        if type(item) is View:
            shape, strides, offset = plain((item.shape, item.strides, item.offset))
            steps = [step for size, step in zip(shape, strides, strict=True) if size > 1]
            return item.value, item.dtype, shape, steps, offset
        if type(item) is tuple:
            return [plain(part) for part in item]
        return number(item) if type(item) is Size else item if item == item else "NaN"

    def essence(op: Operation | None) -> object:
        return op and (op.name, plain((op.args, op.kwargs, op.outputs)))

    for ours, theirs in zip_longest(symbolic.graph.operations, graph.operations):
        if essence(ours) != essence(theirs):
            operation = theirs or ours
            return f"{operation.kind} in {operation.source or 'the model'}"
    return None
