"""Chooses the examples to hold out, so that copies of one stay on the same side."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

# A long text is hashed in pieces, since a list of its words takes many times its size.
_KEY_CHARACTERS = 2**16


def key_of(parts: Sequence[str]) -> int:
    """Return a hash that copies of a text share, whatever their letter case and spacing."""
    checksum = xxhash.xxh3_64()
    for part in parts:
        for start in range(0, len(part), _KEY_CHARACTERS):
            piece = unicodedata.normalize("NFKC", part[start : start + _KEY_CHARACTERS])
            checksum.update(" ".join(piece.casefold().split()).encode())
        checksum.update(b"\0")
    return checksum.intdigest()


def is_held_out(keys: ArrayLike, share: float, seed: int) -> NDArray[np.bool_]:
    """Marks about that `share` of the examples, in whole groups of equal `keys`, and never all."""
    _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    wanted = round(share * len(groups))
    order = np.random.default_rng([seed, len(groups)]).permutation(len(sizes))
    order = order[sizes[order] <= 2 * wanted]
    count = int(np.searchsorted(np.cumsum(sizes[order]), wanted)) + 1
    return np.isin(groups, order[: min(count, len(sizes) - 1)])
