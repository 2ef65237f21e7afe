"""Splits calibration batches into examples that have no padding.

A padded row is run alone, cut to its mask. So padding reaches no statistic, even where a layer
routes its tokens to experts or passes them from an encoder to a decoder.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.errors import UsageError
from snugfit.tracing.graph_breaks import Untraceable
from snugfit.tracing.pytree import flatten

IGNORED = -100


@dataclass(frozen=True)
class CalibrationExample:
    """One row of `length` tokens, or a whole batch of another kind, whose `length` is None."""

    batch: Any
    length: int | None = None

    @property
    def size(self) -> int:
        return self.length or sum(t.numel() for t in flatten(self.batch, "batch")[0].values())

    def shortened(self, length: int) -> "CalibrationExample":
        if self.length is None or self.length <= length:
            return self
        batch = dict(self.batch)
        for name, item in batch.items():
            is_target = name.startswith("decoder_") or name == "labels"
            is_sequence = torch.is_tensor(item) and item.dim() > 1
            if is_sequence and (is_target or item.shape[1] == self.length):
                batch[name] = item[:, :length]
        return CalibrationExample(batch, length)


def batches_in(data: Any, title: str) -> list[Any]:
    if isinstance(data, Mapping | torch.Tensor | str | bytes) or not isinstance(data, Iterable):
        raise UsageError(
            f"{title} must be an iterable of batches, not a {type(data).__name__}. "
            "For one batch, pass [batch]."
        )
    batches = list(data)
    for number, batch in enumerate(batches):
        try:
            tensors = flatten(batch, f"{title}[{number}]")[0]
        except Untraceable as error:
            cause = error.cause.replace("a graph", "a batch")
            raise UsageError(f"{cause}. {error.remedy}.") from None
        if not tensors:
            raise UsageError(
                f"{title}[{number}] holds no tensor. Give what the model takes, such as "
                'tokenizer(text, return_tensors="pt").'
            )
    if not batches:
        raise UsageError(f"{title} is empty. Give at least one batch, or leave it out.")
    return batches


def examples_of(batches: Iterable[Any], has_decoder: bool) -> list[CalibrationExample]:
    """`has_decoder` says that the labels are another sequence than the inputs."""
    found = [example for batch in batches for example in _split(batch, has_decoder) if example.size]
    if not found:
        raise UsageError("data is empty: every row of it is padding. Give some real examples.")
    return found


def _split(batch: Any, has_decoder: bool) -> Iterator[CalibrationExample]:
    tokens = batch.get("input_ids", batch.get("inputs_embeds")) if isinstance(batch, Mapping) else 0
    if not isinstance(tokens, torch.Tensor) or tokens.dim() < 2:
        yield CalibrationExample(batch)
        return
    tensors = {name: item for name, item in batch.items() if torch.is_tensor(item) and item.dim()}
    mask = tensors.get("attention_mask", torch.ones(tokens.shape[:2]))
    if mask.shape != tokens.shape[:2] or any(len(t) != len(tokens) for t in tensors.values()):
        yield CalibrationExample(batch)
        return
    decoded = [n for n in tensors if n.startswith("decoder_") or (has_decoder and n == "labels")]
    for row, real in enumerate(mask != 0):
        if not real.any():
            continue
        example = {name: tensor[row : row + 1] for name, tensor in tensors.items()}
        decoder_real = _decoder_mask({name: example[name][0] for name in decoded})
        for name, tensor in example.items():
            kept = decoder_real if name in decoded else real
            if kept is not None and tensor.shape[1:2] == kept.shape:
                example[name] = tensor[:, kept]
        yield CalibrationExample({**batch, **example}, int(real.sum()))


def _decoder_mask(row: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    if (mask := row.get("decoder_attention_mask")) is not None:
        return mask != 0 if mask.any() else None
    if (labels := row.get("labels")) is None or labels.dim() != 1 or (labels == IGNORED).all():
        return None
    return (labels != IGNORED).flip(0).cumsum(0).flip(0) > 0
