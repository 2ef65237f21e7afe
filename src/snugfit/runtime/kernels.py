"""The kernels that can run an operation. The plain one gives eager PyTorch's bits."""

from snugfit.graph import operations as ops
from snugfit.graph.costs import COPIED_KERNEL, EXACT_KERNELS, PLAIN_KERNEL
from snugfit.graph.operations import Operation
from snugfit.planner.in_place import ROW_WISE
from snugfit.planner.problem import LARGEST_HEAP_SCRATCH_BYTES
from snugfit.runtime import convolutions, products
from snugfit.runtime.calls import Kernel, copied, ordinary, takes_any_layout, writes_directly
from snugfit.runtime.direct import BY_COPY, DIRECT

_OWN = {**DIRECT, **BY_COPY, ops.ADD_PRODUCT: products.add_product}
_ALTERNATIVES = products.KERNELS | convolutions.KERNELS | {COPIED_KERNEL: copied}
_PRODUCTS = ("mm", "addmm", "bmm", "add_product")


def alternatives(operation: Operation) -> list[str]:
    """Kernels that agree with the plain one to rounding, and may be faster or smaller."""
    return products.alternatives(operation) or convolutions.alternatives(operation)


def kernel_named(operation: Operation, name: str) -> Kernel:
    if name == PLAIN_KERNEL:
        return _OWN.get(operation.name, ordinary)
    return _ALTERNATIVES[name]


def untried_kernel(operation: Operation) -> str:
    """The exact kernel that is safe without a trial. Some restride the tensor they write to."""
    trusted = takes_any_layout(operation) or operation.kind in ROW_WISE
    plain = trusted or operation.name in _OWN or not operation.outputs
    return PLAIN_KERNEL if plain else COPIED_KERNEL


def must_match_bits(operation: Operation) -> bool:
    """Whether an alternative may be used only if it gives the plain kernel's very bits.

    Deep convolutional networks amplify a rounding in the forward pass: it flips a ReLU, and the
    gradients then differ by far more than a rounding.
    """
    return operation.kind == "convolution"


def guess_scratch_bytes(operation: Operation, kernel: str) -> int:
    """A generous figure, for a kernel that cannot be measured."""
    made = sum(view.nbytes for view in ops.views_in(operation.outputs))
    copies = 2 * made + sum(view.nbytes for view in operation.inputs())
    if kernel not in EXACT_KERNELS or operation.kind in _PRODUCTS:
        return min(copies, LARGEST_HEAP_SCRATCH_BYTES)
    if kernel == COPIED_KERNEL or operation.name in BY_COPY:
        return copies
    return 0 if operation.name in DIRECT or writes_directly(operation) else copies
