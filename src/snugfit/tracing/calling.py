"""Calls a model on a batch in the usual way, and sets the scene for such a call."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from snugfit import private_torch


def call_on(model: Any, batch: Any) -> Any:
    """A dict is the model's keyword arguments, and a tuple or a list its positional ones."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    if any(training for _, training in modes):
        model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            if module.training != training:
                # From the top down, and by its own method, which may do more than set the flag.
                module.train(training)


@contextmanager
def hooks_replaced(
    hooks: Mapping[torch.Tensor, Callable[[Any], Any]], only_hooked: bool = False
) -> Iterator[None]:
    """Inside, each tensor has this gradient hook and none of its own."""
    saved = {tensor: dict(private_torch.gradient_hooks(tensor)) for tensor in hooks}
    chosen = [tensor for tensor in hooks if saved[tensor] or not only_hooked]
    for tensor in chosen:
        private_torch.gradient_hooks(tensor).clear()
        tensor.register_hook(hooks[tensor])
    try:
        yield
    finally:
        for tensor in chosen:
            table = private_torch.gradient_hooks(tensor)
            table.clear()
            table.update(saved[tensor])


def autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def kernel_switches() -> Hashable:
    """Beside autocast, the global switches that decide which operations PyTorch dispatches."""
    return (
        torch.get_default_dtype(),
        torch.backends.mkldnn.enabled,
        torch.backends.cuda.flash_sdp_enabled(),
    )
