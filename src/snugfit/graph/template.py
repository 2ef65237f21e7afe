"""A trace is a template: binding its sizes gives the concrete graph that the planner sees."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from snugfit.errors import CaptureError
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import View

Formula = int | str | tuple[Any, ...]
"""A number, the name of a size, or `(function, *formulas)` with a function of `FUNCTIONS`."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": lambda *terms: sum(terms),
    "mul": lambda *factors: math.prod(factors),
    "and": lambda *terms: all(terms),
    "or": lambda *terms: any(terms),
    "not": operator.not_,
    "max": max,
    "min": min,
    **{
        name: getattr(operator, name)
        for name in ("pow", "floordiv", "mod", "eq", "ne", "lt", "le", "gt", "ge")
    },
}


class Size(int):
    """A size that varies: its value in the trace, and the formula for any other."""

    formula: Formula

    def __new__(cls, traced: int, formula: Formula = 0) -> "Size":
        size = super().__new__(cls, traced)
        size.formula = formula
        return size


def evaluate(formula: Formula, sizes: Mapping[str, int]) -> int:
    if isinstance(formula, tuple):
        return int(FUNCTIONS[formula[0]](*(evaluate(part, sizes) for part in formula[1:])))
    return sizes[formula] if isinstance(formula, str) else formula


@dataclass(frozen=True)
class Template:
    """A graph whose numbers may be `Size`s, valid wherever all its `guards` hold.

    A concrete trace is a template with no `names`.
    """

    graph: Graph
    names: tuple[str, ...] = ()
    guards: tuple[Formula, ...] = ()

    def bind(self, **sizes: int) -> Graph:
        if set(sizes) != set(self.names):
            raise CaptureError(f"This trace takes the sizes {self.names}, not {tuple(sizes)}.")
        for guard in self.guards:
            if not evaluate(guard, sizes):
                raise CaptureError(
                    f"This trace holds only where {guard}, so not for {sizes}. Trace again."
                )
        if not sizes:
            return self.graph

        def bound(item: Any) -> Any:
            if isinstance(item, Size):
                return evaluate(item.formula, sizes)
            if isinstance(item, View):
                shape, strides, offset = bound((item.shape, item.strides, item.offset))
                return replace(item, shape=shape, strides=strides, offset=offset)
            return tuple(map(bound, item)) if isinstance(item, tuple) else item

        values = tuple(replace(value, nbytes=bound(value.nbytes)) for value in self.graph.values)
        operations = tuple(
            replace(op, args=bound(op.args), kwargs=bound(op.kwargs), outputs=bound(op.outputs))
            for op in self.graph.operations
        )
        return replace(self.graph, values=values, operations=operations)
