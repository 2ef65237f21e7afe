"""Mixes the examples of several sources, so that each has the share of an epoch that it was given.

No example is left out: the sources that are short of their share are repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snugfit.data.terminal_escaping import escaped
from snugfit.errors import UsageError
from snugfit.sizes import counted

# An epoch of more examples than both of these is likelier to be a mistake than a wish.
_MOST_GROWTH, _MOST_EXAMPLES = 20, 1_000_000


@dataclass(frozen=True)
class Mixture:
    """The sources were read one after another, and gave so many examples each."""

    paths: Sequence[Path]
    counts: Sequence[int]
    shares: Sequence[float]
    seed: int

    def repeated(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], str]:
        """An epoch made of these rows, as indices into them, and a line that describes it."""
        origins = np.searchsorted(np.cumsum(self.counts), rows, side="right")
        parts = [np.flatnonzero(origins == number) for number in range(len(self.paths))]
        if self.shares:
            parts = self._filled(parts)
        total = sum(map(len, parts))
        lines = [f"Mixing {counted(total, 'example')} in an epoch:"]
        for path, part in zip(self.paths, parts, strict=True):
            times = len(part) / max(len(np.unique(part)), 1)
            repeats = f", each about {times:.3g} times" if times > 1 else ""
            lines.append(f"  {len(part) / total:.0%} from {escaped(path)}{repeats}")
        return np.concatenate(parts), "\n".join(lines)

    def _filled(self, parts: list[NDArray[np.int64]]) -> list[NDArray[np.int64]]:
        if empty := [path for path, part in zip(self.paths, parts, strict=True) if not len(part)]:
            raise UsageError(f"All of {empty[0]} was held out. Give more of it, or --holdout 0.")
        total = max(len(part) / share for part, share in zip(parts, self.shares, strict=True))
        if total > max(_MOST_GROWTH * sum(map(len, parts)), _MOST_EXAMPLES):
            raise UsageError(
                f"With these --data-weights, an epoch that has every example would have "
                f"{total:,.0f}. Give the largest DATA more weight, or use a part of it."
            )
        generator, filled = np.random.default_rng([self.seed, *self.counts]), []
        for part, share in zip(parts, self.shares, strict=True):
            times, extra = divmod(max(round(total * share), len(part)), len(part))
            chosen = np.sort(generator.choice(part, extra, replace=False))
            filled.append(np.concatenate([np.tile(part, times), chosen]))
        return filled
