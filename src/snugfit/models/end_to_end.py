"""Lets a causal language model read texts that lie end to end, each attending to itself alone.

It goes through the interfaces that transformers has for other kinds of attention. The model's own
rule for its mask, such as a sliding window, is turned into each token's span of keys.
"""

import contextvars
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from transformers import masking_utils

from snugfit import private_torch
from snugfit.kernels.span_attention import span_attention
from snugfit.tracing.graph_breaks import GraphBreak

Batch = Mapping[str, Any]
Attend = Callable[..., torch.Tensor]
"""Takes the queries, keys, values, spans and scale of one layer."""

_NAME = "snugfit_spans"
_OWN_KEYS = ("starts", "shared", "bases")
# These change the scores in ways that spans cannot.
_UNSUPPORTED = {
    "softcap": "a softcap",
    "s_aux": "a sink",
    "position_bias": "a bias",
    "dropout": "dropout",
}
_HALVINGS = 24

_current: contextvars.ContextVar[tuple[Batch, Attend]] = contextvars.ContextVar("end to end")


def within_row(typical_length: int) -> Attend:
    return partial(span_attention, typical_length=typical_length)


def call(model: Any, batch: Batch, attend: Attend) -> Any:
    """The model's output. Beside its arguments, the batch has some numbers for each token.

    The first `shared` tokens of the token's text are elsewhere: from the key at `bases`, which is 0
    by default. `starts` is where the text would begin if they were not.
    """
    given = {name: tensor for name, tensor in batch.items() if name not in _OWN_KEYS}
    # With a mask, transformers does not look for examples in the positions itself.
    given["attention_mask"] = torch.ones_like(batch["input_ids"])
    config, token = model.config, _current.set((batch, attend))
    before, config._attn_implementation = config._attn_implementation, _NAME  # noqa: SLF001
    try:
        return model(**given, use_cache=False)
    finally:
        config._attn_implementation = before  # noqa: SLF001
        _current.reset(token)


def _spans(mask_function: Any, **_: Any) -> torch.Tensor:
    batch, _attend = _current.get()
    positions, starts, shared = batch["position_ids"], batch["starts"], batch["shared"]
    if private_torch.is_fake(positions) != private_torch.is_fake(torch.empty(0)):
        # The batch is no argument of the model's, so a trace of that alone would keep this one.
        raise GraphBreak("its mask is not made in the same trace as its batch", "Pad the examples")
    first, bases = torch.zeros_like(positions), batch.get("bases", 0)
    if mask_function is not masking_utils.causal_mask_function:
        # Each position sees all from some first one up to itself.
        last, zero = positions, first
        for _halving in range(_HALVINGS):
            middle = (first + last) // 2
            is_seen = mask_function(zero, zero, positions, middle)
            first, last = first.where(is_seen, middle + 1), middle.where(is_seen, last)
    bounds = (bases + first, bases + shared, starts + first.maximum(shared), starts + positions + 1)
    return torch.stack(bounds, -1).int()


def _attention(
    _module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor,
    scaling: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    for name, title in _UNSUPPORTED.items():
        if torch.is_tensor(given := others.get(name)) or given:
            raise NotImplementedError(f"its attention has {title}")
    _batch, attend = _current.get()
    out = attend(query, key, value, attention_mask, scaling or query.shape[-1] ** -0.5)
    return out.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(_NAME, _attention)
transformers.AttentionMaskInterface.register(_NAME, _spans)
