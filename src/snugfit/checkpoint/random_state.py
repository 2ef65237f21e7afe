"""The global random generators of PyTorch, Python and NumPy, as an object with a state dict."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from snugfit.devices.registry import DEVICES


class RandomState:
    def state_dict(self) -> dict[str, Any]:
        return {
            "torch": torch.get_rng_state(),
            **{name: kind.rng_states() for name, kind in DEVICES.items() if name != "cpu"},
            "python": random.getstate(),
            "numpy": np.random.get_state(legacy=False),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        torch.set_rng_state(state["torch"])
        for name, kind in DEVICES.items():
            kind.set_rng_states(state.get(name, []))
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
