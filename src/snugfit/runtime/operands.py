"""Gives the tensor, or the stretch of a file, that each of a plan's views stands for."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch

from snugfit.devices.raw_bytes import part_of
from snugfit.graph.operations import Operation
from snugfit.graph.symbolic_sizes import Sizes, resolved
from snugfit.graph.values import ITEM_BYTES, Role, View
from snugfit.kernels.calls import Call, make_call, window
from snugfit.planner.plan import Plan
from snugfit.runtime.memory_meter import MemoryMeter
from snugfit.weights.storage import FileBytes, PackedBytes

Memory = Callable[[int, int], torch.Tensor]
"""Gives the bytes at an offset."""


class Operands:
    """With no `memory`, each buffer is allocated when it is first used, until it is freed.

    The graph's varying numbers are taken at `sizes`. The batch's tensors are known only from
    `begin` to `end`, so a call that is bound before gets windows that move to each batch in turn.
    """

    def __init__(
        self,
        plan: Plan,
        slots: Sequence[Any],
        meter: MemoryMeter,
        sizes: Sizes,
        memory: Memory | None,
    ) -> None:
        self.memory = memory or self._allocate
        self._graph, self._slots, self._meter = plan.graph, slots, meter
        self._keeps_views = bool(sizes) and plan.pooled
        self._inputs: Sequence[Any] = ()
        self._allocated: dict[int, torch.Tensor] = {}
        self._views: dict[tuple[object, View], torch.Tensor] = {}
        self._input_windows: dict[View, torch.Tensor] = {}
        # A GPU's plan gives offsets to its few values on the host too, but only as names.
        self._host_memory = cache(lambda _, n: torch.empty(n, dtype=torch.uint8, device="cpu"))
        self.resize(sizes)

    def resize(self, sizes: Sizes) -> None:
        """Each tensor takes its new shape in place."""
        self.sizes, self.number_of = sizes, (number := cache(partial(resolved, sizes=sizes)))
        self._layout_of = cache(
            lambda shape, strides, offset: (
                tuple(map(number, shape)),
                tuple(map(number, strides)),
                number(offset),
            )
        )
        for (_, view), tensor in self._views.items():
            tensor.as_strided_(*self._layout_of(view.shape, view.strides, view.offset))

    def begin(self, inputs: Sequence[Any]) -> None:
        self._inputs = inputs
        for view, tensor in self._input_windows.items():
            given = inputs[self._graph.values[view.value].slot]
            shape, strides, offset = self._layout_of(view.shape, view.strides, view.offset)
            tensor.set_(given.untyped_storage(), _start_of(given, view) + offset, shape, strides)

    def end(self) -> None:
        self._inputs = ()
        for tensor in self._input_windows.values():
            tensor.set_()  # type: ignore[call-overload]
        self._allocated.clear()
        self.forget_views()

    def forget_views(self) -> None:
        """Drops the cached views, unless they are to be resized."""
        if not self._keeps_views:
            self._views.clear()

    def free(self, offsets: Sequence[int]) -> None:
        for offset in offsets:
            self._allocated.pop(offset, None)

    def inputs_of(self, operation: Operation) -> list[View]:
        values = self._graph.values
        return [view for view in operation.inputs() if values[view.value].role is Role.INPUT]

    def call(self, operation: Operation, offsets: Mapping[int, int], is_late: bool) -> Call:
        """A call that `is_late` is made during the step, on the batch's own tensors."""
        operand = partial(self._operand, operation, offsets, is_late)
        return make_call(operation, operand, self._slots.__getitem__, self.number_of)

    def tensor(self, offsets: Mapping[int, int], view: View) -> Any:
        value = self._graph.values[view.value]
        if value.role is Role.INPUT:
            given, view = self._inputs[value.slot], self.present(view)
            if isinstance(given, FileBytes):
                return _in_file(given, view)
            return window(given.untyped_storage(), view, _start_of(given, view))
        if value.role in (Role.OPTIMIZER_STATE, Role.GRADIENT):
            return None
        if value.tier.is_paged:
            return _in_file(self._slots[value.slot], self.present(view))
        place = (offsets[view.value], int(value.nbytes)) if value.temporary else value.slot
        on_host = self._graph.is_on_host(view)
        key = ((place, on_host), view.on(0))
        if key not in self._views:
            memory = self._host_memory if on_host else self.memory
            held = memory(*place) if isinstance(place, tuple) else self._slots[place]
            self._views[key] = window(held.untyped_storage(), self.present(view))
        return self._views[key]

    def present(self, view: View) -> View:
        """The view at the present sizes."""
        if not self.sizes:
            return view
        shape, strides, offset = self._layout_of(view.shape, view.strides, view.offset)
        flags = (view.conjugated, view.negated, view.packing)
        return View(view.value, view.dtype, shape, strides, offset, *flags)

    def _operand(
        self, operation: Operation, offsets: Mapping[int, int], is_late: bool, view: View
    ) -> Any:
        if not is_late and (value := self._graph.values[view.value]).role is Role.INPUT:
            place = self._meter.device.place_of(value.tier)
            blank = torch.empty(0, dtype=getattr(torch, view.dtype), device=place)
            return self._input_windows.setdefault(view, blank)
        found = self.tensor(offsets, view)
        # A loop hands the bytes on to its body.
        packing = None if operation.body else view.packing
        return PackedBytes.matrix(found, packing) if packing else found

    def _allocate(self, offset: int, nbytes: int) -> torch.Tensor:
        if offset not in self._allocated:
            self._meter.make_room(nbytes)
            # Touched at once, so that the next allocation sees it in the meter.
            place = self._meter.device.place
            self._allocated[offset] = torch.zeros(nbytes, dtype=torch.uint8, device=place)
        # As in the arena, each view has a storage of its own. PyTorch would otherwise take two
        # views that differ only in the stride of a size of 1 to overlap in part, and refuse them.
        return part_of(self._allocated[offset], 0, nbytes)


def _start_of(given: torch.Tensor, view: View) -> int:
    """The tensor's storage offset, in elements of the view's type."""
    return int(given.storage_offset()) * given.element_size() // ITEM_BYTES[view.dtype]


def _in_file(stored: FileBytes, view: View) -> FileBytes:
    return stored.window(getattr(torch, view.dtype), view.offset, view.shape)
