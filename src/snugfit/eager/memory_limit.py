"""Stops eager code before an operation that would take the process over its budget.

An operation's results are sized by running it on meta tensors, once for each kind of call.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.interface import Device
from snugfit.errors import BudgetError
from snugfit.sizes import MIB, format_size, round_up
from snugfit.tracing.pytree import tensors_in
from snugfit.weights import scratch
from snugfit.weights.stored_weight import StoredWeight

# For a kernel's own scratch and its code, from the smallest call to the largest.
_LEAST_MARGIN_BYTES, _MOST_MARGIN_BYTES = 2 * MIB, 24 * MIB
# What a refusal adds for the operations that were not reached, in results of the last one's size.
_UNSEEN_RESULTS = 4
COPIES_IN_BOTH_PASSES = 3
"""A result, its gradient, and that of its operand."""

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


class Shortage(BaseException):
    """The process would hold `total_bytes`, of which the next operation takes `call_bytes`.

    It is no `Exception`, so that the user's code cannot catch it. Unless it `is_in_step`, it
    has stopped a trial.
    """

    def __init__(self, kind: str, call_bytes: int, total_bytes: int, budget_bytes: int) -> None:
        super().__init__(kind)
        self.kind, self.call_bytes, self.total_bytes = kind, call_bytes, total_bytes
        self.budget_bytes, self.is_in_step = budget_bytes, False

    @property
    def guess_bytes(self) -> int:
        """Room for the operations that follow, too."""
        unseen = _UNSEEN_RESULTS - (COPIES_IN_BOTH_PASSES - 1) * self.is_in_step
        return round_up(self.total_bytes + unseen * self.call_bytes, MIB)

    def refusal(self) -> BudgetError:
        guess_bytes = self.guess_bytes
        return BudgetError(
            f"A budget of {format_size(self.budget_bytes)} is too small for the code that runs "
            f"eagerly: {self.kind} would take {format_size(self.call_bytes)}, and the process "
            f"{format_size(self.total_bytes)}. What follows it could not be measured.",
            guess_bytes,
            f'Try budget="{guess_bytes // MIB}MiB", or a smaller batch.',
        )


@dataclass(frozen=True)
class MemoryLimit:
    """`make_room` gives back all the memory that can be spared."""

    device: Device
    budget_bytes: int
    make_room: Callable[[], None] = scratch.release

    def require(self, operator: Any, args: Sequence[Any], kwargs: Any, copies: int = 1) -> None:
        """Raises `Shortage` unless there is room for so many `copies` of the call's results."""
        call_bytes = _result_bytes(operator, args, kwargs)
        # Paged weights come into memory as they are read.
        weights = [t for t in tensors_in(args) if _is_paged(t)] if self.device.is_host else ()
        wanted_bytes = copies * call_bytes + sum(tensor.nbytes for tensor in weights)
        wanted_bytes += min(_LEAST_MARGIN_BYTES + 2 * wanted_bytes, _MOST_MARGIN_BYTES)
        self.require_bytes(operator, wanted_bytes, call_bytes)

    def require_bytes(self, operator: Any, wanted_bytes: int, call_bytes: int = 0) -> None:
        if self.device.held_bytes() + wanted_bytes <= self.budget_bytes:
            return
        self.make_room()
        self.device.trim()
        if (total_bytes := self.device.held_bytes() + wanted_bytes) > self.budget_bytes:
            kind = operator.overloadpacket.__name__
            raise Shortage(kind, call_bytes or wanted_bytes, total_bytes, self.budget_bytes)


class LimitedMode(private_torch.DispatchMode):
    """Raises `BudgetError` before an operation that the limit has no room for."""

    supports_higher_order_operators = True

    def __init__(self, limit: MemoryLimit) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._limit = limit

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if isinstance(operator, private_torch.Operator) and not operator.is_view:
            try:
                self._limit.require(operator, args, kwargs or {})
            except Shortage as shortage:
                raise shortage.refusal() from None
        return operator(*args, **(kwargs or {}))


def call_key(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """A key for all that decides a call's memory, or None if its tensors' values do."""
    if _is_sized_by_values(operator):
        return None
    return operator, _outline([*args, *kwargs.values()])


@functools.cache
def _is_sized_by_values(operator: Any) -> bool:
    return torch.Tag.dynamic_output_shape in operator.tags


def _outline(item: Any) -> Hashable:
    if isinstance(item, torch.Tensor):
        is_dense = item.layout is torch.strided and not item.is_nested
        # A sparse or nested tensor's shape says little of its size, so its key matches no other.
        return (item.dtype, item.shape, item.stride()) if is_dense else object()
    if isinstance(item, list | tuple):
        return tuple(map(_outline, item))
    return item if isinstance(item, int | float | str | torch.dtype) else None


def _is_paged(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, StoredWeight):
        return True
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and scratch.has_mappings() and scratch.locate(tensor) is not None


def _result_bytes(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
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
    # Another library's operator may do anything, even on meta tensors.
    with suppress(Exception):
        if operator.namespace == "aten":
            operands = _on_meta([*args])
            options = {k: "meta" if k == "device" else _on_meta(v) for k, v in kwargs.items()}
            if not given and "device" not in options:
                return 0
            results = tensors_in(operator(*operands, **options))
            reused = {t.untyped_storage() for t in tensors_in([operands, [*options.values()]])}
            made = {tensor.untyped_storage() for tensor in results} - reused
            nbytes = sum(storage.nbytes() for storage in made)
            if torch.Tag.pointwise in operator.tags or kind.lstrip("_").startswith(_LEAN):
                return nbytes
            # A kernel may copy an operand, and its result too, as a convolution does.
            return 2 * nbytes + max((t.numel() * t.element_size() for t in given), default=0)
    if kind == "index" and len(given) == 2 and given[1].dtype is torch.bool and given[1].numel():
        return given[0].nbytes * int(given[1].sum()) // given[1].numel()
    return sum(t.numel() * t.element_size() for t in given if not t.is_nested)


def _on_meta(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_on_meta(part) for part in item]
    if isinstance(item, torch.Tensor):
        return torch.empty_strided(item.shape, item.stride(), dtype=item.dtype, device="meta")
    return None if isinstance(item, torch.Generator) else item
