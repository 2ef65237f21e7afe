"""Turns an argument that changes from step to step into a tensor that the graph reads.

The trace is given that tensor in the argument's place, and each shadow run writes the present value
to it. Only an argument that has been seen to change is treated so, since constants fuse better.
"""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.sizes import MIB
from snugfit.tracing.shadow.templates import Scope, leaves_of
from snugfit.tracing.shadow.tensor_forms import FORMS

Arguments = Mapping[int | str, Any]
"""A call's arguments, by their positions or their keywords."""

DATA = "data"
"""The position that stands for all the arguments of a call that makes a tensor from data."""

_FROM_DATA = (
    torch.tensor,
    torch.as_tensor,
    torch.scalar_tensor,
    torch.full,
    torch.Tensor.new_tensor,
)
# Given a tensor of no dimensions, these give the very bits that they do for a number.
_ARITHMETIC = frozenset(
    {"add", "sub", "mul", "div", "truediv", "radd", "rsub", "rmul", "rdiv", "rtruediv"}
    | {"iadd", "isub", "imul", "idiv", "itruediv", "lt", "le", "gt", "ge", "eq", "ne"}
)
_LARGEST_COPIED_BYTES = MIB


class VaryingNumber(NamedTuple):
    """`is_whole` is set where the number's type decides that of the result."""

    held: torch.Tensor
    is_whole: bool | None
    is_share: bool = False

    def matches(self, item: Any, scope: Scope) -> bool:
        if not _is_number(item, self.is_share) or self.is_whole not in (None, _is_whole(item)):
            return False
        with private_torch.without_dispatch():
            return refill(self.held, torch.tensor(item, dtype=self.held.dtype, device="cpu"))


class VaryingTensor(NamedTuple):
    held: torch.Tensor

    def matches(self, item: Any, scope: Scope) -> bool:
        with private_torch.without_dispatch():
            return _is_small_tensor(item) and refill(self.held, item)


def refill(held: torch.Tensor, source: torch.Tensor) -> bool:
    """Returns whether the source has the layout that was traced. Call it outside any mode."""
    layouts = {(t.dtype, t.shape, t.stride(), t.device, t.requires_grad) for t in (held, source)}
    # A write would empty the cache of a frozen prefix, and on a GPU a comparison would wait.
    if len(layouts) == 1 and not (held.is_cpu and _same_bits(held, source)):
        held.copy_(source)
    return len(layouts) == 1


def variable_positions(
    function: Callable[..., Any], arguments: Arguments, is_exact: bool
) -> list[int | str]:
    """The arguments of a call that could be read from a tensor instead."""
    if function in _FROM_DATA:
        data = [*arguments.values()][function is torch.Tensor.new_tensor :]
        is_data = not any(isinstance(x, torch.Tensor | torch.SymInt) for x in leaves_of(data))
        return [DATA] if is_data and not arguments.get("requires_grad") else []
    found = [position for position, item in arguments.items() if _is_small_tensor(item)]
    if (
        _name_of(function) in _ARITHMETIC
        and torch.is_tensor(arguments.get(0))
        and _is_number(arguments.get(1))
    ):
        found.append(1)
    elif (form := FORMS.get(function)) and (form.is_exact or not is_exact):
        operand = arguments.get(form.operand)
        if torch.is_tensor(operand) and operand.is_floating_point() and form.applies(operand):
            found += [p for p in form.positions if _is_number(arguments.get(p), form.is_share)]
    return found


def from_data(function: Any, args: Sequence[Any], kwargs: Any, like: Any) -> torch.Tensor:
    """Makes such a call for real. `like` has the type and device of `new_tensor`'s own tensor."""
    if function is torch.Tensor.new_tensor:
        args = (torch.empty(0, dtype=like.dtype, device=like.device), *args[1:])
    made: torch.Tensor = function(*args, **kwargs)
    return made


def needs_form(function: Any, position: int | str, item: Any) -> bool:
    """Whether the function itself could not take a tensor for this argument."""
    return _is_number(item) and not (position == 1 and _name_of(function) in _ARITHMETIC)


def held_for(
    function: Any, position: int | str, arguments: Arguments
) -> VaryingNumber | VaryingTensor:
    """A new real tensor with an argument's value."""
    item, operand = arguments[position], arguments.get(0)
    if isinstance(item, torch.Tensor):
        return VaryingTensor(item.clone())
    if needs_form(function, position, item):
        held = torch.tensor(item, dtype=torch.float64, device="cpu")
        return VaryingNumber(held, None, FORMS[function].is_share)
    assert operand is not None
    dtype = torch.result_type(torch.empty((), dtype=operand.dtype), item)
    is_whole = None if operand.is_floating_point() or operand.is_complex() else _is_whole(item)
    # Kernels for 16-bit types take a factor or a divisor as float32.
    if dtype.is_floating_point and (operand.dim() or _name_of(function).endswith(("mul", "div"))):
        dtype = torch.promote_types(dtype, torch.float32)
    return VaryingNumber(torch.tensor(item, dtype=dtype, device="cpu"), is_whole)


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", "")).strip("_")


def as_for_a_number(result: torch.Tensor, operand: torch.Tensor) -> torch.Tensor:
    """Where neither has dimensions, a float32 tensor widens a result, and a number does not."""
    is_real = result.is_floating_point() and operand.is_floating_point()
    return result.to(operand.dtype) if is_real else result


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (first, second)))


def _is_number(item: Any, is_share: bool = False) -> bool:
    is_real = isinstance(item, numbers.Real) and not isinstance(item, bool)
    return is_real and (not is_share or 0 <= item <= 1)


def _is_whole(item: object) -> bool:
    return isinstance(item, numbers.Integral)


def _is_small_tensor(item: Any) -> bool:
    return (
        type(item) is torch.Tensor
        and not private_torch.is_batched(item)
        and item.layout is torch.strided
        and not (item.requires_grad or item.is_nested or item.is_conj())
        and item.is_contiguous()
        and item.nbytes <= _LARGEST_COPIED_BYTES
    )
