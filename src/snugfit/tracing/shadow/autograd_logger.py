"""Logs the user's code that autograd calls: custom functions, and hooks on tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.graph.operations import Phase
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.shadow.call_log import Event, by_position
from snugfit.tracing.shadow.log_writer import USE_FUNCTIONS, LogWriter
from snugfit.tracing.shadow.stand_ins import AutogradProxy, custom_forward


class AutogradLogger:
    """Callbacks are numbered as they are registered, in a trace and in a shadow run alike."""

    def __init__(self, writer: LogWriter, guard: TraceGuard, recorder: Recorder) -> None:
        self._writer, self._guard, self._recorder, self._count = writer, guard, recorder, 0

    def apply(self, function: Any, args: tuple[Any, ...], apply: Callable[..., Any]) -> Any:
        """Applies a custom function by way of another, which logs its two passes."""
        if not (writer := self._writer).is_listening:
            return apply(function, *args)
        use, logged, call_back = self._use, self._logged, self._new_callback()

        class Logged(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *inputs: Any) -> Any:
                context.proxy = AutogradProxy(partial(use, context))
                return logged(custom_forward, function, context.proxy, inputs)

            @staticmethod
            def backward(context: Any, *gradients: Any) -> Any:
                return call_back(partial(function.backward, context.proxy), *gradients)

        # What it does with any other argument shows in its own calls.
        given = by_position(args, {})
        tensors = {position: item for position, item in given.items() if torch.is_tensor(item)}
        writer.add(function, dict.fromkeys(given) | writer.arguments(tensors), None)
        with writer.listening(False):
            return writer.log(Event.OUTPUTS, (), apply(Logged, *args))

    def register_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> AutogradProxy:
        if not private_torch.is_fake(tensor):
            raise GraphBreak("it adds a hook to a weight", "Do that between steps")
        self._writer.log(torch.Tensor.register_hook, (tensor,))
        handle = tensor.register_hook(partial(self._new_callback(), hook))
        return AutogradProxy(partial(self._use, handle))

    def _new_callback(self) -> Callable[..., Any]:
        self._count += 1
        return partial(self._call_back, self._count - 1)

    def _call_back(self, number: int, callback: Callable[..., Any], *gradients: Any) -> Any:
        if self._recorder.phase is Phase.FORWARD:
            cause = "it takes a gradient through a hook or a custom function"
            raise GraphBreak(cause, USE_FUNCTIONS)
        self._writer.log(Event.CALLBACK, (), (number, gradients))
        return self._logged(callback, *gradients)

    def _logged(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._writer.listening(True):
            result = function(*args)
            self._guard.check_python_random()
        self._writer.log(Event.RETURN, (result,))
        return result

    def _use(self, real: object, name: str, *args: Any) -> Any:
        with self._writer.listening(False):
            member = getattr(real, name)
            return self._writer.log(name, args, member(*args) if callable(member) else member)
