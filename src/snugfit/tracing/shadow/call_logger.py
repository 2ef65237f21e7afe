"""Logs the calls that the user's code makes of PyTorch during a trace."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit import private_torch
from snugfit.graph import operations as ops
from snugfit.graph.operations import Phase
from snugfit.graph.values import Role, View
from snugfit.sizes import MIB
from snugfit.tracing.bytecode import is_audited_frame
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.shadow import reads
from snugfit.tracing.shadow import varying_arguments as varying
from snugfit.tracing.shadow.call_log import (
    CallLog,
    Event,
    LoggedCall,
    ShadowPolicy,
    Site,
    Variable,
    by_position,
    present_modes,
)
from snugfit.tracing.shadow.stand_ins import AutogradProxy, custom_forward
from snugfit.tracing.shadow.templates import (
    AnyReal,
    Encoder,
    Raised,
    Template,
    Unloggable,
    leaves_of,
)

_LIFT_FRESH = private_torch.operator_named("aten.lift_fresh.default")
_CLONE = private_torch.operator_named("aten.clone.default")
_PROBED_BYTES = 4 * MIB
_REMEDY = "Use PyTorch's functions on tensors"


class TraceAgain(BaseException):
    """The trace has changed its `ShadowPolicy`, and must start again."""


class CallLogger(TorchFunctionMode):
    """Sits above the guard, so that it sees each call as the user's code makes it.

    It listens only while code runs that a shadow run would run too. Inside a sealed module it only
    watches for other code, such as a patched method, which unseals the module.
    """

    def __init__(
        self,
        policy: ShadowPolicy,
        guard: TraceGuard,
        recorder: Recorder,
        state: PythonState,
        may_round: bool,
    ) -> None:
        super().__init__()
        self._policy, self._guard, self._recorder = policy, guard, recorder
        self._state, self._may_round = state, may_round
        self._encoder, self._calls = Encoder(recorder.symbols), list[LoggedCall]()
        self._is_listening = self._is_watching = self._is_in_call = False
        self._is_outdated = self._has_drawn = False
        self._allows_side_effects = policy.allows_side_effects
        self._callbacks, self._kept = 0, list[int]()
        self._copied: list[tuple[Variable, torch.Tensor]] = []
        self._reads, self._values = 0, dict[int, torch.UntypedStorage]()
        self._withholders: list[torch.nn.Module] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        """Enter it after the guard and its aid."""
        guard = self._guard
        self._allows_side_effects &= not guard.eager_modules
        guard.call = partial(self._call_module, guard.call)
        guard.after_call = partial(self._unheard, guard.after_call)
        guard.accepts_draw, self._recorder.intercept = self._accepts_draw, self._intercept
        with self, private_torch.custom_functions_through(self._apply):
            yield

    def run(self, loss_fn: Any, inputs: list[Any], call: Callable[[], Any], is_sealed: bool) -> Any:
        """Makes the `call` of the loss function. If that `is_sealed`, nothing is logged."""
        if not is_sealed:
            self._log(Event.INPUTS, (), inputs)
        with self._hearing(not is_sealed, is_watching=is_sealed):
            result = call()
            self._guard.check_python_random()
        if self._is_outdated:
            self._policy.unsealed.add(id(loss_fn))
            raise TraceAgain
        return result

    @property
    def has_calls(self) -> bool:
        return bool(self._calls)

    def log_return(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._calls:
            self._log(Event.RETURN, tensors)

    def kept_among(self, stored: list[torch.Tensor]) -> list[torch.Tensor]:
        """The fakes that the code has stored, if real results of the graph can take their place."""
        values, numbers = self._recorder.builder.values, [*map(self._encoder.number_of, stored)]
        for fake in stored:
            role = values[self._recorder.view_of(fake).value].role
            awaits_gradient = fake.retains_grad or (fake.is_leaf and fake.requires_grad)
            self._allows_side_effects &= (
                role in (Role.TEMPORARY, Role.INPUT) and not awaits_gradient
            )
        if None in numbers or not self._allows_side_effects:
            self._allows_side_effects = False
            return []
        self._kept = [number for number in numbers if number is not None]
        return stored

    def finished(self, stored: list[torch.Tensor]) -> CallLog | None:
        """`stored` are all the fakes in Python's state, now that the backward pass has run."""
        if not self._calls:
            return None
        slots, changed = self._recorder.slots, self._recorder.builder.build().changed_slots()
        written = {slots[s].untyped_storage() for s in changed if type(slots[s]) is torch.Tensor}
        if fixed := [variable for variable, t in self._copied if t.untyped_storage() in written]:
            # A copy would miss the write, or hide it.
            self._policy.varying |= dict.fromkeys(fixed, False)
            raise TraceAgain
        self._log(Event.END, ())
        allows = self._allows_side_effects and len(stored) == len(self._kept)
        has = self._has_drawn or (allows and self._policy.expects_side_effects)
        return CallLog(tuple(self._calls), tuple(self._kept), allows, has, bool(self._reads))

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if self._is_listening:
            return self._call_function(function, args, kwargs or {})
        self._watch()
        return function(*args, **(kwargs or {}))

    def _call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        site, given = _site(), by_position(args, kwargs)
        with self._hearing(False):
            if reads.is_read(function, args) and not private_torch.knows_value(args[0]):
                if self._allows_side_effects and self._recorder.phase is Phase.FORWARD:
                    return self._read(function, args, kwargs)
                if function is torch.Tensor.__repr__:
                    raise GraphBreak("it prints a tensor", "Return it as `(loss, extras)`")
            if function is torch.Tensor.register_hook:
                return self._register_hook(*args, **kwargs)
            with self._guard.suspended():
                possible = varying.variable_positions(function, given, self._may_round)
                if self._guard.eager_modules:
                    # An eager module may write to the original of a copy.
                    possible = [p for p in possible if not torch.is_tensor(given.get(p))]
                variables = {p: Variable(site, function, p) for p in possible}
                chosen = [p for p, v in variables.items() if self._policy.varying.get(v)]
                if varying.DATA in chosen:
                    held = function(*args, **kwargs).clone()
                else:
                    holders = {p: varying.held_for(given[p], given.get(0)) for p in chosen}
            if varying.DATA in chosen:
                result = self._refilled(held).clone()
                self._append(function, site, dict.fromkeys(given), result, held=held)
                return result
            for position, holder in holders.items():
                if type(holder) is varying.VaryingTensor:
                    self._copied += [
                        (variables[position], t) for t in (holder.held, given[position])
                    ]
            unknown = tuple(p for p, v in variables.items() if v not in self._policy.varying)
            return self._make_call(function, site, given, holders, unknown)

    def _make_call(
        self,
        function: Any,
        site: Site,
        given: dict[int | str, Any],
        holders: dict[int | str, Any],
        variable: tuple[int | str, ...],
    ) -> Any:
        count, modes = self._recorder.dispatches, present_modes()
        used = given | {
            position: self._refilled(holder.held) for position, holder in holders.items()
        }
        args = [item for position, item in used.items() if type(position) is int]
        kwargs = {key: item for key, item in used.items() if isinstance(key, str)}
        try:
            self._is_in_call = True
            result = function(*args, **kwargs)
        except Exception as error:
            failed = LoggedCall(function, site, self._arguments(given), Raised(copy.copy(error)))
            self._calls.append(failed)
            raise
        finally:
            self._is_in_call = False
        if type(holders.get(1)) is varying.VaryingNumber and result.is_floating_point():
            # Where neither has dimensions, a float32 tensor widens a result, and a number does not.
            result = result.to(args[0].dtype) if args[0].is_floating_point() else result
        has_dispatched = self._recorder.dispatches != count
        if not has_dispatched and not any(map(_is_traced, leaves_of([given, result]))):
            real = {p: AnyReal() for p, item in given.items() if torch.is_tensor(item)}
            self._calls.append(LoggedCall(function, site, self._comparable(given) | real, None))
            return result
        arguments = self._arguments(given) | holders
        modes = modes if has_dispatched else None
        self._append(function, site, arguments, result, modes=modes, variable=variable)
        return result

    def _refilled(self, held: torch.Tensor) -> torch.Tensor:
        """How the graph reads a tensor that shadow runs write to, which may be after a read."""
        self._recorder.refilled.add(id(held))
        if not self._reads:
            return held
        with self._recorder.paused():
            late = torch.empty(held.shape, dtype=held.dtype, device=held.device)
        self._recorder.record(ops.LATE_COPY, [held], [late], effect=True)
        return late

    def _read(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        recorder, number, fakes = self._recorder, self._reads, self._encoder.fakes()
        self._log(Event.READ, args[:1])
        for index, contents in self._policy.probed.get(number, {}).items():
            value = recorder.view_of(fakes[index]).value if index < len(fakes) else None
            if value is not None and int(recorder.builder.values[value].nbytes) == len(contents):
                self._values[value] = contents.untyped_storage()
        view = recorder.view_of(args[0])
        with self._guard.suspended():
            real = self._guard.compute(view, self._values, number in self._policy.probed)
            result = None if real is None else reads.answer(function, real, args, kwargs)
        if real is None:
            raise reads.ProbeNeeded(number, self._worth_probing(view))
        recorder.record(ops.SHOW, [args[0]], [], effect=True)
        self._reads += 1
        return result

    def _worth_probing(self, read: View) -> dict[int, View]:
        """The value that is read, and the latest small ones, from which other reads may follow."""
        found: dict[int, tuple[int, View]] = {}
        values, room_bytes = self._recorder.builder.values, _PROBED_BYTES
        for index, fake in reversed([*enumerate(self._encoder.fakes())]):
            number = self._recorder.view_of(fake).value
            nbytes, is_read = int(values[number].nbytes), number == read.value
            is_small = nbytes <= min(room_bytes, _PROBED_BYTES // 8)
            if values[number].temporary and number not in found and (is_read or is_small):
                found[number] = index, View.contiguous(number, "uint8", (nbytes,))
                room_bytes -= nbytes
        return dict(found.values())

    def _call_module(self, call: Callable[..., Any], module: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_listening:
            self._watch()
            return call(module, args, kwargs)
        eager, given, state = self._guard.eager_modules, by_position(args, kwargs), None
        is_eager = id(module) in eager
        with self._guard.suspended():
            if self._state.knows(module) and not any(id(m) in eager for m in module.modules()):
                state = self._policy.sealed_state(module)
            try:
                arguments = {p: self._encoder.argument(x, is_eager) for p, x in given.items()}
            except Unloggable:
                state = None
        if state is None and not is_eager:
            return call(module, args, kwargs)
        site, modes = _site(), present_modes()
        self._guard.check_python_random()
        with self._hearing(False, is_watching=not is_eager):
            result = call(module, args, kwargs)
            self._guard.check_python_random()
        with self._guard.suspended():
            if is_eager:
                arguments = self._arguments(given, by_identity=True)
            elif self._comparable(given) != arguments:
                # It changes a list or a dict that it is given.
                self._unseal([module])
            template = self._encoder.result(result, withholds=True)
        if not is_eager:
            self._withholders.append(module)
        self._calls.append(LoggedCall(module, site, {**arguments}, template, modes, state=state))
        return result

    def _intercept(self, operator: Any, args: Any, dispatch: Callable[..., Any]) -> Any:
        """Handles an operation that no logged call has made. Returns None for all others."""
        if not self._is_listening or operator.namespace in ("prim", "profiler"):
            return None
        if operator is not _LIFT_FRESH:
            raise GraphBreak(f"{operator} is called from compiled code", _REMEDY)
        # `torch.from_numpy` and `torch.FloatTensor` show only in this way.
        with self._guard.suspended():
            held = args[0].clone()
        result = dispatch(_CLONE, (self._refilled(held),), {})
        self._append(operator, _site(), {0: None}, result, held=held)
        return result

    def _apply(self, function: Any, args: tuple[Any, ...], apply: Callable[..., Any]) -> Any:
        """Applies a custom function by way of another, which logs its two passes."""
        if not self._is_listening:
            return apply(function, *args)
        logger, number = self, self._new_callback()

        class Logged(torch.autograd.Function):
            @staticmethod
            def forward(context: Any, *inputs: Any) -> Any:
                context.proxy = AutogradProxy(partial(logger._use, context))
                return logger._heard(custom_forward, function, context.proxy, inputs)

            @staticmethod
            def backward(context: Any, *gradients: Any) -> Any:
                backward = partial(function.backward, context.proxy)
                return logger._call_back(number, backward, *gradients)

        self._log(function, args, by_identity=True)
        with self._hearing(False):
            return self._log(Event.OUTPUTS, (), apply(Logged, *args))

    def _register_hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> AutogradProxy:
        if not private_torch.is_fake(tensor):
            raise GraphBreak("it adds a hook to a weight", "Do that between steps")
        self._log(torch.Tensor.register_hook, (tensor,))
        handle = tensor.register_hook(partial(self._call_back, self._new_callback(), hook))
        return AutogradProxy(partial(self._use, handle))

    def _new_callback(self) -> int:
        self._callbacks += 1
        return self._callbacks - 1

    def _call_back(self, number: int, callback: Callable[..., Any], *gradients: Any) -> Any:
        if self._is_in_call:
            raise GraphBreak("it takes a gradient through a hook or a custom function", _REMEDY)
        self._log(Event.CALLBACK, (), (number, gradients))
        return self._heard(callback, *gradients)

    def _heard(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._hearing(True):
            result = function(*args)
            self._guard.check_python_random()
        self._log(Event.RETURN, (result,))
        return result

    def _unheard(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._hearing(False):
            return function(*args)

    def _use(self, real: object, name: str, *args: Any) -> Any:
        with self._hearing(False):
            member = getattr(real, name)
            return self._log(name, args, member(*args) if callable(member) else member)

    def _accepts_draw(self) -> bool:
        """A shadow run draws from Python's generators as eager code would."""
        self._has_drawn |= (accepts := self._is_listening and self._allows_side_effects)
        return accepts

    def _watch(self) -> None:
        """Looks for unaudited code between this call and the innermost module's."""
        frame: FrameType | None = sys._getframe(1) if self._is_watching else None  # noqa: SLF001
        while frame and frame.f_code not in _BOUNDARIES:
            if not is_audited_frame(frame):
                self._unseal(self._guard.stack())
                return
            frame = frame.f_back

    def _unseal(self, modules: Sequence[torch.nn.Module]) -> None:
        self._policy.unsealed.update(map(id, modules))
        self._is_outdated = True

    @contextmanager
    def _hearing(self, is_listening: bool, is_watching: bool = False) -> Iterator[None]:
        before = self._is_listening, self._is_watching
        self._is_listening, self._is_watching = is_listening, is_watching
        try:
            yield
        finally:
            self._is_listening, self._is_watching = before

    def _log(self, callee: Any, args: Any, result: Any = None, by_identity: bool = False) -> Any:
        self._append(callee, _site(), self._arguments(by_position(args, {}), by_identity), result)
        return result

    def _append(self, callee: Any, site: Site, arguments: Any, result: Any, **fields: Any) -> None:
        try:
            with private_torch.without_function_modes():
                template = self._encoder.result(result)
        except Unloggable as found:
            name = getattr(getattr(callee, "__self__", callee), "__name__", callee)
            raise GraphBreak(f"it takes {found} from a tensor ({name})", _REMEDY) from None
        self._calls.append(LoggedCall(callee, site, arguments, template, **fields))

    def _arguments(self, given: dict[int | str, Any], by_identity: bool = False) -> dict[Any, Any]:
        try:
            return {p: self._encoder.argument(item, by_identity) for p, item in given.items()}
        except Unloggable as found:
            if found.is_tensor and self._withholders:
                # It comes from an object that a sealed module returned, such as a cache of keys.
                self._unseal(self._withholders)
                raise TraceAgain from None
            cause = f"it gives PyTorch {found}, which cannot be compared from step to step"
            raise GraphBreak(cause, "Use tensors, arrays, lists and numbers") from None

    def _comparable(self, given: dict[int | str, Any]) -> dict[int | str, Template | None]:
        found: dict[int | str, Template | None] = dict.fromkeys(given)
        for position, item in given.items():
            try:
                found[position] = self._encoder.argument(item)
            except Unloggable:
                continue
        return found


_BOUNDARIES = (private_torch.call_with_hooks.__code__, CallLogger.run.__code__)


def _is_traced(item: object) -> bool:
    is_fake = isinstance(item, torch.Tensor) and private_torch.is_fake(item)
    return is_fake or isinstance(item, torch.SymInt)


def _site() -> Site:
    frame = sys._getframe(1)  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_SITES):
        frame = frame.f_back
    return Site(frame.f_code, frame.f_lasti, frame.f_lineno)


_NOT_SITES = ("torch.", "snugfit.", "contextlib")
