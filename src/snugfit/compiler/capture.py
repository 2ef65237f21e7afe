"""The graph of a step, as `TrainStep` would plan it."""

import math
import sys
from typing import Any

import torch

from snugfit import private_torch
from snugfit.argument_checks import require_module, require_optimizer
from snugfit.devices.registry import device_of
from snugfit.distributed.sharding import ParameterShards
from snugfit.eager.fallback import Fallback
from snugfit.eager.inner_calls import InnerPolicy
from snugfit.eager.memory_limit import MemoryLimit
from snugfit.eager.runner import whole_of
from snugfit.errors import UsageError
from snugfit.graph.step_graph import Graph
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.runtime.optimizers.updater import Updater, parameters_of
from snugfit.tracing.gradient_sinks import with_accumulation, with_sending, with_update
from snugfit.tracing.model_call import LossFunction, default_loss
from snugfit.tracing.pytree import moved_to
from snugfit.tracing.shadow.call_log import ShadowPolicy
from snugfit.tracing.tracer import Trace, TraceRequest


def capture(
    model: torch.nn.Module,
    batch: Any,
    loss_fn: LossFunction | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    clip_norm: float | None = None,
) -> Graph:
    """Capture forward, loss, backward, clipping and update as one graph. Nothing is changed.

    What cannot be traced is an opaque operation, and the graph's `notes` say what and why.

    Example:
        graph = snugfit.capture(model, batch, optimizer=optimizer, clip_norm=1.0)
        print({operation.source for operation in graph.operations})
    """
    check_arguments(model, optimizer, loss_fn, clip_norm)
    trained = parameters_of(optimizer) if optimizer else None
    batch = moved_to(device_of(model).place, batch)
    request = TraceRequest(model, batch, loss_fn or default_loss, trained, fuse=True)
    fallback = Fallback(lambda: None, InnerPolicy(ShadowPolicy()))
    traced = fallback.trace(request, None, MemoryLimit(request.device, sys.maxsize))
    updater = Updater(optimizer) if optimizer else None
    return with_gradient_sinks(traced, updater, can_update(traced, updater), clip_norm).graph


def can_update(traced: Trace, updater: Updater | None) -> bool:
    """The graph cannot update if autograd fills `.grad`, or a hook might look at other weights."""
    if updater is None or updater.obstacle or whole_of(traced):
        return False
    return not any(private_torch.gradient_hooks(found.parameter) for found in traced.gradients)


def with_gradient_sinks(
    traced: Trace,
    updater: Updater | None,
    updating: bool,
    clip_norm: float | None,
    shards: ParameterShards | None = None,
) -> SymbolicGraph:
    """With `updating` the graph updates the weights, or sends their gradients to the workers who
    have `shards` in them. Without, it adds to their `.grad`.
    """
    if updater is None:
        return with_accumulation(traced)
    if not updating:
        return with_accumulation(traced, updater.state_bytes)
    if shards:
        return with_sending(traced, updater.state_bytes, shards.owns, shards.order)
    return with_update(traced, updater.state_bytes, clip_norm is not None)


def check_arguments(model: object, optimizer: object, loss_fn: object, clip_norm: object) -> None:
    require_module(model)
    if optimizer is not None:
        require_optimizer(optimizer)
    if loss_fn is not None and not callable(loss_fn):
        raise UsageError("loss_fn must be a function of (model, batch) that returns the loss.")
    if clip_norm is None:
        return
    if not isinstance(clip_norm, int | float) or not 0 < clip_norm <= math.inf:
        raise UsageError(f"clip_norm must be above zero, not {clip_norm!r}. None turns it off.")
    if optimizer is None:
        raise UsageError(
            "clip_norm needs an optimizer, for clipping is part of the update. With none, call "
            "torch.nn.utils.clip_grad_norm_ before your own."
        )
