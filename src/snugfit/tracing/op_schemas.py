"""Corrections to PyTorch's schemas, tags and fake kernels, where they omit or overstate things."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch

from snugfit import private_torch
from snugfit.tracing.pytree import tensors_in

HIDDEN_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"})
"""These return views, though their schemas do not say so."""

COPIES = frozenset({"clone", "_to_copy", "lift_fresh", "lift_fresh_copy"})

PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
"""The planner takes a product's last two arguments as its factors, so `out_dtype` is a keyword."""

# These take a tensor only for its shape, so they must not keep it alive.
EMPTIES = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
FILLS: dict[str, Callable[[Sequence[Any]], Any]] = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], lambda _: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda _: 1),
    **dict.fromkeys(["full", "full_like"], itemgetter(1)),
    "scalar_tensor": itemgetter(0),
    "new_full": itemgetter(2),
}
"""Operations that fill a tensor with one number, which the function finds in their arguments."""

# Batch normalisation updates its running statistics in training. Its results do not depend on
# them then, so a recomputation leaves them out.
_RUNNING_STATISTICS = dict.fromkeys(
    ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"], (3, 4)
)
_TRAINING_FLAG = 5

# Given a 16-bit input and float32 parameters (at these positions), a norm's statistics and its
# parameters' gradients are float32 on the CPU. Fake tensors predict the input's type.
_NORM_PARAMETERS = {
    "native_batch_norm": (1, 2, 3),
    "native_batch_norm_backward": (2, 3, 5),
    "native_layer_norm": (2, 3),
    "native_layer_norm_backward": (5, 6),
    "native_group_norm": (1, 2),
    "native_group_norm_backward": (4,),
}

# The first result is contiguous, or channels last if the argument at this position is. Fake
# tensors predict that it keeps any order of the input's dimensions.
_LAID_OUT_LIKE = {
    **dict.fromkeys(["native_layer_norm", "native_layer_norm_backward"]),
    **dict.fromkeys(["native_batch_norm", "native_group_norm"], 0),
    **dict.fromkeys(["native_batch_norm_backward", "native_group_norm_backward"], 1),
    **dict.fromkeys(["reflection_pad2d", "replication_pad2d"], 0),
    **dict.fromkeys(["reflection_pad2d_backward", "replication_pad2d_backward"], 1),
}

MASKED_OUTPUTS = frozenset({"native_batch_norm_backward"})
"""The fake kernels of these give even the results that the last argument turns off."""

UNUSED_OUTPUTS = {"mkldnn_rnn_layer": 3}
"""The LSTM's workspace has a size that no shape gives. Its backward kernel makes it again."""

OPTIONAL_OUTPUTS = {"_scaled_dot_product_cudnn_attention": (1, 4)}
"""A result, and the argument that asks for it. The fake kernel gives it even when not asked."""

UNUSED_ARGUMENTS = {"mkldnn_rnn_layer_backward": 22}

# This kernel gives its seed and its offset on the CPU, where its backward kernel reads them.
_RESULTS_ON_HOST = {"_scaled_dot_product_efficient_attention": (2, 3)}


READERS: dict[str, Callable[..., torch.Tensor]] = {
    "_local_scalar_dense": lambda tensor: tensor.reshape(()),
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else torch.tensor(False),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
}
"""Operations that give a Python number, each with a way to the same number as a tensor."""


def _grouped_product(
    a: torch.Tensor, b: torch.Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> torch.Tensor:
    shape = [a.shape[-2], b.shape[-1]]
    if a.dim() == b.dim():
        shape.insert(0, len(offs if a.dim() == 2 else a))
    dtype = out_dtype or a.dtype
    # The kernel starts each row of the result at a multiple of 16 bytes.
    row = shape[-1] + -shape[-1] % (16 // dtype.itemsize)
    return a.new_empty_strided(shape, [shape[-2] * row, row, 1][-len(shape) :], dtype=dtype)


FAKE_KERNELS: dict[str, Callable[..., Any]] = {"_grouped_mm": _grouped_product}
"""PyTorch's own fakes for these refuse types that their CPU kernels take."""


def written_by(
    operator: private_torch.Operator, args: Sequence[Any], kwargs: Any
) -> list[torch.Tensor]:
    """The arguments that the schema says are written."""
    return [
        tensor
        for i, (name, is_written) in enumerate(private_torch.parameters_of(operator))
        if is_written
        for tensor in tensors_in(args[i] if i < len(args) else kwargs.get(name))
    ]


def hidden_writes(kind: str, args: tuple[Any, ...]) -> tuple[int, ...]:
    """The positions of arguments that are written though the schema does not say so."""
    if kind not in _RUNNING_STATISTICS or not args[_TRAINING_FLAG]:
        return ()
    return tuple(i for i in _RUNNING_STATISTICS[kind] if args[i] is not None)


def corrected(kind: str, args: Sequence[Any], predicted: Any) -> Any:
    """An operation's fake results, as its kernel really gives them."""
    several = isinstance(predicted, tuple)
    results = list(predicted) if several else [predicted]
    for i, result in enumerate(results):
        if not isinstance(result, torch.Tensor):
            continue
        if i in _RESULTS_ON_HOST.get(kind, ()):
            results[i] = torch.empty_like(result, device="cpu")
        elif not i and kind in _LAID_OUT_LIKE and result.is_cpu:
            source = _LAID_OUT_LIKE[kind]
            order = torch.contiguous_format
            if source is not None:
                order = private_torch.memory_format_like(args[source])
            results[i] = torch.empty_like(result, memory_format=order)
        elif any(result is earlier for earlier in results[:i]):
            results[i] = torch.empty_like(result)
        elif i and kind in _NORM_PARAMETERS and result.is_cpu:
            given = [args[at] for at in _NORM_PARAMETERS[kind] if args[at] is not None]
            if given and given[0].dtype != result.dtype:
                results[i] = torch.empty_like(result, dtype=given[0].dtype)
    return tuple(results) if several else results[0]


def is_random(operator: private_torch.Operator, args: Sequence[Any]) -> bool:
    """Whether the call draws. Attention is always tagged so, but draws only in forward dropout."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    kind = operator.overloadpacket.__name__
    if not kind.startswith("_scaled_dot_product"):
        return True
    given = zip(private_torch.parameters_of(operator), args, strict=False)
    return "backward" not in kind and any(name == "dropout_p" and p for (name, _), p in given)
