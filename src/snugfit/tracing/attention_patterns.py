"""Records attention as one operation, which never holds all the scores.

Each function takes the arguments of the one that it stands for, and returns None if the operation
cannot.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from snugfit import native
from snugfit.graph import operations as ops
from snugfit.graph.step_graph import COMPILED_TYPES
from snugfit.kernels.span_attention import cached_attention, span_attention
from snugfit.tracing.pattern_replacements import AttentionCall, draw_bits
from snugfit.tracing.recorder import Recorder
from snugfit.weights.storage import type_name

_Layout = Callable[[torch.Tensor], torch.Tensor]
_SPANS = (ops.SPAN_ATTENTION, ops.SPAN_ATTENTION_BACKWARD)
_MASKED = (ops.MASKED_ATTENTION, ops.MASKED_ATTENTION_BACKWARD)


def _over_spans(recorder: Recorder, *args: Any) -> Any:
    *given, spans, scale, typical_length = args
    if not _are_alike(given := _autocast(given)):
        return None
    tensors = [*map(_by_rows, _widened(given)), spans.contiguous()]
    call = (recorder, _SPANS, _by_positions, (scale, typical_length))
    return _AttentionWithSums.apply(call, *tensors).to(given[0].dtype)  # type: ignore[no-untyped-call]


def with_masks(recorder: Recorder, call: AttentionCall) -> Any:
    """PyTorch's attention with dropout or a boolean mask, each kept as a bit for each score."""
    given, mask, probability = [call.query, call.key, call.value], call.attn_mask, call.probability
    if not (call.is_regular() and native.attends_in("float32")):
        return None
    given = _autocast(given)
    (*rows, width), keys, kind = call.query.shape, call.key.shape[2], type_name(given[0].dtype)
    is_plain = mask is None or _serves_all_heads(mask, (rows[0], 1, rows[2], keys))
    # With no dropout PyTorch has a fused kernel too, which suits a lone query better.
    is_faster = probability < 1 or (
        mask is not None
        and kind in native.best_types()
        and all(tensor.stride(3) == 1 for tensor in given)
        and rows[2] != 1
    )
    is_fit = _are_alike(given) and kind in COMPILED_TYPES and width % 2 == 0 and call.factor > 0
    if not (is_plain and is_faster and is_fit):
        return None
    masks: list[Any] = [None, None] if mask is None else _packed(recorder, mask, keys)
    masks.append(draw_bits(recorder, rows, keys, probability) if probability < 1 else None)
    # These are the layouts that PyTorch's kernels give.
    layout = _by_heads if probability < 1 else torch.empty_like
    options = (recorder, _MASKED, layout, (probability, bool(call.is_causal), call.factor))
    tensors = [*map(_by_rows, _widened(given)), *masks]
    return _AttentionWithSums.apply(options, *tensors).to(given[0].dtype)  # type: ignore[no-untyped-call]


def _over_cache(recorder: Recorder, *args: Any) -> Any:
    query, (cached_key, key), (cached_value, value), spans, *options = args
    given = [query, key, value, cached_key, cached_value]
    is_compiled = native.attends_in(type_name(query.dtype)) and query.shape[3] % 2 == 0
    if not (is_compiled and _are_alike(given)):
        return None
    results = _results_for(recorder, query, _by_positions)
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


def _autocast(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if torch.is_autocast_enabled("cpu") and tensors[0].dtype is not torch.float64:
        return [tensor.to(torch.get_autocast_dtype("cpu")) for tensor in tensors]
    return tensors


def _widened(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In float32, unless the compiled kernel takes their own type.

    In 16 bits, PyTorch's kernel would keep memory for each shape of block that it has seen.
    """
    if native.attends_in(type_name(dtype := tensors[0].dtype)):
        return tensors
    return [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in tensors]


def _serves_all_heads(mask: torch.Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(mask.shape), reversed(shape), strict=False)
    is_boolean = mask.dtype is torch.bool and mask.is_cpu
    return is_boolean and mask.dim() in (2, 4) and all(n in (1, whole) for n, whole in pairs)


def _packed(recorder: Recorder, mask: torch.Tensor, keys: int) -> list[torch.Tensor]:
    rows = (mask[None] if mask.dim() == 2 else mask[:, 0]).expand(-1, -1, keys)
    with recorder.paused():
        spans = torch.empty((*rows.shape[:2], 4), dtype=torch.int32)
        bits = torch.empty((*rows.shape[:2], (keys + 7) // 8), dtype=torch.uint8)
    recorder.record(ops.PACK_MASK, [rows], [spans, bits])
    return [spans, bits]


def _by_heads(query: torch.Tensor) -> torch.Tensor:
    return query.new_empty(query.shape)


def _by_positions(query: torch.Tensor) -> torch.Tensor:
    """Models go on with each position's heads side by side."""
    _, heads, length, width = query.shape
    return query.new_empty_strided(query.shape, (length * heads * width, width, heads * width, 1))


def _results_for(recorder: Recorder, query: torch.Tensor, layout: _Layout) -> list[torch.Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    with recorder.paused():
        return [layout(query), query.new_empty(query.shape[:3], dtype=wide)]


class _AttentionWithSums(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, *tensors: Any) -> Any:
        recorder, (name, _), layout, options = call
        context.call = (recorder.for_backward(), *call[1:])
        results = _results_for(recorder, tensors[0], layout)
        recorder.record(name, [*tensors, *options], results)
        context.save_for_backward(*results, *tensors)
        return results[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (recorder, (_, name), _, options), tensors = context.call, context.saved_tensors
        with recorder.paused():
            pairs = zip(tensors[2:5], context.needs_input_grad[1:4], strict=True)
            results = [torch.empty_like(tensor) if needed else None for tensor, needed in pairs]
        recorder.record(name, [tensors[0], _by_rows(gradient), *tensors[1:], *options], results)
        return None, *results, *(None for _ in tensors[5:])
