"""Attention in which each query sees two runs of keys, and no others are looked at.

That covers examples laid end to end, sliding windows and a prefix that several examples share. A
query's *span* is four numbers: the start and the stop of each run.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import handle_torch_function, has_torch_function

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.kernels.calls import Call, Thunk

_QUERIES = 128


def span_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    spans: torch.Tensor,
    scale: float,
    typical_length: int,
) -> torch.Tensor:
    """`spans` are 32-bit, by example and query. A trace replaces this, which makes a whole mask."""
    if has_torch_function((query,)):
        given = (query, key, value, spans, scale, typical_length)
        found: torch.Tensor = handle_torch_function(span_attention, (query,), *given)
        return found
    return F.scaled_dot_product_attention(
        query, key, value, _mask_for(spans, key), scale=scale, enable_gqa=True
    )


def cached_attention(
    query: torch.Tensor,
    keys: tuple[torch.Tensor, torch.Tensor],
    values: tuple[torch.Tensor, torch.Tensor],
    spans: torch.Tensor,
    scale: float,
    typical_length: int,
) -> torch.Tensor:
    """`span_attention` on the cached keys followed by the new ones, which a trace need not join."""
    if has_torch_function((query,)):
        given = (query, keys, values, spans, scale, typical_length)
        found: torch.Tensor = handle_torch_function(cached_attention, (query,), *given)
        return found
    key, value = torch.cat(keys, 2), torch.cat(values, 2)
    return F.scaled_dot_product_attention(query, key, value, _mask_for(spans, key), scale=scale)


def _mask_for(spans: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    return _is_seen(spans, torch.arange(key.shape[2], device=key.device))[:, None]


def _is_seen(spans: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    first, stop, second, end = spans[..., None].unbind(-2)
    return ((keys >= first) & (keys < stop)) | ((keys >= second) & (keys < end))


def _blocks(spans: torch.Tensor, dtype: torch.dtype) -> Iterator[tuple[Any, Any, torch.Tensor]]:
    """Some queries of one example, the keys that they see, and the mask to add to their scores."""
    for example, own in enumerate(spans):
        for start in range(0, len(own), _QUERIES):
            block = own[start : start + _QUERIES]
            runs = [run[run[:, 0] < run[:, 1]] for run in block.split(2, 1)]
            parts = (torch.arange(int(r[:, 0].min()), int(r[:, 1].max())) for r in runs if len(r))
            keys = torch.cat([torch.zeros(1, dtype=torch.long), *parts]).unique()
            mask = torch.zeros((len(block), len(keys)), dtype=dtype)
            mask.masked_fill_(~_is_seen(block, keys), -torch.inf)
            one, heads = slice(example, example + 1), slice(None)
            yield (one, heads, slice(start, start + _QUERIES)), (one, heads, keys), mask


def _forward(call: Call) -> None:
    (query, key, value, spans, scale, _), (out, sums) = call.args, call.outs
    kernel = partial(private_torch.operator_named(ops.CPU_ATTENTION), scale=scale)
    for rows, keys, mask in _blocks(spans, query.dtype):
        out[rows], sums[rows] = kernel(query[rows], key[keys], value[keys], attn_mask=mask)


def _backward(call: Call) -> None:
    out, gradient, sums, query, key, value, spans, scale, _ = call.args
    kernel = partial(private_torch.operator_named(ops.CPU_ATTENTION_BACKWARD), scale=scale)
    totals = [torch.zeros_like(tensor, dtype=sums.dtype) for tensor in (key, value)]
    for rows, keys, mask in _blocks(spans, query.dtype):
        operands = (gradient[rows], query[rows], key[keys], value[keys], out[rows], sums[rows])
        own, *parts = kernel(*operands, 0.0, False, attn_mask=mask)
        if call.out is not None:
            call.out[rows] = own
        for total, part in zip(totals, parts, strict=True):
            total[keys[0]].index_add_(2, keys[2], part.to(total.dtype))
    for result, total in zip(call.outs[1:], totals, strict=True):
        if result is not None:
            result.copy_(total)


def forward(call: Call) -> Thunk:
    """By PyTorch's kernel, a block of queries at a time."""
    return partial(_forward, call)


def backward(call: Call) -> Thunk:
    return partial(_backward, call)
