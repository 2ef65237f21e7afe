"""Lists the kernels that can run an operation. The plain one gives eager PyTorch's bits."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from snugfit import native
from snugfit.graph import operations as ops
from snugfit.graph.compiled_matmul import is_mixed
from snugfit.graph.costs import PLAIN_KERNEL, arithmetic
from snugfit.graph.io_traffic import block_product
from snugfit.graph.operations import Operation
from snugfit.graph.values import View
from snugfit.kernels import (
    attention_dropout,
    causal_attention,
    compiled_attention,
    compiled_cross_entropy,
    compiled_elementwise,
    compiled_products,
    compiled_sums,
    conv_backward,
    convolution,
    dropout,
    flush_denormals,
    mask_count,
    matmul,
    span_attention,
)
from snugfit.kernels.calls import Alternative, Kernel, Thunk, ordinary, writes_directly
from snugfit.kernels.out_variants import BY_COPY, DIRECT, passes_on
from snugfit.kernels.streamed_matmul import streamed
from snugfit.planner.search.problem import LARGEST_HEAP_SCRATCH_BYTES

_ATTENDING = (ops.CACHED_ATTENTION, ops.MASKED_ATTENTION, ops.MASKED_ATTENTION_BACKWARD)
_IN_PIECES: dict[str, Kernel] = {
    ops.ADD_PRODUCT: matmul.add_product,
    ops.PRODUCT_SUM: matmul.product_sum,
    ops.PRODUCTS: compiled_products.products,
    ops.ELEMENTWISE: compiled_elementwise.elementwise,
    ops.CROSS_ENTROPY: compiled_cross_entropy.cross_entropy,
    **dict.fromkeys(_ATTENDING, compiled_attention.bind),
    ops.PACK_MASK: compiled_attention.pack_mask,
    ops.DRAW_BITS: dropout.draw_bits,
    ops.DRAW_NOISE: dropout.draw_noise,
    ops.ATTENTION: attention_dropout.forward,
    ops.ATTENTION_BACKWARD: attention_dropout.backward,
}
_BY_COPY = BY_COPY | {
    ops.SPAN_ATTENTION: span_attention.forward,
    ops.SPAN_ATTENTION_BACKWARD: span_attention.backward,
}
_OWN = DIRECT | _BY_COPY | _IN_PIECES
_COMPILED = (ops.PRODUCTS, ops.ELEMENTWISE, ops.CROSS_ENTROPY, *_ATTENDING)
_FAMILIES = (
    matmul,
    conv_backward,
    convolution,
    causal_attention,
    dropout,
    compiled_products,
    compiled_attention,
    compiled_sums,
)
ALTERNATIVES: dict[str, Alternative] = {
    kernel.name: kernel for family in _FAMILIES for kernel in family.KERNELS
}
_PRODUCTS = ("mm", "addmm", "bmm", "add_product", "product_sum")
_REDUCTIONS = ("sum", "mean", "prod", "cumsum", "cumprod")


def is_known(name: str) -> bool:
    return name == PLAIN_KERNEL or name in ALTERNATIVES


def alternatives(operation: Operation) -> list[str]:
    return [name for name, kernel in ALTERNATIVES.items() if kernel.applies(operation)]


def candidates(operation: Operation) -> list[str]:
    """The kernels that are worth timing on an operation."""
    kernels = [ALTERNATIVES[name] for name in alternatives(operation)]
    if unrivalled := [kernel.name for kernel in kernels if kernel.is_unrivalled]:
        return unrivalled
    plain_share = least_scratch_bytes(operation, PLAIN_KERNEL) / LARGEST_HEAP_SCRATCH_BYTES
    is_outdone = any(k.replaces_plain or plain_share > k.plain_scratch_limit for k in kernels)
    names = [kernel.name for kernel in kernels]
    return names if is_outdone and not must_match_bits(operation) else [PLAIN_KERNEL, *names]


def kernel_named(operation: Operation, name: str) -> Kernel:
    if operation.name == ops.STREAMED:
        return partial(streamed, kernel_named(block_product(operation), name))
    if name == PLAIN_KERNEL and mask_count.applies(operation):
        return mask_count.count
    if name == PLAIN_KERNEL:
        return (
            compiled_products.product if is_mixed(operation) else _OWN.get(operation.name, ordinary)
        )
    return ALTERNATIVES[name].bind


def as_run(operation: Operation, thunk: Thunk, is_exact: bool) -> Thunk:
    """Wraps a prepared kernel as a step runs it, which may be with denormals flushed."""
    is_flushed = not is_exact and flush_denormals.is_worthwhile(operation)
    return flush_denormals.flushing(thunk) if is_flushed else thunk


def follows_operands(operation: Operation, name: str) -> bool:
    """Whether the prepared kernel still works once its tensors are given other shapes in place."""
    if name != PLAIN_KERNEL:
        return ALTERNATIVES[name].follows_operands and operation.name != ops.STREAMED
    is_ordinary = operation.name not in _OWN and operation.name.partition(".")[0] != "snugfit"
    return is_ordinary or operation.name in _COMPILED or passes_on(operation)


def takes_any_shape(operation: Operation, name: str) -> bool:
    """Whether the kernel keeps no memory for the shapes that it has seen, as oneDNN does."""
    return not arithmetic(operation) or _is_compiled(operation, name)


def _is_compiled(operation: Operation, name: str) -> bool:
    return operation.name in _COMPILED or (
        name != PLAIN_KERNEL and ALTERNATIVES[name].is_unrivalled
    )


def leanest(operation: Operation, names: list[str]) -> str:
    """Of these kernels, the one that needs the least scratch."""
    names = [n for n in names if n == PLAIN_KERNEL or ALTERNATIVES[n].is_fallback] or names
    return names[0] if operation.kind in _PRODUCTS else names[-1]


def must_match_bits(operation: Operation) -> bool:
    """Whether an alternative may be used only if it gives the plain kernel's very bits.

    Deep convolutional networks amplify a rounding in the forward pass: it flips a ReLU, and the
    gradients then differ by far more than a rounding.
    """
    return operation.kind == "convolution"


def least_scratch_bytes(operation: Operation, kernel: str) -> int:
    """What to allow for, even if less is measured.

    A convolution copies each operand into a layout of its own. Whether one copy reuses another's
    memory depends on the state of the heap, so a measurement can be lucky.
    """
    copies_all = kernel == PLAIN_KERNEL and operation.kind.startswith("convolution")
    return guess_scratch_bytes(operation, kernel) if copies_all else 0


def certain_scratch_bytes(operation: Operation, kernel: str) -> int:
    """What a kernel is sure to allocate: its results, if it cannot write them in place."""
    guess_bytes = guess_scratch_bytes(operation, kernel)
    if _works_in_pieces(operation, kernel):
        return guess_bytes // 3
    made = _total_bytes(ops.views_in(operation.outputs))
    least_bytes = max(least_scratch_bytes(operation, kernel), _converted_bytes(operation))
    return max(min(made, guess_bytes), least_bytes)


def guess_scratch_bytes(operation: Operation, kernel: str) -> int:
    """A generous figure, for a kernel that cannot be measured."""
    made = _total_bytes(ops.views_in(operation.outputs))
    if _is_compiled(operation, kernel):
        return native.scratch_bytes()
    copies = 2 * made + _total_bytes(operation.inputs())
    if _works_in_pieces(operation, kernel):
        return min(copies, LARGEST_HEAP_SCRATCH_BYTES)
    if operation.name in _BY_COPY:
        return copies
    is_direct = operation.name in DIRECT or writes_directly(operation)
    return _converted_bytes(operation) + (0 if is_direct else copies)


def _converted_bytes(operation: Operation) -> int:
    """A reduction first copies its operand in its result's type."""
    if operation.kind not in _REDUCTIONS or mask_count.applies(operation):
        return 0
    operand, (result,) = operation.inputs()[0], ops.views_in(operation.outputs)
    is_same = operand.dtype == result.dtype
    return 0 if is_same else int(replace(operand, dtype=result.dtype).nbytes)


def copies_results(operation: Operation) -> bool:
    """Whether the plain kernel allocates its results, which are then copied to the arena."""
    return operation.name not in DIRECT | _IN_PIECES and not writes_directly(operation)


def _works_in_pieces(operation: Operation, kernel: str) -> bool:
    is_lean = kernel != PLAIN_KERNEL and ALTERNATIVES[kernel].works_in_pieces
    return is_lean or operation.kind in _PRODUCTS or operation.name in _IN_PIECES


def _total_bytes(views: Iterable[View]) -> int:
    return sum(int(view.nbytes) for view in views)
