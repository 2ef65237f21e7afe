"""`snugfit export`: writes a result as an adapter for PEFT, or as a model for transformers."""

from pathlib import Path

import torch

from snugfit.device_and_budget import Say
from snugfit.models import export as exporting
from snugfit.models import model_files
from snugfit.models.model_reference import ModelReference
from snugfit.sizes import format_size
from snugfit.tasks.load import how_to_open, open_as_trained
from snugfit.tasks.registry import task_of
from snugfit.training.run_folder import holding


def export(
    reference: ModelReference,
    out: Path,
    say: Say,
    *,
    kind: str | None = None,
    dtype: str = "float32",
    for_original_base: bool = False,
    budget_bytes: int | None = None,
) -> None:
    """`kind` is "peft" or "merged". By default it is what was trained."""
    merge = kind == "merged" or (kind is None and reference.adapter is None)
    original = exporting.original_base(reference) if for_original_base else None
    with holding(out, resumable=False) as folder:
        nbytes = folder.publish(
            lambda to: exporting.export(
                reference, open_as_trained, to, merge, getattr(torch, dtype), budget_bytes, original
            )
        )
    step = "" if reference.manifest.step is None else f" of step {reference.manifest.step:,}"
    task = task_of(model_files.load_config(reference.whole), reference.manifest.usage)
    opener = how_to_open(str(out), task, original or reference.whole, merge, dtype)
    say(
        f"Wrote the {'model' if merge else 'adapter'}{step} to {out}: {format_size(nbytes)} in "
        f"{dtype}. Open it with\n{opener}"
    )
    if original:
        say(f"It is for {original.name}, on which its results differ from those of training.")
    elif kind is None and not merge:
        say("For a whole model, which opens without PEFT or the base, add --format merged.")
