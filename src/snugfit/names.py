"""The names that users give: of layers, by pattern, of tasks and of strategies."""

import fnmatch
from collections.abc import Sequence
from typing import Literal

TaskName = Literal["generation", "text-classification", "image-classification"]
StrategyName = Literal["fine-tune", "head", "decay", "gradual", "auto"]
LAYER_DECAY = 0.8


def matches(name: str, pattern: str) -> bool:
    """The pattern is any run of whole parts of the name, and may have wildcards."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def listed_layers(names: Sequence[str]) -> str:
    shown = [name or "the model itself" for name in names]
    if len(shown) > 2:
        return f"{len(shown)} layers ({shown[0]} to {shown[-1]})"
    return " and ".join(shown)
