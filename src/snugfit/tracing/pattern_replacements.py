"""Fused replacements for the formulas in `patterns`. Each agrees with eager PyTorch to rounding.

A replacement returns None for a case that it does not cover.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.devices.registry import device_at
from snugfit.graph import operations as ops
from snugfit.tracing.recorder import Recorder


def is_ordinary(item: Any) -> bool:
    """Whether the item is a fake tensor of a type in which a shorter formula cannot overflow."""
    is_fake = isinstance(item, torch.Tensor) and private_torch.is_fake(item)
    return is_fake and item.dtype in (torch.float32, torch.float64, torch.bfloat16)


def _applied(function: Any, *args: Any) -> torch.Tensor:
    result: torch.Tensor = function.apply(*args)
    return result


def gelu(_recorder: Recorder, x: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(x, approximate="tanh")


def rms_norm(
    _recorder: Recorder, x: torch.Tensor, scale: torch.Tensor, epsilon: Any
) -> torch.Tensor | None:
    if isinstance(epsilon, torch.Tensor) or not x.requires_grad or x.dtype is torch.bfloat16:
        return None
    return _applied(_RmsNorm, x, scale.detach())


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        x, scale = context.saved_tensors
        slope = (gradient * x).mean(-1, keepdim=True) * scale * scale
        return torch.addcmul(gradient, x, slope, value=-1) * scale, None


def rotary(recorder: Recorder, x: torch.Tensor, cos: Any, sin: Any) -> torch.Tensor | None:
    if not all(is_ordinary(table) and not table.requires_grad for table in (cos, sin)):
        return None
    if sin.shape[-1:] != x.shape[-1:]:
        return None
    if recorder.builder.compiled:
        # A vector program does all of this in one pass, and its gradient in another.
        front, back = sin.chunk(2, -1)
        return _applied(_SwappingRotary, x, cos, torch.cat([-front, back], -1))
    return _applied(_Rotary, x, cos, sin) if x.dtype == cos.dtype == sin.dtype else None


class _SwappingRotary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        context.save_for_backward(cos, sin)
        swapped = x.roll(x.shape[-1] // 2, -1) * sin
        return x * cos + swapped

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        cos, sin = context.saved_tensors
        return gradient * cos + (gradient * sin).roll(gradient.shape[-1] // 2, -1), None, None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        context.save_for_backward(cos, sin)
        return _rotated(x, cos, sin.chunk(2, -1), -1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        cos, sin = context.saved_tensors
        return _rotated(gradient, cos, sin.chunk(2, -1)[::-1], 1), None, None


def _rotated(x: torch.Tensor, cos: torch.Tensor, sines: Any, sign: int) -> torch.Tensor:
    result = x * cos
    (front, back), halves = result.chunk(2, -1), x.chunk(2, -1)
    front.addcmul_(halves[1], sines[0], value=sign)
    back.addcmul_(halves[0], sines[1], value=-sign)
    return result


def with_own_keys(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
) -> tuple[Sequence[Any], dict[str, Any]]:
    """Attention's arguments, with keys for each head where shared ones would leave it unfused."""
    has_dropout = kwargs.get("dropout_p") or any(args[1:2])
    is_grouped = kwargs.get("enable_gqa") and not has_dropout and not query.is_meta
    if is_grouped and not device_at(query.device).has_grouped_attention(query):
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
        del kwargs["enable_gqa"]
    return (query, key, value, *args), kwargs


class AttentionCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def probability(self) -> float:
        return 1 - self.dropout_p

    @property
    def factor(self) -> float:
        return float(self.query.shape[3] ** -0.5 if self.scale is None else self.scale)

    def is_regular(self) -> bool:
        """Whether it is on the CPU, with constant numbers and nothing broadcast but the mask."""
        query, key, value, mask = self[:4]
        return bool(
            type(self.dropout_p) in (float, int)
            and 0 <= self.dropout_p < 1
            and type(self.scale) in (float, type(None))
            and all(is_ordinary(t) and t.is_cpu and t.dim() == 4 and t.numel() for t in self[:3])
            and type(query.shape[3]) is int
            and key.shape[:3] == value.shape[:3]
            and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
            and query.shape[1] % key.shape[1] == 0
            and (self.enable_gqa or query.shape[1] == key.shape[1])
            and (mask is None or not (self.is_causal or mask.requires_grad))
        )


def draw_bits(recorder: Recorder, rows: Sequence[int], keys: int, probability: float) -> Any:
    with recorder.paused():
        kept = torch.empty((*rows, (keys + 7) // 8), dtype=torch.uint8)
    recorder.record_draw(ops.DRAW_BITS, [probability, keys], [kept])
    return kept


def attention(recorder: Recorder, call: AttentionCall) -> torch.Tensor | None:
    """Attention with dropout. It keeps a bit for each score, and PyTorch three floats."""
    query, key, value, mask = call[:4]
    if (
        not (call.is_regular() and call.dropout_p)
        or torch.is_autocast_enabled("cpu")
        or query.dtype is torch.bfloat16
        or not query.dtype == key.dtype == value.dtype
        or (mask is not None and mask.dtype not in (torch.bool, query.dtype))
    ):
        return None
    mask = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    options = (call.probability, bool(call.is_causal), call.factor)
    return _applied(_Attention, recorder, options, query, key, value, mask)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recorder: Recorder, options: Any, *tensors: Any) -> Any:
        query, key, value, _ = tensors
        kept = draw_bits(recorder, query.shape[:3], key.shape[2], options[0])
        with recorder.paused():
            result = query.new_empty((*query.shape[:3], value.shape[3]))
        recorder.record(ops.ATTENTION, [*tensors, kept, *options], [result])
        context.save_for_backward(*tensors, kept)
        context.call = (recorder.for_backward(), options)
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        (recorder, options), tensors = context.call, context.saved_tensors
        with recorder.paused():
            pairs = zip(tensors[:3], context.needs_input_grad[2:5], strict=True)
            results = [torch.empty_like(tensor) if needed else None for tensor, needed in pairs]
        recorder.record(ops.ATTENTION_BACKWARD, [gradient, *tensors, *options], results)
        return None, None, *results, None
