"""How stored bytes become the numbers of a weight. Graphs and eager code both use this table."""

from collections.abc import Callable

import torch

NONE = "none"
WIDEN = "widen"

DECODINGS: dict[str, Callable[..., object]] = {
    NONE: torch.Tensor.copy_,
    WIDEN: torch.Tensor.copy_,
}
"""By name, a function of `(out, *parts)` that fills `out` from the stored parts."""
