"""Runs the user's code on stand-ins, and compares each of its calls with a trace's log.

It is linear in the calls outside sealed modules, and changes none of the user's tensors.
"""

import enum
import random
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from snugfit import private_torch
from snugfit.devices.interface import Device
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.tracing.graph_breaks import GraphBreak, Interruption, Untraceable
from snugfit.tracing.guards import SETS_REQUIRES_GRAD, python_random_state
from snugfit.tracing.held_output import drop_output
from snugfit.tracing.model_call import (
    NO_AUTOCAST,
    as_traced,
    autocast_types,
    autocasting,
    split_result,
)
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import Structure, flatten, unflatten
from snugfit.tracing.shadow import reads
from snugfit.tracing.shadow import varying_arguments as varying
from snugfit.tracing.shadow.call_log import (
    CallLog,
    Event,
    LoggedCall,
    Variable,
    by_position,
    present_modes,
)
from snugfit.tracing.shadow.stand_ins import AutogradProxy, StandIn, count_in_use, custom_forward
from snugfit.tracing.shadow.templates import Scope
from snugfit.tracing.tracer import Trace, TraceRequest

_T = TypeVar("_T")


class Difference(enum.Enum):
    VALUES = "only arguments that a graph could read from tensors"
    CALLS = "the calls, or their other arguments"
    STATE = "a sealed module's state"
    SIDE_EFFECT = "the code has begun to change Python's state, or to draw from its generators"
    STORED_TENSOR = "the code stores a tensor that the graph does not give"


class Divergence(BaseException):
    """The code no longer does what was traced. It is no `Exception`, so the code cannot catch it.

    `subject` names what has changed, and `variables` are the arguments that have new values.
    `modules` are the ids of those whose state has changed.
    """

    def __init__(
        self,
        difference: Difference,
        subject: str,
        variables: Sequence[Variable] = (),
        modules: Collection[int] = (),
    ) -> None:
        super().__init__(subject)
        self.modules = modules
        self.difference, self.subject, self.variables = difference, subject, variables


class _Stopped(BaseException):
    """Ends a run at a read, where there is no graph to give the values."""


class ShadowRun:
    """One run of a step's Python. Its side effects stand, unless it is undone.

    Args:
        sealed: A current snapshot of the modules that the trace's own snapshot leaves out.
        structure: The batch's.
        sizes: The batch's, where they vary.
        is_alone: The run is the step's only one, with no eager code. A new side effect may stand.

    Attributes:
        has_raised: The code has raised an error of its own.
    """

    def __init__(
        self,
        trace: Trace,
        sealed: PythonState,
        job: TraceRequest,
        device: Device,
        structure: Structure,
        sizes: Sizes,
        is_alone: bool,
    ) -> None:
        assert trace.calls is not None
        self._log, self._states, self._job = trace.calls, [trace.state, sealed], job
        self._device, self._structure, self._sizes = device, structure, sizes
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._autocast, self.has_reads = autocast_types(), trace.calls.has_reads
        self._may_have_effects = is_alone or trace.calls.has_side_effects
        self.has_raised = False
        self._extras, self._kept = trace.extras, list[StandIn]()

    def run(self, next_shown: Callable[[], torch.Tensor] | None = None) -> None:
        """Raises `Divergence`, after which the run must be undone.

        `next_shown` runs the graph until it shows a tensor. Without it, the run ends at a read.
        """
        drop_output()
        generators = [*self._device.generators, *self._states[0].generators]
        scope = Scope(self._sizes)
        replies = _Replies(self._log.calls, scope, generators, next_shown)
        try:
            # A run that reads values starts inside the graph's run.
            with autocasting(self._autocast) if next_shown else nullcontext():
                self._extras = replies.run(self._call_loss, self._job.forward_only)
        except _Stopped:
            return
        except Interruption as interruption:
            raise interruption.error from interruption.error.__cause__
        except (GraphBreak, Untraceable):
            raise replies.diverged() from None
        except Exception:
            self.has_raised = True
            raise
        if not self._may_have_effects and (changed := self._side_effect()):
            raise Divergence(Difference.SIDE_EFFECT, changed)
        self._kept = [scope.stand_ins[number] for number in self._log.kept]
        if count_in_use(scope.stand_ins, len(self._kept)) > len(self._kept):
            raise Divergence(Difference.STORED_TENSOR, "what the step stores")

    def finish(self, tensors: list[torch.Tensor]) -> Any:
        """The extras around the graph's results. The stored stand-ins become real tensors."""
        for stand_in in reversed(self._kept):
            torch.utils.swap_tensors(stand_in, tensors.pop())
        self._kept = []
        return unflatten(self._extras, tensors)

    def abandon(self) -> None:
        """The step has failed as in eager PyTorch, so only its stored tensors are undone."""
        for state in self._states:
            state.restore(holding=StandIn)

    def undo(self) -> None:
        for state in self._states:
            state.restore()
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    def _call_loss(self, inputs: list[StandIn]) -> tuple[Structure, list[Any]]:
        """The extras' constants may differ from the trace's."""
        job = self._job
        result = job.loss_fn(job.model, unflatten(self._structure, inputs))
        loss, extras = (None, result) if job.forward_only else split_result(result)
        tensors, structure = flatten(extras, "extras")
        return structure, [*([] if job.forward_only else [loss]), *tensors.values()]

    def _side_effect(self) -> str | None:
        if python_random_state() != python_random_state(self._python, self._numpy):
            return "Python's random state"
        return self._states[0].first_change() or self._states[1].first_change()


def shadow_call(
    log: CallLog,
    sizes: Sizes,
    generators: Sequence[torch.Generator],
    call: Callable[[list[StandIn]], tuple[_T, Sequence[Any]]],
) -> _T:
    """Makes one `call` on stand-ins, which describes its result and lists the result's tensors.

    Raises `Divergence` unless it does what was logged, and stores no tensor.
    """
    replies = _Replies(log.calls, scope := Scope(sizes), generators, None)
    try:
        described = replies.run(call, forward_only=not torch.is_grad_enabled())
    except (GraphBreak, Untraceable):
        raise replies.diverged() from None
    if count_in_use(scope.stand_ins):
        raise Divergence(Difference.STORED_TENSOR, "what it stores")
    return described


class _Replies(TorchFunctionMode):
    """Answers the code's calls from the log."""

    def __init__(
        self,
        calls: Sequence[LoggedCall],
        scope: Scope,
        generators: Sequence[torch.Generator],
        next_shown: Callable[[], torch.Tensor] | None,
    ) -> None:
        super().__init__()
        self._calls, self._scope, self._position = calls, scope, 0
        self._generators, self._next_shown = generators, next_shown
        self._seeds = [generator.get_state() for generator in generators]
        self._variables: list[Variable] = []
        self._callbacks: list[Callable[..., Any]] = []
        self._toggled: dict[torch.Tensor, bool] = {}

    def run(
        self, call: Callable[[list[StandIn]], tuple[_T, Sequence[Any]]], forward_only: bool
    ) -> _T:
        with ExitStack() as stack:
            stack.callback(self._clean_up)
            stack.enter_context(as_traced(forward_only))
            stack.enter_context(private_torch.calls_through(self._call_module))
            stack.enter_context(private_torch.custom_functions_through(self._apply))
            stack.enter_context(_NoOperations(self))
            stack.enter_context(self)
            described, tensors = call(self.reply(Event.INPUTS))
            self.reply(Event.RETURN, *tensors)
            while self._calls[self._position].callee is Event.CALLBACK:
                number, gradients = self.reply(Event.CALLBACK)
                self._run_callback(self._callbacks[number], *gradients, is_backward=True)
            self.reply(Event.END)
            with private_torch.without_function_modes():
                if any(tensor.requires_grad != was for tensor, was in self._toggled.items()):
                    raise self.diverged("which weights are frozen")
        self._require_same_values()
        return described

    def _require_same_values(self) -> None:
        """New values are all noted before this, so that one new trace can allow for them all."""
        for seed, generator in zip(self._seeds, self._generators, strict=True):
            if not seed.equal(generator.get_state()):
                generator.set_state(seed)
                raise self.diverged("PyTorch's random state")
        if self._variables:
            raise Divergence(Difference.VALUES, "an argument", self._variables)

    def _read(self, function: Any, args: Sequence[Any], kwargs: Any) -> Any:
        self.reply(Event.READ, args[0])
        with private_torch.without_dispatch_modes(), private_torch.without_function_modes():
            self._require_same_values()
            if function not in reads.READERS:
                raise self.diverged()
            if self._next_shown is None:
                raise _Stopped
            try:
                with torch.no_grad(), autocasting(NO_AUTOCAST):
                    real = self._next_shown()
            except Exception as error:
                raise Interruption(error) from None
            self._seeds = [generator.get_state() for generator in self._generators]
            return function(real, *args[1:], **kwargs)

    def _clean_up(self) -> None:
        self._callbacks.clear()
        for tensor, requires_grad in self._toggled.items():
            tensor.requires_grad_(requires_grad)

    def diverged(self, subject: str | None = None) -> Divergence:
        site = self._calls[max(self._position - 1, 0)].site
        subject = subject or f"what the step does near {site}"
        return Divergence(Difference.CALLS, subject, self._variables)

    def reply(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = self._calls[self._position]
        self._position += 1
        given = by_position(args, kwargs)
        if not (call.callee is callee or call.callee == callee):
            raise self.diverged()
        if given.keys() != call.arguments.keys() or (call.modes and call.modes != present_modes()):
            raise self.diverged()
        for position, template in call.arguments.items():
            if template is not None and not template.matches(given[position], self._scope):
                self._note_new_value(call, position)
        if call.result is None:
            if callee in SETS_REQUIRES_GRAD:
                self._toggled.setdefault(args[0], args[0].requires_grad)
            return callee(*args, **kwargs)
        if call.held is not None:
            with private_torch.without_dispatch(), private_torch.without_function_modes():
                if not varying.refill(
                    call.held, varying.from_data(callee, args, kwargs, call.held)
                ):
                    raise self.diverged()
        return call.result.build(self._scope)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.register_hook:
            self.reply(function, args[0])
            self._callbacks.append(args[1])
            return AutogradProxy(self.reply)
        if self._calls[self._position].callee is Event.READ and args:
            return self._read(function, args, kwargs or {})
        return self.reply(function, *args, **(kwargs or {}))

    def _note_new_value(self, call: LoggedCall, position: int | str) -> None:
        position = varying.DATA if varying.DATA in call.variable else position
        if position not in call.variable:
            raise self.diverged()
        self._variables.append(Variable(call.site, call.callee, position))

    def _call_module(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        call = self._calls[self._position]
        if call.callee is not module:
            return private_torch.call_with_hooks(module, *args, **kwargs)
        with private_torch.without_function_modes():
            if call.state and (changed := call.state.first_change()):
                modules = call.state.changed_modules()
                raise Divergence(Difference.STATE, changed, self._variables, modules)
            return self.reply(module, *args, **kwargs)

    def _apply(self, function: Any, args: tuple[Any, ...], _apply: object) -> Any:
        self.reply(function, *args)
        context = AutogradProxy(self.reply)
        self._callbacks.append(partial(function.backward, context))
        self._run_callback(custom_forward, function, context, args, is_backward=False)
        return self.reply(Event.OUTPUTS)

    def _run_callback(self, callback: Callable[..., Any], *args: Any, is_backward: bool) -> None:
        """Autograd sets these modes without a call that the log would show."""
        stack = ExitStack()
        with private_torch.without_function_modes():
            stack.enter_context(torch.no_grad())
            if is_backward:
                stack.enter_context(autocasting(NO_AUTOCAST))
        try:
            self.reply(Event.RETURN, callback(*args))
        finally:
            with private_torch.without_function_modes():
                stack.close()


class _NoOperations(private_torch.DispatchMode):
    """Compares an operation that comes by no function with the log too, so that none is run."""

    def __init__(self, replies: _Replies) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._replies = replies

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with private_torch.without_function_modes():
            if operator.namespace == "profiler":
                return operator(*args, **(kwargs or {}))
            return self._replies.reply(operator, *args)
