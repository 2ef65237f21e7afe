"""A row's cross-entropy and its gradient, by the compiled kernel."""

import torch

from snugfit import native
from snugfit.kernels.calls import Call, Thunk
from snugfit.native import Routine, matrix


def cross_entropy(call: Call) -> Thunk:
    (logits, labels, ignored, factors), (losses, gradient) = call.args, call.outs
    kernels = native.set_for(None)

    def run() -> None:
        is_wrong = (labels != ignored) & ((labels < 0) | (labels >= logits.shape[1]))
        if is_wrong.any():
            raise IndexError(f"Target {int(labels[is_wrong][0])} is out of bounds.")
        operands: tuple[torch.Tensor | None, ...] = (logits, labels, losses, gradient, factors)
        fields = [field for operand in operands for field in matrix(operand)]
        native.run(kernels, Routine.CROSS_ENTROPY, [*logits.shape, ignored, *fields])

    return run
