"""AdamW by the compiled kernel, which also clips, and skips what has never had a gradient."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from snugfit import native

# PyTorch's kernel takes many small weights in one call.
_FEWEST_ELEMENTS = 2**16


def applies(weight: torch.Tensor, group: Mapping[str, Any]) -> bool:
    is_coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
    return (
        weight.numel() >= _FEWEST_ELEMENTS
        and type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.is_cpu
        and weight.dtype is torch.float32
        and weight.is_contiguous()
        and not (is_coupled or group["amsgrad"] or group["maximize"])
        and "float32" in native.best_types()
    )


def update(
    tensors: Sequence[torch.Tensor], step: float, group: Mapping[str, Any], factor: float = 1.0
) -> None:
    """The contiguous `tensors` are a part of a weight, of its two moments and of its gradient."""
    rate, beta1, beta2 = map(float, (group["lr"], *group["betas"]))
    numbers = (
        *(factor, 1 - rate * group["weight_decay"], beta1, beta2),
        *(rate / (1 - beta1**step), 1 / math.sqrt(1 - beta2**step), group["eps"]),
    )
    fields = [tensors[0].numel(), *map(native.bits_of, numbers), *(t.data_ptr() for t in tensors)]
    native.run(native.set_for(None), native.Routine.ADAM, fields)
