"""Dispatch modes, the ways out of them, and tensor subclasses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch._functorch import vmap
from torch.utils import _python_dispatch

from snugfit.patching import entries_replaced

DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_dispatch = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction
with_function_modes: Any = torch._C._EnableTorchFunction
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
innermost_dispatch_mode: Callable[[], Any] = _python_dispatch._get_current_dispatch_mode
no_torch_function: Any = torch._C._disabled_torch_function_impl

_BLANK = torch.empty(0, device="meta")
_T = TypeVar("_T", bound=torch.Tensor)


def wrapper_tensor(cls: type[_T], like: torch.Tensor, place: torch.device) -> _T:
    """An instance of a tensor subclass with the layout and type of `like`, and no storage."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=place
    )


def blank_tensor(cls: type[_T]) -> _T:
    """An instance of a tensor subclass with no elements, made without its constructor or a mode."""
    with without_dispatch(), without_function_modes():
        return torch.Tensor._make_subclass(cls, _BLANK)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one that `torch.vmap` gives its function."""
    return bool(torch._C._functorch.is_batchedtensor(tensor))


def _seen_by_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: torch.Tensor, *args: Any) -> Any:
        if torch.overrides.has_torch_function((tensor,)):
            return torch.overrides.handle_torch_function(call, (tensor,), tensor, *args)
        return function(tensor, *args)

    return call


_BATCHING = {
    name: _seen_by_modes(vars(vmap)[name]) for name in ("_add_batch_dim", "_remove_batch_dim")
}


def batching_seen() -> AbstractContextManager[None]:
    """Inside, function modes see where `torch.vmap` wraps a tensor and unwraps one."""
    return entries_replaced(vars(vmap), _BATCHING)
