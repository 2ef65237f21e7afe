"""A graph with symbolic sizes, which serves all the sizes at which its guards hold."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_sizes import Formula, Size, Sizes, evaluate, named, resolved
from snugfit.graph.values import View


@dataclass(frozen=True)
class SymbolicGraph:
    """A graph whose numbers may be `Size`s. A trace of one shape has none, and no `guards`."""

    graph: Graph
    guards: tuple[Formula, ...] = ()

    def admits(self, sizes: Sizes) -> bool:
        try:
            return all(evaluate(guard, sizes) for guard in self.guards)
        except ZeroDivisionError:
            return False

    def fits_within(self, sizes: Sizes, others: Sizes) -> bool:
        """Whether no value is larger at these `sizes` than at the `others`."""
        return all(resolved(n, sizes) <= resolved(n, others) for n in self._varying_bytes)

    @cached_property
    def _varying_bytes(self) -> set[int]:
        return {value.nbytes for value in self.graph.values if type(value.nbytes) is Size}

    def at(self, sizes: Sizes) -> Graph:
        """The graph at these sizes. Its numbers keep their formulas, so it can be bound again."""
        return self.with_sizes(named(sizes))

    def with_sizes(self, sizes: Sizes) -> Graph:
        if not sizes:
            return self.graph
        number = cache(partial(resolved, sizes=sizes))

        def bound(item: Any) -> Any:
            if type(item) is View:
                shape, strides, offset = bound((item.shape, item.strides, item.offset))
                return replace(item, shape=shape, strides=strides, offset=offset)
            if type(item) is tuple:
                return tuple([bound(part) for part in item])
            return number(item) if type(item) is Size else item

        def rebuilt(op: Operation) -> Operation:
            args, kwargs, outputs = bound((op.args, op.kwargs, op.outputs))
            return replace(op, args=args, kwargs=kwargs, outputs=outputs)

        values = tuple(replace(value, nbytes=bound(value.nbytes)) for value in self.graph.values)
        operations = tuple(map(rebuilt, self.graph.operations))
        return replace(self.graph, values=values, operations=operations)


def varies(tree: Any) -> bool:
    """Whether a view, a number or a tuple of them contains a `Size`."""
    if type(tree) is View:
        tree = (*tree.shape, *tree.strides, tree.offset)
    return any(map(varies, tree)) if type(tree) is tuple else type(tree) is Size
