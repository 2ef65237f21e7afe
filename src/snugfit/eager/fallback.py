"""Traces as much of a step as can be traced, and leaves the rest to eager PyTorch.

Each graph break makes the module in which it arose opaque. The modules that it calls are still
traced, if they can be. If it cannot be isolated, its caller becomes opaque, then the loss function,
and in the end the whole step.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from snugfit.eager.eager_loss import EagerLoss
from snugfit.eager.guard_failures import GuardFailure, eager_failure
from snugfit.eager.inner_calls import InnerPolicy
from snugfit.eager.memory_limit import MemoryLimit
from snugfit.eager.opaque_records import OpaqueModule
from snugfit.eager.saved_tensors import Folder
from snugfit.eager.trial_limit import TrialLimit
from snugfit.eager.trial_runs import TrialRunner
from snugfit.eager.whole_step import EagerStep, as_whole
from snugfit.sizes import counted
from snugfit.tracing.dynamic_shapes import DynamicShape
from snugfit.tracing.graph_breaks import Extent, Stack, Untraceable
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

    def __init__(self, folder: Folder, policy: InnerPolicy) -> None:
        self._folder, self._policy, self.generation = folder, policy, 0
        # Modules are keyed by id, because a module may define its own equality.
        self._opaque: dict[int, _Reason] = {}
        self._modules: dict[int, torch.nn.Module] = {}
        self._whole: _Reason | None = None
        # Why the loss function runs eagerly, and what stands for it once it has been traced.
        self._loss_reason: _Reason | None = None
        self._loss: EagerLoss | None = None
        self._is_reversible, self._has_stepped = True, False
        self._reads = defaultdict[int, set[str]](set)
        self._paths: dict[int, str] = {}

    @property
    def is_whole(self) -> bool:
        return self._whole is not None

    @property
    def has_eager_loss(self) -> bool:
        """Whether the loss function runs eagerly, around modules that are planned."""
        return self._loss_reason is not None and not self._whole

    def trace(self, job: TraceRequest, state: PythonState | None, limit: MemoryLimit) -> Trace:
        """Trace the step. `state` is a current snapshot from an earlier trace, if there is one.

        Raises `Shortage` if a trial of eager code would pass the `limit`.
        """
        held = (*job.model.parameters(), *job.model.buffers())
        if lazy := any(map(torch.nn.parameter.is_lazy, held)):
            self._whole = _Reason("a lazy module has yet to make its weights", may_settle=True)
        while not self._whole:
            try:
                traced = self._attempt(job, None, state, limit)
            except Untraceable as error:
                state = None
                self.give_way(error)
                continue
            if not self._loss_reason or any(part.calls for part in _parts_of(traced)):
                return traced.with_notes(*self._notes(traced))
            self._whole, self.generation = self._loss_reason, self.generation + 1
        trial_limit = TrialLimit(limit)
        traced = as_whole(job, self._is_reversible and not lazy, self._folder, trial_limit)
        trial_limit.raise_if_short(traced)
        return traced.with_notes(*self._notes(traced))

    def trace_varying(
        self,
        job: TraceRequest,
        varying: DynamicShape,
        state: PythonState | None,
        limit: MemoryLimit,
    ) -> Trace:
        """Trace with dynamic shapes. A graph break raises `Untraceable` and changes nothing."""
        while True:
            try:
                traced = self._attempt(job, varying, state, limit)
                return traced.with_notes(*self._notes(traced))
            except Untraceable as error:
                if error.extent is not Extent.NOTHING:
                    raise

    def _attempt(
        self,
        job: TraceRequest,
        varying: DynamicShape | None,
        state: PythonState | None,
        limit: MemoryLimit,
    ) -> Trace:
        if self._loss_reason:
            self._loss = self._loss or EagerLoss(job)
            self._modules[id(self._loss)], job = self._loss, self._loss.in_place_of(job)
        trials = TrialRunner(
            self._modules, self._reads, self._folder, self._policy, TrialLimit(limit)
        )
        try:
            before = state if state and not self._modules else snapshot(job)
            self._paths = before.modules
            traced = trace(job, varying=varying, state=before, aid=trials)
            traced = self._with_outside_state(job, traced, trials)
            trials.limit.raise_if_short(traced)
            return traced
        finally:
            if self._loss:
                self._loss.bypass.clear()

    def give_way(self, error: Untraceable | GuardFailure) -> None:
        if isinstance(error, GuardFailure):
            error = error.as_untraceable()
        self.generation += 1
        self._reads.clear()
        self._is_reversible &= error.is_reversible
        if error.extent is Extent.NOTHING:
            return
        at = f" at {Path(error.line).name}" if error.line else ""
        found = [(self._culprit(s, error.extent), s, cause) for s, cause in error.causes.items()]
        for module, stack, cause in {id(culprit[0]): culprit for culprit in found}.values():
            # The first cause is the one that the user can do something about.
            first = self._reason_for(stack[-1] if stack else self._loss)
            may_settle = error.may_settle or bool(first and first.may_settle)
            may_settle &= not self._has_stepped
            text = f"{first.text}, and {cause}" if first and cause not in first.text else cause + at
            reason = _Reason(text, may_settle)
            if module is not None:
                modules = {id(member): member for member in self._with_siblings(module, stack)}
                self._modules |= modules
                self._opaque |= dict.fromkeys(modules, reason)
                self._policy.unplanned.update(modules if error.extent is Extent.ALL_INSIDE else ())
            elif self._loss_reason or not (self._is_reversible and self._policy.is_on):
                self._whole = reason
            else:
                self._loss_reason = reason

    def _reason_for(self, module: torch.nn.Module | None) -> _Reason | None:
        return self._loss_reason if module is self._loss else self._opaque.get(id(module))

    def after_step(self) -> None:
        """After the first step, retry the parts that may only have been setting themselves up."""
        if self._has_stepped:
            return
        self._has_stepped = True
        for key in [key for key, reason in self._opaque.items() if reason.may_settle]:
            del self._opaque[key], self._modules[key]
            self._policy.unplanned.discard(key)
            self.generation += 1
        if self._loss_reason and self._loss_reason.may_settle:
            self._modules.pop(id(self._loss), None)
            self._loss_reason = self._loss = None
            self.generation += 1
        if self._whole and self._whole.may_settle:
            self._whole = None
            self.generation += 1

    def _culprit(self, stack: Stack, extent: Extent) -> torch.nn.Module | None:
        """The innermost traced module that lasts from step to step, unless `extent` names one."""
        if extent is Extent.ALL_INSIDE and id(stack[-1]) not in self._policy.unplanned:
            return None if stack[-1] is self._loss else stack[-1]
        lasting = (module for module in reversed(stack) if id(module) in self._paths)
        return next((module for module in lasting if id(module) not in self._modules), None)

    def _with_siblings(self, module: torch.nn.Module, stack: Stack) -> list[torch.nn.Module]:
        """The module, and all of its kind once two have failed, to save a failed trace for each."""
        family = self._family(module)
        others = (other for other in self._modules.values() if other is not module)
        if not any(self._family(other) == family for other in others):
            return [module]
        return [module, *(other for other in stack[0].modules() if self._family(other) == family)]

    def _family(self, module: torch.nn.Module) -> tuple[type, str]:
        return type(module), _pattern(self._paths.get(id(module), ""))

    def _with_outside_state(self, job: TraceRequest, traced: Trace, trials: TrialRunner) -> Trace:
        """The trace, with a snapshot of only the state that traced code can reach.

        That leaves out sealed modules, which have their own, unless eager code might change them.
        """
        if not self._modules:
            sealed = traced.calls.sealed_states().keys() if traced.calls else None
            return replace(traced, state=snapshot(job, left_out=sealed)) if sealed else traced
        inside = (inner for module in self._modules.values() for inner in module.modules())
        outside = snapshot(job, {id(module): self._reads[id(module)] for module in inside})
        used = set(_parts_of(traced))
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
        parts = _parts_of(traced)
        if self.has_eager_loss and (reason := self._loss_reason):
            when = " in the first step" if reason.may_settle else ""
            yield f"The loss function runs eagerly{when}, because {reason.text}."
        outermost = (part.request.stack[-1] for part in parts)
        inside = (inner for module in outermost for inner in module.modules())
        for module in (module for module in inside if id(module) in self._opaque):
            path = self._paths[id(module)].removeprefix("model.")
            groups[self._opaque[id(module)], type(module).__name__, _pattern(path)][path] = None
        texts = [reason.text for reason, _, _ in groups]
        for (reason, kind, pattern), paths in groups.items():
            if any(text.startswith(f"{reason.text}, and ") for text in texts):
                # Its caller's note tells of it.
                continue
            subject = f"{next(iter(paths))} ({kind}) runs"
            if len(paths) > 1:
                subject = f"{pattern} ({counted(len(paths), 'module')} of {kind}) run"
            when = " in the first step" if reason.may_settle else ""
            yield f"{subject} eagerly{when}, because {reason.text}."
        if count := sum(len(part.calls) for part in parts):
            yield f"Eager code makes {counted(count, 'call')} of modules that are planned."
        if parts or self._whole:
            yield (
                "Eager memory was measured in one trial. A later batch on which that code needs "
                "more may be refused."
            )

    def persistent_notes(self, traced: Trace) -> list[str]:
        """The notes on what runs eagerly, unless all of it does so only in the first step."""
        reasons = [self._whole] if self._whole else [*self._opaque.values(), self._loss_reason]
        return [] if all(r.may_settle for r in reasons if r) else list(self._notes(traced))


def _parts_of(traced: Trace) -> list[OpaqueModule]:
    return [held for held in traced.slots if isinstance(held, OpaqueModule)]


def _pattern(path: str) -> str:
    return re.sub(r"(?<![^.])\d+\b", "*", path)
