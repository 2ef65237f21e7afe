"""What the command's steps compute from a batch, in any precision."""

from functools import partial
from typing import Any

import torch
from torch.nn import functional as F

from snugfit.data.batches import Batch
from snugfit.models.tasks import Task
from snugfit.tracing.model_call import LossFunction, computing_in, default_loss


def loss_in(precision: str, task: Task, smoothing: float | None = None) -> LossFunction:
    """The model's own, unless it has scores to compare or labels to smooth."""
    if task.name in ("multi-label-classification", "regression") or smoothing:
        return _in(precision, partial(_compared, task, smoothing or 0.0))
    return _in(precision, _own)


def compare(
    task: Task, scores: torch.Tensor, labels: torch.Tensor, smoothing: float = 0.0
) -> torch.Tensor:
    """The mean over the rows that have labels. A number's error is in units of their spread."""
    if not labels.is_floating_point():
        return F.cross_entropy(scores, labels, label_smoothing=smoothing)
    is_labelled, wanted = ~labels[:, 0].isnan(), labels.nan_to_num()
    if task.name == "regression":
        errors = ((scores - wanted) / task.spread).square()
    else:
        errors = F.binary_cross_entropy_with_logits(scores, wanted, reduction="none")
    return (errors.mean(1) * is_labelled).sum() / is_labelled.sum()


def scores_in(precision: str) -> LossFunction:
    return _in(precision, _scores)


def _in(precision: str, function: LossFunction) -> LossFunction:
    return function if precision == "float32" else partial(_narrowed, precision, function)


def _narrowed(precision: str, function: LossFunction, model: Any, batch: Batch) -> Any:
    with computing_in(precision, next(iter(batch.values())).device):
        return function(model, batch)


def _scores(model: Any, batch: Batch) -> Any:
    return model(**{name: batch[name] for name in batch if name != "labels"}).logits.float()


def _compared(task: Task, smoothing: float, model: Any, batch: Batch) -> torch.Tensor:
    return compare(task, _scores(model, batch), batch["labels"], smoothing)


def _own(model: Any, batch: Batch) -> Any:
    # With a cache, transformers takes a packed row for one text.
    return default_loss(model, {**batch, "use_cache": False} if "position_ids" in batch else batch)
