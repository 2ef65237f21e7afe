"""Fuses a sum of matrix products into one operation, which writes only the sum.

A layer with an adapter is such a sum, and so is the gradient of a tensor that several layers read.
The terms stay in float32 until then, so the result is no less precise than eager's. Linear in the
graph.
"""

from dataclasses import replace
from typing import NamedTuple

from snugfit.graph import operations as ops
from snugfit.graph.compiled_matmul import is_compilable
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import COMPILED_TYPES, Graph, GraphBuilder
from snugfit.graph.values import View
from snugfit.planner.passes import paging
from snugfit.planner.passes.rewrites import drop_unused

_SCALINGS = ("aten.mul.Tensor", "aten.mul.Scalar")
# A product waits for the sum, and keeps its factors alive meanwhile.
_MOST_TERMS, _FARTHEST = 8, 96


class _Term(NamedTuple):
    maker: Operation
    left: View
    right: View
    factor: float = 1.0


class _ProductSum(NamedTuple):
    """`made_by` has the positions of the operations that it stands for."""

    terms: tuple[_Term, ...] = ()
    bases: tuple[View, ...] = ()
    biases: tuple[View, ...] = ()
    made_by: tuple[int, ...] = ()

    def is_possible(self) -> bool:
        shapes = {(t.left.shape[0], t.right.shape[1], t.left.dtype) for t in self.terms}
        is_short = len(self.terms) <= _MOST_TERMS and max(len(self.bases), len(self.biases)) <= 1
        return len(shapes) == 1 and is_short


def fuse_products(graph: Graph, types: frozenset[str]) -> Graph:
    """`types` are those that the factors may have."""
    changed, builder = graph.changed_before_updates(), GraphBuilder(graph)
    # A monitor must change no bit, so what only it still needs is computed a second time.
    users = {
        value: sum(graph.operations[index].name != ops.OBSERVE for index in indices)
        for value, indices in graph.readers().items()
    }
    sums: dict[int, _ProductSum] = {}

    def expanded(view: View, index: int) -> _ProductSum:
        known = sums.get(view.value)
        is_own = known and users[view.value] == 1 and graph.is_whole_temporary(view)
        if known and is_own and index - min(known.made_by) <= _FARTHEST:
            return known
        return _ProductSum(bases=(view,))

    for index, operation in enumerate(graph.operations):
        if _is_plain(operation, changed):
            parts = [expanded(view, index) for view in operation.inputs()]
            if (found := _sum_of(operation, parts, types)) and found.is_possible():
                sums[operation.output.value] = found._replace(made_by=(*found.made_by, index))
    inner = {index for found in sums.values() for index in found.made_by[:-1]}
    for index, operation in enumerate(graph.operations):
        found = sums.get(operation.writes[0]) if operation.writes and index not in inner else None
        builder.add(_fused(builder, operation, found) if found and found.made_by[1:] else operation)
    return drop_unused(builder.build())


def _is_plain(operation: Operation, changed: set[int]) -> bool:
    return (
        len(operation.outputs) == 1
        and not (operation.kwargs or operation.effect or operation.overwrites)
        and operation.outputs[0] is not None
        and operation.output.is_contiguous
        and all(v.dtype in COMPILED_TYPES and v.value not in changed for v in operation.views())
    )


def _sum_of(
    operation: Operation, parts: list[_ProductSum], types: frozenset[str]
) -> _ProductSum | None:
    """`parts` are the operation's inputs, each as a sum."""
    name, args, out = operation.name, operation.args, operation.output
    if name in ("aten.mm.default", "aten.addmm.default"):
        *biases, left, right = args
        # A larger matrix may have to be taken a block at a time.
        is_whole = right.nbytes <= paging.LARGEST_WHOLE_BYTES
        is_fit = is_whole and is_compilable(operation, types)
        return (
            _ProductSum((_Term(operation, left, right),), biases=tuple(biases)) if is_fit else None
        )
    if not parts or not all(v.shape == out.shape and v.is_contiguous for v in operation.inputs()):
        return None
    if name == ops.COPY and parts[0].terms:
        return parts[0]
    if name in _SCALINGS and type(args[1]) in (int, float) and not any(parts[0][1:3]):
        return parts[0]._replace(
            terms=tuple(term._replace(factor=term.factor * args[1]) for term in parts[0].terms)
        )
    if name != "aten.add.Tensor" or len(operation.reads) != 2:
        return None
    (first, second), plain = parts, [_ProductSum(bases=(view,)) for view in args]
    pairs = ((first, second), (plain[0], second), (first, plain[1]))
    joined = (_ProductSum(*(a + b for a, b in zip(*pair, strict=True))) for pair in pairs)  # type: ignore[arg-type]
    return next((found for found in joined if found.is_possible()), None)


def _fused(builder: GraphBuilder, root: Operation, found: _ProductSum) -> Operation:
    """A factor goes to the smaller side of its product."""
    factors, first = list[View](), found.terms[0]
    for maker, *sides, factor in found.terms:
        if factor != 1:
            smaller = min((0, 1), key=lambda side: sides[side].numel)
            scaled = builder.tensor(sides[smaller].dtype, sides[smaller].shape)
            builder.add(
                maker.beside(_SCALINGS[0], (sides[smaller], factor), scaled, pointwise=True)
            )
            sides[smaller] = scaled
        factors += sides
    shape = (first.left.shape[0], first.right.shape[1])
    out, *base = (
        replace(View.contiguous(view.value, view.dtype, shape), offset=view.offset)
        for view in (root.output, *found.bases)
    )
    args = (next(iter(base), None), next(iter(found.biases), None), *factors)
    return replace(first.maker.beside(ops.PRODUCTS, args, out), phase=root.phase)
