"""Autograd's nodes and hooks, custom functions and checkpointing."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils.checkpoint

from snugfit.patching import entries_replaced


def latest_node_number() -> int:
    """The number of the autograd node made most recently."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def gradients(
    outputs: Sequence[torch.Tensor], seeds: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, but with function modes left on inside custom backward passes."""
    # On a GPU, the backward pass would otherwise run in another thread.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(
            tuple(outputs), tuple(seeds), False, False, tuple(inputs), True, accumulate_grad=False
        )


@contextmanager
def custom_functions_through(call: Callable[[Any, tuple[Any, ...], Any], Any]) -> Iterator[None]:
    """Inside, this thread's `function.apply(*args)` is `call(function, args, apply)`.

    `apply(function, *args)` is the usual way. Even a stored `function.apply` is diverted.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    before, thread = vars(base).get("apply"), threading.get_ident()

    def apply(function: Any, *args: Any) -> Any:
        return super(base, function).apply(*args)

    def diverted(function: Any, *args: Any) -> Any:
        if threading.get_ident() == thread:
            return call(function, args, apply)
        return (before.__func__ if before else apply)(function, *args)

    base.apply = classmethod(diverted)
    try:
        yield
    finally:
        setattr(base, "apply", before) if before else delattr(base, "apply")


@contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    engine: Any = torch._C._autograd
    popped = []
    while pair := engine._top_saved_tensors_default_hooks(True):
        popped.append(pair)
        engine._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(popped):
            engine._push_saved_tensors_default_hooks(*pair)


def after_backward(call: Callable[[], None]) -> None:
    """From inside a backward pass, queue a call for when every `.grad` has been filled."""
    torch.autograd.Variable._execution_engine.queue_callback(call)


def version_of(tensor: torch.Tensor) -> int:
    """Return the counter that rises with each in-place change."""
    return 0 if tensor.is_inference() else int(tensor._version)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Return the live table of hooks that autograd calls before it adds to `.grad`."""
    return {} if tensor._backward_hooks is None else tensor._backward_hooks


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def rearm_gradient_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, a tensor still lists its hooks, but autograd no longer calls them."""
    if hooks := tensor._backward_hooks:
        tensor._backward_hooks = hooks
    if hooks := tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks = hooks


def global_module_hooks() -> list[Mapping[int, Any]]:
    """The tables of hooks that apply to every module."""
    tables = vars(torch.nn.modules.module)
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return [tables[f"_global_{kind}_hooks"] for kind in kinds]


class _Direct:
    @staticmethod
    def apply(function: Callable[..., Any], _preserve: bool, *args: Any) -> Any:
        return function(*args)


def _idle(*_args: Any, **_kwargs: Any) -> Iterator[None]:
    yield


# Later releases call a second generator, whose name begins alike.
_WITHOUT_CHECKPOINTING = {"CheckpointFunction": _Direct} | {
    name: _idle
    for name in vars(torch.utils.checkpoint)
    if name.startswith("_checkpoint_without_reentrant_generator")
}


def checkpointing_off() -> AbstractContextManager[None]:
    """Inside, `torch.utils.checkpoint` just calls its function, however it was imported."""
    return entries_replaced(vars(torch.utils.checkpoint), _WITHOUT_CHECKPOINTING)
