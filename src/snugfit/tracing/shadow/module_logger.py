"""Logs a sealed or an eager module's call as one entry, and finds the modules to unseal."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from snugfit import private_torch
from snugfit.tracing.bytecode import is_audited_frame
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.shadow.call_log import LoggedCall, by_position, present_modes
from snugfit.tracing.shadow.log_writer import LogWriter, site
from snugfit.tracing.shadow.templates import Unloggable


class ModuleLogger:
    """Only a module that was in the `state` before the trace can be sealed."""

    def __init__(self, writer: LogWriter, guard: TraceGuard, state: PythonState) -> None:
        self._writer, self._guard, self._state, self._call = writer, guard, state, guard.call

    def call(self, module: Any, args: Any, kwargs: Any) -> Any:
        writer, guard, given = self._writer, self._guard, by_position(args, kwargs)
        if not writer.is_listening:
            self.watch()
            return self._call(module, args, kwargs)
        is_eager, state = id(module) in guard.eager_modules, None
        with guard.suspended(), suppress(Unloggable):
            arguments = {p: writer.encoder.argument(item, is_eager) for p, item in given.items()}
            has_eager = any(id(inner) in guard.eager_modules for inner in module.modules())
            if self._state.knows(module) and not has_eager:
                state = writer.policy.sealed_state(module)
        if state is None and not is_eager:
            return self._call(module, args, kwargs)
        modes = present_modes()
        guard.check_python_random()
        with writer.listening(False, is_watching=not is_eager):
            result = self._call(module, args, kwargs)
            guard.check_python_random()
        with guard.suspended():
            logged = (
                writer.arguments(given, by_identity=True) if is_eager else writer.comparable(given)
            )
            if state and logged != arguments:
                # It changes a list or a dict that it is given.
                writer.unseal([module])
            template = writer.encoder.result(result, withholds=True)
        writer.sealed += [module] if state else []
        writer.calls.append(LoggedCall(module, site(), logged, template, modes, state=state))
        return result

    def run_step(self, call: Callable[[], Any], is_sealed: bool) -> Any:
        with self._writer.listening(not is_sealed, is_watching=is_sealed):
            result = call()
            self._guard.check_python_random()
        return result

    def watch(self) -> None:
        """Looks for unaudited code, such as a patched method, since the innermost module began."""
        frame: FrameType | None = sys._getframe(1) if self._writer.is_watching else None  # noqa: SLF001
        while frame and frame.f_code not in _BOUNDARIES:
            if not is_audited_frame(frame):
                self._writer.unseal(self._guard.stack())
                return
            frame = frame.f_back


_BOUNDARIES = (private_torch.call_with_hooks.__code__, ModuleLogger.run_step.__code__)
