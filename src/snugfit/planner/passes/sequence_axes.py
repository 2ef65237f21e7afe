"""Finds the axis along which an operation can run a stretch of a long sequence at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation, views_in
from snugfit.graph.values import View


class Tiled(NamedTuple):
    """An operand or a result whose `axis` runs along the sequence, with some rows to a position."""

    view: View
    axis: int


class TiledForm(NamedTuple):
    """An operation's arguments and results. A result that is not cut is the sum of the tiles'."""

    args: tuple[Any, ...]
    outputs: tuple[Tiled | View | None, ...]

    def cuts(self) -> list[Tiled]:
        return _cuts_in((self.args, self.outputs))


PRODUCTS = ("aten.mm.default", "aten.addmm.default", ops.PRODUCTS, ops.PRODUCT_SUM)
# The positions of the arguments and of the results that have queries, and the axis of each.
_ATTENTION = {
    ops.SPAN_ATTENTION: ({0: 2, 3: 1}, {0: 2, 1: 2}),
    ops.SPAN_ATTENTION_BACKWARD: ({0: 2, 1: 2, 2: 2, 3: 2, 6: 1}, {0: 2}),
}
# The positions of the normalised shape, and of the arguments and results that have rows.
_NORMS = {
    "aten.native_layer_norm.default": (1, (0,), (0, 1, 2)),
    "aten.native_layer_norm_backward.default": (2, (0, 1, 3, 4), (0,)),
}
# The position of the axes that these work along.
_ALONG = {"aten.cat.default": 1, "aten.roll.default": 2}


def cut_forms(operation: Operation, length: int) -> Iterator[TiledForm]:
    """Each way to cut the operation along an axis of `length` positions."""
    is_fixed = operation.random or (operation.effect and operation.name != ops.OBSERVE)
    if not (is_fixed or operation.overwrites or views_in(operation.kwargs)):
        for form in _forms(operation):
            sizes = [cut.view.shape[cut.axis] for cut in form.cuts()]
            if sizes and all(size and size == size // length * length for size in sizes):
                yield form


def _forms(operation: Operation) -> Iterator[TiledForm]:
    name, args, outputs = operation.name, operation.args, operation.outputs
    if name in _ATTENTION:
        yield TiledForm(*map(_at, (args, outputs), _ATTENTION[name]))
    elif name in PRODUCTS and not operation.kwargs:
        yield from _products(operation)
    elif name in _NORMS:
        shape, cut_args, cut_outputs = _NORMS[name]
        for axis in range(len(args[0].shape) - len(args[shape])):
            places = (dict.fromkeys(positions, axis) for positions in (cut_args, cut_outputs))
            yield TiledForm(*map(_at, (args, outputs), places))
    elif name == "aten.embedding.default":
        for axis in range(len(args[1].shape)):
            yield TiledForm(_at(args, {1: axis}), _at(outputs, {0: axis}))
    elif name in ("aten.sum.dim_IntList", "aten.mean.dim") and args[1:2] and args[1]:
        yield from _reductions(operation)
    elif name == ops.OBSERVE:
        yield from (TiledForm(_at(args, {1: axis}), ()) for axis in range(len(args[1].shape)))
    elif operation.pointwise or name in (ops.COPY, ops.ELEMENTWISE, *_ALONG):
        yield from _broadcasts(operation)


def _at(items: Sequence[Any], axes: dict[int, int]) -> tuple[Any, ...]:
    return tuple(Tiled(x, axes[n]) if x and n in axes else x for n, x in enumerate(items))


def _cuts_in(tree: Any) -> list[Tiled]:
    if type(tree) is Tiled:
        return [tree]
    return [cut for item in tree for cut in _cuts_in(item)] if type(tree) is tuple else []


def _products(operation: Operation) -> Iterator[TiledForm]:
    """By the rows of the result, or by the depth of the sum, as a weight's gradient is."""
    args, result = operation.args, operation.output
    first = {ops.PRODUCTS: 2, ops.PRODUCT_SUM: 1}.get(operation.name, len(args) - 2)
    lefts = range(first, len(args) - 1, 2)
    added = [n for n in range(first) if args[n]]
    bases = [n for n in added if len(args[n].shape) == 2 and args[n].shape[0] == result.shape[0]]
    yield TiledForm(_at(args, dict.fromkeys([*bases, *lefts], 0)), (Tiled(result, 0),))
    if not added:
        yield TiledForm(
            _at(args, {n + side: 1 - side for n in lefts for side in (0, 1)}), (result,)
        )


def _reductions(operation: Operation) -> Iterator[TiledForm]:
    (source, dims, *rest), result = operation.args, operation.output
    summed = {dim % len(source.shape) for dim in dims} if source.shape else set()
    for axis in range(len(source.shape)):
        args = _at(operation.args, {0: axis})
        if axis not in summed:
            gone = 0 if any(rest) else sum(dim < axis for dim in summed)
            yield TiledForm(args, (Tiled(result, axis - gone),))
        elif operation.kind == "sum":
            yield TiledForm(args, (result,))


def _broadcasts(operation: Operation) -> Iterator[TiledForm]:
    """An operand that is broadcast along the axis is left whole."""
    name, results = operation.name, views_in(operation.outputs)
    rank = len(results[0].shape) if results else 0
    # A vector program may sum along its last axis.
    barred = [-1] if name == ops.ELEMENTWISE else []
    if name in _ALONG:
        dims = operation.args[_ALONG[name]] if operation.args[_ALONG[name] :] else ()
        barred = [dims] if isinstance(dims, int) else [*dims] or [*range(rank)]
    for back in range(-rank, 0):
        if all((back - dim) % rank for dim in barred):

            def cut(view: View, back: int = back) -> Tiled | View:
                is_along = len(view.shape) >= -back and view.shape[back] != 1
                return Tiled(view, len(view.shape) + back) if is_along else view

            if all(type(cut(result)) is Tiled for result in results):
                yield TiledForm(*ops.map_views((operation.args, operation.outputs), cut))
