"""Dispatch modes, the ways out of them, and tensor subclasses."""

from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch.utils import _python_dispatch

DispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
without_dispatch = torch._C._DisableTorchDispatch
without_function_modes = torch._C.DisableTorchFunction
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
