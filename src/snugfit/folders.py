"""Where snugfit keeps what it can make again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if named := os.environ.get("SNUGFIT_CACHE"):
        return Path(named)
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(usual, "snugfit")
