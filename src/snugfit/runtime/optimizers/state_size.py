"""Learns how much state any optimizer makes, by stepping a copy of it on meta tensors."""

import copy
from contextlib import suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from snugfit import private_torch
from snugfit.runtime.optimizers.several import SeveralOptimizers


def tensors_of(state: Any) -> list[torch.Tensor]:
    if isinstance(state, dict):
        state = list(state.values())
    if isinstance(state, list | tuple):
        return [tensor for part in state for tensor in tensors_of(part)]
    return [state] if isinstance(state, torch.Tensor) else []


def bytes_held(state: Any) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_of(state))


class _AnyNumber(TorchFunctionMode):
    """Lets an optimizer read a number from a meta tensor, which has none."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.item and args[0].is_meta:
            return 1.0
        return function(*args, **(kwargs or {}))


def state_bytes_of(optimizer: torch.optim.Optimizer) -> dict[int, int]:
    """The bytes of optimizer state, by the id of each parameter."""
    if isinstance(optimizer, SeveralOptimizers):
        return {k: n for member in optimizer.members for k, n in state_bytes_of(member).items()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    stand_ins = {id(p): torch.empty_like(p, device="meta").requires_grad_() for p in parameters}
    for stand_in in stand_ins.values():
        stand_in.grad = torch.empty_like(stand_in)
    # An optimizer may do anything; one that cannot be stepped so is taken to be like Adam.
    with suppress(Exception), torch.random.fork_rng(devices=[]), _AnyNumber():
        double = object.__new__(type(optimizer))
        fresh = {id(optimizer.state): type(optimizer.state)(dict)}
        vars(double).update(
            copy.deepcopy(private_torch.without_hooks(optimizer), stand_ins | fresh)
        )
        private_torch.unhooked_step(double)
        return {key: bytes_held(double.state.get(stand_in)) for key, stand_in in stand_ins.items()}
    return {id(p): 2 * p.nbytes for p in parameters}
