"""Logs the calls that the user's code makes of PyTorch during a trace."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from snugfit import private_torch
from snugfit.graph.operations import Phase
from snugfit.graph.values import Role
from snugfit.patching import entries_replaced
from snugfit.tracing.graph_breaks import GraphBreak
from snugfit.tracing.guards import TraceGuard
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.recorder import Recorder
from snugfit.tracing.shadow import varying_arguments as varying
from snugfit.tracing.shadow.autograd_logger import AutogradLogger
from snugfit.tracing.shadow.call_log import (
    CallLog,
    Event,
    LoggedCall,
    ShadowPolicy,
    Variable,
    by_position,
    present_modes,
)
from snugfit.tracing.shadow.log_writer import USE_FUNCTIONS, LogWriter, TraceAgain, site
from snugfit.tracing.shadow.module_logger import ModuleLogger
from snugfit.tracing.shadow.reads import ReadLogger, is_read
from snugfit.tracing.shadow.templates import AnyReal, Raised, is_traced, leaves_of
from snugfit.tracing.shadow.tensor_forms import FORMS

_LIFT_FRESH = private_torch.operator_named("aten.lift_fresh.default")
_DETACH = private_torch.operator_named("aten.detach.default")
_CLONE = private_torch.operator_named("aten.clone.default")


class CallLogger(TorchFunctionMode):
    """Sits above the guard, so that it sees each call as the user's code makes it.

    Make it once the guard has its aid.
    """

    def __init__(
        self,
        policy: ShadowPolicy,
        guard: TraceGuard,
        recorder: Recorder,
        state: PythonState,
    ) -> None:
        super().__init__()
        self._policy, self._guard, self._recorder = policy, guard, recorder
        self._writer = writer = LogWriter(policy, recorder.symbols)
        self._modules = ModuleLogger(writer, guard, state)
        self._autograd = AutogradLogger(writer, guard, recorder)
        self._reads = ReadLogger(writer, guard, recorder)
        # Eager modules run during the graph, and so out of turn with a shadow run.
        self._allows_side_effects = policy.allows_side_effects and not guard.eager_modules
        self._has_drawn, self._kept = False, list[int]()
        # The values that stand for tensors on the memory of NumPy's arrays.
        self._from_arrays: set[int] = set()
        self._copied: list[tuple[Variable, torch.Tensor]] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        hooks = {
            "call": self._modules.call,
            "accepts_draw": self._accepts_draw,
            "after_call": self._writer.listening(False)(self._guard.after_call),
        }
        with (
            entries_replaced(vars(self._guard), hooks),
            entries_replaced(vars(self._recorder), {"intercept": self._intercept}),
            self,
            private_torch.custom_functions_through(self._autograd.apply),
        ):
            yield

    def unseal_changed(self) -> None:
        """Raises `TraceAgain` if a sealed module has changed itself, as no shadow run would."""
        calls = self._writer.calls
        if changed := [call.callee for call in calls if call.state and call.state.first_change()]:
            self._writer.unseal(changed)
            raise TraceAgain

    def run(self, loss_fn: Any, inputs: list[Any], call: Callable[[], Any], is_sealed: bool) -> Any:
        """Makes the `call` of the loss function. If that `is_sealed`, nothing is logged."""
        if not is_sealed:
            self._writer.log(Event.INPUTS, (), inputs)
        result = self._modules.run_step(call, is_sealed)
        if self._writer.is_outdated:
            self._policy.unsealed.add(id(loss_fn))
            raise TraceAgain
        return result

    @property
    def has_calls(self) -> bool:
        return bool(self._writer.calls)

    def log_return(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.has_calls:
            self._writer.log(Event.RETURN, tensors)

    def kept_among(self, stored: list[torch.Tensor]) -> list[torch.Tensor]:
        """The fakes that the code has stored, if real results of the graph can take their place."""
        numbers = [*map(self._writer.encoder.number_of, stored)]
        self._allows_side_effects &= None not in numbers and all(map(self._can_be_kept, stored))
        # Copies could not share their memory.
        self._allows_side_effects &= len({self._recorder.view_of(t).value for t in stored}) == len(
            stored
        )
        if not self._allows_side_effects:
            return []
        self._kept = [number for number in numbers if number is not None]
        return stored

    def finished(self, stored: list[torch.Tensor]) -> CallLog | None:
        """`stored` are all the fakes in Python's state, now that the backward pass has run."""
        if not self.has_calls:
            return None
        slots, graph = self._recorder.slots, self._recorder.builder.build()
        if not self._from_arrays.isdisjoint(graph.changed_before_updates()):
            raise GraphBreak("it writes to a NumPy array through a tensor", "Write to a .clone()")
        changed = graph.changed_slots()
        written = {slots[s].untyped_storage() for s in changed if type(slots[s]) is torch.Tensor}
        if fixed := [variable for variable, t in self._copied if t.untyped_storage() in written]:
            # A copy would miss the write, or hide it.
            self._policy.varying |= dict.fromkeys(fixed, False)
            raise TraceAgain
        self._writer.log(Event.END, ())
        allows = self._allows_side_effects and len(stored) == len(self._kept)
        return CallLog(
            calls=tuple(self._writer.calls),
            kept=tuple(self._kept),
            allows_side_effects=allows,
            has_side_effects=self._has_drawn or (allows and self._policy.expects_side_effects),
            has_reads=bool(self._reads.count),
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._writer.is_listening:
            self._modules.watch()
            return function(*args, **kwargs)
        with self._writer.listening(False):
            if is_read(function, args):
                if self._allows_side_effects and self._recorder.phase is Phase.FORWARD:
                    return self._reads.read(function, args, kwargs)
                if function is torch.Tensor.__repr__:
                    raise GraphBreak("it prints a tensor", "Return it as `(loss, extras)`")
            if function is torch.Tensor.register_hook:
                return self._autograd.register_hook(*args, **kwargs)
            given = by_position(args, kwargs)
            variables = self._variables(function, given)
            if (data := variables.get(varying.DATA)) and self._policy.varying.get(data):
                with self._guard.suspended():
                    held = varying.from_data(
                        function, args, kwargs, args[0] if args else None
                    ).clone()
                result = self._reads.refilled(held).clone()
                self._writer.add(function, dict.fromkeys(given), result, held=held)
            else:
                result = self._call(function, given, variables)
            if function is torch.as_tensor and isinstance(given.get(0), np.ndarray):
                self._from_arrays.add(self._recorder.view_of(result).value)
            return result

    def _variables(self, function: Any, given: varying.Arguments) -> dict[int | str, Variable]:
        with self._guard.suspended():
            positions = varying.variable_positions(function, given, self._policy.is_exact)
        if self._guard.eager_modules:
            # An eager module may write to the original of a copy.
            positions = [p for p in positions if not torch.is_tensor(given.get(p))]
        return {position: Variable(site(), function, position) for position in positions}

    def _call(
        self, function: Any, given: varying.Arguments, variables: dict[int | str, Variable]
    ) -> Any:
        writer, known, used, holders = self._writer, self._policy.varying, dict(given), {}
        for position in (p for p, variable in variables.items() if known.get(variable)):
            with self._guard.suspended():
                holders[position] = holder = varying.held_for(function, position, given)
            used[position] = self._reads.refilled(holder.held)
            if torch.is_tensor(original := given[position]):
                self._copied += [(variables[position], t) for t in (holder.held, original)]
        count, modes = self._recorder.dispatches, present_modes()
        args = [item for position, item in used.items() if isinstance(position, int)]
        has_form = any(varying.needs_form(function, p, given[p]) for p in holders)
        call = partial(FORMS[function].call, self._recorder, function) if has_form else function
        try:
            result = call(*args, **{k: item for k, item in used.items() if isinstance(k, str)})
        except Exception as error:
            raised = Raised(copy.copy(error))
            writer.calls.append(LoggedCall(function, site(), writer.arguments(given), raised))
            raise
        if type(holders.get(1)) is varying.VaryingNumber and not has_form:
            result = varying.as_for_a_number(result, args[0])
        has_dispatched = self._recorder.dispatches != count
        if has_dispatched or any(map(is_traced, leaves_of([given, result]))):
            undecided = tuple(p for p, variable in variables.items() if variable not in known)
            fields = {"modes": modes if has_dispatched else None, "variable": undecided}
            writer.add(function, writer.arguments(given) | holders, result, **fields)
        else:
            real = {p: AnyReal() for p, item in given.items() if torch.is_tensor(item)}
            writer.calls.append(LoggedCall(function, site(), writer.comparable(given) | real, None))
        return result

    def _intercept(self, operator: Any, args: Any, dispatch: Callable[..., Any]) -> Any:
        """Handles an operation that no logged call has made. Returns None for all others."""
        if not self._writer.is_listening or operator.namespace in ("prim", "profiler"):
            return None
        if operator is _DETACH:
            # As `torch.autograd.Variable` does.
            return self._writer.log(operator, args, dispatch(operator, args, {}))
        if operator is not _LIFT_FRESH:
            raise GraphBreak(f"{operator} is called from compiled code", USE_FUNCTIONS)
        # `torch.from_numpy` and `torch.FloatTensor` show only in this way.
        with self._guard.suspended():
            held = args[0].clone()
        result = dispatch(_CLONE, (self._reads.refilled(held),), {})
        self._writer.add(operator, {0: None}, result, held=held)
        if not args[0].untyped_storage().resizable():
            self._from_arrays.add(self._recorder.view_of(result).value)
        return result

    def _can_be_kept(self, fake: torch.Tensor) -> bool:
        """A result is a detached copy, which could not follow a weight or get a gradient."""
        role = self._recorder.builder.values[self._recorder.view_of(fake).value].role
        awaits_gradient = fake.retains_grad or (fake.is_leaf and fake.requires_grad)
        return role in (Role.TEMPORARY, Role.INPUT) and not awaits_gradient

    def _accepts_draw(self) -> bool:
        """A shadow run draws from Python's generators as eager code would."""
        accepts = self._writer.is_listening and self._allows_side_effects
        self._has_drawn |= accepts
        return accepts
