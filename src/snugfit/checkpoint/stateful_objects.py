"""The objects that keep their own state: a scheduler, generators, and whatever the caller names."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.checkpoint.named_tensors import with_extra_state
from snugfit.checkpoint.random_state import RandomState
from snugfit.errors import CheckpointError, UsageError


@dataclass(frozen=True)
class StatefulObject:
    get: Callable[[], Any]
    set: Callable[[Any], object]


def holders_of(
    model: torch.nn.Module, scheduler: Any, state: Mapping[str, Any] | None
) -> dict[str, StatefulObject]:
    """By the name that a checkpoint, and a message, has for each."""
    if state is not None and not (
        isinstance(state, Mapping) and all(isinstance(name, str) for name in state)
    ):
        raise UsageError('state must be a dict of objects by name, as in {"loader": loader}.')
    given = {f"state[{name!r}]": item for name, item in (state or {}).items()}
    if scheduler is not None:
        given["scheduler"] = scheduler
    found = {
        f"the extra state of {name or 'the model'}": StatefulObject(
            m.get_extra_state, m.set_extra_state
        )
        for name, m in with_extra_state(model).items()
    }
    # Last, for loading the others may draw numbers.
    given["random"] = RandomState()
    return found | {name: _holder(name, item) for name, item in given.items()}


def _holder(name: str, item: Any) -> StatefulObject:
    if isinstance(item, torch.Generator):
        return StatefulObject(item.get_state, item.set_state)
    if not (hasattr(item, "state_dict") and hasattr(item, "load_state_dict")):
        raise UsageError(
            f"{name} is a {type(item).__name__}. It must be a torch.Generator, or have the methods "
            "state_dict and load_state_dict."
        )
    return StatefulObject(item.state_dict, item.load_state_dict)


def load_all_or_none(holders: Mapping[str, StatefulObject], states: Mapping[str, Any]) -> None:
    before = {name: copy.deepcopy(holder.get()) for name, holder in holders.items()}
    for name, holder in holders.items():
        try:
            holder.set(states[name])
        except Exception as error:
            for other, state in before.items():
                # The one that failed may do so again, which must not stop the rest.
                with suppress(Exception):
                    holders[other].set(state)
            raise CheckpointError(
                f"{name} refuses its saved state ({type(error).__name__}: {error}). Nothing was "
                "restored. Make it as it was when it was saved."
            ) from error
