"""Runs the first part of a step within its budget, to give a trace the values that it reads."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from snugfit.compiler.context import StepContext, make_context
from snugfit.compiler.pipeline import CompileRequest, compile_step
from snugfit.errors import BudgetError
from snugfit.runtime.snapshot import Snapshot
from snugfit.tracing.model_call import NO_AUTOCAST, autocasting
from snugfit.tracing.tracer import Trace


def results_of(
    trace: Trace, inputs: Sequence[torch.Tensor], context: StepContext
) -> list[torch.Tensor] | None:
    """Changes no tensor or generator. Returns None if even this part does not fit.

    The whole step is then refused, with a budget that works for all of it.
    """
    forward = make_context(context.device, replace(context.options, forward_only=True))
    try:
        compiled = compile_step(CompileRequest(trace, False, {}), forward)
    except BudgetError:
        return None
    changed = trace.symbolic.graph.changed_slots()
    written = [inputs[slot] if slot < len(inputs) else trace.slots[slot] for slot in changed]
    compiled.settle()
    snapshot = Snapshot(written, [*context.device.generators, *trace.generators])
    forward.meter.start(compiled.plan.peak_bytes)
    try:
        with torch.no_grad(), autocasting(NO_AUTOCAST):
            (results,) = compiled.run(None, inputs, {}, 1.0, None)
    finally:
        snapshot.restore()
        forward.release()
    return list(results)
