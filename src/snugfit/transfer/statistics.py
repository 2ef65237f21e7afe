"""The statistics of one layer in one step, and the table that shows them."""

from collections.abc import Mapping
from dataclasses import dataclass

from snugfit.sizes import format_columns


@dataclass(frozen=True)
class LayerStatistics:
    """One layer's figures for one step.

    Attributes:
        avg_gradient_magnitude: The mean absolute gradient of its trainable scalars, before
            clipping. 0 if it is frozen.
        param_update_magnitude: Their mean absolute change in the step. 0 if it is frozen.
        param_count: All its scalars, frozen ones too.
        activation_variance: The population variance of its output, over all of the step's batches.
            None if it was not run.
        is_frozen: Whether none of its parameters is trainable.
        trainable_count: The scalars that the two means are over.
        zero_fraction: The share of its output that is exactly 0. None if it was not run.
    """

    avg_gradient_magnitude: float
    param_update_magnitude: float
    param_count: int
    activation_variance: float | None
    is_frozen: bool
    trainable_count: int = 0
    zero_fraction: float | None = None


Sample = Mapping[str, LayerStatistics]
"""One step's statistics, by the layers' names."""


def format_sample(sample: Sample) -> str:
    rows: list[tuple[str, ...]] = [("Layer", "Parameters", "Gradient", "Update", "Output variance")]
    for name, found in sample.items():
        figures = (found.avg_gradient_magnitude, found.param_update_magnitude)
        learning = ("frozen", "") if found.is_frozen else tuple(f"{x:.2e}" for x in figures)
        variance = "" if found.activation_variance is None else f"{found.activation_variance:.3g}"
        rows.append((name or "(the model)", f"{found.param_count:,}", *learning, variance))
    return format_columns(rows)
