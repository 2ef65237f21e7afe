"""The global random generators of PyTorch, Python and NumPy, as an object with a state dict."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class RandomState:
    def state_dict(self) -> dict[str, Any]:
        return {
            "torch": torch.get_rng_state(),
            "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        torch.cuda.set_rng_state_all(state["cuda"][: torch.cuda.device_count()])
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
