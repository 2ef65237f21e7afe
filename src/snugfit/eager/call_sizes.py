"""Works out the memory of a PyTorch operation before it runs, by running it on meta tensors."""

import functools
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from snugfit.tracing.pytree import tensors_in

_CALLS_KEPT = 4096
# The kernels whose names begin so allocate next to nothing but their results.
_LEAN = (
    *("mm", "addmm", "bmm", "baddbmm", "softmax", "log_softmax", "nll_loss", "scaled_dot_product"),
    *(
        "sum",
        "mean",
        "max",
        "min",
        "amax",
        "arg",
        "any",
        "all",
        "native_layer_norm",
        "local_scalar",
    ),
    *("cat", "stack", "index", "gather", "scatter", "embedding", "repeat", "unsafe_view"),
    *("copy", "to_copy", "fill", "zero", "ones", "full", "empty", "new_", "arange", "rand"),
    *("slice_backward", "select_backward", "masked_fill", "bernoulli", "constant_pad", "set_"),
)

_sizes: dict[Hashable, int] = {}


def call_key(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """A key for all that decides a call's memory, or None if its tensors' values do."""
    if _is_sized_by_values(operator):
        return None
    return operator, _outline([*args, *kwargs.values()])


@functools.cache
def _is_sized_by_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags


def counts_values(operator: Any, given: Sequence[torch.Tensor]) -> bool:
    """Indexing is tagged so too, but its size depends on values only with a mask."""
    if operator.overloadpacket is torch.ops.aten.index:
        return any(index.dtype is torch.bool for index in given[1:])
    return _is_sized_by_values(operator)


def _outline(item: Any) -> Hashable:
    if isinstance(item, torch.Tensor):
        is_dense = item.layout is torch.strided and not item.is_nested
        # A sparse or nested tensor's shape says little of its size, so its key matches no other.
        return (item.dtype, item.shape, item.stride()) if is_dense else object()
    if isinstance(item, list | tuple):
        return tuple(map(_outline, item))
    return item if isinstance(item, int | float | str | torch.dtype) else None


def result_bytes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    if (key := call_key(operator, args, kwargs)) is None:
        return _predicted_bytes(operator, args, kwargs)
    if key not in _sizes:
        if len(_sizes) >= _CALLS_KEPT:
            _sizes.clear()
        _sizes[key] = _predicted_bytes(operator, args, kwargs)
    return _sizes[key]


def _predicted_bytes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Where the result cannot be foretold, it is taken to be as large as the operands."""
    given = [t for t in tensors_in([args, [*kwargs.values()]]) if t.layout is torch.strided]
    kind = operator.overloadpacket.__name__
    if not given and "device" not in kwargs:
        return 0
    if found := run_on_meta(operator, args, kwargs):
        reused = {tensor.untyped_storage() for tensor in found.operands}
        made = {tensor.untyped_storage() for tensor in tensors_in(found.result)} - reused
        nbytes = sum(storage.nbytes() for storage in made)
        if torch.Tag.pointwise in operator.tags or kind.lstrip("_").startswith(_LEAN):
            return nbytes
        # A kernel may copy an operand, and its result too, as a convolution does.
        return 2 * nbytes + max((t.numel() * t.element_size() for t in given), default=0)
    if kind == "index" and len(given) == 2 and given[1].dtype is torch.bool and given[1].numel():
        return given[0].nbytes * int(given[1].sum()) // given[1].numel()
    return sum(t.numel() * t.element_size() for t in given if not t.is_nested)


class MetaCall(NamedTuple):
    """The meta tensors that stood for a call's, in their order, and what it made of them."""

    operands: list[torch.Tensor]
    result: Any


def run_on_meta(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> MetaCall | None:
    """Returns None if shapes alone do not decide the result's, or if it is not dense."""
    # Another library's operator may do anything, even on meta tensors.
    with suppress(Exception):
        if operator.namespace == "aten":
            operands = _on_meta([*args])
            options = {k: "meta" if k == "device" else _on_meta(v) for k, v in kwargs.items()}
            result = operator(*operands, **options)
            if all(t.layout is torch.strided and not t.is_nested for t in tensors_in(result)):
                return MetaCall(tensors_in([operands, [*options.values()]]), result)
    return None


def _on_meta(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_on_meta(part) for part in item]
    if isinstance(item, torch.Tensor):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
    return None if isinstance(item, torch.Generator) else item
