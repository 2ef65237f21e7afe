"""One row of a summary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LayerSummary:
    """A module, with all that is inside it. The last four fields need a batch.

    Parameters count where they first appear; a later layer that shares them is `tied_to` that one.
    `bits` is for a module whose own weight is quantized.
    `activation_bytes` and `multiply_adds` are summed over the layer's `calls`.
    """

    name: str
    kind: str
    trainable_params: int
    frozen_params: int
    actual_bytes: int
    bits: int | None
    tied_to: str | None
    calls: int | None
    output_shape: tuple[int, ...] | None
    activation_bytes: int | None
    multiply_adds: int | None

    @property
    def depth(self) -> int:
        return self.name.count(".") + bool(self.name)
