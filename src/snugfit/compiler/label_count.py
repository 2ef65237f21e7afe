"""How much a batch weighs beside other workers' batches: what its loss is the mean over."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.devices.interface import Device
from snugfit.devices.raw_bytes import new_storage
from snugfit.errors import SnugfitWarning
from snugfit.graph import operations as ops
from snugfit.graph.costs import PLAIN_KERNEL
from snugfit.graph.step_graph import Graph, GraphBuilder
from snugfit.graph.symbolic_graph import SymbolicGraph
from snugfit.graph.symbolic_sizes import Sizes
from snugfit.graph.values import Role, View
from snugfit.kernels.calls import make_call, window
from snugfit.kernels.registry import kernel_named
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


@dataclass(frozen=True)
class LabelCounter:
    """The few operations that make a cross-entropy's labels of the batch, and then count them."""

    symbolic: SymbolicGraph
    slots: Sequence[Any]
    device: Device

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Sizes) -> float:
        graph, made = self.symbolic.with_sizes(sizes), dict[int, torch.UntypedStorage]()

        def tensor_of(view: View) -> torch.Tensor:
            value = graph.values[view.value]
            if value.role is Role.INPUT:
                given = inputs[value.slot]
                return window(given.untyped_storage(), view, int(given.storage_offset()))
            if not value.temporary:
                return window(self.slots[value.slot].untyped_storage(), view)
            if view.value not in made:
                made[view.value] = new_storage(int(value.nbytes), self.device.place_of(value.tier))
            return window(made[view.value], view)

        with torch.no_grad():
            for operation in graph.operations:
                call = make_call(operation, tensor_of, self.slots.__getitem__)
                kernel_named(operation, PLAIN_KERNEL)(call)()
                made |= {new: made[old] for old, new in operation.overwrites}
        return float(call.out)


def label_counter(trace: Trace, device: Device) -> LabelCounter | None:
    """None unless the step takes a mean cross-entropy, over labels that follow from the batch."""
    graph = trace.symbolic.graph
    losses = [operation for operation in graph.operations if operation.kind in _LIKELIHOODS]
    if not losses or any(loss.args[3] != MEAN for loss in losses):
        return None
    _, labels, weights, _, ignored = losses[0].args
    builder = GraphBuilder(graph)
    total = builder.tensor("float64", ())
    found = [losses[0].beside(ops.LABEL_WEIGHT, (labels, weights, ignored), total)]
    needed = set(found[0].reads)
    for operation in reversed(graph.operations):
        if not needed.isdisjoint(operation.writes):
            needed.update(operation.reads)
            found.append(operation)
    if any(_is_out_of_reach(graph, operation) for operation in found):
        return None
    return LabelCounter(SymbolicGraph(builder.build(reversed(found))), trace.slots, device)


def _is_out_of_reach(graph: Graph, operation: ops.Operation) -> bool:
    read = [graph.values[value] for value in operation.reads]
    return (
        operation.effect
        or operation.random
        or any(value.role is Role.TRAINABLE or value.tier.is_paged for value in read)
        or any(not graph.values[old].temporary for old, _ in operation.overwrites)
    )
