"""Which operations may write their result over an input that they are the last to read."""

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph

ELEMENT_WISE = frozenset(
    {
        *("add", "sub", "rsub", "mul", "div", "neg", "pow", "reciprocal", "abs", "clamp", "where"),
        "addcmul",
        *("sqrt", "rsqrt", "exp", "log", "sin", "cos", "erf"),
        *("relu", "leaky_relu", "gelu", "silu", "sigmoid", "tanh", "hardtanh", "hardswish"),
        *("threshold_backward", "leaky_relu_backward", "gelu_backward", "silu_backward"),
        *("sigmoid_backward", "tanh_backward", "hardtanh_backward"),
    }
)
"""Kernels that read an element before they write it, and never again. A test runs each."""

ROW_WISE = {
    "_softmax": 1,
    "_safe_softmax": 1,
    "_log_softmax": 1,
    "_softmax_backward_data": 2,
    "_log_softmax_backward_data": 2,
}
"""The same for whole contiguous rows, with the position of the `dim` argument."""


def overwritable_inputs(graph: Graph, operation: Operation) -> list[int]:
    """The temporary values whose memory the operation's one result could take over."""
    if len(operation.outputs) != 1 or operation.overwrites or operation.outputs[0] is None:
        return []
    result, kind = operation.output, operation.kind
    if kind in ROW_WISE and result.shape:
        dim = operation.args[ROW_WISE[kind]]
        if dim % len(result.shape) != len(result.shape) - 1 or result.strides[-1] != 1:
            return []
    elif operation.name == ops.PRODUCT_SUM:
        if operation.args[0].value in (view.value for view in operation.args[1:3]):
            return []
        return [v for v in _alike(graph, operation) if v == operation.args[0].value]
    elif operation.name != ops.COPY and not (
        kind in ELEMENT_WISE and operation.name.startswith("aten.")
    ):
        return []
    return _alike(graph, operation)


def _alike(graph: Graph, operation: Operation) -> list[int]:
    result = operation.output
    layout = (result.dtype, result.layout)
    unfit = {view.value for view in operation.inputs() if (view.dtype, view.layout) != layout}
    nbytes = graph.values[result.value].nbytes
    return [
        value
        for value in operation.reads
        if value not in unfit
        and graph.values[value].temporary
        and graph.values[value].nbytes == nbytes
    ]
