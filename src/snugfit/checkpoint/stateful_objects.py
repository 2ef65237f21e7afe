"""Gets and sets the state of schedulers, random generators, modules and the user's own objects."""

import copy
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.checkpoint.tensor_names import modules_of
from snugfit.devices.registry import DEVICES
from snugfit.errors import CheckpointError, UsageError


@dataclass(frozen=True)
class StatefulObject:
    get: Callable[[], Any]
    set: Callable[[Any], object]


class _RandomState:
    """The global random generators of PyTorch, Python and NumPy."""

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


def stateful_objects_of(
    model: torch.nn.Module, scheduler: Any, state: Mapping[str, Any] | None
) -> dict[str, StatefulObject]:
    """Key each object by the name that checkpoints and messages use for it."""
    if state is not None and not (
        isinstance(state, Mapping) and all(isinstance(name, str) for name in state)
    ):
        raise UsageError('state must be a dict of objects by name, as in {"loader": loader}.')
    given = {f"state[{name!r}]": item for name, item in (state or {}).items()}
    if scheduler is not None:
        given["scheduler"] = scheduler
    found = {}
    for prefix, module in modules_of(model):
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            name = f"the extra state of {prefix.rstrip('.') or 'the model'}"
            found[name] = StatefulObject(module.get_extra_state, module.set_extra_state)
    # The random state comes last, since loading the other objects may draw numbers.
    given["random"] = _RandomState()
    return found | {name: _wrapped(name, item) for name, item in given.items()}


def _wrapped(name: str, item: Any) -> StatefulObject:
    if isinstance(item, torch.Generator):
        return StatefulObject(item.get_state, item.set_state)
    if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise UsageError(
            f"{name} is a {type(item).__name__}. It must be a torch.Generator, or have the methods "
            "state_dict and load_state_dict."
        )
    return StatefulObject(item.state_dict, item.load_state_dict)


def load_all_or_none(objects: Mapping[str, StatefulObject], states: Mapping[str, Any]) -> None:
    before = {name: copy.deepcopy(stateful.get()) for name, stateful in objects.items()}
    for name, stateful in objects.items():
        try:
            stateful.set(states[name])
        except Exception as error:
            for other, state in before.items():
                # The object that failed may fail again, which must not stop the rest.
                with suppress(Exception):
                    objects[other].set(state)
            raise CheckpointError(
                f"{name} refuses its saved state ({type(error).__name__}: {error}). Nothing was "
                "restored. Make it as it was when it was saved."
            ) from error
