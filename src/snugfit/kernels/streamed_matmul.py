"""A product that takes its stored matrix a block of rows at a time."""

from functools import partial

import torch

from snugfit.graph.io_traffic import block_product
from snugfit.kernels.calls import Call, Kernel, Thunk, in_turn
from snugfit.kernels.parallel_read import read_into
from snugfit.weights.storage import PREFETCH_BYTES, FileBytes, plain_bytes


def streamed(multiply: Kernel, call: Call) -> Thunk:
    """`multiply` is the kernel for one block."""
    bias, left, matrix, transposed = call.args
    out, block, wide = call.outs
    total = out if wide is None else wide
    operation, height = block_product(call.operation), len(block)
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
