"""Kernels for convolutional networks that need a few megabytes of scratch, not a few hundred."""

import torch

from snugfit.graph.operations import Operation
from snugfit.graph.template import varies
from snugfit.runtime.calls import Call, Kernel, Thunk
from snugfit.sizes import MIB

_PIECE_BYTES = 8 * MIB


def _examples_in_a_piece(*views: torch.Tensor) -> int:
    # PyTorch takes another kernel, with other rounding, for a batch of one.
    return max(_PIECE_BYTES * len(views[0]) // sum(view.nbytes for view in views), 2)


def _pieces(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    count = max(len(tensors[0]) // _examples_in_a_piece(*tensors[:2]), 1)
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


KERNELS: dict[str, Kernel] = {
    "by examples": _forward_by_examples,
    "backward by examples": _backward_by_examples,
    "in two passes": _batch_norm_backward,
}


def alternatives(operation: Operation) -> list[str]:
    if operation.kind not in ("convolution", "convolution_backward", "native_batch_norm_backward"):
        return []
    first, second = operation.args[:2]
    other = operation.output if operation.kind == "convolution" else second
    if first.nbytes + other.nbytes < 2 * _PIECE_BYTES:
        return []
    if operation.kind == "convolution":
        # Its bits are compared with the plain kernel's, which says nothing of other sizes.
        return ["by examples"] if first.shape[0] >= 4 and not varies(first) else []
    # Sums over pieces would be rounded at each piece in a 16-bit type.
    if first.dtype != "float32":
        return []
    if operation.kind == "convolution_backward":
        return ["backward by examples"] if first.shape[0] >= 4 else []
    weight, training = operation.args[2], operation.args[7]
    usable = training and weight is not None and operation.outputs[0] is not None
    return ["in two passes"] if usable else []
