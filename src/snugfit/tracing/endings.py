"""What becomes of the gradients: one trace can end in accumulation or in an update."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import torch

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation, Phase
from snugfit.graph.step_graph import GraphBuilder
from snugfit.graph.template import Template
from snugfit.graph.values import Role, Value, View
from snugfit.tracing.tracer import Trace


def with_accumulation(trace: Trace) -> Template:
    """Each gradient is added to its parameter's `.grad`."""
    builder = GraphBuilder(trace.template.graph)
    builder.add(*trace.template.graph.operations)
    for index, found in enumerate(trace.gradients):
        source = _owner(builder, found.weight)
        args = (index, found.gradient, trace.token)
        builder.add(Operation(ops.ACCUMULATE, args, source=source, phase=Phase.UPDATE, effect=True))
    return replace(trace.template, graph=builder.build())


def with_update(trace: Trace, state_bytes: Callable[[torch.Tensor], int], clip: bool) -> Template:
    """Each gradient updates its parameter, after clipping by the norm of all if `clip`."""
    builder = GraphBuilder(trace.template.graph)
    builder.add(*trace.template.graph.operations)
    gradients = _own_gradients(trace, builder)
    factor = None
    if clip and gradients:
        dtypes = {view.dtype for view in gradients}
        dtype = (
            dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
        )
        factor = builder.tensor({"complex64": "float32"}.get(dtype, dtype), ())
        args = (tuple(gradients), trace.token)
        builder.add(Operation(ops.CLIP_FACTOR, args, (factor,), phase=Phase.UPDATE, effect=True))
    # Parameters can share a storage, and then each update sees the version left by the last.
    latest: dict[int, int] = {}
    for index, (found, gradient) in enumerate(zip(trace.gradients, gradients, strict=True)):
        old = latest.get(found.weight.value, found.weight.value)
        latest[found.weight.value] = new = builder.next_version(old)
        nbytes, slot = state_bytes(found.parameter), len(trace.slots) + index
        state = builder.add_value(Value(nbytes, Role.OPTIMIZER_STATE, slot=slot))
        weight, moments = found.weight.on(old), View.contiguous(state, "uint8", (nbytes,))
        builder.add(
            Operation(
                ops.UPDATE,
                (index, weight, moments, gradient, trace.token, factor),
                overwrites=((old, new), (state, builder.next_version(state))),
                source=_owner(builder, weight),
                phase=Phase.UPDATE,
                effect=True,
            )
        )
    return replace(trace.template, graph=builder.build())


def _owner(builder: GraphBuilder, weight: View) -> str:
    return builder.values[weight.value].name.rpartition(".")[0]


def _own_gradients(trace: Trace, builder: GraphBuilder) -> list[View]:
    """Gradients laid out like their weights, which nothing else reads, so they can be scaled."""
    readers = trace.template.graph.readers()
    sharers = Counter(found.gradient.value for found in trace.gradients)
    owned = []
    for found in trace.gradients:
        gradient = found.gradient
        strides = torch.empty_like(found.parameter, device="meta").stride()
        wanted = View(gradient.value, gradient.dtype, gradient.shape, strides)
        if (
            gradient.layout != wanted.layout
            or gradient.value in readers
            or sharers[gradient.value] > 1
            or not builder.values[gradient.value].temporary
        ):
            wanted = builder.tensor_like(wanted)
            source = _owner(builder, found.weight)
            builder.add(
                Operation(ops.COPY, (gradient,), (wanted,), source=source, phase=Phase.UPDATE)
            )
        owned.append(wanted)
    return owned
