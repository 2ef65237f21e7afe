"""Modules' calls and their own tables."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

call_with_hooks: Callable[..., Any] = torch.nn.Module._call_impl
"""The body of `Module.__call__`, which runs the hooks around `forward`."""


@contextmanager
def calls_through(call: Callable[[torch.nn.Module, Any, Any], Any]) -> Iterator[None]:
    """Inside, this thread's calls of modules go to `call(module, args, kwargs)`."""
    base: Any = torch.nn.Module
    before, thread = base._call_impl, threading.get_ident()

    def diverted(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return call(module, args, kwargs)
        return before(module, *args, **kwargs)

    base._call_impl = diverted
    try:
        yield
    finally:
        base._call_impl = before


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Strip `torch.compile` and data-parallel wrappers, which are recognised by their class."""
    # Without the compiler imported, nothing has been compiled.
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames and isinstance(module, frames.OptimizedModule):
        return unwrapped(module._orig_mod)
    parallel = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
    return unwrapped(module.module) if isinstance(module, parallel) else module


def is_bare_layer(module: torch.nn.Module) -> bool:
    """Whether the module is one of PyTorch's own, with no children and no forward hooks."""
    is_own = type(module).__module__.startswith("torch.nn.modules.")
    return is_own and not (module._modules or module._forward_hooks or module._forward_pre_hooks)


def own_tensors(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
    """Return the parameters and buffers, Nones included, and the non-persistent buffers' names."""
    return module._parameters, module._buffers, module._non_persistent_buffers_set


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Unlike `named_children`, this lists a shared module under each of its names."""
    return {name: child for name, child in module._modules.items() if child is not None}
