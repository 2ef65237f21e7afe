"""How much a batch weighs beside other workers' batches: what its loss is the mean over."""

import warnings
from typing import Any

import torch

from snugfit.devices.interface import Device
from snugfit.eager.graph_slice import GraphSlice
from snugfit.errors import SnugfitWarning
from snugfit.graph import operations as ops
from snugfit.graph.step_graph import GraphBuilder
from snugfit.planner.passes.row_wise_ops import MEAN
from snugfit.tracing.pytree import batch_tensors
from snugfit.tracing.tracer import Trace

_USUALLY_IGNORED = -100
_LIKELIHOODS = ("nll_loss_forward", "nll_loss2d_forward")


def example_count(batch: Any) -> int:
    """The length of the batch's first tensor. A batch with no tensor is one example."""
    return next((len(t) for t in batch_tensors(batch) if t.dim()), int(batch is not None))


def warn_of_ignored_labels(batch: Any) -> None:
    """Warns if a batch that is weighed by its examples seems to have ignored labels."""
    if any(
        t.dtype is torch.int64 and bool((t == _USUALLY_IGNORED).any()) for t in batch_tensors(batch)
    ):
        warnings.warn(
            "The batch seems to have ignored labels, but snugfit cannot tell what its loss is the "
            "mean over, so workers are weighted by their examples. Pass count= to the step.",
            SnugfitWarning,
            stacklevel=2,
        )


def label_counter(trace: Trace, device: Device) -> GraphSlice | None:
    """The few operations that make a cross-entropy's labels of the batch, and then count them.

    None unless the step takes a mean cross-entropy, over labels that follow from the batch.
    """
    graph = trace.symbolic.graph
    losses = [operation for operation in graph.operations if operation.kind in _LIKELIHOODS]
    if not losses or any(loss.args[3] != MEAN for loss in losses):
        return None
    _, labels, weights, _, ignored = losses[0].args
    builder = GraphBuilder(graph)
    total = builder.tensor(device.widest_type, ())
    counting = losses[0].beside(ops.LABEL_WEIGHT, (labels, weights, ignored), total)
    builder.add(*graph.operations, counting)
    found = GraphSlice(builder, trace.slots, device, [total])
    return found if found.is_known else None
