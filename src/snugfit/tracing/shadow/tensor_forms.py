"""Forms of PyTorch's functions that take a tensor of no dimensions in place of a real number."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional as F

from snugfit.graph import operations as ops
from snugfit.tracing.recorder import Recorder

_T = torch.Tensor


class TensorForm(NamedTuple):
    """`call(recorder, function, *args, **kwargs)` stands for the function.

    Attributes:
        positions: Those of the numbers that it can take as tensors, with their keywords.
        operand: The position of a tensor that must be of a floating-point type.
        is_exact: Whether it gives the bits that the function gives for a number.
        is_share: The number must be from 0 to 1, or the function would raise an error.
    """

    call: Callable[..., Any]
    positions: tuple[int | str, ...]
    operand: int = 0
    is_exact: bool = True
    is_share: bool = False
    applies: Callable[[Any], bool] = lambda _: True


def _in_operands_type(_recorder: Recorder, function: Any, x: _T, *args: Any, **kwargs: Any) -> Any:
    """Each number becomes such a tensor, since `clamp` cannot take one of each."""

    def converted(item: Any) -> Any:
        is_number = isinstance(item, int | float) or (torch.is_tensor(item) and _is_held(item))
        return torch.as_tensor(item, dtype=x.dtype, device=x.device) if is_number else item

    return function(x, *map(converted, args), **{k: converted(v) for k, v in kwargs.items()})


def _is_held(tensor: _T) -> bool:
    return tensor.dtype is torch.float64 and not tensor.dim()


def _masked_fill(_recorder: Recorder, function: Any, x: _T, mask: _T, value: _T) -> _T:
    filled = torch.where(mask, value.to(x.device, x.dtype), x)
    return x.copy_(filled) if function is _T.masked_fill_ else torch.empty_like(x).copy_(filled)


def _where(_recorder: Recorder, function: Any, condition: _T, x: _T, other: _T) -> Any:
    return function(condition, x, other.to(x.device, x.dtype))


def _power(_recorder: Recorder, function: Any, x: _T, exponent: _T) -> Any:
    number = exponent.to(x.device, torch.promote_types(x.dtype, torch.float32))
    return function(x, number).to(x.dtype)


def _scaled_other(_recorder: Recorder, function: Any, x: _T, other: Any, *, alpha: _T) -> Any:
    return function(x, other * alpha.to(x.device, x.dtype))


def _full(make: Any, _recorder: Recorder, _function: Any, *args: Any, **kwargs: Any) -> Any:
    value = kwargs.pop("fill_value") if "fill_value" in kwargs else args[-1]
    return make(*(arg for arg in args if arg is not value), **kwargs).copy_(value)


def _cross_entropy(_recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    """The loss is linear in the smoothing."""
    share = kwargs.pop("label_smoothing")
    plain, smooth = (function(*args, **kwargs, label_smoothing=end) for end in (0.0, 1.0))
    share = share.to(plain.device, plain.dtype)
    # With a logit of minus infinity, the smooth loss is infinite.
    return plain * (1 - share) + torch.where(share > 0, smooth, 0) * share


def _dropout(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    (given := inspect.signature(function).bind(*args, **kwargs)).apply_defaults()
    x, share, is_training, in_place = given.args
    if not is_training:
        return x
    with recorder.paused():
        noise = torch.empty_like(x, requires_grad=False)
    recorder.record_draw(ops.DRAW_NOISE, [share], [noise])
    return x.mul_(noise) if in_place else x * noise


def _each(form: TensorForm, names: str) -> dict[Any, TensorForm]:
    owners = (torch, _T)
    return {getattr(o, name): form for name in names.split() for o in owners if hasattr(o, name)}


FORMS: dict[Any, TensorForm] = {
    **_each(
        TensorForm(_in_operands_type, (1, 2, "min", "max")),
        "clamp clamp_ clip clip_ clamp_min clamp_min_ clamp_max clamp_max_",
    ),
    **_each(TensorForm(_in_operands_type, (2, "weight"), is_exact=False), "lerp lerp_"),
    **_each(TensorForm(_masked_fill, (2, "value")), "masked_fill masked_fill_"),
    **_each(TensorForm(_power, (1, "exponent"), is_exact=False), "pow __pow__"),
    **_each(TensorForm(_scaled_other, ("alpha",), is_exact=False), "add add_ sub sub_"),
    torch.where: TensorForm(_where, (2, "other"), operand=1),
    torch.full_like: TensorForm(partial(_full, torch.empty_like), (1, "fill_value")),
    _T.new_full: TensorForm(partial(_full, _T.new_empty), (2, "fill_value")),
    F.cross_entropy: TensorForm(
        _cross_entropy, ("label_smoothing",), is_exact=False, is_share=True
    ),
    # A GPU's kernel draws its mask in another way.
    F.dropout: TensorForm(_dropout, (1, "p"), is_share=True, applies=lambda x: bool(x.is_cpu)),
}
