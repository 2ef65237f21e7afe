"""Linear attention with a decaying state as one operator, by the compiled kernel.

The tensors are float32, by example, position and head.
With a `rate` it follows the gated delta rule, and without it is Mamba-2's scan.
"""

from typing import Any

import torch
from torch import Tensor

from snugfit import native


def is_available(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype is not torch.float64 and bool(native.instruction_sets())


@torch.library.custom_op("snugfit_kernels::linear_scan", mutates_args=())
def linear_scan(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the last state by example, key's dimension, head and value's."""
    _run(query, key, value, log_decay, rate, *(found := _results_for(query, key, value)))
    return found


def _results_for(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return value.new_empty(value.shape), value.new_empty(
        (key.shape[0], key.shape[3], *value.shape[2:])
    )


@torch.library.custom_op("snugfit_kernels::linear_scan_backward", mutates_args=())
def _gradients(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor | None,
    of_out: Tensor,
    of_last: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    found: tuple[Tensor, Tensor, Tensor, Tensor, Tensor] = _zeros_for(query, key, value, log_decay)
    _run(query, key, value, log_decay, rate, None, of_last, of_out, *found)
    return found


def _zeros_for(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, *_: Any) -> Any:
    return tuple(t.new_zeros(t.shape) for t in (query, key, value, log_decay, log_decay))


def _run(query: Tensor, key: Tensor, value: Tensor, *others: Tensor | None) -> None:
    examples, length, heads, width = query.shape
    fields = [examples, heads, length, width, value.shape[3]]
    tensors = [_by_rows(tensor) for tensor in (query, key, value, *others)]
    for t in tensors:
        fields += (0, 0, 0, 0) if t is None else (t.data_ptr(), *map(t.stride, (0, 2, 1)))
    native.run(native.set_for(None), native.Routine.SCAN, fields)


def _by_rows(tensor: Tensor | None) -> Tensor | None:
    is_strided = tensor is not None and tensor.dim() == 4 and tensor.stride(3) != 1
    return tensor.contiguous() if tensor is not None and is_strided else tensor


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _backward(context: Any, *given: Tensor) -> Any:
    *found, of_rate = _gradients(*(inputs := context.saved_tensors), *given)
    return *found, None if inputs[4] is None else of_rate


linear_scan.register_fake(_results_for)
linear_scan.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(_zeros_for)
