"""Computes a few of a trace's tensors outside its plan, from only the operations that they need.

What follows cheaply from the batch and the buffers is computed. Real numbers that depend on
trainable weights or on a large product are made up, and whole numbers are computed from those, so
that indices and masks are valid.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from snugfit.devices.interface import Device
from snugfit.devices.raw_bytes import bytes_in, new_storage
from snugfit.graph import operations as ops
from snugfit.graph.costs import PLAIN_KERNEL, arithmetic
from snugfit.graph.operations import Operation
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.symbolic_sizes import Sizes, resolved
from snugfit.graph.values import Role, View
from snugfit.kernels.calls import make_call, window
from snugfit.kernels.registry import kernel_named
from snugfit.tracing.model_call import NO_AUTOCAST, autocasting

_MOST_ARITHMETIC = 10**7

Storages = Mapping[int, torch.UntypedStorage]
"""The contents of some of a graph's values, by their numbers."""


@dataclass
class _Run:
    inputs: Sequence[torch.Tensor]
    number_of: Callable[[int], int]
    held: dict[int, torch.UntypedStorage] = field(default_factory=dict)


class GraphSlice:
    """The operations behind some `views`, back to the batch, the buffers and any `given` values.

    `is_known` means that nothing in them is made up or drawn, and `is_only_drawn` that random
    numbers alone decide them. `nbytes` is the memory that computing them takes. During a trace, use
    a slice only while the guard is suspended.
    """

    def __init__(
        self,
        graph: Graph | GraphBuilder,
        slots: Sequence[Any],
        device: Device,
        views: Sequence[View],
        given: Storages | None = None,
    ) -> None:
        self._values, self._slots, self._device = graph.values, slots, device
        self._views, self._given = views, given or {}
        unknown, beyond = self._unknown_values(graph.operations)
        self._made_up: dict[int, str] = {}
        self.operations: list[Operation] = []
        needed: set[int] = set()

        def need(view: View) -> None:
            is_real = "float" in view.dtype or "complex" in view.dtype
            if view.value in beyond or (view.value in unknown and is_real):
                self._made_up[view.value] = view.dtype
            elif view.value not in self._given:
                needed.add(view.value)

        for view in views:
            need(view)
        for operation in reversed(graph.operations):
            if not needed.isdisjoint(operation.writes):
                self.operations.append(operation)
                for view in operation.inputs():
                    need(view)
        self.operations.reverse()
        is_random = any(operation.random for operation in self.operations)
        self.is_known = not self._made_up and not is_random
        reads_batch = any(self._values[value].role is Role.INPUT for value in needed)
        self.is_only_drawn = is_random and not self._made_up and not reads_batch
        self.nbytes = sum(self._values[value].nbytes for value in {*needed, *self._made_up})
        self.held_slots = {
            self._values[v].slot for v in needed if self._values[v].role is Role.FROZEN
        }

    def _unknown_values(self, operations: Sequence[Operation]) -> tuple[set[int], set[int]]:
        """The unknown values, and those that cannot be computed even from made-up numbers."""
        beyond = {
            number
            for number, value in enumerate(self._values)
            if value.role is Role.TRAINABLE or value.tier.is_paged
        }
        unknown = set(beyond)
        for operation in operations:
            made = [value for value in operation.writes if value not in self._given]
            is_large = arithmetic(operation) > _MOST_ARITHMETIC
            is_barred = operation.effect and operation.name != ops.LATE_COPY
            if is_barred or operation.name == ops.DECODE or is_large:
                beyond.update(made)
                unknown.update(made)
            elif not unknown.isdisjoint(operation.reads):
                unknown.update(made)
        return unknown, beyond

    def compute(
        self,
        inputs: Sequence[torch.Tensor],
        sizes: Sizes | None = None,
        fill: Callable[[torch.Tensor], object] = torch.Tensor.normal_,
    ) -> list[torch.Tensor]:
        """The views' values. This may advance PyTorch's generator, and writes to no model or batch.

        With no `sizes`, they are those that were traced. `fill` makes up a tensor's numbers.
        """
        run = _Run(inputs, partial(resolved, sizes=sizes) if sizes else int, dict(self._given))
        for value, name in self._made_up.items():
            flat = bytes_in(self._new_storage(run, value)).zero_().view(getattr(torch, name))
            if flat.is_floating_point() or flat.is_complex():
                fill(flat)
            run.held[value] = flat.untyped_storage()
        last_reader = {value: op for op in self.operations for value in op.reads}
        for view in self._views:
            last_reader.pop(view.value, None)
        with torch.no_grad(), autocasting(NO_AUTOCAST):
            for operation in self.operations:
                self._run(run, operation)
                for value in operation.reads:
                    if last_reader.get(value) is operation:
                        run.held.pop(value, None)
        return [self._tensor(run, view) for view in self._views]

    def _new_storage(self, run: _Run, number: int) -> torch.UntypedStorage:
        value = self._values[number]
        return new_storage(run.number_of(value.nbytes), self._device.place_of(value.tier))

    def _run(self, run: _Run, operation: Operation) -> None:
        for view in ops.views_in(operation.outputs):
            run.held[view.value] = self._new_storage(run, view.value)
        operands = replace(run, held=dict(run.held))
        for old, new in operation.overwrites:
            storage, start = self._place(run, old)
            copy = bytes_in(storage)[
                start : start + run.number_of(self._values[old].nbytes)
            ].clone()
            run.held[new] = operands.held[old] = copy.untyped_storage()
        tensor_of = partial(self._tensor, operands)
        call = make_call(operation, tensor_of, self._slots.__getitem__, run.number_of)
        kernel_named(operation, PLAIN_KERNEL)(call)()

    def _place(self, run: _Run, number: int) -> tuple[torch.UntypedStorage, int]:
        """A value's storage, and the byte at which it starts."""
        value = self._values[number]
        if number in run.held:
            return run.held[number], 0
        if value.role is not Role.INPUT:
            return self._slots[value.slot].untyped_storage(), 0
        given = run.inputs[value.slot]
        return given.untyped_storage(), int(given.storage_offset()) * given.element_size()

    def _tensor(self, run: _Run, view: View) -> torch.Tensor:
        storage, start = self._place(run, view.value)
        shape, strides = (tuple(map(run.number_of, part)) for part in (view.shape, view.strides))
        view = replace(view, shape=shape, strides=strides, offset=run.number_of(view.offset))
        return window(storage, view, start // getattr(torch, view.dtype).itemsize)
