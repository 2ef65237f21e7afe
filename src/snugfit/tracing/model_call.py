"""Calls a model on a batch, and sets the modes for such a call: evaluation, autocast and hooks."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import torch

from snugfit import private_torch
from snugfit.devices.registry import DEVICES
from snugfit.errors import UsageError

LossFunction = Callable[[Any, Any], Any]


def call_on(model: Any, batch: Any) -> Any:
    """Call the model. A dict gives keyword arguments, and a tuple or a list positional ones."""
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, tuple | list) else model(batch)


def default_loss(model: Any, batch: Any) -> Any:
    if not isinstance(batch, Mapping):
        found = "Tensor" if isinstance(batch, torch.Tensor) else type(batch).__name__
        raise UsageError(
            f"With no {_argument_name()} the step calls model(**batch).loss, but the batch is a "
            f"{found}. Pass a dict, or {_argument_name()}=lambda model, batch: ..."
        )
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise UsageError(
            "model(**batch) gave no .loss. Put the labels in the batch, or pass "
            f"{_argument_name()}=lambda model, batch: ..."
        )
    return loss


def _argument_name() -> str:
    return "loss_fn" if torch.is_grad_enabled() else "fn"


def split_result(result: Any) -> tuple[Any, Any]:
    return result if isinstance(result, tuple) and len(result) == 2 else (result, None)


def loss_and_extras(result: Any) -> tuple[torch.Tensor, Any]:
    loss, extras = split_result(result)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        found = type(loss).__name__
        if isinstance(loss, torch.Tensor):
            found = f"{loss.dtype} tensor of shape {tuple(loss.shape)}"
        raise UsageError(
            f"The loss must be one floating-point number in a tensor, but it is a {found}. "
            "Return `loss` or `(loss, extras)`, and reduce it with .mean() if need be."
        )
    if not loss.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Check requires_grad, and look for a "
            ".detach() or torch.no_grad() on the way."
        )
    return loss, extras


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
                # Parents come before children. A module's own `train` may do more than set the
                # flag.
                module.train(training)


@contextmanager
def isolated(gradients: bool) -> Iterator[None]:
    """Run with no activation checkpointing, and share none of autocast's cached weights."""
    torch.clear_autocast_cache()
    try:
        with torch.set_grad_enabled(gradients), private_torch.checkpointing_off():
            yield
    finally:
        torch.clear_autocast_cache()


@contextmanager
def as_traced(forward_only: bool) -> Iterator[None]:
    """The modes in which a step's code is traced."""
    # Without gradients, the fast path of `nn.TransformerEncoder` reads its mask's values.
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(has_fast_path and not forward_only)
    try:
        with isolated(gradients=not forward_only), private_torch.batching_seen():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)


@contextmanager
def hooks_replaced(
    hooks: Mapping[torch.Tensor, Callable[[Any], Any]], only_hooked: bool = False
) -> Iterator[None]:
    """Give each tensor this gradient hook in place of its own, for the code inside."""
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
"""The type that autocast uses on each kind of device, or None where autocast is off."""

NO_AUTOCAST: Autocast = ()


def autocast_types() -> Autocast:
    on = torch.is_autocast_enabled
    return tuple([torch.get_autocast_dtype(kind) if on(kind) else None for kind in DEVICES])


@contextmanager
def autocasting(types: Autocast) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype, present in zip_longest(DEVICES, types, autocast_types()):
            if dtype or present:
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


def computing_in(precision: str, place: torch.device) -> torch.autocast:
    """Autocast to this precision, or none for float32."""
    is_narrow = precision != "float32"
    return torch.autocast(place.type, getattr(torch, precision) if is_narrow else None, is_narrow)


def kernel_switches() -> Hashable:
    """The global switches, other than autocast, that decide which operations PyTorch dispatches."""
    return torch.get_default_dtype(), *(kind.kernel_switches() for kind in DEVICES.values())
