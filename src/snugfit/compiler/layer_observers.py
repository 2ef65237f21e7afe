"""Traces a step with its layers' outputs marked, for a monitor and for the cache of a prefix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.compiler.context import StepContext
from snugfit.eager.runner import whole_of
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role
from snugfit.planner.passes.frozen_prefix import find_prefix, with_cache
from snugfit.runtime.prefix_cache import PrefixCache
from snugfit.tracing.pytree import flatten
from snugfit.tracing.tracer import Observers, Trace
from snugfit.transfer.layers import find_layers


def observers_for(model: torch.nn.Module, context: StepContext) -> Observers:
    """A layer with no observer is marked only as a place where a prefix may end."""
    found: dict[torch.nn.Module, Callable[[torch.Tensor], None] | None] = {}
    if context.options.cache_prefix:
        found |= {layer.module: None for layer in find_layers(model)}
    if collector := context.collector:
        found |= {
            layer.module: partial(collector.see_output, layer.name)
            for layer in collector.layers
            if layer.module is not context.options.unobserved
        }
    return found


def with_cached_prefix(trace: Trace, batch: Any, context: StepContext) -> Trace:
    if not context.options.cache_prefix or whole_of(trace):
        return trace
    graph, slots = trace.symbolic.graph, trace.slots
    if prefix := find_prefix(graph):
        rows, tensors = prefix.output.shape[0], list(flatten(batch, "batch")[0].values())
        sources = [graph.values[value] for value in prefix.sources]
        inputs = {
            value.slot: tensors[value.slot].shape[:1] == (rows,)
            for value in sources
            if value.role is Role.INPUT
        }
        if any(inputs.values()):
            frozen = [tensor for tensor in trace.tensors if not tensor.requires_grad]
            moving = {id(slots[slot]) for slot in graph.changed_slots()}
            weights = [tensor for tensor in frozen if id(tensor) not in moving]
            folder = partial(getattr, context.pager, "folder")
            cache = PrefixCache(prefix.layer, rows, inputs, weights, folder)
            graph, slots = with_cache(graph, prefix, Handle(len(slots))), (*slots, cache)
    symbolic = replace(trace.symbolic, graph=_without_idle_marks(graph, slots))
    return replace(trace, symbolic=symbolic, slots=slots)


def _without_idle_marks(graph: Graph, slots: tuple[Any, ...]) -> Graph:
    kept = (op for op in graph.operations if op.name != ops.OBSERVE or slots[op.args[0].slot])
    return replace(graph, operations=tuple(kept))
