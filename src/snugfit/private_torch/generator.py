"""The global random generators. The CPU's state is the words of a Mersenne Twister."""

import numpy as np
import torch
import torch.utils.checkpoint
from numpy.typing import NDArray

_TWISTER_WORDS = 624
# `left` is one more than the words that remain, and `next` is the next word's position.
_TWISTER = np.dtype(
    [
        ("seed", "u8"),
        ("left", "i4"),
        ("seeded", "i4"),
        ("next", "u8"),
        ("words", "u8", _TWISTER_WORDS),
    ]
)


def twister_state() -> tuple[NDArray[np.uint32], int]:
    """The global generator's words, and how many of them it has used."""
    fields = np.frombuffer(torch.get_rng_state().numpy(), _TWISTER, 1)[0]
    return fields["words"].astype(np.uint32), _TWISTER_WORDS + 1 - int(fields["left"])


def set_twister_state(words: NDArray[np.uint32], used: int) -> None:
    state = torch.get_rng_state()
    fields = np.frombuffer(state.numpy(), _TWISTER, 1)
    fields["words"], fields["left"], fields["next"] = words, _TWISTER_WORDS + 1 - used, used
    torch.set_rng_state(state)


def mps_generator() -> torch.Generator:
    """The global generator of Apple's GPU."""
    return torch.mps._get_default_mps_generator()
