"""Checks by a shadow run that a trace still holds, and decides what to do when it does not."""

from collections.abc import Sequence
from typing import Any

from snugfit.compiler import probing
from snugfit.compiler.context import StepContext
from snugfit.compiler.trace_cache import BRANCHES_KEPT, TraceCache
from snugfit.compiler.trace_entries import Found, TraceEntry
from snugfit.eager.guard_failures import GuardFailure
from snugfit.kernels.calls import Mispredicted
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.python_state import PythonState
from snugfit.tracing.pytree import flatten
from snugfit.tracing.shadow.call_log import CallLog
from snugfit.tracing.shadow.shadow_run import Difference, Divergence, ShadowRun
from snugfit.tracing.tracer import Unfinished

_MOST_PROBES = 4
# Code with side effects runs eagerly once it has needed this many new traces, and one more for each
# so many steps.
_RETRACES_BEFORE_EAGER, _STEPS_PER_RETRACE = 3, 25


class TraceChecker:
    def __init__(self, traces: TraceCache, context: StepContext) -> None:
        self._traces, self._context, self._retraces = traces, context, 0
        self._sealed: tuple[set[int], PythonState] | None = None
        # The path of what had changed in Python's state before the last shadow run.
        self._changed: str | None = None
        # Why the last trace did not hold, and whether its code could run eagerly instead.
        self._failure: tuple[str, bool] | None = None

    def shadow_run(
        self, found: Found, batch: Any, is_run: bool, is_whole: bool
    ) -> ShadowRun | None:
        """Raises `Divergence` if the trace does not hold.

        If the step `is_run`, the caller must finish the result or undo it. A shadow run that reads
        values has not begun, and may yet diverge.
        """
        trace, (failure, self._failure) = found.entry.trace, (self._failure, None)
        if failure and found.is_new:
            self._count_retrace(*failure)
        if (log := trace.calls) is None:
            return None
        if found.is_new and not (is_run and (log.has_side_effects or log.has_reads)):
            # Tracing has run the code.
            return None
        try:
            self._changed = trace.state.refresh()
        except Untraceable as error:
            self._traces.fallback.give_way(error)
            raise Divergence(Difference.STATE, error.cause) from None
        structure, device = flatten(batch, "batch")[1], self._context.device
        is_alone = is_whole and log.allows_side_effects
        shadow = ShadowRun(
            trace,
            self._sealed_state(log),
            self._traces.job,
            device,
            structure,
            found.sizes,
            is_alone,
        )
        if log.has_reads and is_run:
            return shadow
        try:
            shadow.run()
        except BaseException:
            shadow.abandon() if is_run and shadow.has_raised else shadow.undo()
            raise
        if is_run:
            return shadow
        shadow.undo()
        return None

    def _sealed_state(self, log: CallLog) -> PythonState:
        """The code may change a sealed module too, as `model.eval()` does."""
        modules = {id(call.callee): call.callee for call in log.calls if call.state}
        if self._sealed is None or self._sealed[0] != modules.keys():
            self._sealed = set(modules), PythonState({"a module": tuple(modules.values())})
        self._sealed[1].refresh()
        return self._sealed[1]

    def follow(self, divergence: Divergence, failed: Sequence[TraceEntry]) -> None:
        """Makes the next try allow for what was found in the last of the `failed` traces."""
        traces, entry, difference = self._traces, failed[-1], divergence.difference
        assert entry.trace.calls is not None
        self._sealed = None
        traces.policy.varying |= dict.fromkeys(divergence.variables, True)
        traces.policy.expects_side_effects |= difference is Difference.SIDE_EFFECT
        if difference is Difference.STORED_TENSOR and entry.steps <= 1:
            # A cache may be filled only once.
            cause = "it stores a tensor where snugfit cannot see it"
            traces.fallback.give_way(Untraceable(cause, may_settle=True))
        is_unsealed = traces.policy.note_changed(divergence.modules, traces.steps)
        if difference is not Difference.VALUES and not is_unsealed:
            has_effects = entry.trace.calls.has_side_effects or entry.trace.calls.has_reads
            if difference is not Difference.STATE:
                self._failure = self._changed or divergence.subject, has_effects
            elif not traces.trains_other_weights():
                self._failure = divergence.subject, False
        # The code may take the old branch again.
        is_branch = difference is Difference.CALLS and entry.uses_weights_of(traces.job.model)
        dropped = failed[BRANCHES_KEPT - 1 :]
        traces.revise(
            [e for e in traces.entries if is_branch and e.trace.calls and e not in dropped]
        )

    def probe(self, unfinished: Unfinished) -> None:
        """Finds the values that a trace has stopped for, or else has such code run eagerly."""
        policy = self._traces.policy
        if unfinished.read in policy.probed or len(policy.probed) >= _MOST_PROBES:
            policy.allows_side_effects = False
            return
        try:
            results = probing.results_of(unfinished.trace, unfinished.inputs, self._context)
        except (GuardFailure, Mispredicted) as failure:
            self._traces.give_way(failure, ())
            return
        policy.probed[unfinished.read] = dict(zip(unfinished.numbers, results or (), strict=False))

    def _count_retrace(self, subject: str, may_run_eagerly: bool) -> None:
        if not may_run_eagerly:
            self._traces.count_retrace(subject)
            return
        self._retraces += 1
        most = _RETRACES_BEFORE_EAGER + self._traces.steps // _STEPS_PER_RETRACE
        self._traces.policy.allows_side_effects &= self._retraces < most
