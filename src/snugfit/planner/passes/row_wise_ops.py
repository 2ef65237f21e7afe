"""Rules for running an operation on some of its rows alone, for tiling and position pruning."""

import math
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from snugfit.graph.operations import Operation, RowRule, map_views, views_in
from snugfit.graph.values import View

NO_REDUCTION, MEAN, SUM = 0, 1, 2
# The positions of the input, of its normalised shape, and of the arguments and results with rows.
_NORMS = {
    "native_layer_norm": (0, 1, (0,), (0, 1, 2)),
    "native_layer_norm_backward": (1, 2, (0, 1, 3, 4), (0,)),
}


@dataclass(frozen=True)
class Rows:
    """An operand that is cut by rows. `view` has them first, even if it is used `transposed`."""

    view: View
    transposed: bool = False


@dataclass(frozen=True)
class RowForm:
    """An operation's arguments and results, cut by rows. A result left whole is a sum of tiles."""

    args: tuple[Any, ...]
    outputs: tuple[Rows | View | None, ...]

    def operands(self) -> list[Rows]:
        return [item for item in (*self.args, *self.outputs) if isinstance(item, Rows)]


class _NotByRows(Exception):
    pass


def row_form(operation: Operation, rows: int, width: int, wide: Set[int]) -> RowForm | None:
    """The operation cut by rows, if it can be. The `wide` values are `rows` by `width`."""
    rule = operation.facts.by_rows or (RowRule.ELEMENT_WISE if operation.pointwise else None)
    is_fixed = operation.random or (operation.effect and rule is not RowRule.OBSERVER)
    if is_fixed or any(views_in(operation.kwargs)):
        return None
    with suppress(_NotByRows):
        match rule:
            case RowRule.OBSERVER:
                observer, view = operation.args
                return RowForm((observer, _cut(view, _lead(view, rows, width))), ())
            case RowRule.PRODUCT if not operation.kwargs:
                return _product(operation, rows, width, wide)
            case RowRule.LOSS:
                return _likelihood(operation, rows, width)
            case RowRule.SOFTMAX:
                return _softmax(operation, rows, width)
            case RowRule.REDUCTION:
                return _reduction(operation, rows, width)
            case RowRule.ELEMENT_WISE:
                return _element_wise(operation, rows, width)
    return None


def is_matrix(view: View, rows: int, width: int) -> bool:
    return (view.shape, view.strides) == ((rows, width), (width, 1))


def norm_form(operation: Operation, rows: int) -> RowForm | None:
    """A layer norm over the last dimension, or its backward pass, cut by rows."""
    if operation.kind not in _NORMS:
        return None
    source, shape, cut_args, cut_outputs = _NORMS[operation.kind]

    def cut(items: tuple[Any, ...], positions: tuple[int, ...]) -> tuple[Any, ...]:
        return tuple(_cut(v, lead) if v and i in positions else v for i, v in enumerate(items))

    try:
        _require(len(operation.args[shape]) == 1)
        lead = _lead(operation.args[source], rows, operation.args[shape][0])
        return RowForm(cut(operation.args, cut_args), cut(operation.outputs, cut_outputs))
    except _NotByRows:
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _NotByRows


def _cut(view: View, lead: tuple[int, ...], kept: int = 1) -> Rows | View:
    """Merge the dimensions before the last `kept` into rows, broadcasting them to `lead`."""
    split = max(len(view.shape) - kept, 0)
    missing = len(lead) - split
    _require(missing >= 0 and not (view.conjugated or view.negated))
    pairs = zip(view.shape[:split], view.strides[:split], strict=True)
    steps = [0] * missing + [step if size > 1 else 0 for size, step in pairs]
    moving = [(size, step) for size, step in zip(lead, steps, strict=True) if size > 1]
    shape, strides = view.shape[split:], view.strides[split:]
    if all(size == 1 for size in view.shape[:split]):
        return View(view.value, view.dtype, shape, strides, view.offset)
    _require(all(a == b * n for (_, a), (n, b) in pairwise(moving)))
    shape, strides = (math.prod(lead), *shape), (moving[-1][1], *strides)
    return Rows(View(view.value, view.dtype, shape, strides, view.offset))


def _lead(view: View, rows: int, width: int) -> tuple[int, ...]:
    _require(view.shape[-1:] == (width,) and view.numel == rows * width)
    return view.shape[:-1]


def _element_wise(operation: Operation, rows: int, width: int) -> RowForm:
    result = operation.args[0] if operation.overwrites else operation.output
    _require(isinstance(result, View) and len(operation.writes) == 1)
    lead = _lead(result, rows, width)
    args, outputs = map_views((operation.args, operation.outputs), lambda view: _cut(view, lead))
    return RowForm(args, outputs)


def _softmax(operation: Operation, rows: int, width: int) -> RowForm:
    position, rank = operation.facts.dim_argument, len(operation.output.shape)
    assert position is not None
    form = _element_wise(operation, rows, width)
    _require(operation.args[position] % rank == rank - 1)
    return RowForm((*form.args[:position], -1, *form.args[position + 1 :]), form.outputs)


def _reduction(operation: Operation, rows: int, width: int) -> RowForm:
    _require(len(operation.args) > 1 and operation.args[1] not in (None, ()))
    source, dims, *rest = operation.args
    lead, rank = _lead(source, rows, width), len(source.shape)
    axes = {dim % rank for dim in (dims if isinstance(dims, tuple) else (dims,))}
    result = operation.output
    if axes == {rank - 1}:
        last = (1,) if isinstance(dims, tuple) else 1
        kept = int(bool(rest and rest[0]))
        return RowForm((_cut(source, lead), last, *rest), (_cut(result, lead, kept),))
    summed = all(axis in axes or source.shape[axis] == 1 for axis in range(rank - 1))
    _require(operation.kind == "sum" and summed and rank - 1 not in axes)
    whole = View(result.value, result.dtype, (width,), result.strides[-1:], result.offset)
    return RowForm((_cut(source, lead), (0,)), (whole,))


def _likelihood(operation: Operation, rows: int, width: int) -> RowForm:
    if operation.kind == "nll_loss_forward":
        scores, labels, weights, reduction, ignored = operation.args
        _require(scores.shape == (rows, width) and reduction != MEAN)
        loss, total = operation.output, operation.outputs[1]
        results = (Rows(loss) if reduction == NO_REDUCTION else loss, total)
        return RowForm((Rows(scores), Rows(labels), weights, reduction, ignored), results)
    gradient, scores, labels, *rest = operation.args
    _require(scores.shape == (rows, width))
    gradient = Rows(gradient) if gradient.shape else gradient
    return RowForm((gradient, Rows(scores), Rows(labels), *rest), (Rows(operation.output),))


def _product(operation: Operation, rows: int, width: int, wide: Set[int]) -> RowForm:
    *bias, left, right = operation.args
    result = operation.output

    def is_wide(view: View) -> bool:
        return view.value in wide and is_matrix(view, rows, width)

    if is_wide(result) or is_wide(left):
        _require(right.value not in wide)
        return RowForm((*(_cut(b, (rows,)) for b in bias), Rows(left), right), (Rows(result),))
    _require(not bias and (is_wide(left.transposed()) or is_wide(right)))
    return RowForm((Rows(left.transposed(), transposed=True), Rows(right)), (result,))
