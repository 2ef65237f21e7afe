"""Stops eager code before an operation that would take the process over its budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from snugfit import private_torch
from snugfit.devices.interface import Device
from snugfit.eager.call_sizes import result_bytes
from snugfit.errors import BudgetError
from snugfit.sizes import MIB, format_size, round_up
from snugfit.tracing.pytree import tensors_in
from snugfit.tracing.tracer import Trace
from snugfit.weights import scratch
from snugfit.weights.stored_weight import StoredWeight

# For a kernel's own scratch and its code, from the smallest call to the largest.
_LEAST_MARGIN_BYTES, _MOST_MARGIN_BYTES = 2 * MIB, 24 * MIB
# What a refusal adds for the operations that were not reached, in results of the last one's size.
_UNSEEN_RESULTS = 4
COPIES_IN_BOTH_PASSES = 3
"""A result, its gradient, and that of its operand."""


class Shortage(BaseException):
    """The process would hold `total_bytes`, of which the next operation takes `call_bytes`.

    It is no `Exception`, so that the user's code cannot catch it. Unless it `is_in_step`, it
    is a trial's. If all the trials came to their ends, it is their peak, and has their `trace`.
    """

    def __init__(self, kind: str, call_bytes: int, total_bytes: int, budget_bytes: int) -> None:
        super().__init__(kind)
        self.kind, self.call_bytes, self.total_bytes = kind, call_bytes, total_bytes
        self.budget_bytes, self.is_in_step = budget_bytes, False
        self.trace: Trace | None = None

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
        self.require_bytes(
            operator.overloadpacket.__name__, *self.needs(operator, args, kwargs, copies)
        )

    def needs(
        self, operator: Any, args: Sequence[Any], kwargs: Any, copies: int = 1
    ) -> tuple[int, int]:
        """The room that a call needs, and the bytes of its results."""
        call_bytes = result_bytes(operator, args, kwargs)
        # Paged weights come into memory as they are read.
        weights = [t for t in tensors_in(args) if _is_paged(t)] if self.device.is_host else ()
        wanted_bytes = copies * call_bytes + sum(tensor.nbytes for tensor in weights)
        wanted_bytes += min(_LEAST_MARGIN_BYTES + 2 * wanted_bytes, _MOST_MARGIN_BYTES)
        return wanted_bytes, call_bytes

    def require_bytes(self, kind: str, wanted_bytes: int, call_bytes: int = 0) -> None:
        if self.device.held_bytes() + wanted_bytes <= self.budget_bytes:
            return
        self.make_room()
        self.device.trim()
        if (total_bytes := self.device.held_bytes() + wanted_bytes) > self.budget_bytes:
            raise Shortage(kind, call_bytes or wanted_bytes, total_bytes, self.budget_bytes)

    def call(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Raises `BudgetError` if there is no room for the call."""
        try:
            self.require(operator, args, kwargs)
        except Shortage as shortage:
            raise shortage.refusal() from None
        return operator(*args, **kwargs)


class Limiter(Protocol):
    def call(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any: ...


class LimitedMode(private_torch.DispatchMode):
    """Leaves each operation that may take memory to the limit."""

    supports_higher_order_operators = True

    def __init__(self, limit: Limiter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._limit = limit

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if isinstance(operator, private_torch.Operator) and not operator.is_view:
            return self._limit.call(operator, args, kwargs or {})
        return operator(*args, **(kwargs or {}))


def _is_paged(tensor: torch.Tensor) -> bool:
    if isinstance(tensor, StoredWeight):
        return True
    is_dense = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and scratch.has_mappings() and scratch.locate(tensor) is not None
