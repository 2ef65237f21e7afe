"""Kernels for convolutional networks that need a few megabytes of scratch, not a few hundred."""

from collections.abc import Sequence
from typing import Any

import torch

from snugfit.graph.costs import arithmetic
from snugfit.graph.operations import Operation, views_in
from snugfit.graph.symbolic_graph import varies
from snugfit.graph.values import View
from snugfit.kernels.calls import Alternative, Call, Thunk
from snugfit.kernels.compiled_products import product_into
from snugfit.sizes import MIB

_PIECE_BYTES = 8 * MIB
_SMALLEST_POOL = 2**15
# For each example.
_SMALLEST_FLOPS = 2**22


def _examples_in_a_piece(*views: torch.Tensor) -> int:
    # PyTorch takes another kernel, with other rounding, for a batch of one.
    return max(_PIECE_BYTES * len(views[0]) // sum(view.nbytes for view in views), 2)


def _pieces(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    count = max(len(tensors[0]) // _examples_in_a_piece(*tensors[:2]), 2)
    return list(zip(*(tensor.tensor_split(count) for tensor in tensors), strict=True))


def _forward_by_examples(call: Call) -> Thunk:
    images, *rest = call.args
    pieces = _pieces(images, call.out)

    def run() -> None:
        for piece, out in pieces:
            out.copy_(torch.ops.aten.convolution(piece, *rest))

    return run


def _backward_by_examples(call: Call) -> Thunk:
    gradient, images, *rest = call.args
    for_images, *totals = call.outs
    pieces = _pieces(gradient, images, images if for_images is None else for_images)

    def run() -> None:
        for number, (gradient_piece, piece, out) in enumerate(pieces):
            found, *parts = torch.ops.aten.convolution_backward(gradient_piece, piece, *rest)
            if for_images is not None:
                out.copy_(found)
            for total, part in zip(totals, parts, strict=True):
                if total is not None:
                    (total.add_ if number else total.copy_)(part)
            del found, parts

    return run


def _stacked(strides: list[int], *batches: Any) -> Sequence[Any]:
    """With channels last, a batch is as good as one tall image, and so is one product."""
    turned = [None if batch is None else batch.permute(0, 2, 3, 1) for batch in batches]
    if max(strides) > 1 or not all(batch is None or batch.is_contiguous() for batch in turned):
        return batches
    return [None if b is None else b.flatten(0, 1).permute(2, 0, 1)[None] for b in turned]


def _forward_as_products(call: Call) -> Thunk:
    """A filter of one pixel is a matrix, and a product needs no copies in oneDNN's layouts."""
    images, weight, _, (down, across) = call.args[:4]
    images, outs = _stacked([down, across], images, call.out)
    matrix, pairs = weight.flatten(1), list(zip(images[..., ::down, ::across], outs, strict=True))

    def run() -> None:
        for image, out in pairs:
            product_into(out.flatten(1), matrix, image.flatten(1))

    return run


def _backward_as_products(call: Call) -> Thunk:
    gradient, images, weight, _, (down, across) = call.args[:5]
    for_images, for_weight, _ = call.outs
    gradient, images, for_images = _stacked([down, across], gradient, images, for_images)
    matrix, is_strided = weight.flatten(1).T, down * across > 1

    def run() -> None:
        if for_images is not None and is_strided:
            for_images.zero_()
        for number, given in enumerate(gradient.flatten(2)):
            if for_weight is not None:
                image = images[number, :, ::down, ::across].flatten(1)
                product_into(for_weight.flatten(1), given, image.T, is_added=number > 0)
            if for_images is not None:
                out = for_images[number, :, ::down, ::across]
                if is_strided:
                    dense = given.new_empty(len(matrix), given.shape[1])
                    out.copy_(product_into(dense, matrix, given).view(out.shape))
                else:
                    product_into(out.flatten(1), matrix, given)

    return run


def _pool_channels_last(call: Call) -> Thunk:
    """PyTorch's kernel is vectorised only over channels. It picks the same elements."""
    images, *rest = call.args
    pieces = _pieces(images, *call.outs)

    def run() -> None:
        for piece, *outs in pieces:
            turned = piece.contiguous(memory_format=torch.channels_last)
            results = torch.ops.aten.max_pool2d_with_indices.default(turned, *rest)
            for out, result in zip(outs, results, strict=True):
                out.copy_(result)
            del turned, results, result

    return run


def _batch_norm_backward(call: Call) -> Thunk:
    """PyTorch's kernel does the two sums. The input's gradient is then linear in what is known."""
    gradient, source, weight, _, _, mean, inverse_deviation, _, _, _ = call.args
    out, *wanted = call.outs
    shape, count = (-1, *[1] * (source.dim() - 2)), source.numel() // source.shape[1]

    def run() -> None:
        sums = torch.ops.aten.native_batch_norm_backward(*call.args[:-1], [False, True, True])[1:]
        scale = inverse_deviation * weight
        slope, shift = -scale * inverse_deviation * sums[0] / count, -scale * sums[1] / count
        torch.sub(source, mean.view(shape), out=out)
        torch.addcmul(shift.view(shape), out, slope.view(shape), out=out)
        out.addcmul_(gradient, scale.view(shape))
        for target, found in zip(wanted, sums, strict=True):
            if target is not None:
                target.copy_(found)

    return run


def _is_a_product(operation: Operation) -> bool:
    if operation.kind == "convolution":
        _, weight, bias, strides, padding, _, is_transposed, _, groups = operation.args
    elif operation.kind == "convolution_backward":
        _, _, weight, _, strides, padding, _, is_transposed, _, groups, _ = operation.args
        bias = operation.outputs[2]
    else:
        return False
    views = (*operation.inputs(), *views_in(operation.outputs))
    return (
        (weight.shape[2:], len(strides), groups) == ((1, 1), 2, 1)
        and not (bias or is_transposed or any(padding))
        and all(view.dtype == "float32" for view in views)
        and all(view.is_contiguous or view.is_channels_last for view in views)
        and arithmetic(operation) >= _SMALLEST_FLOPS * operation.args[0].shape[0] > 0
    )


def _is_large(first: View, second: View) -> bool:
    return bool(first.nbytes + second.nbytes >= 1.5 * _PIECE_BYTES)


def _is_fixed_forward(operation: Operation) -> bool:
    """A forward kernel's bits are compared with the plain one's, which holds only at one size."""
    return operation.kind == "convolution" and not varies(operation.args[0])


def _is_large_forward(operation: Operation) -> bool:
    if not _is_fixed_forward(operation):
        return False
    return operation.args[0].shape[0] >= 4 and _is_large(operation.args[0], operation.output)


def _is_large_backward(kind: str, operation: Operation) -> bool:
    """In a 16-bit type, a sum over pieces would be rounded at each piece."""
    if operation.kind != kind:
        return False
    return operation.args[0].dtype == "float32" and _is_large(*operation.args[:2])


def _is_large_convolution_backward(operation: Operation) -> bool:
    is_large = _is_large_backward("convolution_backward", operation)
    return is_large and operation.args[0].shape[0] >= 4


def _is_large_batch_norm_backward(operation: Operation) -> bool:
    if not _is_large_backward("native_batch_norm_backward", operation):
        return False
    weight, is_training = operation.args[2], operation.args[7]
    return bool(is_training) and weight is not None and operation.outputs[0] is not None


def _is_large_pool(operation: Operation) -> bool:
    if operation.kind != "max_pool2d_with_indices":
        return False
    images = operation.args[0]
    return bool(len(images.shape) == 4 and images.numel >= _SMALLEST_POOL and images.is_contiguous)


KERNELS = (
    # It must first be compared with the plain kernel's bits.
    Alternative(
        "as products",
        _forward_as_products,
        lambda operation: _is_fixed_forward(operation) and _is_a_product(operation),
        is_fallback=False,
    ),
    Alternative("by examples", _forward_by_examples, _is_large_forward),
    Alternative(
        "backward by examples",
        _backward_by_examples,
        _is_large_convolution_backward,
        plain_scratch_limit=1,
    ),
    Alternative(
        "backward as products",
        _backward_as_products,
        lambda operation: operation.kind == "convolution_backward" and _is_a_product(operation),
    ),
    # It only saves time.
    Alternative("channels last", _pool_channels_last, _is_large_pool, is_fallback=False),
    Alternative("in two passes", _batch_norm_backward, _is_large_batch_norm_backward),
)
