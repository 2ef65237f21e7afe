"""Makes one operation of the cross-entropy in a tiled head, and of its gradient.

Eager PyTorch passes over the logits about nine times, mostly in float32. Linear in the graph.
"""

from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import COMPILED_TYPES, Graph, GraphBuilder
from snugfit.graph.values import View
from snugfit.planner.passes.reordering import in_dependency_order
from snugfit.planner.passes.rewrites import drop_unused
from snugfit.planner.passes.row_wise_ops import MEAN, NO_REDUCTION

_FORWARD, _BACKWARD, _SOFTMAX_BACKWARD = _USERS = (
    "nll_loss_forward",
    "nll_loss_backward",
    "_log_softmax_backward_data",
)


def fuse_losses(graph: Graph) -> Graph:
    def fused(loop: Operation) -> Operation:
        symbolic = loop.body.symbolic
        body = _with_cross_entropy(symbolic.graph) or symbolic.graph
        return replace(loop, body=replace(loop.body, symbolic=replace(symbolic, graph=body)))

    return replace(graph, operations=tuple(fused(op) if op.body else op for op in graph.operations))


def _with_cross_entropy(body: Graph) -> Graph | None:
    operations, readers, producers = body.operations, body.readers(), body.producers()

    def users_of(view: View) -> list[Operation]:
        return [operations[index] for index in readers.get(view.value, ())]

    softmax = next((op for op in operations if op.kind == "_log_softmax"), None)
    if softmax is None or softmax.output.dtype != "float32":
        return None
    users = {user.kind: user for user in users_of(softmax.output)}
    forward, backward, last = map(users.get, _USERS)
    if len(users_of(softmax.output)) != len(users) or not users.keys() <= {*_USERS}:
        return None
    if not (anchor := forward or backward) or (backward is None) != (last is None):
        return None
    labels, weights, _, ignored = anchor.args[1:5] if forward else anchor.args[2:6]
    if weights is not None or (forward and users_of(forward.outputs[1] or forward.output)):
        return None
    if backward and last:
        is_alike = (backward.args[2], backward.args[3], backward.args[5]) == (labels, None, ignored)
        if not is_alike or last.args[0] != backward.output or backward.args[0].dtype != "float32":
            return None
    logits, dropped = softmax.args[0], [*users.values()]
    if (maker := operations[producers[logits.value]]).name == ops.COPY and maker.output == logits:
        is_changed = maker.args[0].value in body.changed_before_updates()
        logits = logits if is_changed or maker.args[0].shape != logits.shape else maker.args[0]
    if logits.dtype not in COMPILED_TYPES or not logits.is_contiguous:
        return None
    builder, factors, gradient = GraphBuilder(body), None, None
    if backward and last:
        factors, gradient = backward.args[0], last.output
        if backward.args[4] == MEAN:
            share = builder.tensor("float32", ())
            builder.add(backward.beside("aten.div.Tensor", (factors, backward.args[6]), share))
            factors = share
        narrowing, *others = users_of(gradient)
        if narrowing.name == ops.COPY and narrowing.args == (gradient,) and not others:
            is_fit = narrowing.output.dtype == logits.dtype and narrowing.output.is_contiguous
            gradient = narrowing.output if is_fit else gradient
            dropped += [narrowing] if is_fit else []
        if gradient.dtype != logits.dtype:
            return None
    is_by_rows = forward is not None and forward.args[3] == NO_REDUCTION
    losses = forward.output if forward and is_by_rows else builder.tensor("float32", labels.shape)
    fused = softmax.beside(ops.CROSS_ENTROPY, (logits, labels, ignored, factors))
    builder.add(replace(fused, outputs=(losses, gradient)))
    if forward and not is_by_rows:
        builder.add(forward.beside("aten.sum.dim_IntList", (losses, (0,)), forward.output))
    at = operations.index(softmax) + 1
    rest = (op for op in operations[at:] if not any(op is gone for gone in dropped))
    ordered = in_dependency_order(builder.build([*operations[:at], *builder.operations, *rest]))
    return ordered and drop_unused(ordered)
