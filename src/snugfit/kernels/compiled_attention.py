"""Attention by the compiled kernel: over spans, causal, masked or whole, and with dropout."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from snugfit import native
from snugfit.graph import operations as ops
from snugfit.graph.costs import PIECE_BYTES
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Thunk
from snugfit.native import Routine

_SPANS = (ops.SPAN_ATTENTION, ops.SPAN_ATTENTION_BACKWARD)
# With fewer, most of the lanes would be idle.
_FEWEST_QUERIES = 32


class _Operands(NamedTuple):
    """In the order of `native.h`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    out: torch.Tensor
    sums: torch.Tensor
    spans: torch.Tensor | None = None
    seen: torch.Tensor | None = None
    kept: torch.Tensor | None = None
    cached_key: torch.Tensor | None = None
    cached_value: torch.Tensor | None = None


def _attend(
    given: _Operands,
    is_causal: bool,
    scale: float | None,
    gradients: Sequence[torch.Tensor | None] = (),
    probability: float = 1.0,
) -> None:
    """The backward pass has `gradients`: the result's, and those to make of the first three."""
    examples, heads, queries, width = given.query.shape
    _, key_heads, keys, value_width = given.value.shape
    cached = 0 if given.cached_key is None else given.cached_key.shape[2]
    fields = [examples, heads, key_heads, queries, cached + keys, width, value_width]
    scale = width**-0.5 if scale is None else scale
    fields += (is_causal, cached, native.bits_of(scale), native.bits_of(probability))
    # A mask may serve all the examples, or all the queries.
    spans, seen = (
        None if rows is None else rows[:, None].expand(examples, heads, queries, -1)
        for rows in (given.spans, given.seen)
    )
    tensors = [*given._replace(spans=spans, seen=seen)]
    tensors += [*gradients, torch.empty_like(given.sums)] if gradients else []
    for tensor in tensors:
        fields += (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride()[:3])
    routine = Routine.ATTENTION_BACKWARD if gradients else Routine.ATTENTION
    native.run(native.set_for(given.query.dtype), routine, fields)


def bind(call: Call) -> Thunk:
    name, args, outs, scale = call.operation.name, call.args, call.outs, call.kwargs.get("scale")
    if name in (ops.SPAN_ATTENTION, ops.CACHED_ATTENTION):
        query, key, value, *cached, spans, scale, _ = args
        operands = _Operands(query, key, value, outs[0], outs[1], spans, None, None, *cached)
        return partial(_attend, operands, False, scale)
    if name == ops.SPAN_ATTENTION_BACKWARD:
        out, gradient, sums, query, key, value, spans, scale, _ = args
        operands = _Operands(query, key, value, out, sums, spans)
        return partial(_attend, operands, False, scale, [gradient, *outs])
    if name == ops.MASKED_ATTENTION:
        *tensors, probability, is_causal, scale = args
        operands = _Operands(*tensors[:3], *outs, *tensors[3:])
        return partial(_attend, operands, is_causal, scale, (), probability)
    if name == ops.MASKED_ATTENTION_BACKWARD:
        out, gradient, sums, query, key, value, *masks, probability, is_causal, scale = args
        operands = _Operands(query, key, value, out, sums, *masks)
        return partial(_attend, operands, is_causal, scale, [gradient, *outs], probability)
    if name == ops.CPU_ATTENTION:
        return partial(_attend, _Operands(*args[:3], *outs), any(args[4:]), scale)
    return partial(_attend, _Operands(*args[1:6]), args[7], scale, [args[0], *outs])


def pack_mask(call: Call) -> Thunk:
    """A query's span runs from the first to the last of its bytes that are not zero."""

    def run() -> None:
        mask, spans, seen = (tensor.numpy() for tensor in (call.args[0], *call.outs))
        step = max(PIECE_BYTES // (len(mask) * mask.shape[2]), 1)
        spans[:] = 0
        for start in range(0, mask.shape[1], step):
            rows = slice(start, start + step)
            seen[:, rows] = np.packbits(mask[:, rows], axis=2, bitorder="little")
            is_used = seen[:, rows] != 0
            spans[:, rows, 0] = 8 * is_used.argmax(2)
            spans[:, rows, 1] = 8 * (seen.shape[2] - is_used[..., ::-1].argmax(2)) * is_used.any(2)

    return run


def _applies(names: Sequence[str], operation: Operation) -> bool:
    if operation.name not in names or dict(operation.kwargs).get("attn_mask"):
        return False
    wide = [view for view in operation.views() if len(view.shape) == 4]
    is_fit = all(v.numel and v.strides[3] == 1 and v.shape[3] % 2 == 0 for v in wide)
    is_fit &= len({view.shape[0] for view in wide}) == 1
    is_long = operation.name in _SPANS or wide[0].shape[2] >= _FEWEST_QUERIES
    return is_fit and is_long and native.attends_in(wide[0].dtype)


KERNELS = (
    Alternative(
        "compiled attention",
        bind,
        partial(_applies, (ops.CPU_ATTENTION, ops.CPU_ATTENTION_BACKWARD)),
        follows_operands=True,
    ),
    Alternative(
        "compiled spans",
        bind,
        partial(_applies, _SPANS),
        is_unrivalled=True,
        follows_operands=True,
    ),
)
