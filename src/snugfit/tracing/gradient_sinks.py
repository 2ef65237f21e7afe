"""Ends a trace with what consumes its gradients: accumulation, an update, or sending them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation, Phase
from snugfit.graph.step_graph import GraphBuilder
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.values import Role, Value, View
from snugfit.tracing.tracer import Trace

_REAL_TYPES = {"complex64": "float32", "complex128": "float64"}


def state_slot(trace: Trace, index: int) -> int:
    """The slot of the optimizer state for the trace's gradient number `index`."""
    return len(trace.slots) + 2 * index


def gradient_slot(trace: Trace, index: int) -> int:
    return state_slot(trace, index) + 1


def with_accumulation(
    trace: Trace, state_bytes: Callable[[torch.Tensor], int] = lambda _: 0
) -> SymbolicGraph:
    """Add each gradient to its parameter's `.grad`. The optimizer state only takes room."""
    builder = GraphBuilder(trace.symbolic.graph)
    builder.add(*trace.symbolic.graph.operations)
    for index, found in enumerate(trace.gradients):
        _persistent(
            builder, state_bytes(found.parameter), Role.OPTIMIZER_STATE, state_slot(trace, index)
        )
        total = _persistent(
            builder, found.parameter.nbytes, Role.GRADIENT, gradient_slot(trace, index)
        )
        if found.gradient is not None:
            args = (index, total, found.gradient, trace.token)
            builder.add(_onto_total(builder, ops.ACCUMULATE, args, found.weight))
    return replace(trace.symbolic, graph=builder.build())


def with_update(
    trace: Trace, state_bytes: Callable[[torch.Tensor], int], clip: bool
) -> SymbolicGraph:
    """Update each parameter from its gradient, after clipping by the total norm if `clip`."""
    builder = GraphBuilder(trace.symbolic.graph)
    builder.add(*trace.symbolic.graph.operations)
    gradients = _own_gradients(trace, builder)
    factor = _clip_factor(builder, gradients, trace.token) if clip and gradients else None
    # Parameters can share a storage, and then each update sees the version left by the last.
    latest: dict[int, int] = {}
    for index, (found, gradient) in enumerate(zip(trace.gradients, gradients, strict=True)):
        old = latest.get(found.weight.value, found.weight.value)
        latest[found.weight.value] = new = builder.next_version(old)
        weight, nbytes = found.weight.on(old), state_bytes(found.parameter)
        state = _persistent(builder, nbytes, Role.OPTIMIZER_STATE, state_slot(trace, index))
        builder.add(
            Operation(
                ops.UPDATE,
                (index, weight, state, gradient, trace.token, factor),
                overwrites=((old, new), (state.value, builder.next_version(state.value))),
                source=_owner(builder, weight),
                phase=Phase.UPDATE,
                effect=True,
            )
        )
    return replace(trace.symbolic, graph=builder.build())


def with_sending(
    trace: Trace,
    state_bytes: Callable[[torch.Tensor], int],
    owns: Callable[[torch.Tensor], bool],
    order: Mapping[torch.Tensor, int],
) -> SymbolicGraph:
    """Send each gradient, in `order`, to the worker that owns it. Only that worker keeps it."""
    builder = GraphBuilder(trace.symbolic.graph)
    builder.add(*trace.symbolic.graph.operations)
    gradients = _own_gradients(trace, builder)
    for index, found in sorted(enumerate(trace.gradients), key=lambda p: order[p[1].parameter]):
        parameter = found.parameter
        _persistent(builder, state_bytes(parameter), Role.OPTIMIZER_STATE, state_slot(trace, index))
        nbytes = parameter.nbytes if owns(parameter) else 0
        total = _persistent(builder, nbytes, Role.GRADIENT, gradient_slot(trace, index))
        args = (index, total, gradients[index], trace.token)
        builder.add(_onto_total(builder, ops.SEND, args, found.weight))
    return replace(trace.symbolic, graph=builder.build())


def _onto_total(builder: GraphBuilder, name: str, args: tuple[Any, ...], weight: View) -> Operation:
    pair = (args[1].value, builder.next_version(args[1].value))
    source = _owner(builder, weight)
    return Operation(name, args, overwrites=(pair,), source=source, phase=Phase.UPDATE, effect=True)


def _persistent(builder: GraphBuilder, nbytes: int, role: Role, slot: int) -> View:
    value = builder.add_value(Value(nbytes, role, builder.tier, slot))
    return View.contiguous(value, "uint8", (nbytes,))


def _clip_factor(builder: GraphBuilder, gradients: list[View], token: View | None) -> View:
    """Take each norm as soon as its gradient is made, so that the gradient may wait in a file."""
    norms = {g.value: builder.tensor(_REAL_TYPES.get(g.dtype, g.dtype), ()) for g in gradients}
    by_value = {gradient.value: gradient for gradient in gradients}
    operations, builder.operations = builder.operations, []
    for operation in operations:
        builder.add(operation)
        for value in filter(norms.__contains__, operation.writes):
            args = (by_value[value], 2.0)
            builder.add(operation.beside("aten.linalg_vector_norm.default", args, norms[value]))
    dtypes = {view.dtype for view in norms.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else "float64" if "float64" in dtypes else "float32"
    factor, listed = builder.tensor(dtype, ()), (tuple(norms.values()), token)
    builder.add(Operation(ops.CLIP_FACTOR, listed, (factor,), phase=Phase.UPDATE, effect=True))
    return factor


def _owner(builder: GraphBuilder, weight: View) -> str:
    return builder.values[weight.value].name.rpartition(".")[0]


def _own_gradients(trace: Trace, builder: GraphBuilder) -> list[View]:
    """Gradients laid out like their weights, which nothing else reads, so they can be scaled."""
    readers = trace.symbolic.graph.readers()
    sharers = Counter(found.gradient.value for found in trace.gradients if found.gradient)
    owned = []
    for found in trace.gradients:
        gradient = found.gradient
        assert gradient is not None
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
