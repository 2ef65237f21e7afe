"""Traces as much of a step as can be traced, and leaves the rest to eager PyTorch.

Each graph break makes the module in which it arose opaque. If that module is opaque already, its
caller becomes opaque, and in the end the whole step. So there are at most as many tries as modules.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.memory_limit import MemoryLimit
from snugfit.eager.opaque_modules import OpaqueModule
from snugfit.eager.saved_tensors import Folder
from snugfit.eager.trial_runs import TrialRunner
from snugfit.eager.whole_step import EagerStep, as_whole
from snugfit.sizes import counted
from snugfit.tracing.dynamic_shapes import DynamicShape
from snugfit.tracing.graph_breaks import Stack, Untraceable
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.tracer import Trace, TraceRequest, snapshot, trace


@dataclass(frozen=True)
class _Reason:
    """Why a part runs eagerly. A reason that `may_settle` is forgotten after the first step."""

    text: str
    may_settle: bool = False


class Fallback:
    """Remembers which parts of one model's step run eagerly, and why.

    `generation` rises whenever that changes, and earlier traces are then out of date.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder, self.generation = folder, 0
        # Modules are keyed by id, because a module may define its own equality.
        self._opaque: dict[int, _Reason] = {}
        self._modules: dict[int, torch.nn.Module] = {}
        self._whole: _Reason | None = None
        self._is_reversible, self._has_stepped = True, False
        self._reads = defaultdict[int, set[str]](set)
        self._paths: dict[int, str] = {}

    @property
    def is_whole(self) -> bool:
        return self._whole is not None

    def trace(
        self, job: TraceRequest, state: PythonState | None = None, limit: MemoryLimit | None = None
    ) -> Trace:
        """Trace the step. `state` is a current snapshot from an earlier trace, if there is one.

        A trial of eager code raises `Shortage` rather than pass the `limit`.
        """
        held = (*job.model.parameters(), *job.model.buffers())
        if lazy := any(map(torch.nn.parameter.is_lazy, held)):
            self._whole = _Reason("a lazy module has yet to make its weights", may_settle=True)
        trials = TrialRunner(self._modules, self._reads, self._folder, limit)
        while not self._whole:
            try:
                before = state if state and not self._opaque else snapshot(job)
                self._paths, state = before.modules, None
                traced = self._with_outside_state(job, trace(job, state=before, aid=trials), trials)
            except Untraceable as error:
                self.give_way(error)
            else:
                return traced.with_notes(*self._notes(traced))
        traced = as_whole(job, self._is_reversible and not lazy, self._folder, limit)
        return traced.with_notes(*self._notes(traced))

    def trace_varying(
        self, job: TraceRequest, varying: DynamicShape, state: PythonState | None
    ) -> Trace:
        """Trace with dynamic shapes. A graph break raises `Untraceable` and changes nothing."""
        if self._opaque:
            raise Untraceable("a part of the step runs eagerly")
        trials = TrialRunner(self._modules, self._reads, self._folder)
        traced = trace(job, varying=varying, state=state, aid=trials)
        return self._with_outside_state(job, traced, trials)

    def give_way(self, error: Untraceable | GuardFailure) -> None:
        if isinstance(error, GuardFailure):
            error = error.as_untraceable()
        self.generation += 1
        self._reads.clear()
        self._is_reversible &= error.is_reversible
        at = f" at {Path(error.line).name}" if error.line else ""
        found = [(self._culprit(stack), stack, cause) for stack, cause in error.causes.items()]
        for module, stack, cause in {id(culprit[0]): culprit for culprit in found}.values():
            inner = next((self._opaque[id(m)] for m in stack if id(m) in self._opaque), None)
            may_settle = error.may_settle or bool(inner and inner.may_settle)
            may_settle &= not self._has_stepped
            # The first cause is the one that the user can do something about.
            reason = _Reason(f"{inner.text}, and {cause}" if inner else cause + at, may_settle)
            if module is None:
                self._whole = reason
            else:
                modules = {id(member): member for member in self._with_siblings(module, stack)}
                self._modules |= modules
                self._opaque |= dict.fromkeys(modules, reason)

    def after_step(self) -> None:
        """After the first step, retry the parts that may only have been setting themselves up."""
        if self._has_stepped:
            return
        self._has_stepped = True
        for key in [key for key, reason in self._opaque.items() if reason.may_settle]:
            del self._opaque[key], self._modules[key]
            self.generation += 1
        if self._whole and self._whole.may_settle:
            self._whole = None
            self.generation += 1

    def _culprit(self, stack: Stack) -> torch.nn.Module | None:
        """The innermost traced module that lasts from step to step."""
        opaque = (depth for depth, module in enumerate(stack) if id(module) in self._opaque)
        traced = stack[: next(opaque, None)]
        return next((module for module in reversed(traced) if id(module) in self._paths), None)

    def _with_siblings(self, module: torch.nn.Module, stack: Stack) -> list[torch.nn.Module]:
        """The module, and all of its kind once two have failed, to save a failed trace for each."""
        family = self._family(module)
        if not any(self._family(other) == family for other in self._modules.values()):
            return [module]
        return [module, *(other for other in stack[0].modules() if self._family(other) == family)]

    def _family(self, module: torch.nn.Module) -> tuple[type, str]:
        return type(module), _pattern(self._paths.get(id(module), ""))

    def _with_outside_state(self, job: TraceRequest, traced: Trace, trials: TrialRunner) -> Trace:
        """The trace, with a snapshot of only the state that traced code can reach.

        That leaves out sealed modules, which have their own, unless eager code might change them.
        """
        if not self._opaque:
            sealed = traced.calls.sealed_states().keys() if traced.calls else None
            return replace(traced, state=snapshot(job, left_out=sealed)) if sealed else traced
        inside = (inner for module in self._modules.values() for inner in module.modules())
        outside = snapshot(job, {id(module): self._reads[id(module)] for module in inside})
        used = {held for held in traced.slots if isinstance(held, OpaqueModule)}
        causes = {
            stack: eager_failure(stack, f"changes {path}, which is used outside it").cause
            for trial in trials.done
            for stack in [trial.part.request.stack]
            for key, path in trial.changes.items()
            if trial.part in used and outside.covers(key)
        }
        if causes:
            raise Untraceable("", causes=causes)
        return replace(traced, state=outside)

    def _notes(self, traced: Trace) -> Iterator[str]:
        if self._whole:
            (whole,) = (held for held in traced.slots if isinstance(held, EagerStep))
            step = "first step" if self._whole.may_settle else "step"
            yield f"The whole {step} runs eagerly, because {self._whole.text}."
            if not whole.is_measured:
                yield "It cannot be tried beforehand, so it is refused only if memory runs out."
                return
        groups: dict[tuple[_Reason, str, str], dict[str, None]] = defaultdict(dict)
        called = (held.request.stack[-1] for held in traced.slots if isinstance(held, OpaqueModule))
        for module in called:
            path = self._paths[id(module)].removeprefix("model.")
            groups[self._opaque[id(module)], type(module).__name__, _pattern(path)][path] = None
        for (reason, kind, pattern), paths in groups.items():
            subject = f"{next(iter(paths))} ({kind}) runs"
            if len(paths) > 1:
                subject = f"{pattern} ({counted(len(paths), 'module')} of {kind}) run"
            when = " in the first step" if reason.may_settle else ""
            yield f"{subject} eagerly{when}, because {reason.text}."
        if groups or self._whole:
            yield (
                "Eager memory was measured in one trial. A later batch on which that code needs "
                "more may be refused."
            )

    def persistent_notes(self, traced: Trace) -> list[str]:
        """The notes on what runs eagerly, unless all of it does so only in the first step."""
        reasons = [self._whole] if self._whole else self._opaque.values()
        return [] if all(reason.may_settle for reason in reasons) else list(self._notes(traced))


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+\b", "*", path)
