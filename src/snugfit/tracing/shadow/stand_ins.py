"""What the user's code is given in place of real tensors and objects."""

import gc
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snugfit import private_torch
from snugfit.errors import UsageError
from snugfit.tracing.graph_breaks import GraphBreak

_PROPERTIES = frozenset({"saved_tensors", "needs_input_grad"})
_METHODS = frozenset(
    {
        "save_for_backward",
        "mark_dirty",
        "mark_non_differentiable",
        "set_materialize_grads",
        "remove",
    }
)


class StandIn(private_torch.FakeTensor):
    """A tensor in a shadow run. It is a fake, so libraries treat it as they did in the trace."""

    # Some, such as tensorboardX, know a tensor by the name of its type's module.
    __module__ = private_torch.FakeTensor.__module__
    device: Any = None
    tolist: Any = torch.Tensor.tolist

    @classmethod
    def __torch_dispatch__(cls, *_args: Any, **_kwargs: Any) -> Any:
        raise UsageError(
            "This tensor was stored during a step, in a place that snugfit cannot see, so it has "
            "no values. Return it from the loss function instead, as `(loss, extras)`."
        )


def new_stand_in(place: torch.device) -> StandIn:
    stand_in = private_torch.blank_tensor(StandIn)
    stand_in.device = place
    return stand_in


class Withheld:
    """Stands for an object that a module returned, and that other code may only pass on."""

    def __init__(self, item: object, _path: str = "") -> None:
        vars(self)["kind"] = item.__class__

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return vars(self)["kind"]

    def __eq__(self, other: object) -> bool:
        return type(other) is Withheld and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(vars(self)["kind"])

    def _refuse(self, *_: Any) -> Any:
        kind = vars(self)["kind"].__name__
        raise GraphBreak(f"a {kind} passes between eager code and traced code", "Return tensors")

    __getattr__ = __setattr__ = __bool__ = __len__ = __getitem__ = __iter__ = __call__ = _refuse


class AutogradProxy:
    """Stands for a custom function's `ctx` or a hook's handle, so that each use of one is logged.

    `use(name, *args)` gives a property or calls a method. The code's own attributes stay here.
    """

    def __init__(self, use: Callable[..., Any]) -> None:
        self.__use = use

    def __getattr__(self, name: str) -> Any:
        if name in _PROPERTIES:
            return self.__use(name)
        if name in _METHODS:
            return partial(self.__use, name)
        raise AttributeError(name)


def custom_forward(function: Any, context: AutogradProxy, args: tuple[Any, ...]) -> Any:
    """The forward pass of a `torch.autograd.Function`, in either of its two styles."""
    if function.setup_context is torch.autograd.Function.setup_context:
        return function.forward(context, *args)
    result = function.forward(*args)
    function.setup_context(context, args, result)
    return result


def count_in_use(items: list[Any], expected: int = 0) -> int:
    """Empties the list, and counts the items that something else refers to."""
    references = [*map(weakref.ref, items)]
    items.clear()
    # A cycle of garbage may hold one. It is young, and so quick to collect.
    for generation in (None, 0, 2):
        if generation is not None:
            gc.collect(generation)
        if (count := sum(reference() is not None for reference in references)) <= expected:
            break
    return count
