"""Records attention over spans as one operation, which makes no mask.

Each function takes the arguments of its namesake in `kernels.span_attention`, and returns None if
the operation cannot stand for it.
"""

from collections.abc import Callable
from typing import Any

import torch

from snugfit.graph import operations as ops
from snugfit.kernels import native
from snugfit.kernels.span_attention import cached_attention, span_attention
from snugfit.tracing.recorder import Recorder
from snugfit.weights.storage import type_name


def _over_spans(recorder: Recorder, *args: Any) -> Any:
    *given, spans, scale, typical_length = args
    if torch.is_autocast_enabled("cpu") and given[0].dtype is not torch.float64:
        given = [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in given]
    if not _are_alike(given):
        return None
    dtype = given[0].dtype
    if native.attends_in("float32") and not native.attends_in(type_name(dtype)):
        given = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in given]
    tensors = [*map(_by_rows, given), spans.contiguous()]
    return _SpanAttention.apply(recorder, (scale, typical_length), *tensors).to(dtype)  # type: ignore[no-untyped-call]


def _over_cache(recorder: Recorder, *args: Any) -> Any:
    query, (cached_key, key), (cached_value, value), spans, *options = args
    given = [query, key, value, cached_key, cached_value]
    is_compiled = native.attends_in(type_name(query.dtype)) and query.shape[3] % 2 == 0
    if not (is_compiled and _are_alike(given)):
        return None
    results = _results_for(recorder, query)
    recorder.record(
        ops.CACHED_ATTENTION, [*map(_by_rows, given), spans.contiguous(), *options], results
    )
    return results[0]


REPLACEMENTS: dict[object, Callable[..., Any]] = {
    span_attention: _over_spans,
    cached_attention: _over_cache,
}


def _are_alike(tensors: list[torch.Tensor]) -> bool:
    return len({(t.dtype, int(t.shape[3])) for t in tensors}) == 1 and tensors[0].is_cpu


def _by_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _results_for(recorder: Recorder, query: torch.Tensor) -> list[torch.Tensor]:
    examples, heads, length, width = query.shape
    # Models go on with each position's heads side by side.
    strides = (length * heads * width, width, heads * width, 1)
    wide = torch.promote_types(query.dtype, torch.float32)
    with recorder.paused():
        sums = query.new_empty((examples, heads, length), dtype=wide)
        return [query.new_empty_strided(query.shape, strides), sums]


class _SpanAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, options: Any, *tensors: Any) -> Any:
        results = _results_for(recorder, tensors[0])
        recorder.record(ops.SPAN_ATTENTION, [*tensors, *options], results)
        context.save_for_backward(*results, *tensors)
        context.call = (recorder, options)
        return results[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (recorder, options), tensors = context.call, context.saved_tensors
        with recorder.paused():
            pairs = zip(tensors[2:5], context.needs_input_grad[2:5], strict=True)
            results = [torch.empty_like(tensor) if needed else None for tensor, needed in pairs]
        args = [tensors[0], _by_rows(gradient), *tensors[1:], *options]
        recorder.record(ops.SPAN_ATTENTION_BACKWARD, args, results)
        return None, None, *results, None
