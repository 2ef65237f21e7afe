"""Checks of the arguments that several public classes take."""

import torch

from snugfit.errors import UsageError


def require_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")


def require_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(
            f"The optimizer must be a torch.optim.Optimizer, not a {type(optimizer).__name__}."
        )
