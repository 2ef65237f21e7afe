"""Keeps trials of eager code within the budget, and finds what they need if that is more.

A call that has no room is skipped. Its results are *blank*: zeros, in pages that are never written
and so take no memory. The trial goes on, and counts them as if they did. Only the CPU has such
pages, and a size that follows from their values is unknown. In those cases the trial stops.
"""

import weakref
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from snugfit import system
from snugfit.eager import call_sizes
from snugfit.eager.memory_limit import LimitedMode, MemoryLimit, Shortage
from snugfit.eager.rollback import is_plain
from snugfit.tracing import op_schemas
from snugfit.tracing.pytree import tensors_in
from snugfit.tracing.tracer import Trace

_TAKING_NO_MEMORY = frozenset({"set_", "_local_scalar_dense", "_unsafe_view"})


class TrialLimit:
    """For the trials of one trace. `shortage` is the worst that they have met, if any."""

    def __init__(self, limit: MemoryLimit) -> None:
        self.shortage: Shortage | None = None
        self._limit = limit
        self._blank = weakref.WeakSet[torch.UntypedStorage]()
        # Those that are blank, and all that is computed from them.
        self._unknown = weakref.WeakSet[torch.UntypedStorage]()

    def blank_bytes(self) -> int:
        return sum(storage.nbytes() for storage in self._blank)

    def is_blank(self, storage: torch.UntypedStorage) -> bool:
        return storage in self._blank

    def blank(self, nbytes: int) -> torch.UntypedStorage:
        try:
            pages = system.map_zeros(nbytes or 1)
        except OSError:
            raise self._stop() from None
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        self._blank.add(storage)
        self._unknown.add(storage)
        return storage

    def has_room(self, kind: str, wanted_bytes: int, call_bytes: int = 0) -> bool:
        limit = self._limit
        try:
            limit.require_bytes(kind, wanted_bytes, call_bytes)
            has_room, total_bytes = True, limit.device.held_bytes() + wanted_bytes
        except Shortage as shortage:
            if not limit.device.is_host:
                raise
            has_room, total_bytes = False, shortage.total_bytes
        total_bytes += self.blank_bytes()
        worst_bytes = self.shortage.total_bytes if self.shortage else limit.budget_bytes
        if total_bytes > worst_bytes and (self.shortage or not has_room):
            call_bytes = call_bytes or wanted_bytes
            self.shortage = Shortage(kind, call_bytes, total_bytes, limit.budget_bytes)
        return has_room

    def call(self, operator: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Makes the call if there is room. Use it from a dispatch mode."""
        kind = operator.overloadpacket.__name__
        has_room = self.has_room(kind, *self._limit.needs(operator, args, kwargs))
        if self.shortage is None:
            return operator(*args, **kwargs)
        given = tensors_in([args, [*kwargs.values()]])
        written = [*op_schemas.written_by(operator, args, kwargs)]
        if call_sizes.counts_values(operator, given):
            deciding = given[1:] if kind in ("index", "masked_select") else given
            if _any_in(self._unknown, deciding):
                raise self._stop()
        touched = written if system.HAS_ZERO_PAGE or operator.is_view else given
        if kind in _TAKING_NO_MEMORY or (has_room and not _any_in(self._blank, touched)):
            result = operator(*args, **kwargs)
            is_unknown = _any_in(self._unknown, given)
        else:
            result, is_unknown = self._skipped(operator, args, kwargs, given), True
        if is_unknown:
            changed = filter(is_plain, [*tensors_in(result), *written])
            self._unknown.update(tensor.untyped_storage() for tensor in changed)
        return result

    def _skipped(
        self, operator: Any, args: Sequence[Any], kwargs: Any, given: list[torch.Tensor]
    ) -> Any:
        if operator.overloadpacket is torch.ops.aten.index:
            args = (args[0], [part for index in args[1] for part in _positions(index)])
        if (found := call_sizes.run_on_meta(operator, args, kwargs)) is None:
            raise self._stop()
        originals = dict(zip(map(id, found.operands), given, strict=False))
        return self._in_place_of(found.result, originals)

    def _in_place_of(self, item: Any, originals: dict[int, torch.Tensor]) -> Any:
        if isinstance(item, list | tuple):
            parts = [self._in_place_of(part, originals) for part in item]
            return parts if isinstance(item, list) else tuple(parts)
        if not isinstance(item, torch.Tensor) or id(item) in originals:
            return originals.get(id(item), item)
        storage = self.blank(item.untyped_storage().nbytes())
        layout = (int(item.storage_offset()), item.shape, item.stride())
        return torch.empty(0, dtype=item.dtype).set_(storage, *layout)

    def _stop(self) -> Shortage:
        assert self.shortage is not None
        return self.shortage

    def raise_if_short(self, trace: Trace | None = None) -> None:
        """Call with the finished `trace`, or when a trial fails, as blank tensors may make it."""
        if self.shortage:
            self.shortage.trace = trace
            raise self.shortage from None

    def applied(self) -> AbstractContextManager[object]:
        """For what a trial makes outside the code that it tracks."""
        return LimitedMode(self)


def _any_in(
    storages: weakref.WeakSet[torch.UntypedStorage], tensors: Sequence[torch.Tensor]
) -> bool:
    return any(is_plain(tensor) and tensor.untyped_storage() in storages for tensor in tensors)


def _positions(index: torch.Tensor | None) -> Sequence[torch.Tensor | None]:
    if index is None or index.dtype is not torch.bool:
        return [index]
    return index.nonzero().unbind(1)
