"""Scores an encoder-decoder's next token for one text at a time, with no key-value cache.

The encoder runs once. For each token the decoder reads the answer so far, padded to one of a few
lengths.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from snugfit.errors import UsageError
from snugfit.models.generation.sampling import padded
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import computing_in

_SHORTEST, _GROWTH = 16, 4


def _encode(precision: str, model: Any, batch: Any) -> Any:
    with computing_in(precision, batch[0].device):
        return model.get_encoder()(input_ids=batch[0], attention_mask=batch[1])[0].float()


def _decode(precision: str, model: Any, batch: Any) -> Any:
    states, mask, ids, last = batch
    given = {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask}
    with computing_in(precision, ids.device):
        logits = model(**given, decoder_input_ids=ids, use_cache=False).logits
    return logits[0].index_select(0, last)[0].float()


def _beside(states: torch.Tensor, *others: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return states, *(tensor.to(states.device) for tensor in others)


def start_token(model: Any) -> int:
    start: int | None = model.generation_config.decoder_start_token_id
    start = getattr(model.config, "decoder_start_token_id", None) if start is None else start
    if start is None:
        raise UsageError("This model has no decoder_start_token_id. Add one to its config.json.")
    return start


def answer_lengths(most: int) -> list[int]:
    """Each has a graph of its own, so that a short answer does not pay for the longest."""
    lengths = [most]
    while lengths[0] // _GROWTH >= _SHORTEST:
        lengths.insert(0, lengths[0] // _GROWTH)
    return lengths


class Seq2SeqDecoder:
    """Plans for inputs of up to `width` tokens and answers of up to `most`, within the `limits`."""

    rows = 1

    def __init__(self, model: Any, width: int, most: int, precision: str, **limits: Any) -> None:
        self._width, self._start, self._lengths = width, start_token(model), answer_lengths(most)
        self.first_token: int | None = model.generation_config.forced_bos_token_id
        self._encoder, self._decoder = (
            EvalStep(model, fn=partial(fn, precision), dynamic=False, **limits)
            for fn in (_encode, _decode)
        )
        mask = padded([1], width)
        states = self._encoder((padded([], width), mask))
        self._decoder.plan(_beside(states, mask, padded([], most), torch.tensor([0])))

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._mask = padded([1] * len(prompt), self._width)
        self._states = self._encoder((padded(prompt, self._width), self._mask))

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        count = len(answers[0])
        ids = padded([self._start, *answers[0]], next(n for n in self._lengths if n > count))
        return {0: self._decoder(_beside(self._states, self._mask, ids, torch.tensor([count])))}
