"""The task of a run that is resumed. Its head has been trained, so the data cannot change it."""

from contextlib import suppress
from pathlib import Path

from snugfit.errors import DamageError
from snugfit.models.manifests import read_manifest
from snugfit.models.tasks import Task
from snugfit.paths import CHECKPOINTS, TEMPLATE


def resumed_task(out: Path | None) -> Task | None:
    """None unless `out` has a checkpoint of a classifier or a regression."""
    if out is None or not any((out / CHECKPOINTS).glob("step-*")):
        return None
    for folder in (out / TEMPLATE, out):
        # Resuming reports the damage.
        with suppress(DamageError):
            if (manifest := read_manifest(folder)) and manifest.usage.get("labels"):
                return Task(manifest.usage["task"], tuple(manifest.usage["labels"]))
    return None
