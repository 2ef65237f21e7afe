"""Matrix products by the compiled kernel, which keeps no memory for the shapes that it has seen."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise, starmap

import torch

from snugfit import native
from snugfit.graph import operations as ops
from snugfit.graph.compiled_matmul import can_multiply, is_compilable
from snugfit.graph.operations import Operation
from snugfit.kernels.calls import Alternative, Call, Thunk
from snugfit.native import Routine, matrix


def multiply(
    kernels: int,
    out: torch.Tensor,
    base: torch.Tensor | None,
    bias: torch.Tensor | None,
    factors: Sequence[torch.Tensor],
) -> None:
    row = (0, 0, 0, 0) if bias is None else (*matrix(bias)[:2], 0, 1)
    fields = [*out.shape, len(factors) // 2, *matrix(out), *matrix(base), *row]
    for left, right in zip(factors[::2], factors[1::2], strict=True):
        fields += (left.shape[1], *matrix(left), *matrix(right))
    native.run(kernels, Routine.PRODUCTS, fields)


def product_into(
    out: torch.Tensor, left: torch.Tensor, right: torch.Tensor, is_added: bool = False
) -> torch.Tensor:
    """For other kernels' pieces, in float32. On AMD's CPUs, `torch.mm` may be half as fast."""
    turned = (out, left, right) if out.stride(1) == 1 else (out.T, right.T, left.T)
    if "float32" not in native.best_types() or not all(1 in m.stride() for m in turned):
        return out.addmm_(left, right, beta=int(is_added))
    target, *factors = turned
    multiply(native.set_for(out.dtype), target, target if is_added else None, None, factors)
    return out


def products(call: Call) -> Thunk:
    base, bias, *factors = call.args
    return partial(multiply, native.set_for(factors[0].dtype), call.out, base, bias, factors)


def product(call: Call) -> Thunk:
    *first, left, right = call.args
    kernels = native.set_for(left.dtype)
    if call.operation.name == ops.ADD_PRODUCT:
        return partial(multiply, kernels, first[0], first[0], None, (left, right))
    return partial(multiply, kernels, call.out, None, next(iter(first), None), (left, right))


def applies(operation: Operation) -> bool:
    return is_compilable(operation, native.best_types())


def _grouped(call: Call) -> None:
    """The groups are the left factor's rows, for a stack on the right, or else the depths."""
    (left, right, ends), out = call.args, call.out
    kernels, bounds = native.set_for(left.dtype), [0, *ends.tolist()]
    for number, part in enumerate(starmap(slice, pairwise(bounds))):
        if right.dim() == 3 and part.start < part.stop:
            multiply(kernels, out[part], None, None, (left[part], right[number]))
        elif part.start < part.stop:
            multiply(kernels, out[number], None, None, (left[:, part], right[part]))
        elif right.dim() == 2:
            out[number].zero_()
    if right.dim() == 3:
        out[bounds[-1] :].zero_()


def _is_grouped(operation: Operation) -> bool:
    if operation.name != "aten._grouped_mm.default" or len(operation.args) != 3:
        return False
    left, right, ends = operation.args
    is_plain = ends is not None and len(left.shape) == 2 and not operation.kwargs
    is_plain = is_plain and operation.output.strides[-1] == 1
    return is_plain and can_multiply(left, right, native.best_types())


KERNELS = (
    Alternative(
        "compiled grouped product",
        lambda call: partial(_grouped, call),
        _is_grouped,
        is_unrivalled=True,
        follows_operands=True,
    ),
    Alternative("compiled product", product, applies, is_unrivalled=True, follows_operands=True),
)
