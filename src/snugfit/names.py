"""The names that users give: of layers, by pattern, and of strategies and metrics."""

import fnmatch
from collections.abc import Sequence
from typing import Literal

StrategyName = Literal["fine-tune", "head", "decay", "gradual", "auto"]
LAYER_DECAY = 0.8
METRIC_FORMATS = {
    "perplexity": "perplexity {:.2f}",
    "accuracy": "accuracy {:.2%}",
    "f1": "F1 {:.2%}",
    "rmse": "RMSE {:.4g}",
    "correlation": "correlation {:.3f}",
    "spearman": "Spearman's correlation {:.3f}",
    "precision": "precision {:.2%}",
    "recall": "recall {:.2%}",
    "recall_at_1": "recall@1 {:.2%}",
    "recall_at_10": "recall@10 {:.2%}",
    "ndcg_at_10": "nDCG@10 {:.3f}",
    "reward_accuracy": "reward accuracy {:.2%}",
    "reward_margin": "reward margin {:z.3f}",
    "wer": "word error rate {:.2%}",
    "exact_match": "exact match {:.2%}",
    "final_number": "right final number {:.2%}",
}
"""What an evaluation measures beside its loss, and how each is written."""


def matches(name: str, pattern: str) -> bool:
    """The pattern is any run of whole parts of the name, and may have wildcards."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def ends_as(name: str, pattern: str) -> bool:
    """The pattern is the name's last whole parts, and may have wildcards."""
    return fnmatch.fnmatchcase(f".{name}", f"*.{pattern}")


def is_part_of(name: str, modules: Sequence[str]) -> bool:
    """Whether the name is one of these modules', or that of a part of one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def listed_layers(names: Sequence[str]) -> str:
    shown = [name or "the model itself" for name in names]
    if len(shown) > 2:
        return f"{len(shown)} layers ({shown[0]} to {shown[-1]})"
    return " and ".join(shown)
