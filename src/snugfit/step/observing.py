"""Traces a step with its layers' outputs marked, for a monitor and for the cache of a prefix."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit.eager.stage import whole_of
from snugfit.graph import operations as ops
from snugfit.graph.operations import Handle
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role
from snugfit.planner.prefixes import find_prefix, with_cache
from snugfit.runtime.prefix_cache import PrefixCache
from snugfit.step.setting import Setting
from snugfit.tracing.nests import flatten
from snugfit.tracing.tracer import Observers, Trace
from snugfit.transfer.layers import find_layers


def observers_for(model: torch.nn.Module, setting: Setting) -> Observers:
    """A layer with no observer is marked only as a place where a prefix may end."""
    found: dict[torch.nn.Module, Callable[[torch.Tensor], None] | None] = {}
    if setting.cache_prefix:
        found |= {layer.module: None for layer in find_layers(model)}
    if watch := setting.watch:
        found |= {layer.module: partial(watch.see_output, layer.name) for layer in watch.layers}
    return found


def with_cached_prefix(trace: Trace, batch: Any, setting: Setting) -> Trace:
    if not setting.cache_prefix or whole_of(trace):
        return trace
    graph, slots = trace.template.graph, trace.slots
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
            folder = partial(getattr, setting.pager, "folder")
            cache = PrefixCache(prefix.layer, rows, inputs, weights, folder)
            graph, slots = with_cache(graph, prefix, Handle(len(slots))), (*slots, cache)
    template = replace(trace.template, graph=_without_idle_marks(graph, slots))
    return replace(trace, template=template, slots=slots)


def _without_idle_marks(graph: Graph, slots: tuple[Any, ...]) -> Graph:
    kept = (op for op in graph.operations if op.name != ops.OBSERVE or slots[op.args[0].slot])
    return replace(graph, operations=tuple(kept))
