"""Checks that a symbolic graph, at some sizes, matches a static trace of those sizes."""

from functools import cache, partial
from itertools import zip_longest
from typing import Any

from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.symbolic_sizes import Size, Sizes, resolved
from snugfit.graph.values import View


def first_difference(symbolic: SymbolicGraph, sizes: Sizes, graph: Graph) -> str | None:
    """The kind and the module of the first operation that differs between the two graphs."""
    number = cache(partial(resolved, sizes=sizes))

    def plain(item: Any) -> Any:
        if type(item) is View:
            shape, strides, offset = plain((item.shape, item.strides, item.offset))
            steps = [step for size, step in zip(shape, strides, strict=True) if size > 1]
            return item.value, item.dtype, shape, steps, offset
        if type(item) is tuple:
            return [plain(part) for part in item]
        return number(item) if type(item) is Size else item if item == item else "NaN"

    def comparable(op: Operation | None) -> object:
        return op and (op.name, plain((op.args, op.kwargs, op.outputs)))

    for ours, theirs in zip_longest(symbolic.graph.operations, graph.operations):
        if comparable(ours) != comparable(theirs):
            operation = theirs or ours
            return f"{operation.kind} in {operation.source or 'the model'}"
    return None
