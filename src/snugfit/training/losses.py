"""What the command's steps compute from a batch, in either precision."""

from functools import partial
from typing import Any

import torch

from snugfit.data.batches import Batch
from snugfit.tracing.tracer import LossFunction, default_loss


def loss_in(precision: str, smoothing: float | None = None) -> LossFunction:
    """The model's own, unless a classifier's labels are to be smoothed."""
    return _in(precision, partial(_smoothed, smoothing) if smoothing else default_loss)


def scores_in(precision: str) -> LossFunction:
    return _in(precision, _scores)


def _in(precision: str, function: LossFunction) -> LossFunction:
    return function if precision == "float32" else partial(_in_bfloat16, function)


def _in_bfloat16(function: LossFunction, model: Any, batch: Batch) -> Any:
    with torch.autocast("cpu", torch.bfloat16):
        return function(model, batch)


def _scores(model: Any, batch: Batch) -> Any:
    return model(**{name: batch[name] for name in batch if name != "labels"}).logits.float()


def _smoothed(share: float, model: Any, batch: Batch) -> torch.Tensor:
    scores = _scores(model, batch)
    return torch.nn.functional.cross_entropy(scores, batch["labels"], label_smoothing=share)
