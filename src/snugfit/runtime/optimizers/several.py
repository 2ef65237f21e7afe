"""Presents several optimizers, each with its own weights, as one."""

from collections import defaultdict
from collections.abc import Iterator, MutableMapping, Sequence
from itertools import islice
from typing import Any

import torch

from snugfit.argument_checks import require_optimizer
from snugfit.errors import UsageError


class SeveralOptimizers(torch.optim.Optimizer):
    """Its groups and its state are the `members`' own, so their schedulers work as usual."""

    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self.members = members
        # This also makes the tables of hooks.
        self.__setstate__({"defaults": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> "_States":  # type: ignore[override]
        return _States(self.members)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for member in self.members:
            member.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups = iter(state_dict["param_groups"])
        for member in self.members:
            own = [*islice(groups, len(member.param_groups))]
            numbers = {number for group in own for number in group["params"]}
            state = {n: held for n, held in state_dict["state"].items() if n in numbers}
            member.load_state_dict({"state": state, "param_groups": own})

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)


class _States(MutableMapping[torch.Tensor, Any]):
    def __init__(self, members: Sequence[torch.optim.Optimizer]) -> None:
        self._members = members

    def _holder(self, weight: torch.Tensor) -> dict[torch.Tensor, Any]:
        owners = (
            member.state
            for member in self._members
            if weight in member.state
            or any(weight is own for group in member.param_groups for own in group["params"])
        )
        return next(owners, defaultdict(dict))

    def __getitem__(self, weight: torch.Tensor) -> Any:
        return self._holder(weight)[weight]

    def __contains__(self, weight: object) -> bool:
        return any(weight in member.state for member in self._members)

    def get(self, weight: torch.Tensor, default: Any = None) -> Any:
        """Unlike indexing, this adds no entry."""
        return self[weight] if weight in self else default  # noqa: SIM401

    def __setitem__(self, weight: torch.Tensor, state: Any) -> None:
        raise NotImplementedError

    def __delitem__(self, weight: torch.Tensor) -> None:
        del self._holder(weight)[weight]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (weight for member in self._members for weight in member.state)

    def __len__(self) -> int:
        return sum(len(member.state) for member in self._members)


def as_one(given: Any) -> torch.optim.Optimizer | None:
    """One optimizer for a list or a tuple of them. Anything else is returned as it is."""
    if not isinstance(given, list | tuple):
        return given  # type: ignore[no-any-return]
    for member in given or [given]:
        require_optimizer(member)
    weights = [p for member in given for group in member.param_groups for p in group["params"]]
    if len(set(weights)) < len(weights):
        raise UsageError("A weight is in two of the optimizers. Give each weight to one alone.")
    return given[0] if len(given) == 1 else SeveralOptimizers(tuple(given))
