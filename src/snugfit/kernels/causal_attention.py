"""Runs PyTorch's causal attention on little more than the half of the scores that count.

That kernel takes 512 keys at a time, so its mask saves little, and its backward pass gives each
head of keys to one thread. So the triangle of scores is cut into a square and two triangles, again
and again. The blocks of one size are one call's batch. The forward pass merges their results by
their sums of exponentials. Given the whole rows' results and sums, the backward pass is right on
any block.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Thunk

_SMALLEST_BLOCK = 64

# From one example's tensor, by head and position, to a batch of its blocks.
_Cut = Callable[[torch.Tensor], torch.Tensor]


def _cut(start: int, size: int, step: int, count: int) -> _Cut:
    def blocks(tensor: torch.Tensor) -> torch.Tensor:
        shape = (count, len(tensor), size, *tensor.shape[2:])
        offset = tensor.storage_offset() + start * tensor.stride(1)
        return tensor.as_strided(shape, (step * tensor.stride(1), *tensor.stride()), offset)

    return blocks


def _blocks(length: int, keys: int) -> Iterator[tuple[_Cut, _Cut, bool]]:
    """Rows, columns, and whether they are on the diagonal. Those come first, and cover all."""
    halvings = (length // _SMALLEST_BLOCK).bit_length() - 1
    if halvings < 2 or keys != length:
        yield _cut(0, length, 0, 1), _cut(0, keys, 0, 1), True
        return
    size, count = length >> halvings, 1 << halvings
    even, diagonal = size * count, _cut(0, size, size, count)
    yield diagonal, diagonal, True
    if even < length:
        rest = _cut(even, length - even, 0, 1)
        yield rest, rest, True
        yield rest, _cut(0, even, 0, 1), False
    while (count := count // 2) > 1:
        yield _cut(size, size, 2 * size, count), _cut(0, size, 2 * size, count), False
        size *= 2
    # The largest square is two blocks with the same keys, so that two threads share it evenly.
    yield _cut(size, size // 2, size // 2, 2), _cut(0, size, 0, 2), False


def _queries(blocks: torch.Tensor, keys: torch.Tensor, is_diagonal: bool) -> torch.Tensor:
    """Heads that share their keys become one longer head, which the kernel takes in larger blocks.

    Not on the diagonal, where a row's number says what it sees.
    """
    if is_diagonal:
        return blocks
    return blocks.reshape(len(blocks), len(keys), -1, *blocks.shape[3:])


def _like(target: torch.Tensor, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Views both in one shape, however many heads each of the result's stands for."""
    target = target.unflatten(1, (result.shape[1], -1))
    return target, result.unflatten(2, target.shape[2:4])


def _forward(call: Call) -> None:
    kernel = partial(private_torch.operator_named(ops.CPU_ATTENTION), **call.kwargs)
    for query, key, value, out, sums in zip(*call.args[:3], *call.outs, strict=True):
        for rows, columns, is_diagonal in _blocks(query.shape[1], key.shape[1]):
            queries = _queries(rows(query), key, is_diagonal)
            result, own = kernel(queries, columns(key), columns(value), 0.0, is_diagonal)
            (target, result), (known, own) = _like(rows(out), result), _like(rows(sums), own)
            if is_diagonal:
                target.copy_(result)
                known.copy_(own)
            else:
                target.lerp_(result, (own - known).sigmoid_().unsqueeze(4))
                known.copy_(known.logaddexp(own))
            del queries, result


def _backward(call: Call) -> None:
    kernel = partial(private_torch.operator_named(ops.CPU_ATTENTION_BACKWARD), **call.kwargs)
    for example in zip(*call.args[:6], *call.outs, strict=True):
        gradient, query, key, value, out, sums, *totals = example
        for rows, columns, is_diagonal in _blocks(query.shape[1], key.shape[1]):
            by_rows = [_queries(rows(t), key, is_diagonal) for t in (gradient, query, out, sums)]
            operands = (*by_rows[:2], columns(key), columns(value), *by_rows[2:])
            results = kernel(*operands, 0.0, is_diagonal)
            for total, cut, result in zip(totals, (rows, columns, columns), results, strict=True):
                _store(*_like(cut(total), result), is_diagonal)
            del by_rows, operands, results, result


def _store(target: torch.Tensor, result: torch.Tensor, is_first: bool) -> None:
    if is_first:
        target.copy_(result)
    elif target.stride(0):
        target.add_(result)
    else:
        for block in result:
            target[0].add_(block)


def _in_halves(call: Call) -> Thunk:
    return partial(_forward if call.operation.name == ops.CPU_ATTENTION else _backward, call)


def _is_long_and_causal(operation: Operation) -> bool:
    if operation.name not in (ops.CPU_ATTENTION, ops.CPU_ATTENTION_BACKWARD) or dict(
        operation.kwargs
    ).get("attn_mask"):
        return False
    is_forward = operation.name == ops.CPU_ATTENTION
    query, flags = operation.args[0 if is_forward else 1], operation.args[4 if is_forward else 7 :]
    return any(flags) and query.dtype == "float32" and query.shape[2] >= 4 * _SMALLEST_BLOCK


KERNELS = (Alternative("in halves", _in_halves, _is_long_and_causal, works_in_pieces=False),)
