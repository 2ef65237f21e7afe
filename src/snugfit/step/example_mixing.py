"""Finds where the examples of a batch affect one another, so that it cannot be split.

It compares the forward pass on the batch with that on fewer examples. A value that belongs to the
examples shrinks in proportion, and a summary of them does not shrink. Linear in the graph's size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from snugfit.graph import operations as ops
from snugfit.graph.operations import Operation, Phase, views_in
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role, View
from snugfit.tracing.tracer import Trace

# These keep a tensor's shape, and work along the dimensions in the argument at this position.
_ALONG = {
    **dict.fromkeys(["_softmax", "_log_softmax", "_safe_softmax", "flip", "sort"], 1),
    **dict.fromkeys(["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"], 1),
    "roll": 2,
}
# These take or put entries along the dimension in their second argument, by indices in the third.
_BY_INDEX = frozenset(
    {"index_select", "gather", "index_add", "index_copy", "index_fill", "index_reduce"}
    | {"scatter", "scatter_add", "scatter_reduce"}
)
_UNADDITIVE_POOLS = frozenset(
    {"std", "var", "std_mean", "var_mean", "linalg_vector_norm", "logsumexp", "prod"}
    | {"max", "min", "amax", "amin", "median", "topk"}
)
_LINEAR = frozenset(
    {"add", "add_", "sub", "sub_", "rsub", "neg", "copy", "sum", "mean", "cat", "stack"}
)


def unforeseeable(trace: Trace) -> str | None:
    """What may depend on the whole batch in a way that no graph shows."""
    if trace.calls and trace.calls.has_side_effects:
        return "each micro-batch would change Python's state, or draw its random numbers, again"
    for operation in trace.symbolic.graph.operations:
        place = operation.source or "the model or its loss"
        if operation.name in ops.OPAQUE:
            return f"{place} runs eagerly, and may compare the examples with one another"
        if operation.name in (ops.COUNT, ops.SHOW):
            return f"{place} uses a tensor's values as a size or as a Python number"
        if operation.name == ops.ASSUME and not trace.slots[operation.args[0].slot].is_drawn:
            return f"{place} branches on a tensor's values"
    return None


def once_a_batch(graph: Graph) -> str | None:
    """What the step does once for the whole batch, and would do again for each micro-batch."""
    for operation in graph.operations:
        # Instance norms come as batch norms of one example, with a channel for each of theirs.
        training = operation.kind == "native_batch_norm" and operation.args[5]
        if training and operation.args[0].shape[0] > 1:
            return f"{_place(operation)} normalises by the statistics of the whole batch"
    for old in (old for operation in graph.operations for old, _ in operation.overwrites):
        if graph.values[old].role in (Role.FROZEN, Role.TRAINABLE):
            return f"each micro-batch would change {graph.values[old].name} again"
    return None


def fewer_examples(
    whole: Sequence[torch.Tensor], micro_batch: Sequence[torch.Tensor]
) -> tuple[list[torch.Tensor], float] | None:
    """The batch's tensors cut to the micro-batch's examples, and the share that those are.

    Examples run along the first dimension in which the two differ. Later ones may differ too.
    """
    if [tensor.dim() for tensor in whole] != [tensor.dim() for tensor in micro_batch]:
        return None
    tensors, ratios = [], set()
    for tensor, part in zip(whole, micro_batch, strict=True):
        sizes = zip(tensor.shape, part.shape, strict=True)
        axis = next((axis for axis, (n, m) in enumerate(sizes) if m < n), None)
        if axis is not None:
            ratios.add(part.shape[axis] / tensor.shape[axis])
            tensor = tensor.narrow(axis, 0, part.shape[axis]).contiguous()
        tensors.append(tensor)
    return (tensors, ratios.pop()) if len(ratios) == 1 else None


def mixing(whole: Graph, fewer: Graph, share: float) -> str | None:
    """Where the loss pairs examples, feeds a summary back to each, or is not linear in one."""
    operations, counterparts = _toward_the_loss(whole), _counterparts(whole, fewer)
    roles = [value.role for value in whole.values]
    batched = _reach(operations, (n for n, role in enumerate(roles) if role is Role.INPUT))
    trained = _reach(operations, (n for n, role in enumerate(roles) if role is Role.TRAINABLE))
    # Counts of labels and masks are left out: the weights of the micro-batches allow for those.
    given = (
        view for op in operations for view in op.inputs() if roles[view.value] is not Role.TEMPORARY
    )
    measured = _reach(operations, (view.value for view in given if "float" in view.dtype))
    summaries: dict[int, Operation] = {}
    counting = {op.output.value for op in operations if _counts_from_zero(op)}
    for operation in operations:
        smaller = counterparts.get(id(operation))
        if smaller and operation.kind == "randperm" and _numel(smaller) != _numel(operation):
            return f"{_place(operation)} pairs the examples at random"
        if smaller is None or batched.isdisjoint(operation.reads) or not _numel(operation):
            continue
        ratio = _numel(smaller) / _numel(operation)
        is_in_proportion = ratio == 1 or math.isclose(ratio, share)
        if not is_in_proportion or _runs_along_examples(operation, smaller):
            return f"{_place(operation)} compares the examples with one another"
        if any(index.value not in counting for index in _indices_of_examples(operation, smaller)):
            return f"{_place(operation)} picks examples by their indices"
        read = [view for view in operation.inputs() if view.value in summaries]
        origin = summaries[read[0].value] if read else operation
        if read and ratio < 1:
            return f"{_place(origin)} pools the examples, and each then depends on the result"
        is_summary = ratio >= 1 and (read or _pools(operation, smaller))
        if not is_summary or measured.isdisjoint(operation.reads):
            continue
        learned = [view for view in read if view.value in trained]
        unadditive = not read and operation.kind in _UNADDITIVE_POOLS
        is_trained = not trained.isdisjoint(operation.reads)
        if (unadditive and is_trained) or not _is_linear(operation, learned):
            return f"{_place(origin)} pools the examples, and the loss is not a sum over them"
        summaries.update(dict.fromkeys(operation.writes, origin))
    return None


def _toward_the_loss(graph: Graph) -> list[Operation]:
    needed: set[int] = set()
    found = []
    for operation in reversed(graph.operations):
        if operation.name == ops.CHECK or not needed.isdisjoint(operation.writes):
            needed.update(operation.reads)
            found.append(operation)
    return found[::-1]


def _reach(operations: list[Operation], sources: Iterable[int]) -> set[int]:
    """The values that depend on any of these."""
    found = set(sources)
    for operation in operations:
        if not found.isdisjoint(operation.reads):
            found.update(operation.writes)
    return found


def _counterparts(whole: Graph, fewer: Graph) -> dict[int, Operation]:
    """Maps each operation's id to the same operation on fewer examples. Copies may have none."""

    def by_place(graph: Graph) -> dict[tuple[str, str], list[Operation]]:
        found = defaultdict(list)
        for operation in graph.operations:
            if operation.phase is Phase.FORWARD:
                found[operation.name, operation.source].append(operation)
        return found

    small = by_place(fewer)
    return {
        id(operation): smaller
        for place, operations in by_place(whole).items()
        if len(operations) == len(small[place])
        for operation, smaller in zip(operations, small[place], strict=True)
    }


def _runs_along_examples(operation: Operation, smaller: Operation) -> bool:
    if operation.name == ops.ATTENTION or "scaled_dot_product" in operation.kind:
        return bool(operation.args[1].shape[-2] != smaller.args[1].shape[-2])
    if operation.kind not in _ALONG:
        return False
    position = _ALONG[operation.kind]
    shape, fewer = (op.args[0].shape for op in (operation, smaller))
    axes = operation.args[position] if position < len(operation.args) else None
    if axes is None:
        axes = () if operation.kind == "roll" else dict(operation.kwargs).get("dim", -1)
    axes = (axes,) if isinstance(axes, int) else axes or range(len(shape))
    return any(shape[axis] != fewer[axis] for axis in axes if shape)


def _counts_from_zero(operation: Operation) -> bool:
    """As an index, such a tensor leaves each example in its place."""
    if operation.kind != "arange":
        return False
    start, _, step = (*operation.args, 1)[:3] if operation.args[1:] else (0, None, 1)
    return bool(start == 0 and step == 1)


def _indices_of_examples(operation: Operation, smaller: Operation) -> list[View]:
    """The indices that an operation applies to a dimension which shrinks with the batch."""
    kind, args = operation.kind.rstrip("_"), operation.args
    if kind in _BY_INDEX:
        by_axis = {args[1]: args[2]}
    elif kind in ("index", "index_put"):
        by_axis = {axis: index for axis, index in enumerate(args[1]) if index is not None}
    elif kind in ("embedding", "take"):
        by_axis = dict.fromkeys(range(len(args[0].shape) if kind == "take" else 1), args[1])
    else:
        return []
    shape, fewer = args[0].shape, smaller.args[0].shape
    shrinking = (index for axis, index in by_axis.items() if shape and shape[axis] != fewer[axis])
    # A mask selects in place.
    return [index for index in shrinking if index.dtype != "bool"]


def _is_linear(operation: Operation, learned: list[View]) -> bool:
    """Whether the operation is linear in the summaries that depend on trainable weights."""
    if operation.kind in ("mul", "mul_"):
        return len(learned) < 2
    if operation.kind in ("div", "div_"):
        return operation.args[1] not in learned
    return not learned or operation.kind in _LINEAR


def _numel(operation: Operation) -> int:
    changed = operation.args[:1] if operation.overwrites else ()
    return next((view.numel for view in views_in((*operation.outputs, *changed))), 0)


def _pools(operation: Operation, smaller: Operation) -> bool:
    return sum(v.numel for v in smaller.inputs()) < sum(v.numel for v in operation.inputs())


def _place(operation: Operation) -> str:
    return f"{operation.kind} in {operation.source or 'the model or its loss'}"
