"""Kernels that write into the arena where PyTorch's would allocate. Each gives the same bits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Call, Kernel, Thunk, by_copy, nothing, ordinary
from snugfit.weights.storage import read_into, read_rows


def _copy(call: Call) -> Thunk:
    source, out = call.args[0], call.out
    if source.is_complex() and not out.is_complex() and out.dtype is not torch.bool:
        source = source.real
    return partial(out.copy_, source)


def _with_number(name: str) -> Kernel:
    """`mul.Scalar` is `mul.Tensor` on a wrapped number, and only the latter has an `out`."""

    def kernel(call: Call) -> Thunk:
        function = private_torch.direct_call(private_torch.operator_named(f"aten.{name}.out"))
        tensor, number, *alpha = call.args
        options = {"alpha": alpha[0]} if alpha else call.kwargs
        return partial(function, tensor, number, **options, out=call.out)

    return kernel


def _into_zeros(place: Callable[..., torch.Tensor]) -> Kernel:
    """The backward pass of a slice: the gradient in its place, and zeros around it."""

    def kernel(call: Call) -> Thunk:
        gradient, _shape, *where = call.args
        part = place(call.out, *where)
        return lambda: (call.out.zero_(), part.copy_(gradient))

    return kernel


def _embedding(call: Call) -> Thunk:
    table, indices = call.args[:2]
    if not call.out.is_contiguous():
        return ordinary(call)
    rows = call.out.view(-1, table.shape[1])
    return lambda: torch.index_select(table, 0, indices.reshape(-1), out=rows)


def _ranked(indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As `unique` gives them, but with the repeats left in, since counting would wait for a GPU.

    Each index is renamed to the first place that has it, so the later places get sums of zero.
    """
    ordered = indices.flatten().sort().values
    return ordered, torch.searchsorted(ordered, indices.contiguous())


def _summed_rows(rows: torch.Tensor, indices: torch.Tensor, padding: int) -> tuple[Any, Any]:
    """PyTorch's kernel on only the rows that are used, so that it sums in its own order."""
    used, renamed = indices.unique(return_inverse=True) if rows.is_cpu else _ranked(indices)
    sums = torch.ops.aten.embedding_dense_backward(rows, renamed, len(used), -1, False)
    return used.long(), sums.masked_fill_((used == padding)[:, None], 0)


def _embedding_backward(call: Call) -> Thunk:
    rows, indices, _count, padding, by_frequency = call.args
    if by_frequency:
        return ordinary(call)
    return lambda: call.out.zero_().index_add_(0, *_summed_rows(rows, indices, padding))


def _add_rows(call: Call) -> Thunk:
    total, *rest = call.args
    return lambda: total.index_add_(0, *_summed_rows(*rest))


def _safe_softmax(call: Call) -> Thunk:
    scores, dim, *dtype = call.args
    if any(dtype) or call.kwargs or not scores.numel():
        return ordinary(call)

    def run() -> None:
        masked = scores.amax(dim, keepdim=True).isneginf()
        torch.softmax(scores, dim, out=call.out)
        # Asking would wait for a GPU.
        if not masked.is_cpu or masked.any():
            call.out.masked_fill_(masked, 0)

    return run


def _label_weight(call: Call) -> Thunk:
    labels, weights, ignored = call.args

    def run() -> None:
        counted = labels != ignored
        terms = counted if weights is None else weights[labels * counted] * counted
        call.out.copy_(terms.sum())

    return run


def _lstm(call: Call) -> Thunk:
    """With gradients off, oneDNN takes its inference kernel, which rounds differently."""
    forward = torch.enable_grad()(torch.ops.aten.mkldnn_rnn_layer.default.__call__)
    return by_copy(call, partial(forward, *call.args))


def _lstm_backward(call: Call) -> Thunk:
    """oneDNN's LSTM needs the workspace of its forward pass, so that is run again."""
    *tensors, reverse, mode, hidden, layers, biased, train, both_ways, sizes, batch_first, _ = (
        call.args
    )
    options = (reverse, sizes, mode, hidden, layers, biased, both_ways, batch_first, train)

    def compute() -> Any:
        with torch.enable_grad():
            workspace = torch.ops.aten.mkldnn_rnn_layer(*tensors[:7], *options)[3]
        return torch.ops.aten.mkldnn_rnn_layer_backward(*call.args[:-1], workspace)

    return by_copy(call, compute)


def passes_on(operation: Operation) -> bool:
    """Whether the kernel uses the call's own tensors, and makes no views of them beforehand."""
    if operation.name == ops.COPY:
        return "complex" not in operation.args[0].dtype
    return operation.name in _WITHOUT_VIEWS


_WITHOUT_VIEWS: dict[str, Kernel] = {
    ops.EMPTY: lambda call: nothing,
    ops.FILL: lambda call: partial(call.out.fill_, call.args[0]),
    **{f"aten.{name}.Scalar": _with_number(name) for name in ("add", "sub", "mul", "div")},
    "aten.relu.default": lambda call: partial(torch.clamp_min, call.args[0], 0, out=call.out),
}

DIRECT: dict[str, Kernel] = {
    **_WITHOUT_VIEWS,
    ops.COPY: _copy,
    ops.LATE_COPY: _copy,
    ops.READ: lambda call: partial(read_into, call.args[0], call.out),
    ops.DECODE: lambda call: partial(read_into, call.args[0], call.out),
    ops.READ_ROWS: lambda call: partial(read_rows, call.args[0], call.args[1], call.out),
    ops.ADD_ROWS: _add_rows,
    ops.LABEL_WEIGHT: _label_weight,
    "aten.slice_backward.default": _into_zeros(torch.ops.aten.slice.Tensor),
    "aten.select_backward.default": _into_zeros(torch.select),
    "aten.embedding.default": _embedding,
    "aten.embedding_dense_backward.default": _embedding_backward,
    "aten._safe_softmax.default": _safe_softmax,
}

BY_COPY: dict[str, Kernel] = {
    "aten.mkldnn_rnn_layer.default": _lstm,
    "aten.mkldnn_rnn_layer_backward.default": _lstm_backward,
}
"""Operations that have no ordinary kernel."""
