"""Which matrix products the compiled kernel takes, given the types that it is used for."""

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import COMPILED_TYPES
from snugfit.graph.values import View

PLAIN_PRODUCTS = ("aten.mm.default", "aten.addmm.default", ops.ADD_PRODUCT)
"""Their last two arguments are the factors."""


def can_multiply(left: View, right: View, types: frozenset[str]) -> bool:
    """Each factor must have its rows or its columns contiguous. The right one may be narrower."""
    are_fit = (v.numel and 1 in v.strides[-2:] and not v.negated for v in (left, right))
    return left.dtype in types and right.dtype in (left.dtype, "bfloat16") and all(are_fit)


def is_compilable(operation: Operation, types: frozenset[str]) -> bool:
    if operation.name not in PLAIN_PRODUCTS or operation.kwargs:
        return False
    *first, left, right = operation.args
    is_sum = operation.name == ops.ADD_PRODUCT
    out = first[0] if is_sum else operation.output
    is_row = is_sum or all((bias.shape, bias.strides) == (out.shape[1:], (1,)) for bias in first)
    is_fit = is_row and out.strides[1] == 1 and out.dtype in COMPILED_TYPES
    return is_fit and can_multiply(left, right, types)


def is_mixed(operation: Operation) -> bool:
    """Whether the factors differ in type, which no other kernel allows."""
    return operation.name in PLAIN_PRODUCTS and operation.args[-2].dtype != operation.args[-1].dtype
