"""Names the files of a run and the cache folder, and detects changes to a file."""

import os
from pathlib import Path
from typing import NamedTuple

CHECKPOINTS_KEPT = 3
MANIFEST_NAME = "snugfit.json"
DETAILS_NAME, REPORT_NAME = "details.json", "report.html"
CARD_NAME, CHECKPOINTS, TENSORBOARD = "README.md", "checkpoints", "tensorboard"
TEMPLATE = "template"
"""The folder with a run's result except its weights, from which any checkpoint can be opened."""
QUANTIZED_BASE = "quantized-base"
"""The model that a run with --quantize trains on."""
QUANTIZATION_NAME, QUANTIZED_WEIGHTS_NAME = "quantization.json", "quantized.safetensors"
ADAPTER_NAME, GENERATION_NAME = "adapter_config.json", "generation_config.json"
SET_ASIDE = "set-aside-"
"""The prefix of a file or folder that was in the way, and is kept for the user to inspect."""


def has_run_layout(folder: Path) -> bool:
    """Whether the folder is a run, even if one of its parts is damaged or missing."""
    marks = (f"{TEMPLATE}/{MANIFEST_NAME}", "run.json", f"{CHECKPOINTS}/step-*/checkpoint.json")
    return sum(any(folder.glob(mark)) for mark in marks) > 1


class FileStamp(NamedTuple):
    """A stamp changes whenever its file does, even if the modification time is put back."""

    inode: int
    nbytes: int
    modified_ns: int
    changed_ns: int


def stamp_of(path: Path, follow_symlinks: bool = True) -> FileStamp | None:
    try:
        found = path.stat(follow_symlinks=follow_symlinks)
    except OSError:
        return None
    return FileStamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def cache_folder() -> Path:
    if named := os.environ.get("SNUGFIT_CACHE"):
        return Path(named)
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(usual, "snugfit")
