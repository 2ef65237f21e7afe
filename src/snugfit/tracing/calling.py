"""Calls a model on a batch in the usual way, and sets the scene for such a call."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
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


Autocast = tuple[torch.dtype | None, ...]
"""The type that it casts to on each kind of device, where it is on."""

_KINDS = ("cpu", "cuda")
NO_AUTOCAST: Autocast = (None, None)


def autocast_types() -> Autocast:
    on = torch.is_autocast_enabled
    return tuple([torch.get_autocast_dtype(kind) if on(kind) else None for kind in _KINDS])


@contextmanager
def autocasting(types: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype, present in zip(_KINDS, types, autocast_types(), strict=True):
            if dtype or present:
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


def computing_in(precision: str, place: torch.device) -> torch.autocast:
    """float32 means no autocast."""
    is_narrow = precision != "float32"
    return torch.autocast(place.type, getattr(torch, precision) if is_narrow else None, is_narrow)


def kernel_switches() -> Hashable:
    """Beside autocast, the global switches that decide which operations PyTorch dispatches."""
    cuda = torch.backends.cuda
    attention = (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
    )
    libraries = (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled)
    return (torch.get_default_dtype(), *libraries, *attention)
