"""The log of the calls that the user's code made in a trace, and the policy for making one."""

import enum
import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.tracing.bytecode import is_audited
from snugfit.tracing.model_call import autocast_types, kernel_switches
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.shadow.templates import Reply, Template

_OFTEN_STEPS = 25


class Event(enum.Enum):
    """What a log holds beside calls of functions and modules."""

    INPUTS = "the batch's tensors are given"
    RETURN = "the loss function or a callback returns"
    OUTPUTS = "a custom function's results are given"
    CALLBACK = "the backward pass calls a hook or a custom function"
    READ = "the code reads a tensor's values"
    END = "the step ends"


class Site(NamedTuple):
    """The place of a call in the user's code."""

    code: CodeType
    offset: int
    line: int

    def __str__(self) -> str:
        return f"{Path(self.code.co_filename).name}:{self.line}"


class Variable(NamedTuple):
    """An argument of the calls of one function at one site."""

    site: Site
    function: Any
    position: int | str


@dataclass(frozen=True, slots=True)
class LoggedCall:
    """One call of a function or of a sealed or eager module, or an `Event`.

    Attributes:
        arguments: By position or keyword. One that is None is not compared.
        result: None for a call that only looks at real objects, which a shadow run makes itself.
        modes: As `present_modes` gave them, if the call made a tensor.
        variable: The positions of the arguments that could be made to vary.
        state: That of a sealed module, when it was called.
        held: For a call that makes a tensor from data that vary, the tensor that the graph reads.
    """

    callee: Any
    site: Site
    arguments: dict[int | str, Template | None]
    result: Reply | None
    modes: Hashable = None
    variable: tuple[int | str, ...] = ()
    state: PythonState | None = None
    held: torch.Tensor | None = None


@dataclass(frozen=True)
class CallLog:
    """The calls of one trace, in order.

    Attributes:
        kept: The numbers of the tensors that the code stores. They are the graph's last results.
        allows_side_effects: Whether a shadow run would make all the step's changes to Python state.
        has_side_effects: Whether the code changes such state, or draws Python's random numbers.
        has_reads: Whether it reads tensors' values, so that it must run beside the graph.
    """

    calls: tuple[LoggedCall, ...]
    kept: tuple[int, ...]
    allows_side_effects: bool
    has_side_effects: bool
    has_reads: bool

    def sealed_states(self) -> dict[int, PythonState]:
        return {id(call.callee): call.state for call in self.calls if call.state}


@dataclass
class ShadowPolicy:
    """What the traces of one step have found out, for the next trace.

    A module is sealed if it runs only audited libraries' code, and a snapshot can cover all of its
    state. Its call is one entry of the log, and a shadow run compares the snapshot instead.

    Attributes:
        is_exact: Nothing may be traced in a way that would change its bits.
        varying: Whether each argument that has changed between steps is read from a tensor.
        unsealed: The ids of modules in which other code has run, and of the loss function if so.
        expects_side_effects: A shadow run has found a side effect that its trace did not.
        allows_side_effects: Otherwise, code with side effects runs eagerly.
        probed: For the batch that is being traced, and by the number of a read, the bytes of the
            values under some of the log's tensors, by those tensors' numbers.
    """

    is_exact: bool = False
    varying: dict[Variable, bool] = field(default_factory=dict)
    unsealed: set[int] = field(default_factory=set)
    expects_side_effects: bool = False
    allows_side_effects: bool = True
    probed: dict[int, dict[int, torch.Tensor]] = field(default_factory=dict)
    _states: dict[int, PythonState] = field(default_factory=dict)
    _changed_at: dict[int, int] = field(default_factory=dict)

    def sealed_state(self, module: torch.nn.Module) -> PythonState | None:
        """A current snapshot of the module, if it is sealed. Traces share it."""
        if any(id(m) in self.unsealed or not is_audited(type(m)) for m in module.modules()):
            return None
        state = self._states.get(id(module))
        if state is None or state.first_change():
            hooks = private_torch.global_module_hooks()
            state = PythonState({type(module).__name__: module, "global module hooks": hooks})
        # `functional_call` lends a module some of the trace's own tensors.
        if state.incomplete_roots or any(map(private_torch.is_fake, state.tensors())):
            return None
        self._states[id(module)] = state
        return state

    def note_changed(self, modules: Collection[int], step: int) -> bool:
        """Unseals each module whose attributes change often, and returns whether there is one.

        A shadow run then sees its numbers as arguments, and its switches as branches.
        """
        often = {m for m in modules if step - self._changed_at.get(m, -math.inf) <= _OFTEN_STEPS}
        self._changed_at |= dict.fromkeys(modules, step)
        self.unsealed |= often
        return bool(often)

    def forget_states(self) -> None:
        """The snapshots would keep a model's old tensors alive."""
        self._states.clear()


def present_modes() -> Hashable:
    """The global switches that decide which operations a call dispatches."""
    return torch.is_grad_enabled(), autocast_types(), kernel_switches()


def by_position(args: Any, kwargs: Any) -> dict[int | str, Any]:
    return {**dict(enumerate(args)), **kwargs}
