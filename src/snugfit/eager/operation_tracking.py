"""Tracks eager code an operation at a time: what it makes, what it writes, and its memory.

The heap is trimmed only before an operation that a trial run says might not fit. Until then freed
memory is reused, which saves the page faults that are most of what a tight budget costs eager code.
"""

import time
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.cpu import CPU
from snugfit.devices.interface import Device
from snugfit.eager.call_sizes import call_key, counts_values
from snugfit.eager.memory_limit import COPIES_IN_BOTH_PASSES, MemoryLimit
from snugfit.eager.rollback import Rollback, is_plain
from snugfit.eager.saved_tensors import SavedTensors
from snugfit.eager.trial_limit import TrialLimit
from snugfit.graph.costs import Cost
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.sizes import KIB, MIB
from snugfit.tracing import op_schemas
from snugfit.tracing.pytree import tensors_in

# Trimming the heap is slow, so it waits until the process has grown by this much.
_GROWTH_BYTES = 4 * MIB
# With operands of this size, a call's memory is worth measuring on a trimmed heap.
_LARGE_BYTES = 256 * KIB
_NODE_BYTES = 768
# The margin on each measurement, since the heap is never in quite the same state twice.
_MARGIN = 1.15


class OperationMemory:
    """The memory of each call in a trial. Any other call may take as much as the largest did."""

    def __init__(self) -> None:
        self.most_bytes = 0
        self._known: dict[Hashable, int] = {}

    def knows(self, call: Hashable) -> bool:
        return call in self._known

    def note(self, call: Hashable, nbytes: int) -> None:
        nbytes = int(nbytes * _MARGIN)
        self.most_bytes = max(self.most_bytes, nbytes)
        if call is not None:
            self._known[call] = max(self._known.get(call, 0), nbytes)

    def bytes_for(self, call: Hashable) -> int:
        return self._known.get(call, self.most_bytes)


class OperationTracker(private_torch.DispatchMode):
    """Trims the heap before an operation whose `headroom` reaches past the meter's ceiling.

    In a trial the ceiling is 0, and `costs` are those of the turns in the last `tracking` block.
    `counts` are the sizes that it has seen values decide. Of the storages that the code did not
    make, `touched` has those that it used in a trial, and `written` those that it changed. In a
    step, a call that no trial has measured raises `Shortage` if it is past the `limit`.
    """

    supports_higher_order_operators = True

    def __init__(
        self,
        tape: SavedTensors | None,
        undo: Rollback | None,
        meter: MemoryMeter | None = None,
        device: Device = CPU,
        limit: MemoryLimit | TrialLimit | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.touched: set[torch.UntypedStorage] = set()
        self.written: set[torch.UntypedStorage] = set()
        self.headroom, self.excluded_bytes = OperationMemory(), 0
        self.costs, self.counts, self.most_held_bytes = list[Cost](), set[int](), 0
        self._first_bytes, self._start = 0, 0.0
        self.is_trial, self._meter = meter is None, meter or MemoryMeter(device)
        self._device = self._meter.device
        self._tape, self._undo, self._limit = tape, undo, limit
        self._own = weakref.WeakSet[torch.UntypedStorage]()
        self._last_call: Hashable = None
        self._operations = self._trimmed_bytes = self._last_bytes = self._peak_bytes = 0

    @contextmanager
    def tracking(self) -> Iterator[None]:
        self.costs, self.excluded_bytes = [], 0
        self._begin_turn()
        with ExitStack() as stack:
            if self._tape:
                hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._tape.unpack)
                stack.enter_context(hooks)
            stack.enter_context(self)
            yield
        self._end_turn()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ends the code's turn, and begins its next on exit. Nothing inside is tracked."""
        with private_torch.without_dispatch_modes(), private_torch.without_saved_tensor_hooks():
            self._end_turn()
            if self.is_trial:
                self.most_held_bytes = max(self.most_held_bytes, self.held_bytes())
            yield
            self._begin_turn()

    def _begin_turn(self) -> None:
        if self.is_trial:
            self._device.trim()
        self._first_bytes = self._device.held_bytes() + self._blank_bytes()
        self._start = time.perf_counter()
        self._trimmed_bytes = self._last_bytes = self._peak_bytes = self._first_bytes

    def _end_turn(self) -> None:
        self.tend()
        if self.is_trial:
            self._device.synchronize()
        scratch_bytes = int((self._peak_bytes - self._first_bytes) * _MARGIN)
        self.costs.append(Cost(time.perf_counter() - self._start, scratch_bytes))

    def held_bytes(self) -> int:
        """The size of the code's own tensors that are still alive, and of its autograd nodes."""
        return sum(storage.nbytes() for storage in self._own) + self._operations * _NODE_BYTES

    def is_own(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and tensor.untyped_storage() in self._own

    def tend(self, call: Hashable = None, is_large: bool = False) -> None:
        """Measure memory, and trim the heap if need be. `call` is the next call, if it is known."""
        resident = self._meter.read() + self._blank_bytes()
        self._peak_bytes = max(self._peak_bytes, resident - self.excluded_bytes)
        if self.is_trial:
            self.headroom.note(self._last_call, resident - self._last_bytes)
        if self._tape:
            self._tape.sweep()
        needed_bytes = self.headroom.bytes_for(call)
        is_near = resident + needed_bytes > self._meter.ceiling_bytes
        if self.is_trial:
            # Free memory would hide what the call takes.
            is_due = is_large and not self.headroom.knows(call)
        else:
            is_due = is_large and needed_bytes > _GROWTH_BYTES
        if is_near and (is_due or resident > self._trimmed_bytes + _GROWTH_BYTES):
            self._device.trim()
            resident = self._trimmed_bytes = self._device.held_bytes() + self._blank_bytes()
        self._last_bytes, self._last_call = resident, call

    def _blank_bytes(self) -> int:
        return self._limit.blank_bytes() if isinstance(self._limit, TrialLimit) else 0

    def _pack(self, tensor: torch.Tensor) -> object:
        assert self._tape is not None
        with private_torch.without_dispatch():
            return self._tape.pack(tensor, self.is_own(tensor))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, private_torch.Operator):
            return operator(*args, **kwargs)
        given = tensors_in((args, list(kwargs.values())))
        storages = {tensor.untyped_storage() for tensor in given if is_plain(tensor)}
        if self._undo:
            self._note(operator, args, kwargs, given)
        if operator.is_view:
            result = operator(*args, **kwargs)
        else:
            is_large = any(storage.nbytes() >= _LARGE_BYTES for storage in storages)
            self.tend(call := call_key(operator, args, kwargs), is_large)
            result = self._within_limit(call, operator, args, kwargs)
        self._operations += 1
        if self.is_trial and counts_values(operator, given):
            self.counts.update(tensors_in(result)[0].shape[:1])
        if operator.overloadpacket is not torch.ops.aten.set_:
            made = (tensor.untyped_storage() for tensor in tensors_in(result) if is_plain(tensor))
            self._own.update(new := set(made) - storages)
            if self.is_trial and not operator.is_view:
                self.headroom.note(self._last_call, sum(storage.nbytes() for storage in new))
        return result

    def _within_limit(self, call: Hashable, operator: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(self._limit, TrialLimit):
            return self._limit.call(operator, args, kwargs)
        if self._limit and private_torch.running_node_number() is None:
            # The backward pass cannot be stopped, so a new call's room is asked for now.
            if not self.headroom.knows(call):
                self._limit.require(operator, args, kwargs, COPIES_IN_BOTH_PASSES)
            elif self.costs:
                # With an inner call left out, this turn may go on for longer than the trial's did.
                kind = operator.overloadpacket.__name__
                self._limit.require_bytes(kind, self.headroom.bytes_for(call))
        return operator(*args, **kwargs)

    def _note(self, operator: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> None:
        assert self._undo is not None
        for tensor in given if self.is_trial else ():
            if private_torch.is_fake(tensor):
                raise RuntimeError("it uses a tensor that its caller has stored")
            if is_plain(tensor) and not self.is_own(tensor):
                self.touched.add(tensor.untyped_storage())
                if tensor.is_leaf and tensor.requires_grad:
                    self._undo.set_aside_gradient(tensor)
        hidden = op_schemas.hidden_writes(operator.overloadpacket.__name__, args)
        written = (*op_schemas.written_by(operator, args, kwargs), *(args[i] for i in hidden))
        older = [tensor for tensor in written if not self.is_own(tensor)]
        self.written.update(tensor.untyped_storage() for tensor in older if is_plain(tensor))
        self._undo.save(older)
