"""Finds the runs of a GPU's plan that can be captured as CUDA graphs. Linear in the plan.

A graph repeats kernels on fixed addresses, and runs no Python. So a run ends at whatever reads the
batch, uses the host or a disk, copies on the side stream, or has an effect. A failed capture cannot
be undone, so only kernels that are known never to wait for the GPU are in one.
"""

from itertools import groupby

from snugfit.graph import operations as ops
from snugfit.graph.values import Role, Tier
from snugfit.planner.plan import Instruction, Plan

# Launching a graph costs about as much as launching this many kernels.
_FEWEST_KERNELS = 4
_OWN = frozenset(
    {
        *(ops.EMPTY, ops.FILL, ops.COPY, ops.LABEL_WEIGHT),
        *(ops.ADD_PRODUCT, ops.PRODUCT_SUM, ops.STREAMED),
        *(ops.READ, ops.READ_ROWS, ops.SPILL, ops.RELOAD),
    }
)
_WITH_BACKWARD = (
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"),
    *("native_layer_norm", "native_group_norm", "native_batch_norm", "cudnn_batch_norm"),
    *("convolution", "max_pool2d_with_indices", "avg_pool2d", "native_dropout"),
)
_KINDS = frozenset(
    {
        *_WITH_BACKWARD,
        *(f"{kind}_backward" for kind in (*_WITH_BACKWARD, "slice", "select", "nll_loss")),
        *("mm", "addmm", "bmm", "baddbmm", "sum", "mean", "amax", "linalg_vector_norm", "cumsum"),
        *("_softmax", "_safe_softmax", "_log_softmax", "nll_loss_forward"),
        *("_softmax_backward_data", "_log_softmax_backward_data"),
        *("cat", "constant_pad_nd", "arange", "copy_", "zero_", "tril", "triu", "sort", "topk"),
        *("embedding", "index_select", "gather", "scatter", "index_copy_"),
    }
)
# Its overload for a tensor reads that tensor's value.
_FILLING_BY_MASK = ("masked_fill", "masked_fill_")


def graph_segments(plan: Plan) -> tuple[range, ...]:
    """Positions in the plan's steps."""
    if plan.graph.tier is not Tier.DEVICE or not plan.pooled:
        return ()
    # A capture hides the generator's state.
    redrawn = plan.redrawn()
    allowed = [step.index not in redrawn and _is_capturable(plan, step) for step in plan.steps]
    runs = (list(run) for can, run in groupby(range(len(allowed)), allowed.__getitem__) if can)
    return tuple(
        range(run[0], run[-1] + 1)
        for run in runs
        if sum(_launches(plan.steps[position]) for position in run) >= _FEWEST_KERNELS
    )


def _is_capturable(plan: Plan, step: Instruction) -> bool:
    operation = step.operation
    if operation.effect or step.aside or plan.uses_disk(step):
        return False
    values = [plan.graph.values[number] for number in (*operation.reads, *operation.writes)]
    if any(value.role is Role.INPUT or value.tier is Tier.HOST for value in values):
        return False
    if operation.kind in _FILLING_BY_MASK:
        return operation.name.endswith(".Scalar")
    return operation.name in _OWN or operation.pointwise or operation.kind in _KINDS


def _launches(step: Instruction) -> bool:
    operation = step.operation
    views = (*operation.inputs(), *ops.views_in(operation.outputs))
    return operation.name != ops.EMPTY and all(view.numel for view in views)
