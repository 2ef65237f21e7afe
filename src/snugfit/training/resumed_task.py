"""The task of a run that is resumed. Its head has been trained, so the data cannot change it."""

from contextlib import suppress
from pathlib import Path

from snugfit.errors import DamageError
from snugfit.folders import CHECKPOINTS, TEMPLATE
from snugfit.models.seals import read_seal
from snugfit.models.tasks import Task


def resumed_task(out: Path | None) -> Task | None:
    """None unless `out` has a checkpoint of a classifier or a regression."""
    if out is None or not any((out / CHECKPOINTS).glob("step-*")):
        return None
    for folder in (out / TEMPLATE, out):
        # Resuming reports the damage.
        with suppress(DamageError):
            if (seal := read_seal(folder)) and seal.usage.get("labels"):
                return Task(seal.usage["task"], tuple(seal.usage["labels"]))
    return None
