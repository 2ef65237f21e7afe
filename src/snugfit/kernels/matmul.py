"""Other ways to multiply matrices. Which is fastest depends on the CPU, so they are timed.

oneDNN cannot write into a given tensor. So products are done in blocks whose results are small
enough to stay in the cache, and in the allocator's free list, until they are copied to the arena.

It also keeps 0.6 MiB for each shape that it has seen, up to a thousand, and nothing frees that. So
where sizes vary, it is given blocks of one shape, and PyTorch multiplies what is left over.
"""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.cpu import CPU
from snugfit.graph import operations as ops
from snugfit.graph.costs import arithmetic
from snugfit.graph.operations import Operation
from snugfit.graph.symbolic_sizes import Size
from snugfit.graph.values import View
from snugfit.kernels.calls import Alternative, Call, Thunk, in_turn
from snugfit.sizes import MIB, round_up
from snugfit.weights.storage import grain_of

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]

_BLOCK_ELEMENTS = 6 * MIB // 4
_SMALLEST_FLOPS = 2**21
_SMALLEST_BATCHED_FLOPS = 2**24
_SKINNY = 32
_STEADY_PIECES, _LEAST_STEADY = 4, 128
_HALVES = ("bfloat16", "float16")
_SUMS = (ops.ADD_PRODUCT, ops.PRODUCT_SUM)
_NAMES = ("aten.mm.default", "aten.addmm.default", "aten.bmm.default", *_SUMS)

_LINEAR = private_torch.onednn_linear()


def _by_torch(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def _by_onednn(left: torch.Tensor, right: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    assert _LINEAR is not None
    weight = right.T
    # Any other layout falls to a reference kernel that is hundreds of times slower.
    if not (weight.is_contiguous() or right.is_contiguous()):
        weight = right.contiguous().T if right.stride(1) == 1 else weight.contiguous()
    return _LINEAR(left.contiguous(), weight, None if bias is None else bias.contiguous())


def _swapped(multiply: Multiply) -> Multiply:
    return lambda left, right, _bias: multiply(right.T, left.T, None).T


def _widened(multiply: Multiply) -> Multiply:
    return lambda a, b, bias: multiply(a.float(), b.float(), None if bias is None else bias.float())


def _block_shape(rows: int, inner: int, columns: int, grain: int) -> tuple[int, int, int]:
    """The largest even blocks in which neither factor nor the result is over the limit."""
    whole, pieces = (rows, inner, columns), [1, 1, 1]
    while True:
        sizes = [
            n if count == 1 else round_up(-(-n // count), 64)
            for n, count in zip(whole, pieces, strict=True)
        ]
        middle, longest = sorted(sizes)[1:]
        if middle * longest <= _BLOCK_ELEMENTS * grain:
            return sizes[0], sizes[1], sizes[2]
        pieces[sizes.index(longest)] += 1


def _factors(name: str, args: Sequence[Any]) -> tuple[Any, Any, Any]:
    """What is added to the product, if anything, and its two sides."""
    *first, left, right = args[:3] if name == ops.PRODUCT_SUM else args
    return first[0] if first else None, left, right


def _steady_sizes(operation: Operation, sizes: tuple[int, ...]) -> list[int]:
    """Each size as it is, or a fixed share of the plan's size if it is short of that."""
    left, right = _factors(operation.name, operation.args)[1:]
    bounds = (*left.shape[-2:], right.shape[-1])
    return [
        max(round_up(int(bound) // _STEADY_PIECES, 64), _LEAST_STEADY)
        if type(bound) is Size and size != int(bound)
        else size
        for size, bound in zip(sizes, bounds, strict=True)
    ]


def _in_blocks(multiply: Multiply, call: Call, odd: Multiply | None = None) -> Thunk:
    """With `odd`, that takes the blocks whose shapes differ from one batch to the next."""
    name = call.operation.name
    first, left, right = _factors(name, call.args)
    out = first if name == ops.ADD_PRODUCT else call.out
    bias = None if name in _SUMS else first
    store: Callable[..., object] = torch.Tensor.copy_
    if name in _SUMS:
        store = partial(torch.Tensor.add_, alpha=call.args[3] if name == ops.PRODUCT_SUM else 1)
    matrices = list(zip(out, left, right, strict=True)) if out.dim() == 3 else [(out, left, right)]
    rows, _, columns = sizes = (*left.shape[-2:], right.shape[-1])
    steady = _steady_sizes(call.operation, sizes) if odd else sizes
    height, depth, width = shape = _block_shape(steady[0], steady[1], steady[2], grain_of(out))

    def product(a: torch.Tensor, b: torch.Tensor) -> Callable[..., torch.Tensor]:
        extents = zip((*a.shape, b.shape[1]), shape, sizes, steady, strict=True)
        is_odd = any(found != full and size != fixed for found, full, size, fixed in extents)
        return partial(odd if odd and is_odd else multiply, a, b)

    blocks = [
        (
            target[i : i + height, j : j + width],
            None if bias is None else bias[j : j + width],
            [*map(product, a[i : i + height].split(depth, 1), b[:, j : j + width].split(depth))],
        )
        for target, a, b in matrices
        for i in range(0, rows, height)
        for j in range(0, columns, width)
    ]

    def run() -> None:
        for target, offset, terms in blocks:
            total = terms[0](offset)
            for term in terms[1:]:
                total += term(None)
            store(target, total)
            del total

    return _from_base(call, run) if name == ops.PRODUCT_SUM else run


def _from_base(call: Call, add: Thunk) -> Thunk:
    base, out = call.args[0], call.out
    return add if base.data_ptr() == out.data_ptr() else in_turn([partial(out.copy_, base), add])


def product_sum(call: Call) -> Thunk:
    _, left, right, factor = call.args
    return _from_base(call, partial(call.out.addmm_, left, right, alpha=factor))


def add_product(call: Call) -> Thunk:
    total, left, right = call.args
    if total.dtype == left.dtype:
        return partial(total.addmm_, left, right)
    return _in_blocks(_by_torch, call)


def _factors_if_large(operation: Operation) -> tuple[View, View] | None:
    """The two matrices of a product that is worth trying in another way."""
    if operation.name not in _NAMES or operation.kwargs or arithmetic(operation) < _SMALLEST_FLOPS:
        return None
    first, left, right = _factors(operation.name, operation.args)
    return None if operation.kind == "addmm" and first.shape != right.shape[-1:] else (left, right)


def _suits_onednn(operation: Operation) -> bool:
    if not (_LINEAR and (factors := _factors_if_large(operation))):
        return False
    flops = arithmetic(operation) // factors[0].shape[0]
    is_large = operation.kind != "bmm" or flops >= _SMALLEST_BATCHED_FLOPS
    return factors[0].dtype == "float32" and is_large


def _suits_swapping(by_onednn: bool, operation: Operation) -> bool:
    if operation.kind in ("addmm", "bmm") or not (factors := _factors_if_large(operation)):
        return False
    left, right = factors
    gains = right.shape[1] <= _SKINNY or (by_onednn and left.strides[1] != 1)
    return left.dtype == "float32" and gains and (_LINEAR is not None or not by_onednn)


def _is_emulated(operation: Operation) -> bool:
    factors = _factors_if_large(operation)
    return factors is not None and factors[0].dtype in _HALVES and not is_native(factors[0].dtype)


KERNELS = (
    Alternative(
        "swapped", partial(_in_blocks, _swapped(_by_torch)), partial(_suits_swapping, False)
    ),
    Alternative(
        "onednn swapped",
        partial(_in_blocks, _swapped(_by_onednn), odd=_swapped(_by_torch)),
        partial(_suits_swapping, True),
    ),
    Alternative("onednn", partial(_in_blocks, _by_onednn, odd=_by_torch), _suits_onednn),
    # Where 16-bit products are emulated, even timing PyTorch's would take minutes.
    Alternative(
        "widened", partial(_in_blocks, _widened(_by_torch)), _is_emulated, replaces_plain=True
    ),
)


@functools.cache
def is_native(dtype: str) -> bool:
    """Whether this CPU multiplies a 16-bit type about as fast as float32, or faster."""

    def seconds(kind: torch.dtype) -> float:
        matrix = torch.ones(256, 256, dtype=kind)
        return min(CPU.seconds(partial(torch.mm, matrix, matrix)) for _ in range(5))

    return seconds(getattr(torch, dtype)) < 2 * seconds(torch.float32)
