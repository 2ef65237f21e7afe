"""Gives a model's gated delta rule, or its Mamba-2 scan, to the compiled kernel.

transformers' own functions loop over chunks, or hold matrices for each, so that a graph of them is
large, slow, and good for few lengths. They still serve a call that goes on from a state.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.activations import ACT2FN

from snugfit.kernels.linear_scan import is_available, linear_scan
from snugfit.patching import entries_replaced

_NORM_EPSILON = 1e-6


def take_over(model: torch.nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "A_log") and _functions_of(module).keys() & _REPLACEMENTS:
            module.forward = partial(_forward, module)


def _functions_of(module: torch.nn.Module) -> dict[str, Any]:
    return vars(sys.modules[type(module).__module__])


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """The functions are replaced only meanwhile, so that other models are left as they are."""
    table = _functions_of(module)
    own = {name: partial(new, table[name]) for name, new in _REPLACEMENTS.items() if name in table}
    with entries_replaced(table, own):
        return type(module).forward(module, *args, **kwargs)


def _for_each_head(tensor: Tensor, heads: int) -> Tensor:
    """Several heads may share a query and a key."""
    return tensor[:, :, :, None].expand(-1, -1, -1, heads // tensor.shape[2], -1).flatten(2, 3)


def _delta_rule(own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
    if options.get("initial_state") is not None or len(args) != 3 or not is_available(args[0]):
        return own(*args, **options)
    query, key, value, log_decay, rate = (t.float() for t in (*args, options["g"], options["beta"]))
    if options.get("use_qk_l2norm_in_kernel"):
        query, key = (t * ((t * t).sum(-1, True) + _NORM_EPSILON).rsqrt() for t in (query, key))
    query, key = (_for_each_head(t, value.shape[2]) for t in (query * key.shape[3] ** -0.5, key))
    out, last = linear_scan(query, key, value, log_decay, rate)
    return out.to(args[0].dtype), last.transpose(1, 2) if options.get(
        "output_final_state"
    ) else None


def _state_space(own: Callable[..., Any], *args: Tensor, **options: Any) -> Any:
    if options.get("initial_states") is not None or len(args) != 5 or not is_available(args[0]):
        return own(*args, **options)
    hidden, step, log_rate, key, query = args
    if (bias := options.get("dt_bias")) is not None:
        step = step + bias.to(step.dtype)
    step = F.softplus(step) if options.get("dt_softplus") else step
    step, hidden = step.clamp(*options.get("dt_limit", (0.0, torch.inf))).float(), hidden.float()
    query, key = (_for_each_head(t.float(), hidden.shape[2]) for t in (query, key))
    out, last = linear_scan(query, key, hidden * step[..., None], log_rate.float() * step, None)
    out = out if (skip := options.get("D")) is None else out + skip[..., None] * hidden
    return (out, last.permute(0, 2, 3, 1)) if options.get("return_final_states") else out


def _short_convolution(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """PyTorch's would leave each channel's positions together, and slow all that follows."""
    given = (
        dict(zip(("hidden_states", "weight", "bias", "activation"), args, strict=False)) | options
    )
    hidden, bias, activation = given["hidden_states"], given.get("bias"), given.get("activation")
    if given.get("dilation", 1) != 1 or not is_available(hidden):
        return own(*args, **options)
    out = _Taps.apply(hidden.mT, given["weight"].float().T.contiguous())  # type: ignore[no-untyped-call]
    out = out if bias is None else out + bias
    return (ACT2FN[activation](out) if activation else out).to(hidden.dtype).mT


def _shifts(rows: Tensor, before: int, after: int) -> list[Tensor]:
    padded = F.pad(rows, (0, 0, before, after))
    return [padded.narrow(1, start, rows.shape[1]) for start in range(before + after + 1)]


def _weighted_sum(shifts: list[Tensor], taps: Tensor) -> Tensor:
    terms = [shift.float().mul(tap) for shift, tap in zip(shifts, taps, strict=True)]
    return sum(terms[1:], terms[0])


class _Taps(torch.autograd.Function):
    """Each position gets a weighted sum of itself and the few before it, channel by channel."""

    @staticmethod
    def forward(context: Any, rows: Tensor, taps: Tensor) -> Tensor:
        context.save_for_backward(rows if context.needs_input_grad[1] else None, taps)
        return _weighted_sum(_shifts(rows, len(taps) - 1, 0), taps)

    @staticmethod
    def backward(context: Any, given: Tensor) -> Any:
        rows, taps = context.saved_tensors
        of_rows = _weighted_sum(_shifts(given, 0, len(taps) - 1)[::-1], taps)
        shifts = [] if rows is None else _shifts(rows, len(taps) - 1, 0)
        return of_rows, torch.stack([(given * s).sum((0, 1)) for s in shifts]) if shifts else None


_REPLACEMENTS = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "causal_conv1d_fn": _short_convolution,
}
