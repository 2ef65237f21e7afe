"""A product that takes its stored matrix a block of rows at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from snugfit.graph.io_traffic import block_product
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Call, Kernel, Thunk, in_turn
from snugfit.weights.storage import PREFETCH_BYTES, FileBytes, plain_bytes, read_into


def streamed(multiply: Kernel, call: Call) -> Thunk:
    """`multiply` is the kernel for one block."""
    *operands, ends = call.args
    product = partial(_product, multiply, block_product(call.operation))
    return product(operands, call.outs) if ends is None else partial(_by_experts, product, call)


def _by_experts(product: Callable[[Sequence[Any], Sequence[Any]], Thunk], call: Call) -> None:
    """An expert that the router gave no row is not read."""
    (_, left, stack, transposed, ends), (out, block, wide) = call.args, call.outs
    height, bounds = stack.shape[0] // len(ends), [0, *ends.tolist()]
    chosen = [
        (slice(start, stop), stack[number * height : (number + 1) * height])
        for number, (start, stop) in enumerate(pairwise(bounds))
        if start < stop
    ]
    ahead = max(PREFETCH_BYTES * len(ends) // stack.nbytes, 1)
    for number, (rows, matrix) in enumerate(chosen):
        for _, later in chosen[number + ahead : number + ahead + 1]:
            if isinstance(plain := plain_bytes(later), FileBytes):
                plain.prefetch()
        outs = (out[rows], block, None if wide is None else wide[rows])
        product((None, left[rows], matrix, transposed), outs)()
    out[bounds[-1] :].zero_()


def _product(
    multiply: Kernel, operation: Operation, operands: Sequence[Any], outs: Sequence[Any]
) -> Thunk:
    (bias, left, matrix, transposed), (out, block, wide) = operands, outs
    total, height = out if wide is None else wide, len(block)
    thunks: list[Thunk] = []
    if not transposed:
        thunks.append(total.zero_ if bias is None else partial(total.copy_, bias))
    for start in range(0, matrix.shape[0], height):
        rows = slice(start, start + height)
        part = stored = matrix[rows]
        if isinstance(plain := plain_bytes(matrix), FileBytes):
            ahead = start + PREFETCH_BYTES // (plain.nbytes // plain.shape[0])
            if ahead < plain.shape[0]:
                thunks.append(plain[ahead : ahead + height].prefetch)
        if not isinstance(stored, torch.Tensor) or stored.dtype != block.dtype:
            part = block[: stored.shape[0]]
            thunks.append(partial(read_into, stored, part))
        if transposed:
            args = [left, part.T] if bias is None else [bias[rows], left, part.T]
            thunks.append(multiply(Call(operation, args, {}, [out[:, rows]])))
        else:
            thunks.append(multiply(Call(operation, [total, left[:, rows], part], {}, [])))
    if wide is not None:
        thunks.append(partial(out.copy_, wide))
    return in_turn(thunks)
