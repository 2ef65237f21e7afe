"""Where snugfit keeps things: in a run's folder, and in its cache."""

import os
from pathlib import Path

CHECKPOINTS_KEPT = 3
MANIFEST_NAME = "snugfit.json"
DETAILS_NAME, REPORT_NAME = "details.json", "report.html"
CHECKPOINTS = "checkpoints"
TEMPLATE = "template"
"""All of a run's result but its weights, so that any checkpoint can be opened."""
QUANTIZED_BASE = "quantized-base"
"""The model that a run with --quantize trains on."""
QUANTIZATION_NAME, QUANTIZED_WEIGHTS_NAME = "quantization.json", "quantized.safetensors"
ADAPTER_NAME, GENERATION_NAME = "adapter_config.json", "generation_config.json"
SET_ASIDE = "set-aside-"
"""Begins the name of what was in the way, and is kept for its owner to look at."""


def has_run_layout(folder: Path) -> bool:
    """Even if one of its parts is damaged or missing."""
    marks = (f"{TEMPLATE}/{MANIFEST_NAME}", "run.json", f"{CHECKPOINTS}/step-*/checkpoint.json")
    return sum(any(folder.glob(mark)) for mark in marks) > 1


def set_aside(path: Path) -> Path:
    """Renames it, and returns where it is now. A link is renamed, and not what it leads to."""
    target = path.with_name(SET_ASIDE + path.name)
    while os.path.lexists(target):
        target = target.with_name(f"{target.name}_")
    return path.rename(target)


def cache_folder() -> Path:
    if named := os.environ.get("SNUGFIT_CACHE"):
        return Path(named)
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(usual, "snugfit")
