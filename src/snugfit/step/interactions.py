"""Finds where the examples of a batch affect one another, by comparing two traces. Linear."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from snugfit.graph.operations import Operation, Phase, views_in
from snugfit.graph.step_graph import Graph
from snugfit.graph.values import Role


def batch_statistics(graph: Graph) -> str | None:
    """Where a normalisation takes its statistics from the batch, if one does."""
    for operation in graph.operations:
        # Instance norms come as batch norms of one example, with a channel for each of theirs.
        training = operation.kind == "native_batch_norm" and operation.args[5]
        if training and operation.args[0].shape[0] > 1:
            return f"{_place(operation)} normalises by the statistics of the whole batch"
    return None


def share_of(whole: Sequence[torch.Tensor], piece: Sequence[torch.Tensor]) -> float | None:
    """The share of the examples that a piece has, if it differs from the batch in nothing else."""
    if [t.dim() for t in whole] != [t.dim() for t in piece]:
        return None
    shares = [
        [m / n for n, m in zip(a.shape, b.shape, strict=True) if n != m]
        for a, b in zip(whole, piece, strict=True)
    ]
    distinct = {tuple(share) for share in shares if share}
    return distinct.pop()[0] if list(map(len, distinct)) == [1] else None


def mixing(whole: Graph, piece: Graph, share: float) -> str | None:
    """Where a forward pass pairs examples, or feeds a summary of them all back to each.

    A value of pairs shrinks faster than the batch does, and a summary does not shrink.
    """
    small = _by_place(piece)
    twins = {
        id(operation): twin
        for place, operations in _by_place(whole).items()
        if len(operations) == len(small[place])
        for operation, twin in zip(operations, small[place], strict=True)
    }
    batched = {n for n, value in enumerate(whole.values) if value.role is Role.INPUT}
    weighed = {n for n, value in enumerate(whole.values) if value.role is Role.TRAINABLE}
    summaries: dict[int, Operation] = {}
    for operation in whole.operations:
        for known in (batched, weighed):
            if not known.isdisjoint(operation.reads):
                known.update(operation.writes)
        twin = twins.get(id(operation))
        if twin is None or batched.isdisjoint(operation.reads) or not _numel(operation):
            continue
        ratio = _numel(twin) / _numel(operation)
        if ratio < share * 0.75:
            return f"{_place(operation)} compares the examples with one another"
        origin = next((summaries[value] for value in operation.reads if value in summaries), None)
        if ratio < 1 and origin:
            return f"{_place(origin)} pools the examples, and each then depends on the result"
        pools = ratio == 1 and (origin or _reads_less(twin, operation))
        if pools and not weighed.isdisjoint(operation.reads):
            summaries.update(dict.fromkeys(operation.writes, origin or operation))
    return None


def _by_place(graph: Graph) -> dict[tuple[str, str], list[Operation]]:
    found = defaultdict(list)
    for operation in graph.operations:
        if operation.phase is Phase.FORWARD:
            found[operation.name, operation.source].append(operation)
    return found


def _numel(operation: Operation) -> int:
    return next((view.numel for view in views_in(operation.outputs)), 0)


def _reads_less(twin: Operation, operation: Operation) -> bool:
    return sum(v.numel for v in twin.inputs()) < sum(v.numel for v in operation.inputs())


def _place(operation: Operation) -> str:
    return f"{operation.kind} in {operation.source or 'the model or its loss'}"
