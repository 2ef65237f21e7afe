"""Finds formulas that models spell out, and traces a fused replacement for each.

Only the forward pass is matched, and autograd then derives the shorter backward pass. The
spelled-out operations stay in the graph, and are dropped later if nothing else reads them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from snugfit import private_torch
from snugfit.kernels.span_attention import cached_attention, span_attention
from snugfit.tracing import attention_patterns
from snugfit.tracing import pattern_replacements as replacements
from snugfit.tracing.recorder import Recorder

Formula = str | float | tuple[Any, ...]
"""A name to bind, a number, or a kind of call and the patterns of its arguments."""

_CUBIC = ("add", "x", ("mul", ("pow", "x", 3), 0.044715))
_GATE = ("add", ("tanh", ("mul", _CUBIC, math.sqrt(2 / math.pi))), 1)
_SCALE = ("rsqrt", ("add", ("mean", ("pow", "x", 2)), "epsilon"))
_TURNED = ("cat", ("neg", ("back", "x")), ("front", "x"))

_PATTERNS: list[tuple[Formula, Callable[..., torch.Tensor | None]]] = [
    (("mul", ("mul", "x", 0.5), _GATE), replacements.gelu),
    (("mul", "x", ("is", "scale", _SCALE)), replacements.rms_norm),
    (("add", ("mul", "x", "cos"), ("mul", _TURNED, "sin")), replacements.rotary),
]

_KINDS = {
    getattr(owner, name): kind
    for kind in ("add", "mul", "pow", "tanh", "rsqrt", "neg", "mean", "cat", "getitem")
    for name in (kind, f"__{kind}__")
    for owner in (torch, torch.Tensor)
    if hasattr(owner, name)
} | {torch.Tensor.__radd__: "add", torch.Tensor.__rmul__: "mul"}

# Each can show a gradient that the shorter way never makes, or ask for a second derivative.
_INTO_AUTOGRAD = {
    torch.Tensor.register_hook: "a tensor has a hook",
    torch.Tensor.retain_grad: "a tensor retains its gradient",
    torch.Tensor.grad_fn.__get__: "it looks at autograd's graph",  # type: ignore[union-attr]
    torch.autograd.grad: "it takes a gradient itself",
}
_CHANGES_AUTOGRAD = (
    *(torch.Tensor.detach_, torch.Tensor.requires_grad_),
    torch.Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)


class TraceUnfused(BaseException):
    """The trace must start again with no replacements. The message says why."""


class _TracedCall(NamedTuple):
    result: torch.Tensor
    kind: str
    args: tuple[Any, ...]


class PatternMatcher:
    """Makes each call of a PyTorch function in a trace, and replaces results that match."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._calls: dict[int, _TracedCall] = {}
        self._changes, self._is_used = 0, False

    def __call__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._is_used and function in _INTO_AUTOGRAD and private_torch.is_fake(_first(args)):
            raise TraceUnfused(_INTO_AUTOGRAD[function])
        if function in _INTO_AUTOGRAD or function in _CHANGES_AUTOGRAD:
            self._calls.clear()
        function = self._recorder.device.decomposed(function)
        if function is torch.nn.functional.scaled_dot_product_attention:
            args, kwargs = replacements.with_own_keys(*args, **kwargs)
        if function is span_attention or function is cached_attention:
            shorter = attention_patterns.REPLACEMENTS[function](self._recorder, *args)
            return function(*args) if shorter is None else shorter
        if not (torch.is_grad_enabled() or self._recorder.builder.compiled):
            return function(*args, **kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            shorter = self._attention(replacements.AttentionCall(*args, **kwargs))
            return function(*args, **kwargs) if shorter is None else shorter
        result = function(*args, **kwargs)
        if function not in _KINDS or not replacements.is_ordinary(result):
            return result
        if self._changes != self._recorder.changes:
            self._changes, self._calls = self._recorder.changes, {}
        if call := _traced_call(result, _KINDS[function], args, kwargs):
            self._calls[id(result)] = call
            return self._shortened(result)
        return result

    def _attention(self, call: replacements.AttentionCall) -> Any:
        shorter = attention_patterns.with_masks(self._recorder, call)
        if shorter is None and torch.is_grad_enabled():
            shorter = replacements.attention(self._recorder, call)
        self._is_used |= shorter is not None
        return shorter

    def _shortened(self, result: torch.Tensor) -> torch.Tensor:
        for pattern, compute in _PATTERNS:
            for bound in self._matches(pattern, result, {}):
                x = bound["x"]
                if replacements.is_ordinary(x) and x.shape == result.shape:
                    shorter = compute(self._recorder, **bound)
                    if shorter is not None and _layout(shorter) == _layout(result):
                        self._is_used = True
                        return shorter
        return result

    def _matches(
        self, pattern: Formula, item: Any, bound: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        if isinstance(pattern, str):
            if bound.get(pattern, item) is item:
                yield bound | {pattern: item}
        elif not isinstance(pattern, tuple):
            if type(item) in (int, float) and math.isclose(item, pattern, rel_tol=1e-8):
                yield bound
        elif pattern[0] == "is":
            yield from self._all_match(pattern[1:], (item, item), bound)
        elif (call := self._calls.get(id(item))) and call.kind == pattern[0]:
            yield from self._all_match(pattern[1:], call.args, bound)
            if call.kind in ("add", "mul"):
                yield from self._all_match(pattern[1:], call.args[::-1], bound)

    def _all_match(
        self, patterns: Sequence[Formula], items: Sequence[Any], bound: dict[str, Any]
    ) -> Iterator[dict[str, Any]]:
        if not patterns and not items:
            yield bound
        elif len(patterns) == len(items):
            for more in self._matches(patterns[0], items[0], bound):
                yield from self._all_match(patterns[1:], items[1:], more)


def _layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.stride()


def _first(args: Sequence[Any]) -> Any:
    return _first(args[0]) if args and isinstance(args[0], list | tuple) else next(iter(args), None)


def _traced_call(
    result: torch.Tensor, kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> _TracedCall | None:
    """The call, or None if no formula has its form. Formulas work on the last dimension only."""
    call, last = partial(_TracedCall, result), (-1, result.dim() - 1)
    if not args:
        return None
    if kind in ("mean", "cat"):
        options = dict(zip(("dim", "keepdim"), args[1:], strict=False)) | dict(kwargs)
        if type(dim := options.pop("dim", None)) is not int or dim not in last:
            return None
        if kind == "cat":
            return None if options else call(kind, tuple(args[0]))
        return call(kind, (args[0],)) if options == {"keepdim": True} else None
    if kind == "getitem":
        half = _half_taken(*args)
        return call(half, (args[0],)) if half else None
    return None if kwargs else call(kind, tuple(args))


def _half_taken(tensor: torch.Tensor, index: Any) -> str | None:
    if type(index) is not tuple or [*map(type, index)] != [type(...), slice] or not tensor.dim():
        return None
    bounds = (index[1].start, index[1].stop, index[1].step)
    if type(width := tensor.shape[-1]) is not int or width % 2:
        return None
    if any(type(bound) not in (int, type(None)) for bound in bounds):
        return None
    return {(None, width // 2, None): "front", (width // 2, None, None): "back"}.get(bounds)
