"""Turns a loss on `logits[:, :-1]` into one on all the logits, with the other labels ignored.

The slice is what hides the head's rows from the tiling pass. Shifting the labels instead gives the
same loss, and saves two copies of the logits.
"""

from dataclasses import replace

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.values import View
from snugfit.planner.passes.row_wise_ops import NO_REDUCTION


def shift_labels(graph: Graph, loss: Operation) -> tuple[Graph, Operation]:
    """The new graph and its loss. Both are unchanged unless the logits are sliced in that way."""
    scores, labels, weights, reduction, ignored = loss.args
    operations, producers, readers = graph.operations, graph.producers(), graph.readers()

    def users(view: View) -> list[Operation]:
        return [operations[index] for index in readers.get(view.value, ())]

    kinds = [user.kind for user in users(scores)]
    wanted = ["nll_loss_forward", "nll_loss_backward", "_log_softmax_backward_data"]
    if reduction == NO_REDUCTION or kinds != wanted:
        return graph, loss
    softmax = operations[producers[scores.value]]
    _, loss_backward, softmax_backward = users(scores)
    # The backward pass says how the logits were sliced: it pads their gradient out again.
    paddings = [softmax_backward]
    while [user.kind for user in users(paddings[-1].output)] == ["slice_backward"]:
        paddings += users(paddings[-1].output)
    whole = paddings[-1].output
    if len(paddings) == 1 or len(whole.shape) != 3 or softmax.output != scores:
        return graph, loss
    (batch, length, width), kept = whole.shape, labels.numel // whole.shape[0]

    sliced, dropped = softmax.args[0], [softmax, loss_backward, *paddings]
    if batch > 1 and sliced.value in producers and len(users(sliced)) == 1:
        dropped.append(copy := operations[producers[sliced.value]])
        sliced = copy.args[0] if copy.name == ops.COPY else sliced
    start = sliced.offset // width
    expected = View(
        sliced.value, whole.dtype, (batch, kept, width), (length * width, width, 1), start * width
    )
    flat = replace(expected, shape=(kept, width), strides=(width, 1))
    if (
        sliced != (expected if batch > 1 else flat)
        or whole != View.contiguous(whole.value, scores.dtype, whole.shape)
        or graph.values[sliced.value].nbytes != whole.nbytes
        or users(loss_backward.output) != [softmax_backward]
    ):
        return graph, loss

    builder, shape = GraphBuilder(graph), (batch * length, width)
    blank = builder.tensor(labels.dtype, shape[:1])
    shifted = blank.on(builder.next_version(blank.value))
    target = View(blank.value, labels.dtype, (batch, kept), (length, 1), start)
    source = replace(
        labels, shape=(batch, kept), strides=(kept * labels.strides[0], labels.strides[0])
    )
    new_scores, gradient = builder.tensor(scores.dtype, shape), builder.tensor(scores.dtype, shape)
    new_loss = replace(loss, args=(new_scores, shifted, weights, reduction, ignored))
    logits = View.contiguous(sliced.value, scores.dtype, shape)
    for operation in operations:
        if operation is loss:
            pair = (blank.value, shifted.value)
            builder.add(
                loss.beside(ops.FILL, (ignored,), blank),
                loss.beside("aten.copy_.default", (target, source), overwrites=(pair,)),
                replace(softmax, args=(logits, *softmax.args[1:]), outputs=(new_scores,)),
                new_loss,
            )
        elif operation is softmax_backward:
            args = (loss_backward.args[0], new_scores, shifted, *loss_backward.args[3:])
            builder.add(replace(loss_backward, args=args, outputs=(gradient,)))
            args = (gradient, new_scores, *softmax_backward.args[2:])
            builder.add(replace(softmax_backward, args=args, outputs=(logits.on(whole.value),)))
        elif not any(operation is other for other in dropped):
            builder.add(operation)
    return builder.build(), new_loss
