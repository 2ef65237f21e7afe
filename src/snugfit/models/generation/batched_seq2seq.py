"""Scores an encoder-decoder's next tokens for many texts at once, with key-value caches.

These models take one position for a whole batch, so the answers go in waves: a text that comes
during one waits for the next.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from snugfit.devices.registry import device_of
from snugfit.errors import CaptureError
from snugfit.models.generation import kv_cache
from snugfit.models.generation.kv_cache import KeyValues
from snugfit.models.generation.sampling import DecoderSize, padded
from snugfit.models.generation.seq2seq import answer_lengths, start_token
from snugfit.step.eval_step import EvalStep
from snugfit.tracing.model_call import computing_in

_PROBE_TOKENS = 4


class TextSource:
    """Gives the encoder's inputs for a prompt, padded to `width`."""

    def __init__(self, width: int) -> None:
        self.width = width

    def inputs(self, prompt: Sequence[int]) -> dict[str, torch.Tensor]:
        mask = padded([1] * len(prompt), self.width)
        return {"input_ids": padded(prompt, self.width), "attention_mask": mask}


class EncodedSource(TextSource):
    """For an encoder that is run elsewhere. Its `states` are set before each text is started."""

    def __init__(self, width: int, channels: int) -> None:
        super().__init__(width)
        self.states = torch.randn(1, width, channels, generator=torch.Generator().manual_seed(0))

    def inputs(self, prompt: Sequence[int]) -> dict[str, torch.Tensor]:
        return {
            "states": self.states,
            "attention_mask": torch.ones(1, self.width, dtype=torch.long),
        }


class _WaveForward:
    """The functions that are planned. `answers` and `sources` are the two caches."""

    def __init__(self, model: Any, precision: str) -> None:
        self.answers: KeyValues = []
        self.sources: KeyValues = []
        self._precision, self._cache_name = precision, kv_cache.argument_for(model)
        config = model.config.get_text_config(decoder=True)
        self._layers = getattr(config, "num_decoder_layers", None) or config.num_hidden_layers

    def first(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        """One text's first scores, and what they add to the answers' cache and the sources'."""
        seen = batch["attention_mask"][:, :1]
        cache = self._cache([], [], seen.new_zeros(1), 1)
        scores = self._scores(model, cache, seen, decoder_attention_mask=seen, **batch)
        parts = (cache.self_attention_cache, cache.cross_attention_cache)
        return scores, [pair for part in parts for pair in kv_cache.made_by(part)]

    def source(self, model: Any, batch: Any) -> KeyValues:
        return self.first(model, batch)[1][self._layers :]

    def next(self, model: Any, batch: Any) -> tuple[torch.Tensor, KeyValues]:
        """The decoder gets no output of the encoder's, but only one of the right shape."""
        ids, position, seen, mask = batch
        length = seen.shape[1]
        answers = [(keys[:, :, :length], values[:, :, :length]) for keys, values in self.answers]
        cache = self._cache(answers, self.sources, position, length)
        states = torch.zeros((), device=ids.device).expand(*mask.shape, model.config.hidden_size)
        given = {"encoder_outputs": BaseModelOutput(states), "attention_mask": mask}
        scores = self._scores(model, cache, ids, decoder_attention_mask=seen, **given)
        return scores, kv_cache.made_by(cache.self_attention_cache)

    def uncached(self, model: Any, batch: Any) -> torch.Tensor:
        return self._scores(model, None, batch[1], **batch[0])

    def _cache(self, answers: KeyValues, sources: KeyValues, position: Any, length: int) -> Any:
        cache = kv_cache.cache_for(answers, self._layers, position, length)
        return kv_cache.with_source(cache, sources, position)

    def _scores(self, model: Any, cache: Any, ids: torch.Tensor, **given: Any) -> torch.Tensor:
        if "states" in given:
            given["encoder_outputs"] = BaseModelOutput(given.pop("states"))
        given |= {self._cache_name: cache, "use_cache": cache is not None}
        with computing_in(self._precision, ids.device):
            logits: torch.Tensor = model(decoder_input_ids=ids, **given).logits
        return logits[:, -1].float()


class BatchedSeq2SeqDecoder:
    """Has as many `rows` as the caches have room for within `EvalStep`'s `limits`, and at least 1.

    Raises `CaptureError` if the model cannot use them, as the few tokens of the `probe` show.
    """

    def __init__(
        self,
        model: Any,
        size: DecoderSize,
        probe: Sequence[int],
        precision: str,
        source: TextSource | None = None,
        **limits: Any,
    ) -> None:
        self._reader = source or TextSource(size.width)
        self.first_token: int | None = model.generation_config.forced_bos_token_id
        self._start, self._width = start_token(model), size.width
        self._lengths = answer_lengths(max(size.tokens, _PROBE_TOKENS))
        self._forward = forward = _WaveForward(model, precision)
        self._allocate(model, size, limits)
        self._masks = torch.ones((self.rows, size.width), dtype=torch.long)
        self._wave, self._position = set[int](), 0
        self._source, self._next, uncached = (
            EvalStep(model, fn=fn, dynamic=False, **limits)
            for fn in (forward.source, forward.next, forward.uncached)
        )
        self._next.plan(self._batch({}, self._lengths[-1]))
        prompt, answer = probe[: size.width], [*probe][: _PROBE_TOKENS - 1]
        self.start(0, prompt)
        alone = (source or TextSource(len(prompt))).inputs(prompt)
        wanted = uncached((alone, torch.tensor([[self._start, *answer]])))[0]
        if kv_cache.is_misread(self.scores({0: answer})[0], wanted, precision):
            raise CaptureError("its results with one differ")
        self._wave.clear()

    def _allocate(self, model: Any, size: DecoderSize, limits: Mapping[str, Any]) -> None:
        device, forward = device_of(model), self._forward
        likes = kv_cache.likes(model, forward.first, self._reader.inputs([1]), 1)
        half = len(likes) // 2
        lengths = [self._lengths[-1]] * half + [self._width] * half
        likes = [like.repeat(1, 1, n, 1) for like, n in zip(likes, lengths, strict=True)]
        room_bytes, self.rows = kv_cache.room_and_rows(limits.get("budget"), device, likes, size)
        likes = [like.repeat(self.rows, 1, 1, 1) for like in likes]
        held = kv_cache.allocate(likes, room_bytes, limits.get("scratch"), device)
        forward.answers, forward.sources = held[: half // 2], held[half // 2 :]

    def start(self, row: int, prompt: Sequence[int]) -> None:
        self._wave.discard(row)
        inputs = self._reader.inputs(prompt)
        self._masks[row] = inputs["attention_mask"][0]
        own = [(keys[row, None], values[row, None]) for keys, values in self._forward.sources]
        made = self._source(inputs)
        kv_cache.store(own, made, torch.arange(self._width))

    def scores(self, answers: Mapping[int, Sequence[int]]) -> dict[int, torch.Tensor]:
        self._wave &= answers.keys()
        if not self._wave:
            self._wave, self._position = {*answers}, 0
        texts = {row: [self._start, *answers[row]] for row in sorted(self._wave)}
        while self._position < len(texts[min(texts)]):
            length = next(n for n in self._lengths if n > self._position)
            logits, made = self._next(self._batch(texts, length))
            kv_cache.store(self._forward.answers, made, torch.tensor([self._position]))
            self._position += 1
        return {row: logits[row] for row in texts}

    def _batch(self, texts: Mapping[int, Sequence[int]], length: int) -> tuple[torch.Tensor, ...]:
        ids = [texts[row][self._position] if row in texts else 0 for row in range(self.rows)]
        seen = (torch.arange(length) <= self._position).long().repeat(self.rows, 1)
        return torch.tensor(ids)[:, None], torch.tensor([self._position]), seen, self._masks
