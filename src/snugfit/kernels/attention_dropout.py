"""Attention with dropout, a block of queries at a time, so that their scores stay in the cache.

A block has its whole rows, which PyTorch's own softmax kernels take. It leaves out the last keys
if none of its queries may see them: nearly half of the work under a causal mask, and the padding
under any other. The backward pass makes the scores again, as in FlashAttention (Dao et al., 2022).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from snugfit import private_torch
from snugfit.kernels.calls import Call, Thunk
from snugfit.kernels.scratch_buffers import Workspace

_QUERIES, _BLOCK_ELEMENTS = 128, 2**19

_Index = tuple[slice, slice, slice]


@dataclass(frozen=True)
class _Problem:
    """Tensors are by example, head, position and feature. `kept` has dropout's mask as bits."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None
    kept: torch.Tensor
    probability: float
    is_causal: bool
    scale: float


@dataclass(frozen=True)
class _Block:
    """Some queries of some heads, with the keys that they see, as a batch of matrices.

    Heads that share their keys are one matrix. `query` is scaled, `weights` are the softmax, and
    `kept` is dropout's ones and zeros.
    """

    rows: _Index
    columns: _Index
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    weights: torch.Tensor
    kept: torch.Tensor


def _groups(problem: _Problem) -> Iterator[tuple[slice, slice, slice]]:
    """Examples, their heads of keys and their heads of queries, in a few even groups."""
    examples, heads, length, _ = problem.key.shape
    sharing, height = problem.query.shape[1] // heads, min(problem.query.shape[2], _QUERIES)
    count = max(_BLOCK_ELEMENTS // (height * sharing * length), torch.get_num_threads())
    size, step = -(-heads // max(heads // count, 1)), max(count // heads, 1)
    for example in range(0, examples, step):
        for head in range(0, heads, size):
            own = slice(head * sharing, (head + size) * sharing)
            yield slice(example, example + step), slice(head, head + size), own


def _blocks(problem: _Problem, scratch: Workspace) -> Iterator[_Block]:
    triangle = torch.full((_QUERIES, _QUERIES), -math.inf, dtype=problem.key.dtype).triu(1)
    for examples, heads, own_heads in _groups(problem):
        key, value = (t[examples, heads].flatten(0, 1) for t in (problem.key, problem.value))
        # The last sees the most, so the buffers need not grow.
        for start in reversed(range(0, problem.query.shape[2], _QUERIES)):
            rows = (examples, own_heads, slice(start, start + _QUERIES))
            part = problem.query[rows]
            seen, bias, unseeing = _sight(problem, rows, triangle[: part.shape[2]])
            query = _matrices(scratch, "query", len(key), part, problem.scale)
            weights = scratch.product("weights", query, key[:, :seen].mT)
            by_head = weights.view(*part.shape[:3], seen)
            if bias is not None:
                by_head[..., seen - bias.shape[-1] :].add_(bias)
            torch.softmax(weights, -1, out=weights)
            if unseeing is not None:
                by_head.masked_fill_(unseeing, 0)
            packed = problem.kept[rows].numpy()
            bits = torch.from_numpy(np.unpackbits(packed, axis=3, count=seen, bitorder="little"))
            kept = scratch.tensor("kept", *weights.shape).copy_(bits.view(weights.shape))
            columns = (examples, heads, slice(seen))
            yield _Block(rows, columns, query, key[:, :seen], value[:, :seen], weights, kept)


def _sight(
    problem: _Problem, rows: _Index, triangle: torch.Tensor
) -> tuple[int, torch.Tensor | None, torch.Tensor | None]:
    """How many keys these queries need, what to add to the last scores, and who sees no key."""
    length, start = problem.key.shape[2], rows[2].start
    if problem.mask is None:
        if not problem.is_causal or start >= length:
            return length, None, None
        seen = min(start + len(triangle), length)
        return seen, triangle[:, : seen - start], None
    mask = problem.mask[rows]
    mask = mask[tuple(slice(None if step else 1) for step in mask.stride()[:3])]
    bias = mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)
    visible = (bias.amax((0, 1, 2)) != -math.inf).nonzero()
    seen = int(visible[-1]) + 1 if len(visible) else 1
    unseeing = bias.amax(3, keepdim=True).isneginf()
    return seen, bias[..., :seen], unseeing if unseeing.any() else None


def _matrices(
    scratch: Workspace, purpose: str, count: int, part: torch.Tensor, scale: float
) -> torch.Tensor:
    scaled = torch.mul(part, scale, out=scratch.tensor(purpose, *part.shape))
    return scaled.view(count, -1, part.shape[3])


def _put(target: torch.Tensor, matrices: torch.Tensor, scale: float) -> None:
    torch.mul(matrices.view(target.shape), scale, out=target)


def _add(target: torch.Tensor, matrices: torch.Tensor) -> None:
    target.add_(matrices.view(target.shape))


def _forward(problem: _Problem, out: torch.Tensor) -> None:
    scratch = Workspace(out.dtype)
    for block in _blocks(problem, scratch):
        result = scratch.product("result", block.weights.mul_(block.kept), block.value)
        _put(out[block.rows], result, 1 / problem.probability)


def _backward(problem: _Problem, gradient: torch.Tensor, outs: list[torch.Tensor | None]) -> None:
    (for_query, for_key, for_value), scratch = outs, Workspace(gradient.dtype)
    for total in (for_key, for_value):
        if total is not None:
            total.zero_()
    for block in _blocks(problem, scratch):
        part = gradient[block.rows]
        given = _matrices(scratch, "given", len(block.key), part, 1 / problem.probability)
        slopes = scratch.product("slopes", given, block.value.mT).mul_(block.kept)
        private_torch.softmax_backward_in_place(slopes, block.weights)
        if for_value is not None:
            dropped = block.weights.mul_(block.kept)
            _add(for_value[block.columns], scratch.product("result", dropped.mT, given))
        if for_key is not None:
            _add(for_key[block.columns], scratch.product("result", slopes.mT, block.query))
        if for_query is not None:
            _put(for_query[block.rows], scratch.product("result", slopes, block.key), problem.scale)


def forward(call: Call) -> Thunk:
    return partial(_forward, _Problem(*call.args), call.out)


def backward(call: Call) -> Thunk:
    return partial(_backward, _Problem(*call.args[1:]), call.args[0], call.outs)
