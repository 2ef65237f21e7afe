"""Joins neighbouring operations, so that less goes through memory.

The passes here use kernels that PyTorch has. Those that they call need snugfit's compiled ones.
Results agree to rounding. Each pass is linear in the graph's size.
"""

import math
from dataclasses import replace
from typing import Any, TypeGuard

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import View
from snugfit.planner.passes import paging
from snugfit.planner.passes.dropout_fusion import noise_at_each_use
from snugfit.planner.passes.elementwise_fusion import fuse_elementwise
from snugfit.planner.passes.loss_fusion import fuse_losses
from snugfit.planner.passes.product_fusion import fuse_products
from snugfit.planner.passes.rewrites import drop_unused

_SCALINGS = ("aten.mul.Tensor", "aten.mul.Scalar")
_PRODUCT, _SUM = "aten.mm.default", "aten.add.Tensor"
_IN_SUMS = (_PRODUCT, "aten.addmm.default", _SUM, ops.COPY, *_SCALINGS)
# In float16, a factor that is moved could make a result overflow.
_TYPES = ("float32", "float64", "bfloat16")


def fuse(graph: Graph) -> Graph:
    graph = drop_unused(_move_factors(graph))
    if graph.compiled:
        graph = fuse_losses(fuse_products(graph, graph.compiled.product_types))
    graph = drop_unused(_join_sums(graph))
    return fuse_elementwise(noise_at_each_use(graph)) if graph.compiled else graph


def may_vanish(graph: Graph, value: int) -> bool:
    """Whether fusing might leave the value out, so that keeping it would change a rounding."""
    maker = graph.operations[graph.producers()[value]].name
    readers = _users(graph).get(value, ())
    users = {user.name for user in readers}
    is_term = users <= {_SUM, ops.COPY, *_SCALINGS} and len(readers) == 1
    if graph.compiled and graph.compiled.product_types and maker in _IN_SUMS and is_term:
        return True
    if maker in _SCALINGS:
        return not users.isdisjoint({_SUM, _PRODUCT, *_SCALINGS})
    return maker == _PRODUCT and not users.isdisjoint({_SUM, *_SCALINGS})


def _move_factors(graph: Graph) -> Graph:
    """Drop each scaling by 1, and move other scalings past matrix products with smaller results.

    For example, an adapter's gradient is scaled before two such products.
    """
    builder = GraphBuilder(graph)
    readers, changed = _users(graph), graph.changed_before_updates()
    moved: dict[int, tuple[int, float]] = {}

    def is_worth_moving(scaled: View) -> bool:
        users = readers.get(scaled.value, [])
        return all(
            user.name == _PRODUCT and len(user.reads) == 2 and graph.is_whole_temporary(user.output)
            for user in users
        ) and scaled.numel > 2 * sum(user.output.numel for user in users)

    for operation in graph.operations:
        factor = 1.0
        if found := moved.keys() & operation.reads:
            factor = math.prod(moved[value][1] for value in found)
            if operation.name == ops.OBSERVE and factor != 1:
                builder.add(operation)
                continue
            operation = operation.with_inputs(
                lambda view: view.on(moved[view.value][0]) if view.value in moved else view
            )
        if factor != 1:
            unscaled = builder.tensor_like(operation.output)
            scaling = operation.beside(
                _SCALINGS[0], (unscaled, factor), operation.output, pointwise=True
            )
            builder.add(replace(operation, outputs=(unscaled,)), scaling)
            continue
        if (
            _is_scaling(operation)
            and (source := operation.args[0]).on(0) == (scaled := operation.output).on(0)
            and graph.is_whole_temporary(source)
            and changed.isdisjoint((source.value, scaled.value))
            and not any(user.effect for user in readers.get(scaled.value, ()))
            and (operation.args[1] == 1 or is_worth_moving(scaled))
        ):
            moved[scaled.value] = (source.value, operation.args[1])
        builder.add(operation)
    return builder.build()


def _join_sums(graph: Graph) -> Graph:
    """Fuse each addition with the matrix or element-wise product that only it reads."""
    producers, readers, changed = graph.producers(), _users(graph), graph.changed_before_updates()

    def only_source(view: View) -> Operation | None:
        """The operation that makes the whole view for one reader, if it could as well run later."""
        if not graph.is_whole_temporary(view) or len(readers[view.value]) > 1:
            return None
        maker = graph.operations[producers[view.value]]
        is_plain = maker.name in (*_SCALINGS, _PRODUCT) and changed.isdisjoint(maker.reads)
        is_alike = all(v.dtype == view.dtype and not graph.is_on_host(v) for v in maker.inputs())
        return maker if is_plain and is_alike else None

    def joined(total: Operation, base: View, term: View) -> Operation | None:
        maker, factor, out = only_source(term), 1.0, total.output
        if maker is None:
            return None
        if _is_scaling(maker) and maker.output == term:
            term, factor = maker.args
            maker = only_source(term)
        if maker and maker.name == _PRODUCT and all(_is_like(v, out) for v in (base, term, out)):
            left, right = maker.args
            # A larger matrix may have to be taken a block at a time.
            if right.nbytes <= paging.LARGEST_WHOLE_BYTES * graph.tier.grain:
                base, out = (
                    replace(maker.output, value=v.value, offset=v.offset) for v in (base, out)
                )
                return maker.beside(ops.PRODUCT_SUM, (base, left, right, factor), out)
        if graph.compiled:
            return None
        if maker and maker.name in _SCALINGS and maker.output == term and len(maker.inputs()) == 2:
            args, kwargs = (base, *maker.args), (("value", factor),)
            return replace(total, name="aten.addcmul.default", args=args, kwargs=kwargs)
        if factor == 1:
            return None
        return replace(total, args=(base, term), kwargs=(("alpha", factor),))

    def fused(total: Operation) -> Operation:
        if total.name != _SUM or total.kwargs or len(total.reads) != 2:
            return total
        if not all(_is_real(v, total.output.dtype) and not graph.is_on_host(v) for v in total.args):
            return total
        # Try the term that is made later first, so that the other term's inputs need not wait.
        first, second = sorted(total.args, key=lambda view: producers.get(view.value, -1))
        return joined(total, first, second) or joined(total, second, first) or total

    return replace(graph, operations=tuple(map(fused, graph.operations)))


def _is_scaling(operation: Operation) -> bool:
    return (
        operation.name in _SCALINGS
        and type(operation.args[1]) in (int, float)
        and _is_real(operation.args[0], operation.output.dtype)
    )


def _is_real(item: Any, dtype: str) -> TypeGuard[View]:
    return isinstance(item, View) and item.dtype == dtype and dtype in _TYPES and not item.negated


def _is_like(view: View, out: View) -> bool:
    return view.shape == out.shape and view.is_contiguous


def _users(graph: Graph) -> dict[int, list[Operation]]:
    """Each value's readers, without monitors.

    A monitor must change no bit, so a value that only a monitor still needs is computed a second
    time.
    """
    return {
        value: [op for i in indices if (op := graph.operations[i]).name != ops.OBSERVE]
        for value, indices in graph.readers().items()
    }
