"""Checks that a model keeps packed examples apart, which not every architecture does."""

from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.step.eval_step import EvalStep
from snugfit.training.job import Job

_BEFORE, _OWN = 5, 4
_TOLERANCE = 3e-3


def _scores(model: Any, batch: Any) -> Any:
    logits = model(**batch, use_cache=False).logits.float()
    return logits[0, _BEFORE:], logits[1, :_OWN]


def require_isolation(job: Job) -> None:
    """One example is run after another, and at the start of a row. It must score the same."""
    ids = job.examples.inputs_of(0)["input_ids"][0]
    before, own = ids.repeat(_BEFORE + _OWN)[: _BEFORE + _OWN].split([_BEFORE, _OWN])
    counts = [torch.arange(_BEFORE), torch.arange(_OWN)]
    batch = {
        "input_ids": torch.stack([torch.cat([before, own]), torch.cat([own, before])]),
        "position_ids": torch.stack([torch.cat(counts), torch.cat(counts[::-1])]),
    }
    found, wanted = EvalStep(job.model, fn=_scores, **job.resources.limits())(batch)
    if (found - wanted).std() > _TOLERANCE * wanted.std():
        raise UsageError(
            f"In {job.options.model}, packed examples would see each other, or their places "
            "would count. Leave out --pack."
        )
