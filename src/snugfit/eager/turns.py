"""Passes control between a program and the eager code of an opaque module, with no threads.

The program only posts each turn. The first then starts the eager code, which at each inner call
runs the program on to its own next turn.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.eager.layouts import copy_into
from snugfit.kernels.calls import Call
from snugfit.planner.inner_regions import Region
from snugfit.tracing.graph_breaks import Interruption
from snugfit.tracing.model_call import NO_AUTOCAST, autocasting

Room = Callable[[], AbstractContextManager[object]]
"""Inside, there is memory for what a turn allocates."""


class EagerTurn(NamedTuple):
    call: Call
    room: Room

    @property
    def number(self) -> int:
        return int(self.call.args[-1])

    @property
    def given(self) -> list[Any]:
        return list(self.call.args[1])

    @property
    def outs(self) -> list[Any]:
        return list(self.call.outs[1:])


class Turns:
    """`skipped` has the inner calls that eager code has left out in this step.

    `absent` has the values that are zeros in place of a gradient of None.
    """

    def __init__(self) -> None:
        self.skipped, self.absent = set[Region](), set[int]()
        self.is_eager, self._rooms = False, ExitStack()
        self._posted: EagerTurn | None = None
        self._run_next: Callable[[], None] | None = None
        self._handed: Mapping[int, Any] = {}

    @property
    def present(self) -> EagerTurn:
        assert self._posted is not None
        return self._posted

    def post(self, turn: EagerTurn) -> None:
        self._posted = turn

    @contextmanager
    def eagerly(self, run_next: Callable[[], None]) -> Iterator[None]:
        """Surrounds one pass of eager code, from its first turn."""
        self.is_eager, self._run_next = True, run_next
        try:
            with Interruption.unwrapped(), self._rooms:
                self._rooms.enter_context(self.present.room())
                yield
        finally:
            self.is_eager, self._run_next, self._posted, self._handed = False, None, None, {}

    def advance(self, number: int, handed: Mapping[int, Any] | None = None) -> EagerTurn:
        """Runs the program up to a turn. `handed` has the tensors for a call on the way."""
        assert self._run_next is not None
        if self.present.number == number:
            return self.present
        self._rooms.close()
        self._handed = handed or {}
        try:
            with private_torch.without_function_modes(), torch.no_grad(), autocasting(NO_AUTOCAST):
                while self.present.number != number:
                    self._run_next()
        except Exception as error:
            raise Interruption(error) from None
        self._handed = {}
        self._rooms.enter_context(self.present.room())
        return self.present

    def give_arguments(self, call: Call) -> None:
        slot, number = call.operation.args[0].slot, call.args[1]
        if number not in self._handed:
            self.skipped.add((slot, number))
            return
        for out, tensor in zip(call.outs, self._handed[number], strict=True):
            copy_into(out, tensor)

    def give_gradients(self, call: Call) -> None:
        gradients = self._handed.get(call.args[1], [None] * len(call.outs))
        for out, view, gradient in zip(call.outs, call.operation.outputs, gradients, strict=True):
            self.give(out, view, gradient)

    def give(self, out: torch.Tensor, view: Any, gradient: torch.Tensor | None) -> None:
        # A tracker would take this copy for a write to undo, and would save the old contents.
        with private_torch.without_dispatch():
            if gradient is None:
                out.zero_()
                self.absent.add(view.value)
            else:
                out.copy_(gradient.to_dense())
