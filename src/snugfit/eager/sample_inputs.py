"""Computes sample values for some of a trace's tensors, while the trace is being made.

What follows cheaply from the batch and the buffers is computed. Real numbers that depend on
trainable weights or on a large product are made up, and whole numbers are computed from those, so
that indices and masks are valid.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from snugfit.devices.raw_bytes import bytes_in, new_storage
from snugfit.graph import operations as ops
from snugfit.graph.costs import PLAIN_KERNEL, arithmetic
from snugfit.graph.operations import Operation
from snugfit.graph.values import Role, View
from snugfit.kernels.calls import make_call, window
from snugfit.kernels.registry import kernel_named
from snugfit.tracing.model_call import NO_AUTOCAST, autocasting
from snugfit.tracing.tracer import Recording

_MOST_ARITHMETIC = 10**7

_Storages = dict[int, torch.UntypedStorage]


class SampleInputs:
    """Samples of some `views`. Use them only while the trace's guard is suspended.

    `known` means that nothing in them is made up or drawn, and `is_only_drawn` that random numbers
    alone decide them. `nbytes` is the memory that making one sample takes.
    """

    def __init__(self, recording: Recording, views: Sequence[View]) -> None:
        builder = recording.recorder.builder
        self._values, self._slots = builder.values, recording.recorder.slots
        self._inputs, self._views = recording.inputs, views
        self._device = recording.job.device
        unknown, beyond = self._unknown_values(builder.operations)
        self._made_up: dict[int, str] = {}
        self._operations: list[Operation] = []
        needed: set[int] = set()

        def need(view: View) -> None:
            is_real = "float" in view.dtype or "complex" in view.dtype
            if view.value in beyond or (view.value in unknown and is_real):
                self._made_up[view.value] = view.dtype
            else:
                needed.add(view.value)

        for view in views:
            need(view)
        for operation in reversed(builder.operations):
            if not needed.isdisjoint(operation.writes):
                self._operations.append(operation)
                for view in operation.inputs():
                    need(view)
        self._operations.reverse()
        is_random = any(operation.random for operation in self._operations)
        self.known = not self._made_up and not is_random
        is_given = any(self._values[value].role is Role.INPUT for value in needed)
        self.is_only_drawn = is_random and not self._made_up and not is_given
        self.nbytes = sum(self._values[value].nbytes for value in {*needed, *self._made_up})

    def _unknown_values(self, operations: Sequence[Operation]) -> tuple[set[int], set[int]]:
        """The unknown values, and those that cannot be computed even from made-up numbers."""
        beyond = {
            number
            for number, value in enumerate(self._values)
            if value.role is Role.TRAINABLE or value.tier.is_paged
        }
        unknown = set(beyond)
        for operation in operations:
            is_large = arithmetic(operation) > _MOST_ARITHMETIC
            if operation.effect or operation.name == ops.DECODE or is_large:
                beyond.update(operation.writes)
                unknown.update(operation.writes)
            elif not unknown.isdisjoint(operation.reads):
                unknown.update(operation.writes)
        return unknown, beyond

    def draw(
        self, fill: Callable[[torch.Tensor], object] = torch.Tensor.normal_
    ) -> list[torch.Tensor]:
        """Make one sample. This advances PyTorch's generator, and writes to no model or batch."""
        held: _Storages = {}
        for value, name in self._made_up.items():
            dtype = getattr(torch, name)
            flat = bytes_in(self._storage_for(value)).zero_().view(dtype)
            if flat.is_floating_point() or flat.is_complex():
                fill(flat)
            held[value] = flat.untyped_storage()
        last_reader = {value: op for op in self._operations for value in op.reads}
        for view in self._views:
            last_reader.pop(view.value, None)
        with torch.no_grad(), autocasting(NO_AUTOCAST):
            for operation in self._operations:
                self._run(operation, held)
                for value in operation.reads:
                    if last_reader.get(value) is operation:
                        held.pop(value, None)
        return [self._tensor(held, view) for view in self._views]

    def _storage_for(self, number: int) -> torch.UntypedStorage:
        value = self._values[number]
        return new_storage(int(value.nbytes), self._device.place_of(value.tier))

    def _run(self, operation: Operation, held: _Storages) -> None:
        for view in ops.views_in(operation.outputs):
            held[view.value] = self._storage_for(view.value)
        operands = dict(held)
        for old, new in operation.overwrites:
            storage, start = self._place(held, old)
            copy = bytes_in(storage)[start : start + self._values[old].nbytes].clone()
            held[new] = operands[old] = copy.untyped_storage()
        call = make_call(operation, partial(self._tensor, operands), self._slots.__getitem__)
        kernel_named(operation, PLAIN_KERNEL)(call)()

    def _place(self, held: _Storages, number: int) -> tuple[torch.UntypedStorage, int]:
        """A value's storage, and the byte at which it starts."""
        value = self._values[number]
        if number in held:
            return held[number], 0
        if value.role is not Role.INPUT:
            return self._slots[value.slot].untyped_storage(), 0
        given = self._inputs[value.slot]
        return given.untyped_storage(), int(given.storage_offset()) * given.element_size()

    def _tensor(self, held: _Storages, view: View) -> torch.Tensor:
        storage, start = self._place(held, view.value)
        return window(storage, view, start // getattr(torch, view.dtype).itemsize)
